"""The composed config, checked and typed. An unknown key is an error, even one added with `+`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from advsieve.adaptive.plan import Adaptive
from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget, check_eps
from advsieve.calibration import images_needed
from advsieve.cli.attack_settings import AttackSettings, AuditSettings
from advsieve.cli.detector_settings import DetectorSettings
from advsieve.cli.section import Number, Section, UserPath
from advsieve.errors import InputError
from advsieve.loops.hardening import Hardening
from advsieve.loops.training import Recipe
from advsieve.stages.labels import PurifierPlan
from advsieve.stages.recovery import RecoveryPlan
from advsieve.stages.regressor import RegressorPlan
from advsieve.studies.leaderboard import LeaderboardPlan
from advsieve.studies.nss_paper import NssPlan
from advsieve.studies.shuffle_paper import ShufflePlan

AttackName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z]\w*$")]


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
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: PositiveInt
    num_nodes: PositiveInt
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"]
    progress: bool


class LoggerSettings(Section):
    name: Literal["wandb", "csv"]
    mode: Literal["offline", "online", "disabled"] = "disabled"
    project: str = "advsieve"
    entity: str | None = None


class SuiteSettings(Section):
    # Values that the attacks share by interpolation.
    steps: PositiveInt | None = None
    cw_steps: PositiveInt | None = None
    attacks: dict[AttackName, Annotated[AttackSettings | AuditSettings, Field(discriminator="knows")]]


class Settings(Section):
    dataset: DatasetSettings
    attack: AttackSettings
    trainer: TrainerSettings
    logger: LoggerSettings
    data_dir: UserPath | None
    output_dir: UserPath
    seed: Annotated[NonNegativeInt, Field(lt=2**63)]
    eps: Number
    eps_l2: Number | None
    false_alarm: Number | None

    @model_validator(mode="before")
    @classmethod
    def _default_eps(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"eps": values["dataset"].get("eps")} if values.get("eps") is None else values

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        check_eps(self.eps)
        self.budget("l2")
        self.build(self.attack)
        if self.false_alarm is not None:
            images_needed(self.false_alarm)
        return self

    def budget(self, norm: Literal["linf", "l2"]) -> Budget:
        """Unless it is given, the L2 budget is the data set's, scaled as `eps` is."""
        if norm == "linf":
            return Budget(norm, self.eps)
        scale = self.eps / self.dataset.eps if self.dataset.eps else 1.0
        return Budget(norm, self.dataset.eps_l2 * scale if self.eps_l2 is None else self.eps_l2)

    def build(self, attack: AttackSettings) -> Attack:
        return attack.build(None if attack.norm == "l1" else self.budget(attack.norm))

    def attacks(self, suite: SuiteSettings) -> dict[str, Attack | Adaptive]:
        return {
            name: self.build(each)
            if isinstance(each, AttackSettings)
            else Adaptive(self.budget(each.norm), each.effort)
            for name, each in suite.attacks.items()
        }

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        key, cause = ".".join(map(str, problem["loc"])), problem.get("ctx", {}).get("error", problem["msg"])
        if isinstance(cause, InputError):
            raise InputError(f"{key}: {cause}" if key else str(cause))
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise InputError(f"There is no setting {key!r}. Add --help to see them all.")
        if problem["type"] == "missing":
            raise InputError(f"These choices leave {key} without a value. Add +{key}=VALUE, or change them.")
        raise InputError(f"Cannot use {key}={problem['input']}: {str(cause)[0].lower()}{str(cause)[1:]}.")


class ClassifierSettings(Section):
    widths: Annotated[list[PositiveInt], Field(min_length=1)]
    weights: UserPath | None
    training: Recipe
    contrast: Annotated[float, Field(ge=0)] = 0.0
    hardening: Hardening | None = None


class GivenClassifier(BaseModel):
    """Keys other than these are arguments for the user's own factory."""

    model_config = ConfigDict(extra="allow", frozen=True, serialize_by_alias=True)
    name: str | None = None
    target: str | None = Field(None, alias="_target_")
    weights: UserPath | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None

    @property
    def source(self) -> str | None:
        if self.target is None or ":" in self.target:
            return self.target or self.name
        return ":".join(self.target.rsplit(".", 1)) if "." in self.target else f"{self.target}:"


class TrainSettings(Settings):
    overwrite: bool
    classifier: ClassifierSettings
    detector: DetectorSettings
    purifier: PurifierPlan | None = None
    regressor: RegressorPlan
    recovery: RecoveryPlan | None = None
    nss_paper: NssPlan | None = None
    suite: SuiteSettings = SuiteSettings(attacks={})


class GivenTrainSettings(Settings):
    """For a classifier that is not trained here. The regressor and recovery follow from the data's size."""

    overwrite: bool
    classifier: GivenClassifier
    detector: DetectorSettings
    purifier: PurifierPlan | None = None


class EvaluateSettings(Settings):
    classifier: GivenClassifier
    detector: DetectorSettings | None = None
    suite: SuiteSettings
    guard: UserPath | None
    limit: PositiveInt | None
    shuffle_paper: ShufflePlan | None = None
    leaderboard: LeaderboardPlan | None = None

    @field_validator("leaderboard")
    @classmethod
    def _convert_entries(cls, plan: LeaderboardPlan | None) -> LeaderboardPlan | None:
        if plan is None:
            return None
        entries = {name: DetectorSettings(**each).model_dump() for name, each in plan.detectors.items()}
        return replace(plan, detectors=entries)
