"""One fit and one evaluation, in a Lightning project."""

import csv
import json
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from commands import QUIET, SHORT, advsieve, convnet, read, save
from pytorch_lightning import Trainer

import advsieve as package
from advsieve import Guard
from advsieve.cli.main import launch
from advsieve.loops.runtime import Runtime
from advsieve.training.data import ImageDataModule
from advsieve.training.modules import ClassifierModule
from advsieve.training.recipe import Recipe

PLAIN = [*QUIET, "detector=margin", "purifier=none", "output_dir=run"]
CODE = """
import pathlib, pytorch_lightning, torch

class Linear(torch.nn.Sequential):
    def __init__(self, hidden=16):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(784, hidden), torch.nn.Linear(hidden, 10))

class Note(pytorch_lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        optimiser, scheduler = trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler
        seen = [type(each).__name__ for each in (optimiser, scheduler)]
        seen += trainer.gradient_clip_val, trainer.num_training_batches
        with open("notes.txt", "a") as file:
            print(module.name, *seen, file=file)
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("lightning_things.py").write_text(CODE)


def accuracy():
    return json.loads(Path("run/training.json").read_text())["accuracy"]["value"]


def test_python_evaluates_as_the_command_does(project, digits, tmp_path):
    launch(
        "evaluate",
        [*QUIET, "guard=trained/guard", "suite=repair", "limit=20", f"output_dir={tmp_path / 'command'}"],
    )
    evaluation = package.evaluate(
        Guard.load("trained/guard"), digits[0][:20], digits[1][:20], "repair", progress=False
    )
    evaluation.save(tmp_path / "python")
    (ours, our_rows), (theirs, their_rows) = read(tmp_path / "python"), read(tmp_path / "command")
    assert evaluation.metrics == ours and (tmp_path / "python/report.html").exists()
    assert all(ours[key] == theirs[key] for key in ("clean", "attacks", "worst_case"))
    assert [row["score"] for row in our_rows] == [row["score"] for row in their_rows]


def test_any_trainer_key_callback_model_optimiser_and_scheduler(here):
    settings = [
        "classifier._target_=lightning_things.Linear",
        "+classifier.hidden=32",
        "+classifier.training.optimizer._target_=torch.optim.AdamW",
        "+classifier.training.scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR",
        "classifier.training.rate=0.01",
        "classifier.training.shift=0",
        "trainer.devices=auto",
        "+trainer.gradient_clip_val=0.5",
        "+trainer.limit_train_batches=30",
        "+trainer.max_epochs=2",
        "+callbacks.note._target_=lightning_things.Note",
        "+callbacks.best._target_=pytorch_lightning.callbacks.ModelCheckpoint",
        "+callbacks.best.monitor=classifier/val_accuracy",
    ]
    assert advsieve("train", *PLAIN, *settings) == 0 and accuracy() > 0.8
    assert Path("notes.txt").read_text() == "classifier AdamW CosineAnnealingLR 0.5 30\n" * 2
    (checkpoint,) = Path("run").rglob("*.ckpt")
    assert package.load_classifier("lightning_things:Linear", checkpoint, hidden=32)[1].weight.shape == (
        32,
        784,
    )
    with Path("run/history.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["classifier/train_loss"]]
    assert [float(row["classifier/epoch"]) for row in rows] == [1, 2]


def test_one_trainer_for_each_network_and_one_for_the_rest(digit_net, digits, monkeypatch):
    made, trainer = [], Runtime.trainer
    monkeypatch.setattr(
        Runtime,
        "trainer",
        lambda self, name, *rest, **more: made.append(name) or trainer(self, name, *rest, **more),
    )
    Guard.fit(digit_net, digits[0][:70], digits[1][:70], 0.3, 0.1, detector="nss", progress=False)
    assert made == [None, "regressor", "recovery"]


def test_the_modules_work_in_a_trainer_of_your_own(digits):
    module = ClassifierModule(convnet((8, 16, 32)).train(), Recipe(1, 32, 0.1, one_cycle=True))
    trainer = Trainer(accelerator="cpu", max_epochs=4, logger=False, enable_checkpointing=False)
    trainer.fit(module, ImageDataModule([each[:900] for each in digits], [each[900:] for each in digits], 32))
    assert trainer.callback_metrics["val_accuracy"] > 0.8


def test_a_named_model_is_fine_tuned_on_a_built_in_set_or_taken_as_it_is(here):
    torch.save(timm.create_model("test_resnet").state_dict(), "start.pt")
    named = "classifier.name=test_resnet", "dataset.calibration=100"
    tuning = (
        "classifier=finetune",
        "classifier.weights=start.pt",
        "classifier.training.epochs=2",
        "classifier.training.rate=0.1",
    )
    assert advsieve("train", *PLAIN, *named, *tuning) == 0 and (tuned := accuracy()) > 0.6
    guard = Guard.load("run/guard")
    assert guard.image_shape == (3, 28, 28) and guard.classifier(torch.zeros(1, 3, 28, 28)).shape == (1, 10)
    assert advsieve("evaluate", *QUIET, *SHORT, "guard=run/guard", "limit=10", "output_dir=judged") == 0
    safetensors.torch.save_file(
        {k: t.contiguous() for k, t in guard.classifier.net.state_dict().items()}, "tuned.safetensors"
    )
    assert advsieve("train", *PLAIN, *named, "classifier.weights=tuned.safetensors", "overwrite=true") == 0
    assert accuracy() == tuned


def test_the_built_in_network_is_trained_on_a_folder(here, digits):
    for at in torch.nonzero(digits[1] < 3)[:, 0].tolist():
        save(f"in/{'cab'[digits[1][at]]}/{at}.png", digits[0][at])
    assert (
        advsieve(
            "train",
            *PLAIN,
            "dataset=folder",
            "data_dir=in",
            "classifier=mnist5k",
            "classifier.training.batch_size=16",
        )
        == 0
    )
    made = Guard.load("run/guard").provenance
    assert made.class_names == ["a", "b", "c"] and accuracy() > 0.85
    assert advsieve("evaluate", *QUIET, *SHORT, "guard=run/guard", "data_dir=in", "output_dir=judged") == 0
    assert read(Path("judged"))[0]["clean"]["n"] == made.splits["test"] == sum(made.splits.values()) // 5
