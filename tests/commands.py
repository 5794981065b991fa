"""Running the two commands at a tiny size."""

import csv
import json
from pathlib import Path

from advsieve.cli.main import launch, main
from advsieve.images import encode_image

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
    """Each table's first lines of cells, by key, row and column."""
    return {
        each["key"]: {
            row[0]: dict(zip(each["columns"], (cell.partition("\n")[0] for cell in row), strict=True))
            for row in each["rows"]
        }
        for each in json.loads((folder / "tables.json").read_text())["tables"]
    }


def percent(cell):
    return float(cell.removesuffix("%"))
