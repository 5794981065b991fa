"""A guard on disk: `guard.json` and one safetensors file. Loading runs no code from either."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advsieve.behaviour import Behaviour, behaviour_of, usual_shape
from advsieve.classify import copy_of, in_eval_mode
from advsieve.detectors import DETECTORS
from advsieve.detectors.base import ClassifierDetector
from advsieve.errors import InputError
from advsieve.files import write_atomically
from advsieve.guard import Guard
from advsieve.nets.convnet import ConvNet
from advsieve.nets.huggingface import TransformersNet
from advsieve.nets.pretrained import Normalised, TimmNet, TorchvisionNet
from advsieve.nets.regressor import LambdaRegressor
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.purifiers.adaptive_bm3d import AdaptiveBm3d
from advsieve.store import fingerprint, packed

FORMAT_VERSION = 3
MANIFEST = "guard.json"

_CLASSIFIERS: dict[str, type[nn.Module]] = {
    "convnet": ConvNet,
    "timm": TimmNet,
    "torchvision": TorchvisionNet,
    "transformers": TransformersNet,
}
_PURIFIERS: dict[str, type[nn.Module]] = {"adaptive_bm3d": AdaptiveBm3d}
_WEIGHTS_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_BEHAVIOUR = "behaviour"


def save(guard: Guard, folder: str | Path) -> None:
    """Write the guard. One that is already in the folder stays whole until the new one is."""
    write(*encoded(guard), Path(folder))


def encoded(guard: Guard) -> tuple[dict[str, Any], bytes]:
    """The manifest and the weights. A guard that would not come back the same is refused."""
    _check_threshold(guard.threshold)
    purifier = None
    if guard.purifier is not None:
        regressor = getattr(guard.purifier, "regressor", None)
        purifier = _entry(guard.purifier, _PURIFIERS) | {"regressor": getattr(regressor, "config", None)}
    built_in, state = type(guard.classifier) in _CLASSIFIERS.values(), _own_state(guard)
    manifest = {
        "format_version": FORMAT_VERSION,
        "weights": None,
        "classifier": _entry(guard.classifier, _CLASSIFIERS) if built_in else None,
        "normalised": type(guard.classifier) is Normalised,
        "detector": _entry(guard.detector, DETECTORS),
        "threshold": float(guard.threshold),
        "purifier": purifier,
        "recovery": guard.recovery is not None,
        "image_shape": guard.image_shape,
        "preprocessing": guard.preprocessing and dataclasses.asdict(guard.preprocessing),
        "behaviour": None,
        "about": guard.about,
    }
    shape = guard.preprocessing.shape if guard.preprocessing else usual_shape(guard.classifier)
    _check_comes_back(guard, manifest, state, shape)
    if shape:
        state[_BEHAVIOUR], tolerance = behaviour_of(guard.classifier, shape)
        manifest["behaviour"] = {"shape": shape, "tolerance": tolerance}
    weights = safetensors.torch.save(packed(state))
    return manifest | {"weights": _weights_name(weights)}, weights


def write(manifest: dict[str, Any], weights: bytes, folder: Path) -> None:
    text = json.dumps(manifest, indent=2) + "\n"
    # Only the replaced guard's weights are removed: any others may belong to a run that is saving now.
    before = (folder / MANIFEST).read_text("utf-8", "replace") if (folder / MANIFEST).is_file() else ""
    write_atomically(folder / manifest["weights"], weights)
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
        guard, probe = _build(_migrated(manifest), classifier), manifest.get("behaviour") or {}
        fitted = Behaviour(state.pop(_BEHAVIOUR), float(probe["tolerance"])) if probe else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise _damaged(folder, f"{type(error).__name__}: {error}") from error
    mend = "Pass the network that the guard was made for."
    try:
        _load_state(guard, state)
        same = (
            classifier is None
            or fitted is None
            or fitted.matches(behaviour_of(guard.classifier, probe["shape"]))
        )
    except (RuntimeError, KeyError) as error:
        if classifier is None:
            raise _damaged(folder, f"its weights do not fit {MANIFEST}") from error
        raise InputError(f"The weights in {folder} do not fit this classifier. {mend}") from error
    if not same:
        raise InputError(
            f"With the weights in {folder}, this classifier gives other logits than the one that was fitted: "
            f"its code or its normalisation has changed. {mend} Or train the guard again."
        )
    return guard


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] >= 3:
        return manifest
    shape = manifest["image_shape"]
    return manifest | {"preprocessing": shape and dataclasses.asdict(Preprocessing.squashing(shape))}


def _build(manifest: dict[str, Any], classifier: nn.Module | None) -> Guard:
    if classifier is not None:
        classifier = copy_of(classifier)
        if manifest.get("normalised") and type(classifier) is not Normalised:
            classifier = Normalised(classifier)
    else:
        # Never `pretrained`, so that the file cannot ask for a download.
        config = {
            key: value for key, value in manifest["classifier"]["config"].items() if key != "pretrained"
        }
        with torch.random.fork_rng(devices=[]):
            classifier = _CLASSIFIERS[manifest["classifier"]["kind"]](**config)
    entry = manifest["detector"]
    detector = DETECTORS[entry["kind"]].for_classifier(classifier, **entry["config"])
    purifier = None
    if entry := manifest["purifier"]:
        purifier = _PURIFIERS[entry["kind"]](LambdaRegressor(**entry["regressor"]), **entry["config"])
    recovery = copy_of(classifier) if manifest["recovery"] else None
    _check_threshold(threshold := float(manifest["threshold"]))
    guard = Guard(
        classifier, detector, threshold, purifier, recovery, manifest["image_shape"], manifest["about"]
    )
    guard.preprocessing = manifest["preprocessing"] and Preprocessing(**manifest["preprocessing"])
    return in_eval_mode(guard)


def _parts(guard: Guard) -> dict[str, nn.Module]:
    parts = {name: getattr(guard, name) for name in ("classifier", "detector", "purifier", "recovery")}
    return {name: part for name, part in parts.items() if part is not None}


def _own_state(guard: Guard) -> dict[str, Tensor]:
    def state_of(part: nn.Module) -> dict[str, Tensor]:
        if isinstance(part, TransformersNet):
            return part.published_state()
        return part.own_state() if isinstance(part, ClassifierDetector) else part.state_dict()

    return {f"{name}.{key}": t for name, part in _parts(guard).items() for key, t in state_of(part).items()}


def _load_state(guard: Guard, state: dict[str, Tensor]) -> None:
    """Each part takes its weights in the precision that they were saved in."""
    if {key.partition(".")[0] for key in state} - _parts(guard).keys():
        raise KeyError("weights of a part that the guard does not have")
    for name, part in _parts(guard).items():
        own = {key.removeprefix(f"{name}."): t for key, t in state.items() if key.startswith(f"{name}.")}
        for key, tensor in part.state_dict(keep_vars=True).items():
            if key in own and own[key].dtype != tensor.dtype:
                tensor.data = tensor.data.to(own[key].dtype)
        if isinstance(part, ClassifierDetector):
            own |= part.classifier.state_dict(prefix="classifier.")
        part.load_state_dict(own)


def _check_comes_back(guard: Guard, manifest: dict[str, Any], state: dict[str, Tensor], shape: Any) -> None:
    """Only one architecture is saved, and for a built-in one only the settings that it was made with."""
    problem = (
        "This guard would give other verdicts once it is loaded, as its {} is not the classifier's plain "
        "architecture with the saved weights. Build all its parts on one classifier."
    )
    try:
        twin = _build(manifest, None if manifest["classifier"] else guard.classifier)
        _load_state(twin, packed(state))
    except (RuntimeError, KeyError) as error:
        raise InputError(problem.format("recovery classifier, or the classifier itself,")) from error
    pairs = {
        "classifier": (guard.classifier, twin.classifier),
        "recovery classifier": (guard.recovery, twin.recovery),
    }
    if isinstance(guard.detector, ClassifierDetector) and guard.detector.classifier is not guard.classifier:
        pairs["detector's classifier"] = guard.detector.classifier, twin.classifier
    for name, (own, loaded) in pairs.items():
        if own is not None and loaded is not None and not _alike(own, loaded, shape):
            raise InputError(problem.format(name))


def _alike(first: nn.Module, second: nn.Module, shape: Any) -> bool:
    if shape is None:
        return fingerprint(first.state_dict()) == fingerprint(second.state_dict())
    return behaviour_of(first, shape).matches(behaviour_of(second, shape))


def _check_threshold(threshold: float) -> None:
    if not threshold < math.inf:
        raise InputError(f"A threshold of {threshold} would flag nothing. Set it on clean images.")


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
        f"The guard in {folder} is damaged ({cause.rstrip('.')}). Restore it from a copy, or train it again."
    )
