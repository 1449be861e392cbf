"""The base class of every part of the run config."""

import re
import typing
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, PositiveInt, model_validator


def _read_exponent(value: Any) -> Any:
    is_short = isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value)
    return Decimal(value) if is_short else value


Count = Annotated[PositiveInt, BeforeValidator(_read_exponent)]
"""May be written as 3e11."""
CountOrZero = Annotated[NonNegativeInt, BeforeValidator(_read_exponent)]


class Section(BaseModel):
    """Typed, immutable, and closed to unknown keys. A field's docstring is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_text_as_lists(cls, fields: Any) -> Any:
        """A flag can't tell a list of one from its item, and people write pairs as 0.9,0.95."""
        if not isinstance(fields, dict):
            return fields
        lists = {name for name, field in cls.model_fields.items() if _is_list_of_numbers(field.annotation)}
        return {
            name: value.split(",") if name in lists and isinstance(value, str) else value
            for name, value in fields.items()
        }


def _is_list_of_numbers(annotation: Any) -> bool:
    for kind in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(kind) in (list, tuple):
            item = typing.get_args(kind)[0]
            return (typing.get_args(item) or [item])[0] in (int, float)
    return False
