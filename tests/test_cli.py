import inspect
import re
import subprocess
import sys

import hydra
import numpy as np
import pytest
import torch
from commands import QUIET, ROOT, SMALL, evaluate, read
from omegaconf import OmegaConf
from torch import nn

from advsieve import Detector, Guard, Purifier
from advsieve.adaptive.plan import Adaptive
from advsieve.attacks.pgd import Pgd
from advsieve.cli import build
from advsieve.cli.main import launch
from advsieve.cli.settings import parse
from advsieve.loops.store import fingerprint
from advsieve.nets.checkpoints import load_weights
from advsieve.training.modules import Learner


def test_evaluating_the_latest_guard(project, tmp_path, capsys):
    folder = tmp_path / "it's a,b [é] <b>"
    metrics, rows = evaluate(folder, "dataset=mnist5k", "limit=60")
    assert metrics["clean"]["n"] == 60 and metrics["clean"]["accuracy"] > 0.85
    assert (
        metrics["attacks"]["pgd"]["success_rate"] > 0.95
        and metrics["attacks"]["pgd"]["detection_rate"] > 0.95
    )
    assert len(rows) == 60 * 7 and all(row["image"][0].isalpha() for row in rows)
    pgd = [row for row in rows if row["attack"] == "pgd"]
    assert metrics["attacks"]["pgd"]["defended_accuracy"] == np.mean(
        [row["label"] == row["true_label"] for row in pgd]
    )
    threshold = Guard.load(project / "trained/guard").threshold
    assert all((float(row["score"]) > threshold) == (row["flagged"] == "1") for row in rows)

    page, printed = (folder / "report.html").read_text(), capsys.readouterr().out
    assert "best per image" in page and "<b>" not in page and 'src="http' not in page
    assert f"{metrics['attacks']['pgd']['defended_accuracy']:.1%}" in printed
    assert str(folder / "report.html") in printed


