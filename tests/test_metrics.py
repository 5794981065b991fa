import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from advsieve import InputError
from advsieve.guard.calibration import conformal_threshold
from advsieve.metrics import Outcomes, auroc, rate, summarise


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_intervals_equal_scipy(hits):
    estimate = rate(torch.arange(20) < hits)
    assert estimate == pytest.approx((hits / 20, 20, *binomtest(hits, 20).proportion_ci(method="wilson")))


def test_auroc_equals_scikit_learn_with_ties():
    clean, attacked = torch.randint(6, (50,)).float(), torch.randint(2, 8, (30,)).float()
    assert auroc(clean, attacked).value == pytest.approx(
        roc_auc_score([0] * 50 + [1] * 30, torch.cat([clean, attacked]))
    )


def test_only_successful_attacks_count_towards_detection():
    def outcomes(bare, label, flagged, succeeded):
        bare, label, flagged, succeeded = (
            torch.tensor([int(c) for c in row]) for row in (bare, label, flagged, succeeded)
        )
        zero = torch.zeros_like(bare)
        return Outcomes(
            zero, zero - 1, bare, label, zero, flagged.float(), flagged.bool(), succeeded.bool(), zero.bool()
        )

    clean = outcomes("00000000001", "00000000001", "00000000010", "00000000000")
    half = outcomes("11111000001", "01011000001", "11100100000", "11111000000")
    other = outcomes("00000010001", "00000010001", "00000000000", "00000010000")
    summary = summarise(clean, {"half": half, "other": other, "none": clean})
    measured = summary["attacks"]["half"]
    assert (measured["success_rate"], measured["detection_rate"], measured["failed_attack_flag_rate"]) == (
        0.5,
        0.6,
        0.2,
    )
    assert measured["intervals"]["detection_rate"]["n"] == 5
    assert (
        measured["defended_accuracy"],
        measured["undetected_error_rate"],
        measured["purified_accuracy"],
    ) == (7 / 11, 3 / 11, 1)
    assert (summary["clean"]["accuracy"], summary["clean"]["false_alarm_rate"]) == (10 / 11, 1 / 11)
    assert (summary["worst_case"]["defended_accuracy"], summary["worst_case"]["undetected_error_rate"]) == (
        6 / 11,
        4 / 11,
    )
    assert (
        summary["attacks"]["none"]["detection_rate"] is None and summary["attacks"]["none"]["auroc"] is None
    )


def test_conformal_rank():
    assert conformal_threshold(torch.randperm(49).float(), 0.02) == 48
    assert conformal_threshold(torch.randperm(999).float() + 1, 0.02) == 980
    with pytest.raises(InputError, match="at least 49"):
        conformal_threshold(torch.zeros(48), 0.02)


@pytest.mark.parametrize("levels", [3, 10**6])
def test_the_false_alarm_rate_holds_even_with_ties(levels):
    draws = torch.randint(levels, (2000, 139)).float()
    observed = torch.tensor(
        [(row[39:] > conformal_threshold(row[:39], 0.1)).float().mean() for row in draws]
    ).mean()
    assert observed <= 0.104 and (levels == 3 or observed > 0.096)
