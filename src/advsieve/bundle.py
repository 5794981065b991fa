"""A guard on disk: `guard.json` and one safetensors file. Loading runs no code from either."""

import copy
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from advsieve.detectors import DETECTORS
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.guard import Guard
from advsieve.nets.convnet import ConvNet
from advsieve.nets.pretrained import Normalised, TimmNet, TorchvisionNet
from advsieve.nets.regressor import LambdaRegressor
from advsieve.purifiers.adaptive_bm3d import AdaptiveBm3d
from advsieve.store import packed

FORMAT_VERSION = 2
MANIFEST = "guard.json"

_CLASSIFIERS: dict[str, type[nn.Module]] = {
    "convnet": ConvNet,
    "timm": TimmNet,
    "torchvision": TorchvisionNet,
}
_PURIFIERS: dict[str, type[nn.Module]] = {"adaptive_bm3d": AdaptiveBm3d}
_WEIGHTS_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def save(guard: Guard, folder: str | Path) -> None:
    """Write the guard. One that is already in the folder stays whole until the new one is."""
    folder = Path(folder)
    weights = safetensors.torch.save(packed(_own_state(guard)))
    purifier = None
    if guard.purifier is not None:
        regressor = getattr(guard.purifier, "regressor", None)
        purifier = _entry(guard.purifier, _PURIFIERS) | {"regressor": getattr(regressor, "config", None)}
    built_in = type(guard.classifier) in _CLASSIFIERS.values()
    if guard.recovery is not None and _layout(guard.recovery) != _layout(guard.classifier):
        raise InputError("The recovery classifier must have the classifier's architecture to be saved.")
    manifest = {
        "format_version": FORMAT_VERSION,
        "weights": _weights_name(weights),
        "classifier": _entry(guard.classifier, _CLASSIFIERS) if built_in else None,
        "normalised": type(guard.classifier) is Normalised,
        "detector": _entry(guard.detector, DETECTORS),
        "threshold": float(guard.threshold),
        "purifier": purifier,
        "recovery": guard.recovery is not None,
        "image_shape": guard.image_shape,
        "about": guard.about,
    }
    text = json.dumps(manifest, indent=2) + "\n"
    # Only the replaced guard's weights are removed: any others may belong to a run that is saving now.
    before = (folder / MANIFEST).read_text("utf-8", "replace") if (folder / MANIFEST).is_file() else ""
    write_atomically(folder / _weights_name(weights), weights)
    write_atomically(folder / MANIFEST, text)
    for name in set(_WEIGHTS_NAME.findall(before)) - {manifest["weights"]}:
        (folder / name).unlink(missing_ok=True)


def check_savable(detector: nn.Module) -> None:
    _entry(detector, DETECTORS)


def read_manifest(folder: str | Path) -> dict[str, Any]:
    path = Path(folder) / MANIFEST
    if not path.is_file():
        inner = Path(folder) / "guard"
        mend = (
            f"Use {inner}." if (inner / MANIFEST).is_file() else "Make one with: python train.py dataset=NAME"
        )
        raise InputError(f"There is no guard in {folder}: {MANIFEST} is missing. {mend}")
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST}: {error!r}") from error
    if newer:
        raise InputError(
            f"The guard in {folder} has format version {manifest['format_version']}, and this advsieve "
            f"reads up to {FORMAT_VERSION}. Upgrade advsieve."
        )
    return manifest


def load(folder: str | Path, classifier: nn.Module | None = None) -> Guard:
    """Read a guard. `classifier` lends its architecture: a copy of it gets the saved weights."""
    manifest = read_manifest(folder)
    if manifest.get("classifier", {}) is None and classifier is None:
        raise InputError(
            f"The guard in {folder} was made for a network of your own, whose code is not saved. "
            "Give it as Guard.load(folder, classifier=network), as --classifier module:factory, "
            "or to evaluate.py as classifier.name=module:factory."
        )
    try:
        weights = (Path(folder) / Path(manifest["weights"]).name).read_bytes()
        if _weights_name(weights) != manifest["weights"]:
            raise ValueError(f"{manifest['weights']} does not match its checksum")
        state = safetensors.torch.load(weights)
        guard = _build(manifest, classifier)
    except (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise _damaged(folder, f"{type(error).__name__}: {error}") from error
    # A detector that holds the classifier is given its weights a second time.
    shared = guard.state_dict().keys() - _own_state(guard).keys()
    try:
        guard.load_state_dict(state | {name: state[name.removeprefix("detector.")] for name in shared})
    except (RuntimeError, KeyError) as error:
        if classifier is None:
            raise _damaged(folder, f"its weights do not fit {MANIFEST}") from error
        raise InputError(
            f"The weights in {folder} do not fit this classifier. "
            "Pass the network that the guard was made for."
        ) from error
    return guard.eval()


def _build(manifest: dict[str, Any], classifier: nn.Module | None) -> Guard:
    if classifier is not None:
        classifier = copy.deepcopy(classifier)
        if manifest.get("normalised") and type(classifier) is not Normalised:
            classifier = Normalised(classifier)
    else:
        # Never `pretrained`, so that the file cannot ask for a download.
        config = {
            key: value for key, value in manifest["classifier"]["config"].items() if key != "pretrained"
        }
        classifier = _CLASSIFIERS[manifest["classifier"]["kind"]](**config)
    entry = manifest["detector"]
    detector = DETECTORS[entry["kind"]].for_classifier(classifier, **entry["config"])
    purifier = None
    if entry := manifest["purifier"]:
        purifier = _PURIFIERS[entry["kind"]](LambdaRegressor(**entry["regressor"]), **entry["config"])
    recovery = copy.deepcopy(classifier) if manifest["recovery"] else None
    threshold = float(manifest["threshold"])
    return Guard(
        classifier, detector, threshold, purifier, recovery, manifest["image_shape"], manifest["about"]
    )


def _own_state(guard: Guard) -> dict[str, Tensor]:
    return {name: t for name, t in guard.state_dict().items() if not name.startswith("detector.classifier.")}


def _layout(network: nn.Module) -> tuple[type, dict[str, Any]]:
    return type(network), {name: tensor.shape for name, tensor in network.state_dict().items()}


def _entry(part: nn.Module, kinds: Mapping[str, type[nn.Module]]) -> dict[str, Any]:
    for kind, built in kinds.items():
        if type(part) is built:
            return {"kind": kind, "config": part.config}
    raise InputError(
        f"A {type(part).__name__} cannot be saved, as a guard holds no code. Use one of: {', '.join(kinds)}."
    )


def _weights_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _damaged(folder: str | Path, cause: str) -> InputError:
    return InputError(
        f"The guard in {folder} is damaged ({cause}). Restore it from a copy, or train it again."
    )
