"""The base class of the config's sections, and the value types that their keys share."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tigon.runtime.files import expand_home


class Section(BaseModel):
    """A group of related config keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,  # Only whole configs are validated, so a section needs no validator of its own.
    )


def _split_commas(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _expand_exponent(value: object) -> object:
    """Lets an integer be written as 1e6, which pydantic reads only as a float."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _count_or_auto(value: object) -> object:
    if value != "auto" and not (str(value).isdecimal() and 0 < int(str(value)) <= 2**20):
        raise ValueError("it must be auto, or a whole number from 1")
    return value


COMMA_SEPARATED = BeforeValidator(_split_commas)

Integer = Annotated[int, BeforeValidator(_expand_exponent), Field(lt=2**63)]
Count = Annotated[Integer, Field(gt=0)]
CountOrAuto = Annotated[int | Literal["auto"], BeforeValidator(_count_or_auto)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], COMMA_SEPARATED]
UserPath = Annotated[Path, AfterValidator(expand_home)]
