"""Logs an unknown field that is close to a real one. Clients send others, which we ignore."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice

import structlog
from pydantic import BaseModel

from denoised.api.known_fields import Verdict, declared_names

log = structlog.get_logger()

_MOST_CHECKED = 16  # unknown fields of one body
_LIKENESS = 0.82
_warned: set[str] = set()  # by the real field, so that no client can fill the log


def warn_of_misspellings(
    fields: Iterable[str], body_type: type[BaseModel], verdicts: Mapping[str, Verdict]
) -> None:
    known = declared_names(body_type)
    unknown = (name for name in fields if name not in known and name not in verdicts)
    for name in islice(unknown, _MOST_CHECKED):
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            continue  # it may be a user's text, which is never logged
        meant = _closest(name, known)
        if meant and meant not in _warned:
            _warned.add(meant)
            log.warning(f"a request's unknown field {name} is ignored; did you mean {meant}?")


@lru_cache(1024)
def _closest(name: str, known: frozenset[str]) -> str | None:
    matches = get_close_matches(name.lower(), known, n=1, cutoff=_LIKENESS)
    return matches[0] if matches else None
