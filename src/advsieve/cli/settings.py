"""The composed config, checked and typed without loading torch. An unknown key is an error, even with `+`."""

import ast
import difflib
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from advsieve.cli.numbers import fraction
from advsieve.errors import InputError, check_eps, check_rate
from advsieve.training.recipe import (
    Certification,
    Hardening,
    Recipe,
    RecoveryPlan,
    RegressorPlan,
    SmoothingPlan,
)

Number = Annotated[float, BeforeValidator(fraction)]
UserPath = Annotated[Path, BeforeValidator(lambda value: Path(str(value)).expanduser())]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z]\w*$")]
# A `_target_` and its arguments, which are checked when it is built.
Built = dict[str, Any]
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
_BRANCHES = ("bool", "int", "float", "str")


def converted(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as that type, or one line on what is wrong with the setting `key`."""
    try:
        # In a list, since only then does the config reach a dataclass.
        return TypeAdapter(list[kind], config=_STRICT).validate_python([value])[0]
    except ValidationError as error:
        problem = error.errors()[0]
    # Pydantic also names the branch of a union, which is no key.
    path = [str(each) for each in problem["loc"] if str(each).isidentifier() and str(each) not in _BRANCHES]
    key, cause = ".".join(filter(None, [key, *path])), problem.get("ctx", {}).get("error", problem["msg"])
    if isinstance(cause, InputError):
        raise InputError(f"{key}: {cause}" if key else str(cause))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        raise InputError(f"There is no setting {key!r}. Add --help to see them all.")
    if problem["type"] == "missing":
        raise InputError(f"These choices leave {key} without a value. Add +{key}=VALUE, or change them.")
    raise InputError(f"Cannot use {key}={problem['input']}: {str(cause)[0].lower()}{str(cause)[1:]}.")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class DatasetSettings(Section):
    name: str
    classes: PositiveInt | None = None
    class_names: Sequence[str] = ()
    eps: Number
    eps_l2: Number
    defence: PositiveInt
    calibration: PositiveInt
    limit: PositiveInt | None
    pairs: PositiveInt | None = None
    pretrained: str | None = None
    # The data set whose training images include this one's test images.
    part_of: str | None = None
    # For pictures that come in many sizes.
    size: PositiveInt | Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    resize: PositiveInt | Literal["stretch"] | None = None
    interpolation: str | None = None
    channels: Literal[1, 3] | None = None
    labelled: bool = True

    @field_validator("resize", mode="before")
    @classmethod
    def _check_resize(cls, value: Any) -> Any:
        if value not in (None, "stretch") and not (type(value) is int and value > 0):
            raise ValueError("it must be the short side's length in pixels, such as 256, or stretch")
        return value


class TrainerSettings(Section):
    """Other keys are those of Lightning's Trainer."""

    model_config = ConfigDict(extra="allow")
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] | Built
    devices: PositiveInt | Literal["auto", -1] | list[NonNegativeInt]
    num_nodes: PositiveInt
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"]
    progress: bool

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        known = _trainer_keys() if self.model_extra else []
        for key in set(self.model_extra or ()) - set(known):
            close = difflib.get_close_matches(key, known, 1)
            raise InputError(
                f"Lightning's Trainer has no {key!r}." + "".join(f" Did you mean {each}?" for each in close)
            )
        return self


def _trainer_keys() -> list[str]:
    """From its source, since importing Lightning takes seconds."""
    source = Path(find_spec("pytorch_lightning").origin).with_name("trainer") / "trainer.py"  # type: ignore[union-attr, arg-type]
    functions = (
        each for each in ast.walk(ast.parse(source.read_bytes())) if isinstance(each, ast.FunctionDef)
    )
    return [each.arg for each in next(each for each in functions if each.name == "__init__").args.kwonlyargs]


class LoggerSettings(Section):
    name: Literal["wandb", "csv"]
    mode: Literal["offline", "online", "disabled"] = "disabled"
    project: str = "advsieve"
    entity: str | None = None


