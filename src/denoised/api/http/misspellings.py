"""Logs an unknown field that is close to a real one. Clients send others, which we ignore."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import islice

import structlog
from pydantic import AliasChoices, BaseModel

log = structlog.get_logger()

_MOST_CHECKED = 16  # unknown fields of one body
_LIKENESS = 0.82
_warned: set[str] = set()  # by the real field, so that no client can fill the log


def warn_of_misspellings(fields: Iterable[str], shape: type[BaseModel]) -> None:
    known = _names(shape)
    for name in islice((each for each in fields if each not in known), _MOST_CHECKED):
        is_a_name = re.fullmatch(r"[\w-]{1,40}", name, re.ASCII)
        if is_a_name and (meant := _closest(name, known)) and meant not in _warned:
            _warned.add(meant)
            log.warning(f"a request's unknown field {name} is ignored; did you mean {meant}?")


@lru_cache(1024)
def _closest(name: str, known: frozenset[str]) -> str | None:
    return next(iter(get_close_matches(name.lower(), known, 1, _LIKENESS)), None)


@cache
def _names(shape: type[BaseModel]) -> frozenset[str]:
    aliases = (field.validation_alias for field in shape.model_fields.values())
    others = (name for each in aliases if isinstance(each, AliasChoices) for name in each.choices)
    return frozenset([*shape.model_fields, *map(str, others), *getattr(shape, "unsupported", ())])
