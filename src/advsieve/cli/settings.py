"""The composed config, checked and typed. An unknown key is an error, even one added with `+`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from advsieve.adaptive.plan import Effort
from advsieve.attacks.budget import Budget, check_eps
from advsieve.attacks.pgd import Pgd
from advsieve.calibration import images_needed
from advsieve.errors import InputError
from advsieve.loops.training import Recipe
from advsieve.stages.audit import Adaptive
from advsieve.stages.labels import PurifierPlan
from advsieve.stages.recovery import RecoveryPlan
from advsieve.stages.regressor import RegressorPlan


def _fraction(value: Any) -> float:
    """Hydra hands `8/255` over as text."""
    try:
        return float(Fraction(str(value).replace(" ", "")))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError("it must be a number or a fraction, such as 0.02 or 8/255") from None


Number = Annotated[float, BeforeValidator(_fraction)]
UserPath = Annotated[Path, BeforeValidator(lambda value: Path(str(value)).expanduser())]
AttackName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z]\w*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DatasetSettings(Section):
    name: str
    classes: PositiveInt
    eps: Number
    eps_l2: Number
    defence: PositiveInt
    calibration: PositiveInt
    limit: PositiveInt | None
    pairs: PositiveInt | None = None
    pretrained: str | None = None
    # The data set whose training images include this one's test images.
    part_of: str | None = None


class DetectorSettings(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}


class AttackSettings(Section):
    knows: Literal["classifier"]
    norm: Literal["linf", "l2"]
    steps: PositiveInt
    travel: Annotated[Number, Field(gt=0)]
    random_start: bool
    targeted: bool


class AuditSettings(Section):
    knows: Literal["guard"]
    norm: Literal["linf", "l2"]
    effort: Effort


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

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        check_eps(self.eps)
        self.budget("l2")
        if self.false_alarm is not None:
            images_needed(self.false_alarm)
        return self

    def budget(self, norm: Literal["linf", "l2"]) -> Budget:
        """Unless it is given, the L2 budget is the data set's, scaled as `eps` is."""
        if norm == "linf":
            return Budget(norm, self.eps)
        scale = self.eps / self.dataset.eps if self.dataset.eps else 1.0
        return Budget(norm, self.dataset.eps_l2 * scale if self.eps_l2 is None else self.eps_l2)

    def pgd(self, attack: AttackSettings) -> Pgd:
        return Pgd(
            self.budget(attack.norm), attack.steps, attack.travel, attack.random_start, attack.targeted
        )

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
        raise InputError(f"Cannot use {key}={problem['input']}: {str(cause)[0].lower()}{str(cause)[1:]}.")


class ClassifierSettings(Section):
    widths: Annotated[list[PositiveInt], Field(min_length=1)]
    weights: UserPath | None
    training: Recipe


class TrainSettings(Settings):
    classifier: ClassifierSettings
    detector: DetectorSettings
    purifier: PurifierPlan
    regressor: RegressorPlan
    recovery: RecoveryPlan | None = None


class PretrainedSettings(Section):
    name: str | None
    weights: UserPath | None


class SuiteSettings(Section):
    attacks: dict[AttackName, Annotated[AttackSettings | AuditSettings, Field(discriminator="knows")]]


class EvaluateSettings(Settings):
    classifier: PretrainedSettings
    detector: DetectorSettings | None = None
    suite: SuiteSettings
    guard: UserPath | None
    limit: PositiveInt | None

    def attacks(self) -> dict[str, Pgd | Adaptive]:
        return {
            name: self.pgd(each)
            if isinstance(each, AttackSettings)
            else Adaptive(self.budget(each.norm), each.effort)
            for name, each in self.suite.attacks.items()
        }
