"""A guard on disk: `guard.json` and one safetensors file. Loading runs no code from either."""

import copy
import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from advsieve.detectors import DETECTORS, Detector
from advsieve.detectors.base import ClassifierDetector
from advsieve.detectors.fused.linear import LinearFusedDetector
from advsieve.errors import InputError
from advsieve.guard.calibration import Calibration
from advsieve.guard.companion import Companion
from advsieve.guard.core import Guard, reseeded
from advsieve.guard.manifest import FORMAT_VERSION, MANIFEST, damaged, read_manifest
from advsieve.guard.provenance import Provenance
from advsieve.loops.store import fingerprint, packed
from advsieve.nets.behaviour import Behaviour, behaviour_of, usual_shape
from advsieve.nets.convnet import ConvNet
from advsieve.nets.huggingface import TransformersNet
from advsieve.nets.pretrained import Normalised, TimmNet, TorchvisionNet
from advsieve.ops.devices import device_of, in_eval_mode
from advsieve.part import Part
from advsieve.pictures.preprocessing import Preprocessing
from advsieve.purifiers import PURIFIERS, Purifier

_CLASSIFIERS: dict[str, type[nn.Module]] = {
    "convnet": ConvNet,
    "timm": TimmNet,
    "torchvision": TorchvisionNet,
    "transformers": TransformersNet,
}
_KINDS: dict[str, tuple[Any, Mapping[str, Any]]] = {
    "detector": (Detector, DETECTORS | {"linear_fused": LinearFusedDetector}),
    "purifier": (Purifier, PURIFIERS),
}
_COPIES = ("recovery", "noise_tuned")
_READ_OUT = 256


def encoded(guard: Guard) -> tuple[dict[str, Any], bytes]:
    """The manifest and the weights. A guard that would not come back the same is refused."""
    _check_threshold(guard.threshold)
    manifest = {
        "format_version": FORMAT_VERSION,
        "weights": None,
        **_network_entry(guard.classifier),
        "companion": _companion_entry(guard),
        **{key: _entry(getattr(guard, key), key) for key in _KINDS},
        "threshold": float(guard.threshold),
        **{key: getattr(guard, key) is not None for key in _COPIES},
        "image_shape": guard.image_shape,
        "preprocessing": guard.preprocessing and dataclasses.asdict(guard.preprocessing),
        "behaviour": None,
        "about": guard.about,
    }
    shape = guard.preprocessing.shape if guard.preprocessing else usual_shape(guard.classifier)
    state, behaviours = _own_state(guard), _behaviours(guard, shape)
    _check_comes_back(guard, manifest, state, behaviours, shape)
    if shape:
        state |= {f"behaviour.{name}": each.logits for name, each in behaviours.items()}
        manifest["behaviour"] = {
            "shape": shape,
            "tolerance": {name: each.tolerance for name, each in behaviours.items()},
        }
    if guard.calibration:
        state["calibration"] = guard.calibration.scores
    weights = safetensors.torch.save(packed(state))
    return manifest | {"weights": _weights_name(weights)}, weights


def own_parts(guard: Guard) -> dict[str, str]:
    """`module:Class` for the detector and the purifier, where they are the user's."""
    kinds = {key: type(part) for key in _KINDS if (part := getattr(guard, key)) is not None}
    return {
        key: f"{kind.__module__}:{kind.__qualname__}"
        for key, kind in kinds.items()
        if kind not in _KINDS[key][1].values()
    }


