"""Scores that are not numbers, weak audits, wrong labels, stale results and lost runs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import QUIET, ROOT, SHORT, SMALL, advsieve, evaluate, read, rows_of, save
from torch import nn

from advsieve import Detector, Guard, InputError, NssDetector, ShuffleDetect, audit
from advsieve.art import as_classifier
from advsieve.attacks.base import run_attack
from advsieve.detectors.margin import MarginDetector
from advsieve.guard.calibration import check_can_flag
from advsieve.images import to_pillow
from advsieve.loops.runtime import Runtime
from advsieve.loops.sets import FitData
from advsieve.loops.store import Store
from advsieve.pipeline.fit import fit_part

CHEAP = {"detector": "margin", "repair": False, "progress": False}
MODEL = """
import torch
from torchvision.transforms import Normalize
from advsieve.nets.convnet import ConvNet
import {settings} as settings

class Order(torch.nn.Module):
    def forward(self, logits):
        return torch.nn.functional.pad(logits, (0, len(settings.ORDER) - 10), value=-50)[:, settings.ORDER]

def build():
    import safetensors.torch
    network = ConvNet(1, 10, (8, 16, 32))
    network.load_state_dict(safetensors.torch.load_file({weights!r}))
    return torch.nn.Sequential(Normalize([settings.MEAN], [1.0]), network, Order())
"""


class Standardising(nn.Module):
    """NaN for a blank image, and otherwise the network's own logits."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        spread = images.std((1, 2, 3), keepdim=True)
        return self.network(images / spread * spread)


