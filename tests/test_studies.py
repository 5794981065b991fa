import csv

import pytest
import torch
from commands import QUIET, tables

from advsieve import Guard
from advsieve.cli.main import launch
from advsieve.data.source import Source
from advsieve.experiments.shuffle_paper.run import CLASS_PAIRS, NETWORKS, ancestors
from advsieve.nets.pretrained import TimmNet, TorchvisionNet


def test_the_shuffle_paper(tmp_path):
    launch("evaluate", [*QUIET, "experiment=shuffle_paper_small", f"output_dir={tmp_path}"])
    found = tables(tmp_path)
    with (tmp_path / "votes.csv").open() as file:
        votes = [row["votes"].count("y") for row in csv.DictReader(file) if row["attack"] == "deepfool"]
    assert found["success"]["deepfool"] == {"images": "deepfool", "resnet50": 1, "paper": 0.92}
    assert (found["resnet50_flagged"]["deepfool"]["R = 0.51"]) == 0.5 * sum(count >= 3 for count in votes)
    # It fails, so the 35% rule keeps it out of the other tables.
    assert (
        found["success"]["pgd_l1_targeted"]["resnet50"] == 0
        and "pgd_l1_targeted" not in found["resnet50_flagged"]
    )


# In millions, from torchvision's table of its weights.
SIZES = [138.4, 143.7, 25.6, 44.5, 60.2, 8.0, 14.1, 20.0, 3.5, 4.4]


@pytest.mark.parametrize(("name", "size"), [*zip(NETWORKS, SIZES, strict=True)])
def test_the_papers_networks_build(name, size):
    with torch.device("meta"):
        network = (TimmNet if NETWORKS[name].startswith("timm") else TorchvisionNet)(NETWORKS[name])
    assert round(sum(each.numel() for each in network.parameters()) / 1e6, 1) == size


def test_ancestors_come_evenly_from_the_ten_classes():
    source = Source.numbered("val", [*range(1000), *range(1000)], None)
    assert ancestors(source).labels.tolist() == [*CLASS_PAIRS] * 2


def test_the_nss_paper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch("evaluate", [*QUIET, "experiment=nss_paper_small", "output_dir=out"])
    found, guard = tables(tmp_path / "out"), Guard.load("out/guard")
    assert (
        guard.recovery is None
        and guard.purifier.max_lambda == 1
        and guard.detector.config == {"kernel": "sigmoid"}
    )
    assert (
        set(found["black"]) >= {"Madry", "thermometer", "ME-Net"}
        and found["black"]["Madry, paper"]["fgsm_eps"] == 0.968
    )
    assert (found["black"]["none"]["pgd_40"]) > (found["grey"]["none"]["pgd_40"]) == 0
    assert (
        (found["detection"]["pgd_40"]["ours"]) == 1
        and (found["sweep"]["nss + bm3d, 7 steps"]["128/255"]) < 0.2
    )


def test_the_leaderboard(project, tmp_path):
    launch(
        "evaluate",
        [
            *QUIET,
            "experiment=leaderboard_small",
            "dataset=mnist5k",
            "dataset.calibration=100",
            f"output_dir={tmp_path}",
        ],
    )
    found = tables(tmp_path)
    assert len(found["leaderboard"]) == 8 and next(iter(found["leaderboard"])) != "shuffle"
    assert all((found["by_attack"][name]["pgd"]) > 0.9 for name in ("fused", "nss", "fourier"))
    # PGD is what it learns from anyway.
    assert found["matched"]["fourier, flagged"]["pgd"] == found["by_attack"]["fourier"]["pgd"]
    assert (found["matched"]["fourier, AUROC"]["fgsm"]) > 0.95


def test_the_hardened_experiment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["classifier.widths=[4,8]", "classifier.training.epochs=1", "classifier.hardening.steps=1"]
    launch("train", [*QUIET, "experiment=hardened", *small, "output_dir=out"])
    guard = Guard.load("out/guard")
    assert (type(guard.detector).__name__, guard.purifier, guard.classifier.contrast) == (
        "MarginDetector",
        None,
        20,
    )
