"""Running the two commands at a tiny size."""

import csv
import json
from pathlib import Path

from pytorch_lightning.callbacks import LambdaCallback

from advsieve.cli.main import launch, main
from advsieve.images import encode_image
from advsieve.nets.convnet import ConvNet
from advsieve.training.fit import seeded

ROOT = Path(__file__).parents[1]
QUIET = ["logger=csv", "trainer.progress=false", "trainer.accelerator=cpu"]
SMALL = [
    "experiment=smoke",
    "classifier.widths=[8,16,32]",
    "classifier.training.epochs=4",
    "detector.lessons=300",
]
SHORT = [
    "suite.attacks.pgd.steps=5",
    "suite.attacks.pgd_l2_targeted.steps=5",
    "suite.attacks.upload.steps=3",
    "suite.attacks.patch.steps=3",
    "suite.attacks.adaptive.effort.steps=5",
]


def advsieve(*arguments):
    """The command's exit status."""
    try:
        main([*map(str, arguments)])
    except SystemExit as stopped:
        return stopped.code
    return 0


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(encode_image(image, "PNG"))


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def evaluate(folder, *arguments):
    launch("evaluate", [*QUIET, *SHORT, f"output_dir={folder}", *arguments])
    return read(folder)


def read(folder):
    with (folder / "images.csv").open() as file:
        return json.loads((folder / "metrics.json").read_text()), list(csv.DictReader(file))


def tables(folder):
    """Each table's numbers, by key, row and column."""
    return {
        each["key"]: {
            row[0]: {
                column: one["value"] if isinstance(one, dict) else one
                for column, one in zip(each["columns"], row, strict=True)
            }
            for row in each["values"]
        }
        for each in json.loads((folder / "tables.json").read_text())["tables"]
    }


def convnet(widths, contrast=0.0):
    return seeded(lambda: ConvNet(1, 10, widths, contrast), 0).eval()


def on_epoch_end(action):
    """Trainer options with a callback that is given each epoch's number."""
    return lambda: {
        "callbacks": [LambdaCallback(on_train_epoch_end=lambda trainer, _: action(trainer.current_epoch + 1))]
    }
