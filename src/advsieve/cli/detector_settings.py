"""A detector's config."""

from typing import Any, Self, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from advsieve.cli.section import Number
from advsieve.detectors import DETECTORS
from advsieve.errors import InputError


class DetectorSettings(BaseModel):
    """Keys other than `name` are the detector's own."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @model_validator(mode="after")
    def _convert(self) -> Self:
        """To a built-in detector's types. Hydra hands `off` over as text, which would count as true."""
        types = get_type_hints(DETECTORS[self.name].__init__) if self.name in DETECTORS else {}
        for key in types.keys() & self.options.keys():
            adapter: TypeAdapter[Any] = TypeAdapter(Number if types[key] is float else types[key])
            try:
                self.options[key] = adapter.validate_python(self.options[key])
            except ValidationError as error:
                raise InputError(
                    f"Cannot use {key}={self.options[key]}. {error.errors()[0]['msg']}."
                ) from error
        return self
