"""The guard sees the pixels that the model's own pipeline makes."""

import json
import shutil
import tarfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from commands import QUIET, ROOT, SHORT, advsieve, read, rows_of
from PIL import Image
from torchvision import models, transforms

from advsieve import Guard, InputError, Preprocessing, load_classifier
from advsieve.detectors.margin import MarginDetector
from advsieve.images import to_pillow
from advsieve.nets.pretrained import TimmNet, TorchvisionNet
from advsieve.pictures.choice import choose_preprocessing

SIZES = [(500, 375), (333, 500), (224, 224), (257, 256), (61, 40), (1001, 302)]
TINY = {
    "num_labels": 3,
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 1,
    "intermediate_size": 8,
}


@pytest.fixture(scope="module")
def pictures(photo):
    return [to_pillow(photo[0]).resize(size).convert("L" if size[0] == 333 else "RGB") for size in SIZES]


def assert_same_input(network, steps, theirs, pictures):
    for picture in pictures:
        ours = (steps(picture) / 255 - network.mean) / network.deviation
        assert torch.allclose(ours, theirs(picture.convert("RGB")), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet18.a1_in1k", None),
        ("resnet18.a1_in1k", 160),
        ("mobilenetv3_small_050", None),
        ("test_vit", None),
        ("convnext_atto.d2_in1k", 65),
    ],
)
def test_timm(name, size, pictures):
    network = TimmNet(name)
    theirs = timm.data.create_transform(
        **timm.data.resolve_data_config({"img_size": size}, model=network.net)
    )
    assert_same_input(network, choose_preprocessing(network, set(), size), theirs, pictures)


def test_timm_models_that_squash(pictures):
    with torch.device("meta"):
        steps = TimmNet("convnext_tiny.in12k_ft_in1k_384").preprocessing
    config = timm.get_pretrained_cfg("convnext_tiny.in12k_ft_in1k_384").to_dict()
    theirs = timm.data.create_transform(
        **timm.data.resolve_data_config(pretrained_cfg=config), normalize=False
    )
    assert config["crop_mode"] == "squash" and torch.equal(steps(pictures[0]), theirs(pictures[0]))


@pytest.mark.parametrize("name", ["resnet18", "inception_v3", "efficientnet_b1"])
def test_torchvision(name, pictures):
    network = TorchvisionNet(name)
    assert_same_input(
        network, network.preprocessing, models.get_model_weights(name).IMAGENET1K_V1.transforms(), pictures
    )


@pytest.fixture
def tiny_vit(tmp_path):
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**TINY, id2label=dict(enumerate("abc")))
    )
    model.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "vit")
    return model.eval(), tmp_path / "vit"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViTImageProcessor", {}),
        ("ViTImageProcessor", {"do_normalize": False}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("ConvNextImageProcessor", {}),
        ("BitImageProcessor", {}),
        ("DeiTImageProcessor", {}),
        ("LevitImageProcessor", {}),
        ("PoolFormerImageProcessor", {}),
    ],
)
def test_hugging_face(kind, options, tiny_vit, pictures):
    (processor := getattr(transformers, kind)(**options)).save_pretrained(tiny_vit[1])
    network = load_classifier(str(tiny_vit[1]))
    assert_same_input(
        network,
        network.preprocessing,
        lambda each: processor(each, return_tensors="pt")["pixel_values"][0],
        pictures,
    )


def test_a_processor_that_does_more_is_refused(tiny_vit):
    transformers.MobileViTImageProcessor().save_pretrained(tiny_vit[1])  # it also swaps red and blue
    with pytest.raises(InputError, match="does more than resize"):
        load_classifier(str(tiny_vit[1]))


def test_a_hugging_face_guard_stands_alone_and_takes_tuned_weights(tiny_vit, pictures, tmp_path):
    model, folder = tiny_vit
    network = load_classifier(str(folder))
    Guard(network, MarginDetector(network), -0.01, recovery=network).save(tmp_path / "guard")
    tuned = transformers.ViTForImageClassification(transformers.ViTConfig(**TINY | {"num_labels": 5})).eval()
    tuned.save_pretrained(tmp_path / "tuned")
    torch.save({"state_dict": tuned.state_dict(prefix="model.")}, tmp_path / "tuned.ckpt")
    theirs = transformers.ViTImageProcessor()(pictures[:1], return_tensors="pt")["pixel_values"]
    for weights in ("tuned/model.safetensors", "tuned.ckpt"):
        ours = load_classifier(str(folder), tmp_path / weights)
        assert torch.allclose(ours(theirs / 2 + 0.5), tuned(theirs).logits, atol=1e-5)

    shutil.rmtree(folder)
    manifest = json.loads((path := tmp_path / "guard/guard.json").read_text())
    manifest["classifier"]["config"]["settings"] |= {
        "attn_implementation": "someone/kernel",
        "_attn_implementation": "someone/kernel",
    }
    path.write_text(json.dumps(manifest))
    guard = Guard.load(tmp_path / "guard")
    assert torch.allclose(guard.classifier(guard.preprocess(pictures[:1])), model(theirs).logits, atol=1e-5)
    assert (
        network.class_names == ["a", "b", "c"] and guard.classifier.net.config._attn_implementation == "sdpa"
    )


def test_a_hugging_face_model_without_a_head_is_refused(tiny_vit):
    tiny_vit[0].vit.save_pretrained(tiny_vit[1])
    with pytest.raises(InputError, match="no classification head"):
        load_classifier(str(tiny_vit[1]))


def test_a_hub_timeout_of_decades_does_no_harm(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    huggingface_hub.close_session()
    assert load_classifier("resnet18.a1_in1k")(torch.zeros(1, 3, 64, 64)).shape == (1, 1000)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "torchvision/resnet50", "microsoft/resnet-50"])
