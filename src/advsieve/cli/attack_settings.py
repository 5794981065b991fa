"""An attack's config, and the attack that it makes."""

import dataclasses
from importlib import import_module
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from advsieve.adaptive.plan import Effort
from advsieve.attacks.base import Attack
from advsieve.attacks.budget import Budget, Norm
from advsieve.cli.section import Number, Section, fraction
from advsieve.errors import InputError

# Imported by name, so that ART loads only when it is asked for.
METHODS = {
    "pgd": ("attacks.pgd", "Pgd"),
    "cw": ("attacks.carlini", "CarliniWagner"),
    "deepfool": ("attacks.deepfool", "DeepFool"),
    "square": ("attacks.square", "Square"),
    "evolution": ("attacks.evolution", "Evolution"),
    "art": ("art", "ArtAttack"),
}


class AttackSettings(BaseModel):
    """Keys other than these are the method's own. With no `eps`, the budget is the run's."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)
    knows: Literal["classifier"] = "classifier"
    method: str = "pgd"
    norm: Norm
    eps: Number | None = None
    rounded: bool = True

    def build(self, default: Budget | None) -> Attack:
        if self.method not in METHODS:
            raise InputError(f"There is no attack method {self.method!r}. Choose from: {', '.join(METHODS)}.")
        if self.eps is None and default is None:
            raise InputError("An L1 attack has no default budget. Give it an eps of its own.")
        module, name = METHODS[self.method]
        kind, options = getattr(import_module(f"advsieve.{module}"), name), _numbers(self.model_extra or {})
        known = [field.name for field in dataclasses.fields(kind) if field.name != "budget"]
        if unknown := set(options) - set(known):
            raise InputError(
                f"The {self.method} attack has no setting {min(unknown)!r}. It has: {', '.join(known)}."
            )
        budget = Budget(self.norm, getattr(default, "eps", 0) if self.eps is None else self.eps, self.rounded)
        try:
            return TypeAdapter(kind).validate_python(options | {"budget": budget})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = (
                problem.get("ctx", {}).get("error")
                or f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}."
            )
            raise InputError(f"Cannot make the {self.method} attack. {cause}") from error


class AuditSettings(Section):
    knows: Literal["guard"]
    norm: Literal["linf", "l2"]
    effort: Effort


def _numbers(value: Any) -> Any:
    """The same, with fractions such as `1/255` worked out."""
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items()}
    return fraction(value) if isinstance(value, str) and "/" in value else value
