"""The types of the settings' values, which accept the forms that people write, such as 1e3 and 8h."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from evolve.core.errors import suggest

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PLUG_IN = re.compile(r"\w+(\.\w+)*:\w+")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    # YAML reads 1e3 as a string.
    return (
        float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", value) else value
    )


def _duration(unit: str) -> BeforeValidator:
    def convert(value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) *(s|m|min|h|d)", value.lower())):
            return float(match[1]) * _SECONDS[match[2]] / _SECONDS[unit]
        return _number(value)

    return BeforeValidator(convert)


def is_plug_in(name: str) -> bool:
    """Return whether a name has the form module:name."""
    return bool(_PLUG_IN.fullmatch(name))


def choice_or_plug_in(*choices: str) -> AfterValidator:
    """Return a validator that accepts one of the choices, in any case, or a plug-in's name."""

    def check(value: str) -> str:
        if is_plug_in(value):
            return value
        if value.lower() not in choices:
            raise ValueError(f"should be {', '.join(choices)}, or a module:name of your own")
        return value.lower()

    return AfterValidator(check)


def error_at(key: str, message: str) -> PydanticCustomError:
    """Return a validation error that points at one key of the mapping being checked."""
    return PydanticCustomError("at_key", "{message}", {"key": key, "message": message})


NUMBER = BeforeValidator(_number)
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(gt=0), NUMBER]
CountOrZero = Annotated[int, Field(ge=0), NUMBER]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), _duration("s")]
Minutes = Annotated[float, Field(gt=0, allow_inf_nan=False), _duration("min")]
Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
]


class Section(BaseModel):
    """A mapping of settings. It refuses unknown keys, and takes an empty value for the default."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        for key in data:
            if key not in cls.model_fields:
                raise error_at(str(key), f"unknown setting; {suggest(str(key), cls.model_fields)}")
        return {key: value for key, value in data.items() if value is not None}