def load(
    folder: str | Path,
    classifier: nn.Module | None = None,
    detector: Any = None,
    purifier: Any = None,
    companion: nn.Module | None = None,
) -> Guard:
    """The guard is on the device of a `classifier` that is given, and otherwise on the CPU."""
    manifest, classes = read_manifest(folder), {"detector": detector, "purifier": purifier}
    if manifest.get("classifier", {}) is None and classifier is None:
        raise InputError(
            f"The guard in {folder} was made for a network of your own, whose code is not saved. "
            "Give it as Guard.load(folder, classifier=network), as --classifier module:factory, "
            "or to evaluate.py as classifier.name=module:factory."
        )
    if _has_own_companion(manifest) and companion is None:
        raise InputError(
            f"The guard in {folder} has a companion of your own, whose code is not saved. Give it as "
            "Guard.load(folder, companion=network), as --companion module:factory, or to evaluate.py as "
            "+companion.name=module:factory."
        )
    if companion is not None and not manifest.get("companion"):
        raise InputError(f"The guard in {folder} has no companion. Leave it out, or fit a guard with it.")
    for key, given in classes.items():
        classes[key] = given if given is None or isinstance(given, type) else type(given)
        name = entry.get("name") if isinstance(entry := manifest.get(key), dict) else None
        if name and getattr(classes[key], "__qualname__", None) != str(name).partition(":")[2]:
            raise InputError(
                f"The guard in {folder} has a {key} of your own, {name!r}, whose code is not saved. Give "
                f"its class as Guard.load(folder, {key}=Class), as --{key} module:Class, or to evaluate.py "
                f"as {key}=NAME."
            )
    try:
        weights = (Path(folder) / Path(manifest["weights"]).name).read_bytes()
        if _weights_name(weights) != manifest["weights"]:
            raise ValueError(f"{manifest['weights']} does not match its checksum")
        state = safetensors.torch.load(weights)
        guard = _build(_migrated(manifest), classifier, classes, companion)
        guard.calibration = Calibration(state.pop("calibration")) if "calibration" in state else None
        probe = manifest.get("behaviour") or {}
        fitted = {
            name: Behaviour(state.pop(f"behaviour.{name}"), each)
            for name, each in probe.get("tolerance", {}).items()
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(folder, f"{type(error).__name__}: {error}") from error
    mend = "Pass the one that the guard was made for"
    lent = classifier is not None or companion is not None or own_parts(guard)
    try:
        _load_state(guard, state, classifier)
        changed = _differing(fitted, _behaviours(guard, probe.get("shape"))) if lent and fitted else None
    except (RuntimeError, KeyError) as error:
        if not lent:
            raise damaged(folder, f"its weights do not fit {MANIFEST}") from error
        raise InputError(f"The weights in {folder} do not fit this classifier or part. {mend}.") from error
    if changed:
        raise InputError(
            f"With the weights in {folder}, this {changed} gives other logits or scores than the one that "
            f"was fitted: its code or its normalisation has changed. {mend}, or train the guard again."
        )
    return guard


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] >= 3:
        return manifest
    shape, about = manifest["image_shape"], dict(manifest["about"])
    if purifier := manifest["purifier"]:
        config = purifier["config"] | {
            "regressor": purifier["regressor"],
            "gain": about.pop("file_gain", 1),
        }
        purifier = purifier | {
            "kind": "paper_bm3d",
            "config": config | ({} if config.get("backend") == "package" else {"backend": "auto"}),
        }
    preprocessing = shape and dataclasses.asdict(Preprocessing.squashing(shape))
    if (detector := manifest["detector"])["kind"] == "fused":
        detector = detector | {"kind": "linear_fused"}
    return manifest | {
        "detector": detector,
        "preprocessing": preprocessing,
        "purifier": purifier,
        "noise_tuned": False,
        "about": about,
    }


def _network_entry(network: Any) -> dict[str, Any]:
    kind = next((kind for kind, each in _CLASSIFIERS.items() if type(network) is each), None)
    return {
        "classifier": kind and {"kind": kind, "config": network.config},
        "normalised": type(network) is Normalised,
    }


def _companion_entry(guard: Guard) -> dict[str, Any] | None:
    if guard.companion is None:
        return None
    entry, network = _network_entry(guard.companion.network), guard.companion.network
    shapes = [[each.shape for each in own.state_dict().values()] for own in (network, guard.classifier)]
    # A hardened copy of the user's own network needs no more code than that.
    is_copy = not entry["classifier"] and repr(network) == repr(guard.classifier) and shapes[0] == shapes[1]
    return entry | {"copy": is_copy, "lead": guard.companion.lead}


def _has_own_companion(manifest: Mapping[str, Any]) -> bool:
    entry = manifest.get("companion")
    return isinstance(entry, dict) and not (entry.get("classifier") or entry.get("copy"))


def _network(entry: Mapping[str, Any], given: nn.Module | None) -> nn.Module:
    if given is not None:
        network = copy.deepcopy(given)
        return Normalised(network) if entry.get("normalised") and type(network) is not Normalised else network
    # Never `pretrained`, so that the file cannot ask for a download.
    config = {key: each for key, each in entry["classifier"]["config"].items() if key != "pretrained"}
    return _CLASSIFIERS[entry["classifier"]["kind"]](**config)


@torch.random.fork_rng(devices=[])
def _build(
    manifest: dict[str, Any], lent: nn.Module | None, classes: Mapping[str, Any], robust: nn.Module | None
) -> Guard:
    classifier, companion = _network(manifest, lent), None
    if entry := manifest.get("companion"):
        robust = classifier if entry["copy"] and robust is None else robust
        companion = Companion(_network(entry, robust), float(entry["lead"]))

    def part(key: str) -> Any:
        entry = manifest[key]
        kind = entry and (classes[key] if entry["kind"] == "own" else _KINDS[key][1][entry["kind"]])
        return kind and kind.for_classifier(classifier, **entry["config"])

    _check_threshold(threshold := float(manifest["threshold"]))
    recovery, noise_tuned = (copy.deepcopy(classifier) if manifest[key] else None for key in _COPIES)
    guard = Guard(
        classifier,
        part("detector"),
        threshold,
        part("purifier"),
        recovery,
        manifest["image_shape"],
        Provenance.from_about(manifest["about"]),
        noise_tuned=noise_tuned,
        companion=companion,
    )
    guard.preprocessing = manifest["preprocessing"] and Preprocessing(**manifest["preprocessing"])
    return in_eval_mode(guard)