def test_scan_gives_each_librarys_own_labels(name, real_data, tmp_path, monkeypatch):
    """On a tenth of the photos. `benchmarks.uploads` takes them all."""
    from benchmarks.uploads import own_pipeline

    monkeypatch.chdir(tmp_path)
    with tarfile.open(real_data / "imagenet/imagenet_samples.tar") as tar:
        tar.extractall("in", [each for each in tar if each.isfile()][::10], filter="data")
    (steps, network), ours = own_pipeline(name, tmp_path)
    Guard(ours, MarginDetector(ours), 0.0).save("guard")
    assert advsieve("scan", "in", "--guard", "guard", "--output", "v.csv") == 0
    rows = rows_of("v.csv")
    with torch.no_grad():
        top = network(torch.stack([steps(Image.open(row["file"]).convert("RGB")) for row in rows])).topk(2)
    assert len(rows) == 19 and [int(row["label"]) for row in rows] == top.indices[:, 0].tolist()
    assert [float(row["score"]) for row in rows] == pytest.approx(top.values.diff()[:, 0].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("steps", "theirs"),
    [
        (Preprocessing((3, 224, 224), 256), [transforms.Resize(256), transforms.CenterCrop(224)]),
        (Preprocessing((3, 30, 45), "stretch", "bicubic"), [transforms.Resize((30, 45), Image.BICUBIC)]),
        (
            Preprocessing((1, 28, 28), 32),
            [transforms.Grayscale(), transforms.Resize(32), transforms.CenterCrop(28)],
        ),
    ],
)
def test_your_own_steps_and_their_differentiable_form(steps, theirs, pictures):
    for picture in (each.convert("RGB") for each in pictures):
        assert torch.equal(steps(picture), transforms.Compose([*theirs, transforms.PILToTensor()])(picture))
        whole = transforms.ToTensor()(picture)[None].requires_grad_()
        smooth = steps.differentiable(whole)
        assert (smooth[0] * 255 - steps(picture)).abs().max() < 2
        assert torch.autograd.grad(smooth.sum(), whole)[0].sum() == pytest.approx(smooth.numel(), rel=0.2)


@pytest.fixture
def large_digits(digits):
    """Each in a wide frame that a centre crop removes."""
    framed = torch.nn.functional.pad(digits[0][:90], (8, 8, 2, 2), value=0.5)
    return [to_pillow(each).resize((88, 64), Image.NEAREST) for each in framed], digits[1][:90]


def test_guard_fit_takes_pictures_and_asks_how_to_size_them(digit_net, large_digits, tmp_path):
    pictures, labels = large_digits
    options = {"detector": "margin", "repair": False, "progress": False}
    Guard.fit(digit_net, pictures, labels, size=28, resize=32, **options).save(tmp_path)
    guard = Guard.load(tmp_path)
    assert guard.preprocessing == Preprocessing((1, 28, 28), 32)
    assert (guard(pictures).label == labels).float().mean() > 0.85
    for unsaid in ({"size": 28}, {"resize": 32}):
        with pytest.raises(InputError, match=r"othing says .*resize"):
            Guard.fit(digit_net, pictures, labels, **unsaid, **options)
    exact = Guard.fit(digit_net, guard.preprocess(pictures), labels, **options)
    with pytest.raises(InputError, match="nothing says how"):
        exact(pictures[:1])


def test_train_evaluate_and_scan_share_the_preprocessing(large_digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for at, (picture, label) in enumerate(zip(*large_digits, strict=True)):
        Path(f"in/{label}").mkdir(parents=True, exist_ok=True)
        picture.save(f"in/{label}/upload_{at}", "PNG")
    own = [
        "classifier.name=advsieve.nets.convnet:ConvNet",
        "+classifier.channels=1",
        "+classifier.classes=10",
        "+classifier.widths=[8,16,32]",
    ]
    train = [
        "train",
        *QUIET,
        "dataset=folder",
        "data_dir=in",
        *own,
        f"classifier.weights={ROOT}/tests/digit_net.safetensors",
        "detector=margin",
        "purifier=none",
        "dataset.size=28",
        "output_dir=run",
    ]
    assert advsieve(*train) == 2 and "dataset.resize" in capsys.readouterr().err
    assert advsieve(*train, "dataset.resize=32") == 0
    judge = ["evaluate", *QUIET, *SHORT, "guard=run/guard", "data_dir=in", "output_dir=judged"]
    assert advsieve(*judge, "dataset.resize=stretch") == 2 and advsieve(*judge) == 0
    advsieve("scan", "in", "--guard", "run/guard", "--output", "v.csv")
    scores = {row["file"].replace("in/", "folder/"): float(row["score"]) for row in rows_of("v.csv")}
    metrics, rows = read(Path("judged"))
    clean = [row for row in rows if row["attack"] == "clean"]
    assert len(clean) == 18 and metrics["clean"]["accuracy"] > 0.8
    assert np.allclose(
        [float(row["score"]) for row in clean], [scores[row["image"]] for row in clean], atol=1e-4
    )


def test_a_guard_of_format_2_keeps_squashing(photo):
    guard = Guard.load(ROOT / "tests/guards/format-2")
    wanted = json.loads((ROOT / "tests/guards/format-2.json").read_text())["pictures"]
    verdict = guard([to_pillow(photo[0, :, :height, :width]) for height, width in wanted["sizes"]])
    assert verdict.label.tolist() == wanted["label"] and verdict.score.tolist() == pytest.approx(
        wanted["score"], abs=1e-3
    )
