import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from torch import nn

from advsieve import Guard
from advsieve.cli.main import launch
from advsieve.cli.settings import EvaluateSettings, TrainSettings
from advsieve.loops.training import Learner
from advsieve.stages.classifier import load_weights
from advsieve.store import fingerprint

ROOT = Path(__file__).parents[1]
QUIET = ["logger=csv", "trainer.progress=false", "trainer.accelerator=cpu"]
SMALL = [
    "experiment=smoke",
    "classifier.widths=[8,16,32]",
    "classifier.training.epochs=4",
    "dataset.defence=100",
]
SHORT = [
    "suite.attacks.pgd.steps=5",
    "suite.attacks.pgd_l2_targeted.steps=5",
    "suite.attacks.adaptive.effort.steps=5",
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A working directory in which a small guard has been trained."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        launch("train", [*QUIET, *SMALL, "output_dir=trained"])
        yield folder


def evaluate(folder, *arguments):
    launch("evaluate", [*QUIET, *SHORT, f"output_dir={folder}", *arguments])
    return read(folder)


def read(folder):
    with (folder / "images.csv").open() as file:
        return json.loads((folder / "metrics.json").read_text()), list(csv.DictReader(file))


def command(script, *arguments):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [sys.executable, ROOT / script, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_evaluating_the_latest_guard(project, tmp_path, capsys):
    folder = tmp_path / "it's a,b [é] <b>"
    metrics, rows = evaluate(folder, "dataset=mnist5k", "limit=60")
    assert metrics["clean"]["n"] == 60 and metrics["clean"]["accuracy"] > 0.85
    assert (
        metrics["attacks"]["pgd"]["success_rate"] > 0.95
        and metrics["attacks"]["pgd"]["detection_rate"] > 0.95
    )
    assert len(rows) == 60 * 5 and all(row["image"][0].isalpha() for row in rows)
    pgd = [row for row in rows if row["attack"] == "pgd"]
    assert metrics["attacks"]["pgd"]["defended_accuracy"] == np.mean(
        [row["label"] == row["true_label"] for row in pgd]
    )
    threshold = Guard.load(project / "trained/guard").threshold
    assert all((float(row["score"]) > threshold) == (row["flagged"] == "1") for row in rows)

    page, printed = (folder / "report.html").read_text(), capsys.readouterr().out
    assert "best per image" in page and "<b>" not in page and 'src="http' not in page
    assert f"{metrics['attacks']['pgd']['defended_accuracy']:.1%}" in printed and "Table 5" in printed
    assert str(folder / "report.html") in printed


def test_a_rerun_reuses_the_stages_and_a_changed_setting_does_not(project, tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("computed again")

    monkeypatch.setattr(Learner, "training_step", refuse)
    for step in ("attack.run_attack", "labels.search", "recovery.to_uint8"):
        monkeypatch.setattr(f"advsieve.stages.{step}", refuse)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    launch("train", [*QUIET, *SMALL, f"output_dir={tmp_path}"])
    assert fingerprint(Guard.load(tmp_path / "guard")) == fingerprint(Guard.load(project / "trained/guard"))
    for change in ("seed=1", "eps=70/255", "purifier.grid=[0,0.5]", "regressor.training.rate=0.02"):
        with pytest.raises(RuntimeError, match="computed again"):
            launch("train", [*QUIET, *SMALL, change, f"output_dir={tmp_path}"])


def test_given_weights_and_the_papers_recipe(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = next((project / "trained/guard").glob("*.safetensors"))
    arguments = [
        f"classifier.weights={weights}",
        "classifier.widths=[8,16,32]",
        "recovery=none",
        "purifier.pairs=20",
        "detector=shuffle",
    ]
    launch("train", [*QUIET, *arguments, "regressor.training.epochs=1"])
    guard = Guard.load(next(tmp_path.glob("outputs/train/mnist5k/*/guard")))
    assert fingerprint(guard.classifier) == fingerprint(Guard.load(project / "trained/guard").classifier)
    assert guard.recovery is None and guard.threshold == 0.505


def test_other_detectors_rates_and_budgets(project, tmp_path):
    guard = [f"guard={project / 'trained/guard'}", "limit=100"]
    metrics, _ = evaluate(tmp_path, *guard, "false_alarm=0.5", "eps=0")
    assert metrics["setup"]["dataset"] == "mnist5k" and 0.3 < metrics["clean"]["false_alarm_rate"] < 0.7
    assert all(
        each["success_rate"] == 0 and each["detection_rate"] is None for each in metrics["attacks"].values()
    )

    shuffle = [*guard, "limit=10", "detector=shuffle", "detector.shuffles=10"]
    metrics, rows = evaluate(tmp_path, *shuffle)
    assert metrics["setup"]["threshold"] == 0.45 and evaluate(tmp_path, *shuffle)[1] == rows
    assert evaluate(tmp_path, *shuffle, "false_alarm=0.02")[0]["setup"]["threshold"] == 1
    metrics, _ = evaluate(tmp_path, *guard, "detector=nss", "detector.kernel=rbf", "attack.steps=5")
    assert metrics["attacks"]["pgd"]["auroc"] > 0.99


def test_two_processes_give_the_rows_of_one(project, tmp_path):
    # Two shards and a bit, so that Lightning repeats one to even the processes out.
    arguments = ["dataset=mnist5k", "limit=670", "seed=3"]
    command("evaluate.py", *QUIET, *SHORT, *arguments, "trainer.devices=2", f"output_dir={tmp_path / 'two'}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path))
        _, one = evaluate(tmp_path / "one", *arguments, f"guard={project / 'trained/guard'}")
    _, two = read(tmp_path / "two")
    assert [(row["image"], row["attack"]) for row in one] == [(row["image"], row["attack"]) for row in two]
    assert (
        np.mean([abs(float(a["score"]) - float(b["score"])) < 1e-3 for a, b in zip(one, two, strict=True)])
        > 0.99
    )


def test_training_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("train.py", *QUIET, *SMALL, "trainer.devices=2").count("Guard:") == 1
    (record,) = tmp_path.glob("outputs/train/mnist5k/*/training.json")
    assert json.loads(record.read_text())["accuracy"]["value"] > 0.85


def test_sweeps_log_separate_offline_wandb_runs(project, tmp_path):
    command(
        "evaluate.py",
        "--multirun",
        "seed=1,2",
        "dataset=mnist5k",
        "limit=8",
        *SHORT,
        f"output_dir={tmp_path}",
    )
    runs = [next((tmp_path / job).glob("wandb/offline-run-*/*.wandb")) for job in "01"]
    assert runs[0].name != runs[1].name
    summary = subprocess.run(
        [sys.executable, "-m", "wandb", "leet", "summary", runs[0]],
        capture_output=True,
        text=True,
        env=os.environ | {"WANDB_ERROR_REPORTING": "false"},
    )
    assert "pgd/detection_rate" in summary.stdout
    assert "pgd/detection_rate" in (tmp_path / "0/history.csv").read_text()
    pictures = list(runs[0].parent.glob("files/media/images/**/*.png"))
    assert len(pictures) == 6 and all(np.asarray(Image.open(path)).std() > 10 for path in pictures)
    table = next(runs[0].parent.glob("files/media/table/tables/images_*.json"))
    assert len(json.loads(table.read_text())["data"]) == 40


def test_the_default_is_resnet50_on_the_photos(tmp_path):
    metrics, rows = evaluate(tmp_path, "detector=shuffle", "detector.shuffles=4", "limit=2")
    assert metrics["setup"]["guard"]["classifier"] == "resnet50.tv_in1k"
    assert 281 <= int(rows[0]["label"]) <= 285  # the first photo is of a cat
    assert metrics["clean"]["accuracy"] == metrics["attacks"]["pgd"]["success_rate"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train datset=mnist", "Did you mean dataset?"),
        ("train classifier.training.epoch=3", "classifier.training.epochs"),
        ("train +epochs=3", "no setting 'epochs'"),
        ("train +regressor.training.lr=3", "no setting 'regressor.training.lr'"),
        ("train dataset=cifar", "Choose from: cifar10"),
        ("train dataset = mnist", "no spaces"),
        ("train dataset=photos", "evaluate.py dataset=photos"),
        ("train eps=8", "eps=8/255"),
        ("train eps=-1/255", "between 0 and 1"),
        ("train eps=nan", "number or a fraction"),
        ("train eps=0,03", "--multirun"),
        ("train false_alarm=2", "use 0.02"),
        ("train false_alarm=0.0001", "at least 9999"),
        ("train dataset=mnist data_dir=nowhere", "does not exist"),
        ("train classifier.weights=missing.pt", "missing.pt"),
        ("train trainer.accelerator=cpu trainer.devices=0", "trainer.devices"),
        ("evaluate dataset=cifar10", "python train.py dataset=cifar10"),
        ("evaluate guard=nowhere", "python train.py"),
        ("evaluate limit=0", "greater than 0"),
        ("evaluate detector.shuffles=3", "detector=shuffle"),
    ],
)
def test_mistakes_get_one_short_message(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name, *overrides = arguments.split()
    with pytest.raises(SystemExit) as stopped:
        launch(name, overrides)
    error = capsys.readouterr().err
    assert stopped.value.code == 2 and message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    "path", sorted((ROOT / "conf").glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_config_gives_valid_settings(path):
    evaluating = path.parent.name == "suite" or path.stem in ("photos", "imagenet")
    with hydra.initialize_config_module("advsieve.conf", version_base="1.3"):
        config = hydra.compose("evaluate" if evaluating else "train", [f"{path.parent.name}={path.stem}"])
    settings = (EvaluateSettings if evaluating else TrainSettings).parse(
        OmegaConf.to_container(config, resolve=True)
    )
    assert settings.eps == (76 / 255 if "mnist" in settings.dataset.name else 8 / 255)
    attacks = (
        settings.suite.attacks
        if evaluating
        else {path.stem if path.parent.name == "attack" else "pgd": settings.attack}
    )
    for name, attack in attacks.items():
        assert (attack.knows == "guard") == name.startswith("adaptive")
        if attack.knows == "guard":
            assert (attack.norm == "l2") == ("l2" in name)
            continue
        assert (attack.norm == "l2", attack.targeted, attack.steps == 1) == (
            "l2" in name,
            "targeted" in name,
            "fgsm" in name,
        )


def test_the_adaptive_suite(project, tmp_path, capsys):
    effort = [
        f"suite.attacks.adaptive.effort.{each}" for each in ("study=3", "steps=30", "rivals=2", "queries=20")
    ]
    launch(
        "evaluate",
        [*QUIET, "dataset=mnist5k", "suite=adaptive", "limit=10", *effort, f"output_dir={tmp_path}"],
    )
    attacks, page = read(tmp_path)[0]["attacks"], (tmp_path / "report.html").read_text()
    assert (
        attacks["pgd"]["undetected_error_rate"] == 0 and attacks["adaptive"]["undetected_error_rate"] >= 0.9
    )
    assert attacks["adaptive_l2"]["settings"]["effort"]["steps"] == 30
    assert "binarization test" in page and "adaptive error by eps" in page
    assert "knows the guard gets wrong labels past it" in capsys.readouterr().out


@pytest.mark.parametrize("prefix", ["", "network."])
def test_weights_of_a_network_with_a_layer_called_classifier(tmp_path, prefix):
    source, target = (nn.ModuleDict({"stem": nn.Linear(2, 2), "classifier": nn.Linear(2, 2)}) for _ in "ab")
    torch.save({"state_dict": source.state_dict(prefix=prefix)}, tmp_path / "weights.ckpt")
    load_weights(target, tmp_path / "weights.ckpt")
    assert fingerprint(target) == fingerprint(source)