def _parts(guard: Guard) -> dict[str, nn.Module]:
    parts = {name: getattr(guard, name) for name in ("classifier", *_KINDS, *_COPIES)}
    parts["companion"] = guard.companion and guard.companion.network
    return {name: part for name, part in parts.items() if part is not None}


def _own_state(guard: Guard) -> dict[str, Tensor]:
    def state_of(part: nn.Module) -> dict[str, Tensor]:
        if isinstance(part, TransformersNet):
            return part.published_state()
        return part.own_state() if isinstance(part, Part) else part.state_dict()

    return {f"{name}.{key}": t for name, part in _parts(guard).items() for key, t in state_of(part).items()}


def _load_state(guard: Guard, state: dict[str, Tensor], lender: nn.Module | None) -> None:
    """Weights keep the precision that they were saved in, and what a part learnt keeps its size."""
    if {key.partition(".")[0] for key in state} - _parts(guard).keys():
        raise KeyError("weights of a part that the guard does not have")
    for name, part in _parts(guard).items():
        own = {key.removeprefix(f"{name}."): t for key, t in state.items() if key.startswith(f"{name}.")}
        for key, tensor in part.state_dict(keep_vars=True).items():
            if key in own and isinstance(part, Part) and own[key].shape != tensor.shape:
                tensor.data = own[key].clone()
            elif key in own and own[key].dtype != tensor.dtype:
                tensor.data = tensor.data.to(own[key].dtype)
        if isinstance(part, ClassifierDetector):
            own |= part.classifier.state_dict(prefix="classifier.")
        part.load_state_dict(own)
    guard.to(device_of(guard if lender is None else lender, torch.device("cpu")))


class _Readout(nn.Module):
    """Some of a part's outputs, in the place of logits."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = reseeded(part, 0)

    def forward(self, images: Tensor) -> Tensor:
        outputs = (
            self.part.score(images)[:, None]
            if isinstance(self.part, Detector)
            else self.part(images).flatten(1)
        )
        return outputs[:, :: -(-outputs.shape[1] // _READ_OUT)]


def _behaviours(guard: Guard, shape: Any) -> dict[str, Behaviour]:
    """Of all whose code is not ours, or whose settings may have been changed since it was made."""
    networks = {
        "classifier": guard.classifier,
        "recovery classifier": guard.recovery,
        "noise-tuned classifier": guard.noise_tuned,
        "companion": guard.companion and guard.companion.network,
    }
    networks |= {key: _Readout(getattr(guard, key)) for key in own_parts(guard)}
    return {name: behaviour_of(each, shape) for name, each in networks.items() if shape and each is not None}


def _differing(first: Mapping[str, Behaviour], second: Mapping[str, Behaviour]) -> str | None:
    return next((name for name, each in first.items() if not each.matches(second[name])), None)


def _check_comes_back(
    guard: Guard,
    manifest: dict[str, Any],
    state: dict[str, Tensor],
    behaviours: dict[str, Behaviour],
    shape: Any,
) -> None:
    """Only one architecture is saved, and each part is rebuilt from its `config` and its state dict."""
    watched = (
        guard.detector.classifier if isinstance(guard.detector, ClassifierDetector) else guard.classifier
    )
    try:
        classes = {key: type(getattr(guard, key)) for key in _KINDS}
        lent = None if manifest["classifier"] else guard.classifier
        robust = _parts(guard)["companion"] if _has_own_companion(manifest) else None
        twin = _build(json.loads(json.dumps(manifest)), lent, classes, robust)
        _load_state(twin, packed(state), guard.classifier)
        changed = _differing(behaviours, _behaviours(twin, shape))
    except (RuntimeError, KeyError, TypeError, AttributeError) as error:
        changed = f"layout ({str(error).splitlines()[0][:80]})"
    if watched is not guard.classifier and fingerprint(watched) != fingerprint(guard.classifier):
        changed = "detector's classifier"
    if changed:
        raise InputError(
            f"This guard would give other verdicts once it is loaded, as its {changed} would differ. Build "
            "all its parts on one classifier, with plain arguments, and keep what they learn in buffers."
        )


def _check_threshold(threshold: float) -> None:
    if not threshold < math.inf:
        raise InputError(f"A threshold of {threshold} would flag nothing. Set it on clean images.")


def _entry(part: Any, key: str) -> dict[str, Any] | None:
    base, kinds = _KINDS[key]
    if part is None:
        return None
    if not isinstance(part, base):
        raise InputError(
            f"A {type(part).__name__} cannot be saved. Make it a subclass of advsieve.{base.__name__}."
        )
    own = {"kind": "own", "name": f"{type(part).__module__}:{type(part).__qualname__}"}
    return next(({"kind": kind} for kind, each in kinds.items() if type(part) is each), own) | {
        "config": part.config
    }


def _weights_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"
