"""The options as command-line flags."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from denoised.settings import Settings
from denoised.settings.option import Options, spellings

Group = tuple[str, dict[str, FieldInfo]]


def groups(*kinds: type[Options]) -> Iterator[Group]:
    """Yields the title and fields of each group of options, by default those of `Settings`."""
    for group in kinds or Settings.__bases__:
        assert issubclass(group, Options)
        yield group.__doc__ or "", group.model_fields


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags(name: str, field: FieldInfo) -> list[str]:
    others = spellings(field).flags.split()
    if spellings(field).only:
        return others
    return sorted([flag(name), *others], key=lambda each: each.startswith("--"))


def off_flags(name: str, field: FieldInfo) -> list[str]:
    if not is_switch(field) or spellings(field).only:
        return []
    return [flag(f"no_{name}"), *spellings(field).off.split()]


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def value_name(field: FieldInfo) -> str:
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    names = {int: "N", float: "X", Path: "FILE"}
    usual = "|".join([names[kind] for kind in kinds if kind in names] + choices)
    return spellings(field).metavar or usual or "TEXT"


def help_text(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if field.default_factory or field.default in (None, ""):
        return text
    default = {True: "on", False: "off"}[field.default] if is_switch(field) else field.default
    return f"{text} Default: {default}."


def add_flags(parser: argparse.ArgumentParser, these: Iterable[Group]) -> None:
    """Adds the options to a parser. Values stay strings, as `Settings` validates every source."""
    for title, fields in these:
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            shared: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            names, text = flags(name, field), help_text(field).replace("%", "%%")
            if is_switch(field):
                group.add_argument(*names, action="store_true", help=text, **shared)
                if off := off_flags(name, field):
                    group.add_argument(*off, action="store_false", **shared)
            else:
                shared["action"] = "append" if get_origin(field.annotation) is list else "store"
                group.add_argument(*names, metavar=value_name(field), help=text, **shared)
