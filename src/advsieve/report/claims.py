"""What the papers report, to print beside what we measure."""

from typing import NamedTuple


class Claim(NamedTuple):
    section: str  # "clean", or an attack's name
    metric: str
    value: float
    source: str


def _nss(
    clean: float, false_alarms: float, fgsm: float, pgd: float, white_box: float, eps: str
) -> list[Claim]:
    return [
        Claim("clean", "accuracy", clean, "section 4.1"),
        Claim("clean", "false_alarm_rate", false_alarms, "Table 5"),
        Claim("fgsm", "detection_rate", 1.0, f"Table 5, ε = {eps}"),
        Claim("pgd", "detection_rate", 1.0, f"Table 5, ε = {eps}"),
        Claim("fgsm", "defended_accuracy", fgsm, f"Table 3, ε = {eps}"),
        Claim("pgd", "defended_accuracy", pgd, f"Table 3, ε = {eps}, 40 steps"),
        Claim("adaptive", "defended_accuracy", white_box, f"Table 4, ε = {eps}, BPDA"),
    ]


_SHUFFLE = [
    Claim("clean", "false_alarm_rate", 0.30, "ResNet-50, t = 100"),
    Claim("fgsm", "detection_rate", 0.89, "Table 11, ε = 2/255"),
    Claim("pgd", "detection_rate", 0.864, "Table 11, ε = 1/255"),
    Claim("pgd_l2", "detection_rate", 0.804, "Table 11, ε = 1"),
    Claim("pgd_targeted", "detection_rate", 1.0, "Table 9, ε = 1/255"),
    Claim("pgd_l2_targeted", "detection_rate", 1.0, "Table 9, ε = 1"),
]
_NSS_MNIST = _nss(0.994, 0.019, 0.974, 0.993, 0.947, "0.3")

# By detector and data set.
CLAIMS = {
    ("shuffle", "imagenet"): _SHUFFLE,
    ("shuffle", "photos"): _SHUFFLE,
    ("nss", "mnist"): _NSS_MNIST,
    ("nss", "mnist5k"): _NSS_MNIST,
    ("nss", "cifar10"): _nss(0.985, 0.02, 0.884, 0.948, 0.696, "0.03"),
    ("nss", "tiny_imagenet"): _nss(0.692, 0.023, 0.677, 0.689, 0.348, "0.03"),
}
