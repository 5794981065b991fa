import csv
import shlex
from pathlib import Path

import pytest
import torch
from commands import QUIET, SHORT, read, save
from torchvision import models

from advsieve import Guard, InputError, Preprocessing, load_classifier
from advsieve.cli.main import launch, main
from advsieve.data.folder import PictureFolder, with_labels
from advsieve.data.splits import folder_splits
from advsieve.detectors.margin import MarginDetector

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
CODE = """
from advsieve.nets.convnet import ConvNet

class Net(ConvNet):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__(1, 10, widths)

    def forward(self, normalised):
        return super().forward(normalised * 0.3 + 0.1)
"""


@pytest.fixture
def here(digit_net, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_model.py").write_text(CODE)
    torch.save({"model": digit_net.state_dict(prefix="module.")}, "my weights.pt")
    for index, (image, label) in enumerate(zip(digits[0][:150], digits[1], strict=False)):
        save(Path("my pictures, é", WORDS[label], f"{index}.png"), image)
    return [
        *QUIET,
        "dataset=folder",
        "data_dir=my pictures, é",
        "classifier._target_=my_model.Net",
        "classifier.weights=my weights.pt",
        "classifier.mean=[0.1]",
        "classifier.std=[0.3]",
        "eps=0.3",
        "output_dir=out",
    ]


def test_from_a_model_and_a_folder_to_verdicts_and_a_report(here, digit_net, digits, capsys):
    small = ["purifier.pairs=40", "detector.lessons=200", "+classifier.widths=[8,16,32]"]
    launch("train", [*here, *small, f"dataset.class_names=[{','.join(WORDS)}]"])
    suggested = shlex.split(capsys.readouterr().out.partition("images with: advsieve")[2])
    main([*suggested, *QUIET, *SHORT, "output_dir=judged"])
    metrics, rows = read(Path("judged"))
    assert metrics["clean"]["n"] == 30 and metrics["clean"]["accuracy"] > 0.85
    assert (
        metrics["attacks"]["pgd"]["settings"]["eps"] == 0.3
        and metrics["attacks"]["pgd"]["detection_rate"] > 0.9
    )
    assert all(row["image"].split("/")[1] == WORDS[int(row["true_label"])] for row in rows)

    for more, status in (([], [2]), (["--classifier", "my_model:Net"], [0, 1])):
        with pytest.raises(SystemExit) as stopped:
            main(["scan", "my pictures, é/seven", "--guard", "out/guard", "--output", "v.csv", *more])
        assert stopped.value.code in status
    names = [row["class_name"] for row in csv.DictReader(Path("v.csv").read_text().splitlines())]
    assert names.count("seven") > 0.8 * len(names)
    guard = Guard.load("out/guard", __import__("my_model").Net())
    assert torch.allclose(guard.classifier(digits[0][:4]), digit_net(digits[0][:4]), atol=1e-4)


def test_folders_in_the_wrong_order_are_noticed_and_labels_can_be_left_out(here, capsys):
    with pytest.raises(SystemExit):
        launch("train", here)
    assert "dataset.class_names" in capsys.readouterr().err
    launch("train", [*here, "dataset.labelled=false", "purifier=none", "detector=margin"])
    assert "predictions stand in" in capsys.readouterr().out and Path("out/guard/guard.json").exists()


def test_folder_labels_and_splits(tmp_path, digits):
    def labelled(classes):
        source = PictureFolder(tmp_path).source(Preprocessing((1, 28, 28)))[0]
        return with_labels(source, classes, [], lambda images: torch.full((len(images),), 5))

    for index, name in enumerate(["2/a", "10/b", *(f"0/{each}" for each in range(18))]):
        save(tmp_path / f"{name}.png", digits[0][index])
    save(tmp_path / "2/copy.png", digits[0][0])
    source = labelled(11)
    assert len(source) == 20 and source.labels[source.names.index("folder/10/b.png")] == 10
    splits = folder_splits(source, [False] * 20, 100, 100, 4)
    assert [len(each) for each in (splits.defence, splits.calibration, splits.test)] == [8, 8, 4]
    seen = [name not in splits.test.names for name in source.names]
    assert folder_splits(source, seen, 0, 0, 4).test.names == splits.test.names
    with pytest.raises(InputError, match="Cannot tell which"):
        labelled(5)
    save(tmp_path / "loose.png", digits[0][50])
    with pytest.raises(InputError, match="no class folder"):
        labelled(11)


@pytest.mark.parametrize("name", ["torchvision/resnet18", "resnet18"])
def test_fine_tuned_weights_by_name(name, tmp_path, crops):
    network = models.resnet18(num_classes=3).eval()
    torch.save(network.state_dict(), tmp_path / "tuned.pt")
    named = load_classifier(name, tmp_path / "tuned.pt")
    Guard(named, MarginDetector(named), 0.0).save(tmp_path)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert torch.allclose(
        Guard.load(tmp_path).classifier(crops), network((crops - mean) / deviation), atol=1e-3
    )
