"""The options as command-line flags."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from denoised.settings import Settings
from denoised.settings.option import Options, spellings

_VALUE_NAMES = {int: "N", float: "X", Path: "FILE"}


class Group(NamedTuple):
    """The options under one heading of the help."""

    title: str
    fields: dict[str, FieldInfo]


def groups(*kinds: type[Options]) -> list[Group]:
    """Returns a group for each class of options, by default for the bases of `Settings`."""
    found = []
    for kind in kinds or Settings.__bases__:
        assert issubclass(kind, Options)
        found.append(Group(kind.__doc__ or "", kind.model_fields))
    return found


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags(name: str, field: FieldInfo) -> list[str]:
    """Returns the flags that set an option, the short ones first."""
    also = spellings(field)
    if also.only:
        return also.flags.split()
    return sorted([flag(name), *also.flags.split()], key=lambda word: word.startswith("--"))


def off_flags(name: str, field: FieldInfo) -> list[str]:
    """Returns the flags that turn a switch off."""
    also = spellings(field)
    if also.only or not is_switch(field):
        return []
    return [flag(f"no_{name}"), *also.off.split()]


def all_flags(option_groups: Iterable[Group]) -> list[str]:
    found = []
    for group in option_groups:
        for name, field in group.fields.items():
            found += flags(name, field)
            found += off_flags(name, field)
    return found


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def value_name(field: FieldInfo) -> str:
    """Returns what stands for the option's value in the help, such as N or on|off."""
    if metavar := spellings(field).metavar:
        return metavar
    kinds = [field.annotation, *get_args(field.annotation)]
    names = [_VALUE_NAMES[kind] for kind in kinds if kind in _VALUE_NAMES]
    for kind in kinds:
        if get_origin(kind) is Literal:
            names += get_args(kind)
    return "|".join(names) or "TEXT"


def help_text(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if field.default_factory or field.default in (None, ""):
        return text
    if is_switch(field):
        return f"{text} Default: {'on' if field.default else 'off'}."
    return f"{text} Default: {field.default}."


def add_flags(parser: argparse.ArgumentParser, option_groups: Iterable[Group]) -> None:
    """Adds the options to a parser. Values stay strings, as `Settings` validates every source."""
    for title, fields in option_groups:
        section = parser.add_argument_group(title)
        for name, field in fields.items():
            shared: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            names = flags(name, field)
            text = help_text(field).replace("%", "%%")
            if is_switch(field):
                section.add_argument(*names, action="store_true", help=text, **shared)
                if off := off_flags(name, field):
                    section.add_argument(*off, action="store_false", **shared)
            else:
                shared["action"] = "append" if get_origin(field.annotation) is list else "store"
                section.add_argument(*names, metavar=value_name(field), help=text, **shared)


def as_arguments(parsed: Mapping[str, Any]) -> list[str]:
    """Returns a command line for these values of the server's flags, as a parser gave them."""
    arguments = []
    for name, value in parsed.items():
        if isinstance(value, bool):
            arguments.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            arguments += [f"{flag(name)}={item}" for item in value]
        else:
            arguments.append(f"{flag(name)}={value}")
    return arguments