class AttackSettings(Section):
    """Other keys are the attack's own. With no `eps`, the budget is `eps_scale` times the run's."""

    model_config = ConfigDict(extra="allow")
    knows: Literal["classifier", "queries", "recipe", "guard"] = "classifier"
    norm: Literal["linf", "l2", "l1"] = "linf"
    eps: Number | None = None
    eps_scale: Annotated[Number, Field(ge=0)] = 1
    rounded: bool = True
    threat: Built | None = None
    upload: dict[str, Any] | None = None


class SuiteSettings(Section):
    # Values that the attacks share by interpolation.
    steps: PositiveInt | None = None
    cw_steps: PositiveInt | None = None
    attacks: dict[Name, AttackSettings]
    certification: Certification | None = None


class ClassifierSettings(Section):
    """It is trained if it has a `training` recipe and no `weights`, or is to `finetune` those. Other keys
    are arguments for the user's own network.
    """

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)
    name: str | None
    target: str | None = Field(alias="_target_")
    weights: UserPath | None
    mean: list[float] | None
    std: list[PositiveFloat] | None
    training: Recipe | None = None
    hardening: Hardening | None = None
    finetune: bool = False

    @property
    def source(self) -> str | None:
        if self.target is None or ":" in self.target:
            return self.target or self.name
        return ":".join(self.target.rsplit(".", 1)) if "." in self.target else f"{self.target}:"

    @property
    def recipe(self) -> Recipe | None:
        return self.training if self.finetune or self.weights is None else None


class OwnNetwork(Section):
    """A `module:factory`. Other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    name: str


class Settings(Section):
    job: str  # the function that runs them
    dataset: DatasetSettings
    classifier: ClassifierSettings
    detector: Built | None = None
    purifier: Built | None = None
    regressor: RegressorPlan | None = None
    recovery: RecoveryPlan | None = None
    attack: AttackSettings
    suite: SuiteSettings = SuiteSettings(attacks={})
    trainer: TrainerSettings
    callbacks: dict[str, Built] = {}
    logger: LoggerSettings
    data_dir: UserPath | None
    output_dir: UserPath
    seed: Annotated[NonNegativeInt, Field(lt=2**63)]
    eps: Number | None
    eps_l2: Annotated[Number, Field(ge=0)] | None
    false_alarm: Number | None

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        check_eps(self.linf)
        if self.false_alarm is not None:
            check_rate(self.false_alarm)
        return self

    @property
    def linf(self) -> float:
        return self.dataset.eps if self.eps is None else self.eps

    @property
    def l2(self) -> float:
        """Unless it is given, the data set's, scaled as `eps` is."""
        scale = self.linf / self.dataset.eps if self.dataset.eps else 1.0
        return self.dataset.eps_l2 * scale if self.eps_l2 is None else self.eps_l2

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json", fallback=repr)


class TrainSettings(Settings):
    overwrite: bool
    companion: ClassifierSettings | None = None
    give_up: Number | None = None
    smoothing: SmoothingPlan | None = None
    nss_paper: dict[str, Any] | None = None

    @property
    def trains_companion(self) -> bool:
        wanted = self.companion
        return bool(wanted and wanted.training and (wanted.finetune or not (wanted.source or wanted.weights)))


class EvaluateSettings(Settings):
    guard: UserPath | None
    companion: OwnNetwork | None = None
    limit: PositiveInt | None
    shuffle_paper: dict[str, Any] | None = None
    leaderboard: dict[str, Any] | None = None


def parse(command: str, values: dict[str, Any]) -> Any:
    # Hydra files a config under its group's name unless the header comes before all else.
    if "experiment" in values:
        raise InputError("The experiment's file must have `# @package _global_` as its very first line.")
    return converted(TrainSettings if command == "train" else EvaluateSettings, _with_factories(values))


def _with_factories(values: Any, key: str = "") -> Any:
    """An optimiser or scheduler becomes what makes one, as a recipe holds it."""
    if not isinstance(values, dict):
        return values
    if key in ("optimizer", "scheduler") and "_target_" in values:
        from advsieve.cli.build import factory  # torch is slow to import

        return factory(values)
    return {name: _with_factories(each, name) for name, each in values.items()}
