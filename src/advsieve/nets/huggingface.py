"""Hugging Face `transformers` classifiers. No code from a model's repository is ever run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from advsieve.errors import InputError
from advsieve.nets.pretrained import Normalised, headless, unavailable
from advsieve.pictures.preprocessing import Preprocessing

# Either way up, and with odd margins, so that only the processor's own steps give its pixels.
_TRIAL_SIZES = ((375, 500), (421, 317), (301, 402), (150, 211))


class TransformersNet(Normalised):
    """`settings` are those of its `config.json`."""

    def __init__(self, name: str, settings: Mapping[str, Any], net: nn.Module | None = None) -> None:
        with _transformers(name) as library:
            if settings["model_type"] == "timm_wrapper":
                raise InputError(f"{name} is a timm model. Give timm's name for it, as timm/NAME.")
            kind = library.CONFIG_MAPPING[settings["model_type"]]
            settings = _declared(settings, kind().to_dict()) | {"num_labels": settings["num_labels"]}
            if net is None:
                net = library.AutoModelForImageClassification.from_config(kind(**settings))
        super().__init__(net)
        self.config = {"name": name, "settings": settings}
        self.net.register_load_state_dict_pre_hook(_rename_published)

    @classmethod
    def named(cls, name: str, state: dict[str, Tensor] | None = None) -> Self:
        """From the Hub or a folder, with the `state` of a fine-tuned copy if there is one."""
        with _transformers(name) as library:
            try:
                config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
                if type(config) not in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
                    raise InputError(f"{name} is not an image classifier. Choose one that is.")
                if state is not None:
                    heads = [t for key, t in state.items() if "classifier" in key and t.ndim == 2]
                    config.num_labels = len(heads[-1]) if heads else config.num_labels
                kind = library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
                kind = (
                    kind[0]
                    if isinstance(kind, tuple) and "Teacher" not in str(config.architectures)
                    else kind
                )
                net, missing = _pretrained(kind[-1] if isinstance(kind, tuple) else kind, name, config, state)
                processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            except InputError:
                raise
            except (OSError, ValueError) as error:
                raise unavailable(name, error) from error
        if missing and state is None:
            raise headless(name)
        if missing:
            raise InputError(
                f"The weights do not fit {name} ({min(missing)}). Give those that it was tuned to."
            )
        named = cls(name, config.to_dict() | {"num_labels": config.num_labels}, net)
        named.normalise_by(*_normalisation(processor))
        named.preprocessing = _matching_preprocessing(named, processor)
        named.class_names = [config.id2label[at].partition(",")[0] for at in range(config.num_labels)]
        if named.class_names[0] == "LABEL_0" or config.num_labels == 1:
            named.class_names = ()
        return named

    def published_state(self) -> dict[str, Tensor]:
        """Under the names that published checkpoints have, which outlast those of the library's modules."""
        from transformers.core_model_loading import revert_weight_conversion

        inner = revert_weight_conversion(self.net, self.net.state_dict())  # type: ignore[arg-type]
        return {"mean": self.mean, "deviation": self.deviation} | {f"net.{k}": t for k, t in inner.items()}


@contextmanager
def _transformers(name: str) -> Iterator[Any]:
    """The library, without its progress bars and loading reports."""
    try:
        import transformers  # slow to import
    except ImportError as error:
        raise InputError(
            f'{name} is a Hugging Face model, which needs transformers. Run: pip install ".[transformers]"'
        ) from error
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


def _declared(settings: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Only the architecture's own settings. Others, such as an attention kernel's name, can fetch code."""
    return {
        key: _declared(value, known[key] or {}) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key in known and not key.startswith("_") and key not in ("id2label", "label2id", "dtype")
    }


def _pretrained(kind: Any, name: str, config: Any, state: dict[str, Tensor] | None) -> tuple[Any, set[str]]:
    """The network, and the names of the weights that it did not get."""
    net, report = kind.from_pretrained(
        name if state is None else None,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    missing = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    return net, {name for name in missing if not name.endswith("num_batches_tracked")}


def _rename_published(net: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    given = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
    if given.keys() == net.state_dict().keys():
        return
    with _transformers(type(net).__name__):
        renamed, missing = _pretrained(type(net), "", net.config, dict(given))
    if not missing:
        for name in given:
            del state[prefix + name]
        state |= renamed.state_dict(prefix=prefix)


def _normalisation(processor: Any) -> tuple[Sequence[float], Sequence[float]]:
    """For images in [0, 1]."""
    scale = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    values = (
        (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    )
    mean, deviation = ((np.atleast_1d(each) / scale).tolist() for each in values)
    return mean, deviation


def _matching_preprocessing(net: TransformersNet, processor: Any) -> Preprocessing:
    """Each processor reads its settings in a way of its own, so the readings are tried against it."""
    noise = np.random.default_rng(0)
    pictures = [
        Image.fromarray(noise.integers(256, size=(*each, 3), dtype=np.uint8)) for each in _TRIAL_SIZES
    ]
    wanted = [processor(each, return_tensors="pt")["pixel_values"][0] for each in pictures]
    size, share = dict(processor.size), getattr(processor, "crop_pct", None) or 224 / 256
    resizes: list[Any] = ["stretch", (size.get("height"), size.get("width"))]
    resizes += [edge := size.get("shortest_edge") or 0, int(edge / share)]
    interpolation = Image.Resampling(processor.resample).name.lower()
    for resize, arithmetic in product(resizes, ("uint8", "pillow")):
        with suppress(InputError):
            steps = Preprocessing(wanted[0].shape, resize, interpolation, arithmetic, floor_crop=True)
            ours = ((steps(each) / 255 - net.mean) / net.deviation for each in pictures)
            if all(
                a.shape == b.shape and torch.allclose(a, b, atol=1e-4)
                for a, b in zip(ours, wanted, strict=True)
            ):
                return steps
    raise InputError(
        f"The image processor of {net.config['name']} does more than resize, crop and normalise. Wrap the "
        "model in a function of your own, and give that as module:factory with dataset.resize."
    )
