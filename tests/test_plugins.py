import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from commands import QUIET, ROOT, SHORT, advsieve, read, rows_of, save, tables
from torch import nn

import advsieve as package
from advsieve import Budget, Detector, Guard, InputError, Purifier
from advsieve.cli import build

PAGE = (ROOT / "docs/plugins.md").read_text()


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, content in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
        sys.modules.pop(Path(name).stem, None)


def test_the_pages_commands(plugins, digits):
    train, scan, judge, rank = (
        shlex.split(line) for line in re.findall(r"^advsieve (.*)", PAGE, re.MULTILINE)
    )
    assert advsieve(train[0], *QUIET, "classifier.widths=[8,16,32]", *train[1:]) == 0
    save("uploads/clean.png", digits[0][1])
    save("uploads/noisy.png", (digits[0][1] + 0.3 * torch.randn(28, 28).sign()).clamp(0, 1))
    assert advsieve(*scan[:4]) == 2 and advsieve(*scan, "--output", "v.csv") == 1
    assert [row["flagged"] for row in rows_of("v.csv")] == ["0", "1"]
    assert advsieve("purify", *scan[1:], "--output", "clean") == 0
    blurred = __import__("blur").Blur()(package.read_image("uploads/noisy.png")[None])[0]
    assert torch.allclose(package.read_image("clean/noisy.png"), blurred, atol=0.51 / 255)

    assert advsieve(judge[0], *QUIET, *SHORT, "limit=30", "output_dir=judged", *judge[1:]) == 0
    metrics, _ = read(Path("judged"))
    assert metrics["setup"]["detector"] == "Roughness" and metrics["attacks"]["pgd"]["detection_rate"] > 0.9
    assert (
        metrics["setup"]["threshold"]
        == Guard.load(
            "run/guard", detector=__import__("roughness").Roughness, purifier=__import__("blur").Blur
        ).threshold
    )
    assert metrics["attacks"]["invert"]["settings"]["share"] == 1 and metrics["attacks"]["adaptive"]["ran"]
    assert metrics["attacks"]["pgd"]["purified_accuracy"] > 0.3

    others = ["fused", "shuffle", "nss", "squeezing", "lid", "magnet", "fourier", "fourier_chroma"]
    small = [
        each.replace("=leaderboard", "=leaderboard_small") if each.startswith("exp") else each
        for each in rank[1:]
    ]
    assert (
        advsieve(
            rank[0],
            *QUIET,
            "dataset.defence=50",
            "output_dir=ranked",
            *(f"~leaderboard.detectors.{each}" for each in others),
            *small,
        )
        == 0
    )
    found = tables(Path("ranked"))
    assert found["by_attack"]["roughness"]["pgd"] > 0.9 and "invert" in found["purifiers"]["blur"]


def test_another_detector_for_a_saved_guard_by_the_older_name_key(plugins, trained):
    Path("conf/detector/roughness.yaml").write_text("name: roughness:Roughness\npower: 0.4\n")
    arguments = f"guard={trained}/trained/guard", "limit=30", "detector=roughness", "output_dir=out"
    assert advsieve("evaluate", *QUIET, *SHORT, *arguments, "--config-dir", "conf") == 0
    metrics, _ = read(Path("out"))
    assert (
        metrics["setup"]["detector_options"] == {"power": 0.4}
        and metrics["attacks"]["pgd"]["detection_rate"] > 0.9
    )


class Shrink(Purifier):
    """Towards the mean clean image."""

    def __init__(self, share=0.1, in_buffer=True):
        super().__init__()
        self.share = share
        if in_buffer:
            self.register_buffer("mean", torch.zeros(0))

    def fit(self, clean, attacked):
        self.mean = (clean / 255).mean(0)

    def forward(self, images):
        return images.lerp(self.mean, self.share)


def test_parts_in_python_come_back_the_same_or_are_refused(plugins, digit_net, digits, monkeypatch):
    def fitted(purifier):
        return Guard.fit(
            digit_net,
            digits[0][:28],
            digits[1][:28],
            0.3,
            0.1,
            detector=roughness(0.7),
            purifier=purifier,
            progress=False,
        )

    roughness, images = __import__("roughness").Roughness, torch.rand(3, 1, 28, 28)
    (guard := fitted(Shrink(0.5))).save("guard")
    loaded = Guard.load("guard", detector=roughness, purifier=Shrink)
    assert torch.equal(loaded(images).score, guard(images).score) and torch.equal(
        loaded.purify(images), guard.purify(images)
    )
    with pytest.raises(InputError, match="purifier of your own"):
        Guard.load("guard", detector=roughness)
    with pytest.raises(InputError, match="other verdicts once it is loaded"):
        fitted(Shrink(in_buffer=False)).save("other")
    monkeypatch.setattr(Shrink, "forward", lambda self, images: images)
    with pytest.raises(InputError, match="this purifier gives other"):
        Guard.load("guard", detector=roughness, purifier=Shrink)
    suite = {"invert": __import__("invert").Invert(Budget("linf", 1.0))}
    assert (
        package.evaluate(guard, digits[0][:50], digits[1][:50], suite, progress=False).metrics["attacks"][
            "invert"
        ]["n"]
        == 22
    )


def test_a_part_may_be_annotated_with_names_that_only_a_type_checker_knows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "typed_part.py").write_text(
        "import advsieve\n"
        "class Typed(advsieve.Detector):\n"
        "    def __init__(self, scale: Unknown = 1): super().__init__()\n"
        "    def score(self, images): return images.mean((1, 2, 3))\n"
    )
    made = build.part({"_target_": "typed_part.Typed", "scale": 3}, Detector, nn.Identity())
    assert made.config == type(made)(3).config == {"scale": 3}
