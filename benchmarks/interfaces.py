"""Each feature through Python and the command line, start-up included, and beside a plain ART loop."""

import copy
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advsieve import Guard, ShuffleDetect
from advsieve.attacks.base import run_attack
from advsieve.attacks.budget import Budget
from advsieve.attacks.pgd import Pgd
from advsieve.guard.manifest import read_manifest
from advsieve.images import encode_image
from advsieve.nets.adapter import predict
from advsieve.ops.shuffle import draw_permutations, shuffle_patches
from benchmarks.measure import Row, photo_crops, race, timed

_COMMAND = [str(Path(sys.executable).with_name("advsieve"))]
_READ = "import sys, pathlib, torch, advsieve; paths = sorted(pathlib.Path(sys.argv[1]).iterdir()); "
_OPEN = _READ + "guard = advsieve.Guard.load(sys.argv[2]); "
_SCAN = _OPEN + "guard(paths)"
_LABEL = _OPEN + "images = guard.preprocess(paths); labels = guard.classifier(images).argmax(1); "
# The command keeps a fifth of the pictures for testing.
_FIT = _LABEL + "rest = len(images) // 5; advsieve.Guard.fit(guard.classifier, images[rest:], labels[rest:])"
_AUDIT = _LABEL + "advsieve.audit(guard, images, labels, study=0)"
_DENOISE = _READ + (
    "from advsieve.images import encode_image; "
    "clean = advsieve.denoise(torch.stack([advsieve.read_image(each) for each in paths]), sigma=0.04); "
    "out = pathlib.Path(sys.argv[2]); out.mkdir(exist_ok=True); "
    "[(out / path.name).write_bytes(encode_image(each, 'PNG')) for path, each in zip(paths, clean)]"
)

_ONLY_THE_AUDIT = [
    *(f"~suite.attacks.{name}" for name in ("fgsm", "pgd", "adaptive_l2")),
    "suite.attacks.adaptive.effort.study=0",
]


def _run(*command: object, **variables: str) -> tuple[float, float]:
    """Seconds, and peak memory in GiB."""
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=os.environ | variables
    )
    seconds, (_, status, usage) = timed(partial(os.wait4, process.pid, 0))
    if os.waitstatus_to_exitcode(status) not in ((0, 1) if "scan" in command else (0,)):
        raise RuntimeError(f"{command} failed")
    return seconds, usage.ru_maxrss / 2**20


