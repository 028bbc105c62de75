"""Logs an unknown field that is close to a real one. Clients send others, which we ignore."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice

import structlog
from pydantic import BaseModel

from denoised.api.known_fields import FIELDS, declared_names

log = structlog.get_logger()

_MOST_CHECKED = 16  # unknown fields of one body
_LIKENESS = 0.82
_warned: set[str] = set()  # by the real field, so that no client can fill the log


def warn_of_misspellings(fields: Iterable[str], shape: type[BaseModel]) -> None:
    known = declared_names(shape)
    unknown = (name for name in fields if name not in known and name not in FIELDS)
    for name in islice(unknown, _MOST_CHECKED):
        is_a_name = re.fullmatch(r"[\w-]{1,40}", name, re.ASCII)
        if is_a_name and (meant := _closest(name, known)) and meant not in _warned:
            _warned.add(meant)
            log.warning(f"a request's unknown field {name} is ignored; did you mean {meant}?")


@lru_cache(1024)
def _closest(name: str, known: frozenset[str]) -> str | None:
    return next(iter(get_close_matches(name.lower(), known, 1, _LIKENESS)), None)