def test_a_rerun_reuses_the_stages_and_a_changed_setting_does_not(project, tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("computed again")

    monkeypatch.setattr(Learner, "training_step", refuse)
    for step in (
        "loops.sets.run_attack",
        "purifiers.adaptive_bm3d.fitting.ssim",
        "pipeline.recovery.to_uint8",
    ):
        monkeypatch.setattr(f"advsieve.{step}", refuse)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    launch("train", [*QUIET, *SMALL, f"output_dir={tmp_path}"])
    assert fingerprint(Guard.load(tmp_path / "guard")) == fingerprint(Guard.load(project / "trained/guard"))
    for change in ("seed=1", "eps=70/255", "purifier.grid=[0,0.5]", "regressor.training.rate=0.02"):
        with pytest.raises(RuntimeError, match="computed again"):
            launch("train", [*QUIET, *SMALL, change, f"output_dir={tmp_path}", "overwrite=true"])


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


def test_other_detectors_rates_and_budgets(project, tmp_path, capsys):
    guard = [f"guard={project / 'trained/guard'}", "limit=100"]
    metrics, _ = evaluate(
        tmp_path,
        *guard,
        "false_alarm=0.5",
        "eps=0",
        "suite.attacks.patch.eps=0",
        "suite.attacks.upload.upload.format=PNG",
        "suite.attacks.upload.upload.scale=1",
    )
    assert metrics["setup"]["dataset"] == "mnist5k" and 0.3 < metrics["clean"]["false_alarm_rate"] < 0.7
    assert all(
        each["success_rate"] == 0 and each["detection_rate"] is None for each in metrics["attacks"].values()
    )

    shuffle = [*guard, "limit=10", "detector=shuffle", "detector.shuffles=10"]
    metrics, rows = evaluate(tmp_path, *shuffle)
    assert metrics["setup"]["threshold"] == 0.45 and evaluate(tmp_path, *shuffle)[1] == rows
    with pytest.raises(SystemExit):
        evaluate(tmp_path, *shuffle, "false_alarm=0.02")
    lowest = re.search(r"flag nothing.* Use (false_alarm=\S+) or more", capsys.readouterr().err)[1]
    assert evaluate(tmp_path, *shuffle, lowest)[0]["setup"]["threshold"] == pytest.approx(0.9)
    metrics, _ = evaluate(tmp_path, *guard, "detector=nss", "detector.kernel=rbf", "attack.steps=5")
    assert "Table 5" in (tmp_path / "report.html").read_text()
    assert metrics["attacks"]["pgd"]["auroc"] > 0.99


def test_the_default_is_resnet50_on_the_photos(tmp_path):
    metrics, rows = evaluate(tmp_path, "detector=shuffle", "detector.shuffles=4", "limit=1")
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
        ("train dataset=folder", "classifier.name"),
        ("train dataset=folder classifier.name=nowhere:net", "Cannot import nowhere:net"),
        ("train detector.parts=[eyes]", "Choose parts from"),
        ("train detector.lessons=2.5", "Cannot use lessons=2.5"),
        ("train experiment=smoke recovery=none", "without a value"),
        ("train +attack.stepz=3", "no setting 'stepz'"),
        ("evaluate suite.attacks.pgd.steps=0", "steps ≥ 1"),
        ("evaluate experiment=hardened", "do not go together"),
        ("train experiment=hardened classifier=folder", "Nothing would be hardened"),
        ("train experiment=mixed give_up=7", "such as 0.07"),
        ("train attack=pgd_l2 detector=margin", "attack=pgd_l2 would have no effect"),
        ("train eps_l2=3", "eps_l2=3 would have no effect"),
        ("train purifier=none recovery.images=5", "this guard has no purifier"),
        ("evaluate +suite.attacks.adaptive.effort.stepz=3", "no setting 'effort.stepz'"),
        ("evaluate experiment=leaderboard +leaderboard.audit=3", "no setting 'leaderboard.audit'"),
        ("train dataset.resize=crop", "such as 256, or stretch"),
        ("train eps=0.003", "less than one grey level"),
        ("train experiment=nss_paper suite=adaptive", "does not run the audit"),
        ("train dataset=folder classifier.name=hf-hub:someone/net", "not one of timm's own"),
        ("evaluate experiment=shuffle_paper detector=nss", "its own networks"),
        ("train +trainer.max_epoch=3", "Did you mean max_epochs?"),
        ("train +trainer.strategy=ddp_spawn", "cannot hand its results back"),
        ("train +callbacks.a._target_=nowhere.Callback", "Cannot import nowhere.Callback"),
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
    group, name = path.parent.name, path.stem
    evaluating = group == "suite" or name.startswith(("photos", "shuffle_paper", "leaderboard"))
    given = ["dataset=folder"] if group == "classifier" and name in ("folder", "imagenet") else []
    with hydra.initialize_config_module("advsieve.conf"):
        config = hydra.compose("evaluate" if evaluating else "train", [*given, f"{group}={name}"])
    settings = parse("evaluate" if evaluating else "train", OmegaConf.to_container(config, resolve=True))
    assert settings.linf == (76 / 255 if "mnist" in settings.dataset.name else 8 / 255)
    for wanted, base in ((settings.detector, Detector), (settings.purifier, Purifier)):
        assert wanted is None or isinstance(build.part(wanted, base, nn.Identity()), base)
    attacks = (
        {name: build.attack(settings, settings.attack)} if group == "attack" else build.attacks(settings)
    )
    for key, attack in attacks.items():
        assert isinstance(attack, Adaptive) == key.startswith(("adaptive", "queries", "own_guard"))
        assert getattr(attack, "targeted", False) == ("targeted" in key)
        if key.startswith(("pgd", "fgsm", "adaptive")):
            assert attack.budget.norm == ("l2" if "l2" in key else "l1" if "l1" in key else "linf")
        if isinstance(attack, Pgd):
            assert (attack.steps == 1) == ("fgsm" in key)


def test_the_adaptive_suite(project, tmp_path, capsys):
    effort = [
        f"suite.attacks.adaptive.effort.{each}" for each in ("study=3", "steps=30", "rivals=2", "queries=20")
    ]
    launch(
        "evaluate",
        [
            *QUIET,
            "dataset=mnist5k",
            "suite=adaptive",
            "limit=10",
            "detector=nss",
            "attack.steps=5",
            *effort,
            f"output_dir={tmp_path}",
        ],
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


def test_broken_yaml_of_your_own_is_named(tmp_path, capsys):
    (tmp_path / "é, x/detector").mkdir(parents=True)
    (tmp_path / "é, x/detector/mine.yaml").write_text("name: shuffle\n\tshuffles: 3\n")
    with pytest.raises(SystemExit):
        launch("evaluate", ["detector=mine", "--config-dir", str(tmp_path / "é, x")])
    assert re.fullmatch('error: Mend this YAML: .*mine.yaml", line 2.*\n', capsys.readouterr().err)


def test_detector_options_are_read_as_typed():
    typed = {
        "name": "shuffle",
        "turn": "off",
        "screened": "No",
        "shuffles": "10",
        "ratio": "3/5",
        "fixed": "paper",
    }
    assert build.part_factory(typed, Detector).keywords == {
        "turn": False,
        "screened": False,
        "shuffles": 10,
        "ratio": 0.6,
        "fixed": "paper",
    }


def test_the_default_settings_are_those_of_python():
    with hydra.initialize_config_module("advsieve.conf"):
        config = hydra.compose("train", ["dataset=folder"])
    settings = parse("train", OmegaConf.to_container(config, resolve=True))
    assert (
        build.chosen_attack(settings) is None
        and settings.linf == inspect.signature(Guard.fit).parameters["eps"].default
    )
    for made in (
        build.part_factory(settings.detector, Detector),
        build.part_factory(settings.purifier, Purifier),
    ):
        defaults = {
            name: inspect.signature(made.func.__init__).parameters[name].default for name in made.keywords
        }
        assert fingerprint(made.keywords) == fingerprint(defaults)


@pytest.mark.parametrize(
    "mistake", ["datset=mnist", "eps=8", "+trainer.max_epoch=3", "+classifier.training.lr=3"]
)
def test_mistyped_settings_are_refused_before_torch_is_loaded(mistake, tmp_path):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
    code += "from advsieve.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "train", mistake], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert "hydra" in done.stdout.split() and "torch" not in done.stdout.split()


def test_chunks_change_nothing(project, tmp_path, monkeypatch):
    monkeypatch.setattr("advsieve.loops.shards._SHARD_PIXELS", {"cpu": 28 * 28 * 10})
    arguments = "dataset=mnist5k", "limit=25", "detector=margin"
    whole = evaluate(tmp_path, *arguments)
    monkeypatch.setattr("advsieve.pipeline.judge._SHARDS_AT_ONCE", 2)
    metrics, rows = evaluate(tmp_path, *arguments)
    # The adaptive attack comes last. It probes the guard afresh in each chunk, so its images may differ.
    assert len(rows) == 175 and rows[:150] == whole[1][:150]
    assert (
        metrics["attacks"]["pgd"] == whole[0]["attacks"]["pgd"]
        and sum(metrics["attacks"]["adaptive"]["found_by"].values()) > 20
    )


def test_an_experiment_whose_header_is_not_first_is_refused_with_the_mend(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("---\n# @package _global_\neps: 4/255\n")
    with pytest.raises(SystemExit):
        launch("train", ["--config-dir", str(tmp_path), "experiment=mine", f"output_dir={tmp_path / 'out'}"])
    assert "its very first line" in capsys.readouterr().err