def _write(folder: Path, images: Tensor, count: int) -> Path:
    """Each file differs, so that none is dropped as a copy."""
    folder.mkdir()
    for index in range(count):
        image = images[index % len(images)].clone()
        image[0, 0, :2] = torch.tensor(divmod(index // len(images), 256)) / 255
        (folder / f"{index}.png").write_bytes(encode_image(image, "PNG"))
    return folder


def interfaces(guard: Path) -> Iterator[Row]:
    """For a guard whose classifier `train.py` trained."""
    loaded, python = Guard.load(guard), [sys.executable, "-c"]
    crops = loaded.preprocess(list(photo_crops(64, 224)))
    with TemporaryDirectory() as scratch:
        folders = {
            count: _write(Path(scratch, str(count)), crops, count) for count in (1, 8, 100, 128, 600, 5000)
        }
        large = _write(
            Path(scratch, "large"), F.interpolate(photo_crops(1, 224), (1500, 2000), mode="bilinear"), 1
        )
        inputs = {"1 file": folders[1], "5,000 files": folders[5000], "3 megapixels": large}
        out, quiet = Path(scratch, "out"), ["dataset=folder", "logger=csv"]
        jobs = {
            "import torch": ([*python, "import torch"], None),
            "import advsieve, and its Guard; --help": (
                [*python, "import advsieve; advsieve.Guard"],
                [*_COMMAND, "--help"],
            ),
        }
        for name, folder in inputs.items():
            jobs[f"scan {name}"] = (
                [*python, _SCAN, folder, guard],
                [*_COMMAND, "scan", folder, "--guard", guard],
            )
        purify = [*_COMMAND, "purify", "--sigma", "0.04", "--overwrite", "--output", out]
        for name, folder in inputs.items():
            jobs[f"purify {name}"] = [*python, _DENOISE, folder, out], [*purify, folder]
        audit = [*_COMMAND, "evaluate", *quiet, f"guard={guard}", "suite=adaptive", *_ONLY_THE_AUDIT]
        for count in (8, 128):
            jobs[f"audit {count} files"] = (
                [*python, _AUDIT, folders[count], guard],
                [*audit, f"data_dir={folders[count]}", f"output_dir={scratch}/audit-{count}"],
            )
        train = [*_COMMAND, "train", *quiet, "classifier.name=advsieve.nets.convnet:ConvNet"]
        train += [f"+classifier.{key}={value}" for key, value in loaded.classifier.config.items()]
        train += [f"classifier.weights={guard / read_manifest(guard)['weights']}"]
        for count in (100, 600):
            jobs[f"fit on {count} files"] = (
                [*python, _FIT, folders[count], guard],
                [*train, f"data_dir={folders[count]}", f"output_dir={scratch}/fit-{count}"],
            )
        _run(*jobs["purify 1 file"][1])  # compiles the kernels
        for name, commands in jobs.items():
            with TemporaryDirectory() as cache:
                seconds = [_run(*each, XDG_CACHE_HOME=cache)[0] if each else "" for each in commands]
            yield {"job": name, "Python s": seconds[0], "command s": seconds[1]}


def scale(guard: Path) -> Iterator[Row]:
    """evaluate.py with one cheap attack, on the usual number of pictures and on ten times that."""
    crops = Guard.load(guard).preprocess(list(photo_crops(64, 224)))
    for count in (10_000, 100_000):
        with TemporaryDirectory() as scratch:
            settings = [
                f"guard={guard}",
                "dataset=folder",
                f"data_dir={_write(Path(scratch, 'in'), crops, count)}",
                "limit=null",
            ]
            cheap = ["suite=repair", "~suite.attacks.pgd", "~suite.attacks.pgd_targeted", "logger=csv"]
            seconds, memory = _run(
                *_COMMAND, "evaluate", *settings, *cheap, f"output_dir={scratch}/out", XDG_CACHE_HOME=scratch
            )
        yield {"pictures": count, "s": seconds, "peak GiB": memory}


def against_art_loop(guard: Path, device: str) -> Iterator[Row]:
    """Attack sets and ShuffleDetect, beside the same work through ART, one image and one pass at a time."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import PyTorchClassifier

    loaded = Guard.load(guard)
    network, shape = loaded.classifier.to(device), loaded.image_shape
    count = 128 if shape[1] <= 64 or device != "cpu" else 4
    images = loaded.preprocess(list(photo_crops(count, 224))).to(device)
    labels, classes = predict(network, images), network(images[:1]).shape[1]
    kind = "cpu" if device == "cpu" else "gpu"
    wrapped = PyTorchClassifier(
        copy.deepcopy(network), nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type=kind
    )
    peer = ProjectedGradientDescent(
        wrapped, eps=8 / 255, eps_step=2 / 255, max_iter=10, batch_size=1, verbose=False
    )
    singles = list(zip(images.cpu().split(1), labels.cpu().split(1), strict=True))

    def vote_by_loop() -> None:
        for image, _ in singles:
            wrapped.predict(image.numpy())
            for order in draw_permutations(np.random.default_rng(0), 4, 10):
                wrapped.predict(shuffle_patches(image, order[None]).numpy())

    jobs = {
        "PGD, 10 steps": (
            partial(run_attack, Pgd(Budget("linf", 8 / 255), 10), network, images, labels, 0),
            lambda: [peer.generate(image.numpy(), label.numpy()) for image, label in singles],
        ),
        "ShuffleDetect, 10 shuffles": (partial(ShuffleDetect(network, 10).score, images), vote_by_loop),
    }
    for name, runs in jobs.items():
        (ours, _), (theirs, _) = race(
            {str(at): partial(timed, run) for at, run in enumerate(runs)}, 2
        ).values()
        yield {
            "job": name,
            "images": f"{count} of {shape}",
            "our ms": 1e3 * ours / count,
            "the loop's ms": 1e3 * theirs / count,
            "times faster": theirs / ours,
        }