@pytest.fixture
def own(digits, tmp_path, monkeypatch):
    """A model of the user's and a folder of digits, with the command that guards the one by the other."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    name = f"model_{abs(hash(tmp_path))}"
    Path(f"{name}_settings.py").write_text("MEAN, ORDER = 0.0, list(range(10))\n")
    weights = str(ROOT / "tests/digit_net.safetensors")
    Path(f"{name}.py").write_text(MODEL.format(settings=f"{name}_settings", weights=weights))
    for at in range(100):
        save(f"in/{digits[1][at]}/{at}.png", digits[0][at])
    common = [*QUIET, "data_dir=in", f"classifier.name={name}:build"]
    train = ["train", *common, "dataset=folder", "detector=margin", "purifier=none", "output_dir=run"]
    return (
        train,
        ["evaluate", *common, *SHORT, "guard=run/guard", "output_dir=run"],
        __import__(name).settings,
    )


def test_a_picture_without_a_score_is_named_in_a_fit_and_flagged_in_a_scan(
    digit_net, digit_guard, digits, tmp_path
):
    network, images = Standardising(digit_net), digits[0][:100].clone()
    images[37] = 0
    with pytest.raises(InputError, match=r"NaN or infinity for images\[37\]"):
        Guard.fit(network, images, digits[1][:100], **CHEAP)
    for detector in (MarginDetector(network), ShuffleDetect(network, 3), digit_guard.detector):
        guard = Guard(network, detector, 1e9, image_shape=(1, 28, 28))
        verdict = guard(images[36:39])
        assert verdict.flagged.tolist() == guard.flag(images[36:39]).tolist() == [False, True, False]
        assert (
            verdict.score.isnan().tolist() == [False, True, False] and guard([to_pillow(images[37])]).flagged
        )
        assert as_classifier(guard, reject=True).predict(images[37:38].numpy()).argmax() == 10
    result = audit(
        network, images[36:38], digits[1][36:38], 1 / 255, attacks=("pgd",), study=0, progress=False
    )
    assert result.verdict.undetected_errors(digits[1][36:38]).tolist() == [False, True]


@pytest.mark.parametrize("threshold", ["NaN", "Infinity"])
def test_no_guard_loads_with_a_threshold_that_is_not_a_number(digit_net, tmp_path, threshold):
    Guard(digit_net, MarginDetector(digit_net), -123.0).save(tmp_path)
    (path := tmp_path / "guard.json").write_text(path.read_text().replace("-123.0", threshold))
    with pytest.raises(InputError, match="would flag nothing"):
        Guard.load(tmp_path)


def test_a_threshold_that_flags_nothing_is_refused_with_the_lowest_rate(digit_net, digits):
    class Saturating(Detector):
        def score(self, images):
            return (images.float().std((1, 2, 3)) > 0).float()

    scores, bounded = torch.tensor([0.5] * 90 + [1.0] * 9), ShuffleDetect(digit_net, 5)
    with pytest.raises(InputError, match=r"false_alarm=0\.1 or more"):
        check_can_flag(bounded, None, scores, 0.099)
    check_can_flag(bounded, None, scores, 0.1)
    images, labels = (column[:140] for column in digits)
    for detector, message in [(bounded, "or more"), (Saturating(), "No rate works")]:
        with pytest.raises(InputError, match=message):
            Guard(digit_net, detector, 0.5).calibrate(images)
        with pytest.raises(InputError, match=f"flag nothing.*{message}"):
            Guard.fit(digit_net, images, labels, false_alarm=0.02, **CHEAP | {"detector": detector})


def test_one_seed_gives_one_threshold_and_the_permutations_stay_secret(digit_net, digits):
    options = CHEAP | {"detector": "shuffle", "false_alarm": 0.7}
    first, second = (Guard.fit(digit_net, digits[0][:24], digits[1][:24], **options) for _ in "ab")
    assert first.threshold == second.threshold
    assert not torch.equal(first(digits[0][:9]).score, second(digits[0][:9]).score)


@pytest.mark.parametrize(
    ("options", "cause", "ran"),
    [
        ({"attacks": ("bpda", "exact")}, "bpda, exact do not", "bpda on"),
        ({"attacks": ("noise",)}, "noise do not", "noise on"),
        ({"eps": 0.003}, "no pixel can move", "no attack"),
        ({"eps": 0.005, "norm": "l2", "attacks": ("pgd",)}, "round away", "pgd on"),
    ],
)
def test_an_audit_whose_attacks_did_not_run_says_so(digit_guard, digits, options, cause, ran):
    result = audit(digit_guard, digits[0][:6], digits[1][:6], steps=3, study=0, progress=False, **options)
    (line,) = (each for each in str(result).splitlines() if each.startswith("FAILED attacks ran"))
    assert cause in line and ran in str(result) and str(result).isascii()


def test_labels_that_the_classifier_contradicts_are_refused(digit_net, digits):
    images, labels = (column[:200] for column in digits)
    for wrong in (labels[torch.randperm(200)], torch.where(labels < 4, labels, 13 - labels)):
        with pytest.raises(InputError, match="agrees with only"):
            Guard.fit(digit_net, images, wrong, **CHEAP)
    is_three = nn.Sequential(digit_net, nn.Linear(10, 1))
    is_three[1].weight.data, is_three[1].bias.data = torch.eye(10)[3:4] - 0.1, torch.tensor([-2.0])
    Guard.fit(is_three, images, labels == 3, **CHEAP)
    with pytest.raises(InputError, match=r"agrees with only [78]"):
        Guard.fit(is_three, images, (labels == 3)[torch.randperm(200)], **CHEAP)


@pytest.mark.parametrize("order", [[*range(12)], sorted(range(12), key=str)])
def test_numbered_folders_take_the_order_that_the_model_agrees_with(own, order):
    train, judge, settings = own
    settings.ORDER = order
    assert advsieve(*train) == 0 and advsieve(*judge) == 0
    assert read(Path("run"))[0]["clean"]["accuracy"] > 0.85
    advsieve(
        "scan",
        "in/7",
        "--guard",
        "run/guard",
        "--classifier",
        train[5].partition("=")[2],
        "--output",
        "v.csv",
    )
    names = [row["class_name"] for row in rows_of("v.csv")]
    assert names.count("7") > 0.7 * len(names)


def test_copies_in_other_files_count_once(own, digits):
    train, judge, _ = own
    for at in range(100):
        picture = to_pillow(digits[0][at])
        picture.save(f"in/{digits[1][at]}/{at}_again.png", compress_level=0)
        picture.convert("RGB").save(f"in/{digits[1][at]}/{at}.bmp")
    assert advsieve(*train) == 0 and advsieve(*judge) == 0
    assert sum(json.loads(Path("run/training.json").read_text())["splits"].values()) == 100
    assert read(Path("run"))[0]["clean"]["n"] == 20


def test_pictures_that_python_fitted_on_are_not_judged(own, digit_net, digits):
    Guard.fit(digit_net, digits[0][:90], digits[1][:90], 0.2, **CHEAP).save("guard")
    metrics, _ = evaluate(Path("judged"), "guard=guard", "dataset=folder", "data_dir=in")
    assert metrics["clean"]["n"] == 10 and metrics["attacks"]["pgd"]["settings"]["eps"] == 0.2
    metrics, rows = evaluate(Path("judged"), "guard=guard", "dataset=mnist5k", "limit=3", "eps=0.003")
    assert [int(row["true_label"]) for row in rows[:3]] == digits[1][90:93].tolist()
    assert "attacks ran" in metrics["attacker"] and "No pixel could move" in metrics["notes"][-1]
    assert read(Path("judged/previous/1"))[0]["clean"]["n"] == 10


def test_an_edited_model_misses_the_cache_and_no_run_is_lost(own, capsys):
    train, judge, settings = own
    assert advsieve(*train) == 0 and advsieve(*judge) == 0
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert advsieve(*train, "seed=1") == 2 and "other settings (seed)" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert advsieve(*train) == 0 and not Path("run/previous").exists()

    settings.MEAN = 0.05
    assert advsieve(*judge) == 2 and "other logits" in capsys.readouterr().err
    assert advsieve(*train) == 0 and not Path("run/report.html").exists()
    for name in ("guard/guard.json", "report.html"):
        assert Path("run/previous/1", name).read_bytes() == before[Path("run", name)]
    thresholds = [
        json.loads(Path(each, "guard/guard.json").read_text())["threshold"]
        for each in ("run", "run/previous/1")
    ]
    # This edit leaves the files, the weights and the attributes as they were.
    settings.ORDER = [1, 0, *range(2, 10)]
    assert (
        advsieve(*train, "dataset.labelled=false", "overwrite=true") == 0
        and advsieve(*judge, "dataset.labelled=false") == 0
    )
    swapped = read(Path("run"))[1][:20]
    assert thresholds[0] != thresholds[1] and {row["label"] for row in swapped if "/0/" in row["image"]} == {
        "1"
    }


def test_a_users_detector_is_fitted_whatever_it_keeps_and_calls_it(digit_net, digits, tmp_path):
    class Mine(Detector):
        learns = True

        def __init__(self):
            super().__init__()
            self.classifier = nn.Linear(1, 1, bias=False)
            nn.init.zeros_(self.classifier.weight)

        def fit(self, clean, attacked):
            self.classifier.weight.data += 1
            self.centre = float(clean.float().mean())

        def score(self, images):
            return self.classifier(images.mean((1, 2, 3))[:, None])[:, 0] - self.centre

    runtime, pairs, scores = (
        Runtime("cpu", progress=False, store=Store(tmp_path)),
        [each[:8] for each in digits],
        [],
    )
    for detector in (Mine(), Mine()):
        fit_part(detector, FitData(runtime, digit_net, pairs, 0.1))
        scores.append(detector.score(pairs[0]))
    assert torch.equal(*scores)


def test_an_l2_attack_is_learnt_and_its_size_is_not_taken_for_l_infinity(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    budgets = []
    monkeypatch.setattr(
        "advsieve.loops.sets.run_attack",
        lambda attack, *rest: budgets.append(attack.budget) or run_attack(attack, *rest),
    )
    assert (
        advsieve("train", *QUIET, *SMALL, "attack=pgd_l2", "eps_l2=0.9", "purifier=none", "output_dir=run")
        == 0
    )
    assert (guard := Guard.load("run/guard")).about["eps"] == 76 / 255 and guard.purifier is None
    assert ("l2", 0.9) in [(each.norm, each.eps) for each in budgets]
    assert {round(each.eps * 255) for each in budgets if each.norm == "linf"} <= {10, 19, 38, 76}


@pytest.mark.parametrize(
    "setting", ["attack=cw", "classifier.mean=[0.5]", "dataset.calibration=5000", "+classifier.depth=3"]
)
def test_evaluate_refuses_what_it_would_ignore(project, tmp_path, capsys, setting):
    assert advsieve("evaluate", *QUIET, "guard=trained/guard", setting, f"output_dir={tmp_path}") == 2
    assert "would have no effect" in capsys.readouterr().err


def run(*arguments, **variables):
    code = "from advsieve.cli.main import main; main()"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("XDG")} | variables
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment, capture_output=True
    )


def test_an_offline_run_names_no_host_and_leaves_the_home_folder_alone(project, tmp_path):
    (home := tmp_path / "home").mkdir()
    arguments = "evaluate", *QUIET, *SHORT, "guard=trained/guard", "limit=4", "logger=wandb"
    done = run(*arguments, f"output_dir={tmp_path / 'out'}", HOME=str(home))
    assert done.returncode == 0, done.stderr
    assert not [path for path in home.rglob("*") if "wandb" in str(path.relative_to(home)) and path.is_file()]
    (record,) = tmp_path.glob("out/wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", record]
    records = subprocess.check_output(command, text=True, env=os.environ | {"WANDB_ERROR_REPORTING": "false"})
    assert "detection_rate" in records and f'"{socket.gethostname()}"' not in records


def test_results_are_written_before_anything_is_logged(project, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the logger is down")

    for method in ("metrics", "table", "pictures"):
        monkeypatch.setattr(f"advsieve.report.logs.Logs.{method}", fail)
    with pytest.raises(SystemExit):
        evaluate(tmp_path, "guard=trained/guard", "limit=4")
    assert read(tmp_path)[0]["clean"]["n"] == 4 and (tmp_path / "report.html").exists()


def test_a_host_with_nowhere_to_write_and_no_utf_8(digit_net, digits, tmp_path):
    images, labels = (column[:80] for column in digits)
    Guard.fit(digit_net, images, labels, 0.3, **CHEAP | {"detector": NssDetector()}).save(tmp_path / "guard")
    # No folder can be made under a file, even by root. The locator keeps Numba from the install's folder.
    (home := tmp_path / "file").touch()
    locked = {
        "HOME": str(home),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator",
        "PYTHONIOENCODING": "ascii",
    }
    arguments = "evaluate", *QUIET, *SHORT, f"guard={tmp_path / 'guard'}", "dataset=mnist5k", "limit=4"
    done = run(*arguments, "logger=wandb", f"output_dir={tmp_path / 'out'}", **locked)
    assert done.returncode == 0 and b"XDG_CACHE_HOME" in done.stderr, done.stderr
    assert read(tmp_path / "out")[0]["attacks"]["pgd"]["detection_rate"] == 1 and b"L\\u221e" in done.stdout
