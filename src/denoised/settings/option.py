"""How an option is declared: once, as a field of a group."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.fields import FieldInfo


@dataclass(frozen=True, kw_only=True)
class Also:
    """An option's other flags."""

    flags: str = ""
    off: str = ""  # flags that turn a switch off
    metavar: str | None = None
    only: bool = False  # the option has no flag but these


def _split(value: Any) -> Any:
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        parts = ",".join(value).split(",")
        return [part.strip() for part in parts if part.strip()]
    return value


LISTED = BeforeValidator(_split)  # a list, which may also be written with commas or a repeated flag


class Options(BaseModel):
    """A group of options. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )


def spellings(field: FieldInfo) -> Also:
    """Returns the other flags that an option declares."""
    for annotation in field.metadata:
        if isinstance(annotation, Also):
            return annotation
    return Also()
