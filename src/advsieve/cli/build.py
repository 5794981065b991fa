"""From settings to objects, by their `_target_`."""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, get_type_hints

from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, instantiate
from pydantic import PydanticSchemaGenerationError
from torch import nn

from advsieve.adaptive.plan import Adaptive
from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget
from advsieve.cli.numbers import fraction
from advsieve.cli.settings import AttackSettings, Built, Settings, converted
from advsieve.detectors import DETECTORS, Detector
from advsieve.errors import InputError
from advsieve.nets.named import imported
from advsieve.purifiers import Purifier

# Short names for a `_target_`. ART loads only when it is asked for.
METHODS = {
    "pgd": "advsieve.attacks.pgd.Pgd",
    "cw": "advsieve.attacks.carlini.CarliniWagner",
    "deepfool": "advsieve.attacks.deepfool.DeepFool",
    "square": "advsieve.attacks.square.Square",
    "rays": "advsieve.attacks.rays.RayS",
    "transfer": "advsieve.training.transfer.Transfer",
    "evolution": "advsieve.attacks.evolution.Evolution",
    "art": "advsieve.art.ArtAttack",
}
# Those of an attacker who aims at the guard too.
_AWARE = {"audit": "advsieve.adaptive.plan.Adaptive", "smallest": "advsieve.adaptive.smallest.SmallestAttack"}


def factory(config: Built, key: str = "") -> partial[Any]:
    """The `_target_` with its arguments, each converted to its annotated type. Hydra hands `off` and `1/255`
    over as text.
    """
    if "_target_" not in config:
        raise InputError(f"{key} names nothing to build. Give it a _target_, such as my_module.MyClass.")
    target = imported(config["_target_"])
    arguments = instantiated(
        {name: each for name, each in config.items() if name not in ("_target_", "_partial_")}
    )
    takes = inspect.signature(target, annotation_format=Format.STRING).parameters
    unknown = [name for name in arguments if name not in takes]
    if unknown and not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
        known = ", ".join(name for name in takes if name not in ("classifier", "budget"))
        raise InputError(f"{config['_target_']} has no setting {unknown[0]!r}. It has: {known}.")
    types = {}
    with suppress(NameError, TypeError):
        types = get_type_hints(target.__init__ if isinstance(target, type) else target)  # type: ignore[misc]
    for name in arguments.keys() & types.keys():
        with suppress(PydanticSchemaGenerationError):
            arguments[name] = converted(types[name], arguments[name], name)
    return partial(target, **arguments)


def instantiated(values: Any) -> Any:
    """The same, with each `_target_` inside built and each fraction worked out."""
    if isinstance(values, str) and "/" in values:
        with suppress(ValueError):
            return fraction(values)
    if isinstance(values, list):
        return [*map(instantiated, values)]
    if not isinstance(values, dict):
        return values
    if "_target_" not in values:
        return {name: instantiated(each) for name, each in values.items()}
    imported(values["_target_"])
    try:
        # The user typed these, and may name any code. Nothing from a saved guard comes this way.
        return instantiate(values, _convert_="all", _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS)
    except InstantiationException as error:
        raise InputError(f"Cannot build {values['_target_']}: {error.__cause__ or error}.") from error


def part_factory(config: Built, base: Any) -> partial[Any]:
    """`name` also serves for a detector's `_target_`, and may be a built-in one's short name."""
    if base is Detector and "name" in config:
        name, config = config["name"], {key: each for key, each in config.items() if key != "name"}
        if name not in DETECTORS and ":" not in name:
            raise InputError(
                f"There is no detector {name!r}. Choose from: {', '.join(DETECTORS)}, or module:Class."
            )
        config["_target_"] = name if ":" in name else f"advsieve.detectors:{DETECTORS[name].__name__}"
    made = factory(config, base.__name__.lower())
    if not (isinstance(made.func, type) and issubclass(made.func, base)):
        raise InputError(f"{config['_target_']} must be a subclass of advsieve.{base.__name__}.")
    return made


def part(config: Built, base: type[Detector] | type[Purifier], classifier: nn.Module) -> Any:
    made = part_factory(config, base)
    try:
        return made.func.for_classifier(classifier, **made.keywords)  # type: ignore[attr-defined]
    except TypeError as error:
        raise InputError(f"Cannot build {made.func.__name__}: {error}. Check its settings.") from error


def attack(settings: Settings, wanted: AttackSettings) -> Any:
    if wanted.eps is None and wanted.norm == "l1":
        raise InputError("An L1 attack has no default budget. Give it an eps of its own.")
    usual = (
        min(1.0, settings.linf * wanted.eps_scale)
        if wanted.norm == "linf"
        else settings.l2 * wanted.eps_scale
    )
    upload = None if wanted.upload is None else factory({"_target_": "advsieve.Upload"} | wanted.upload)()
    threat = factory(wanted.threat, "threat") if wanted.threat else Budget
    config = dict(wanted.model_extra or {})
    methods, usual_method = (METHODS, "pgd") if wanted.knows == "classifier" else (_AWARE, "audit")
    if (method := config.pop("method", usual_method)) not in methods:
        raise InputError(f"There is no attack method {method!r}. Choose from: {', '.join(methods)}.")
    target = methods[method]
    config |= {"knows": wanted.knows} if method == "audit" else {}
    try:
        budget = threat(wanted.norm, usual if wanted.eps is None else wanted.eps, wanted.rounded, upload)
        return factory({"_target_": target} | config)(budget=budget)
    except TypeError as error:
        raise InputError(f"Cannot build the attack: {error}. Check its settings.") from error


def attacks(settings: Settings) -> Mapping[str, Attack | Adaptive]:
    return {name: attack(settings, each) for name, each in settings.suite.attacks.items()}


def chosen_attack(settings: Settings) -> Attack | None:
    """What `attack=` asks the parts to learn from, unless it is what they learn from anyway."""
    from advsieve.loops.sets import usual_attack  # Lightning is slow to import

    built = attack(settings, settings.attack)
    return None if built == usual_attack(settings.linf) else built
