"""Builds validated settings. Flags override the environment, which overrides the config file."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from denoised.errors import StartupError
from denoised.settings import Settings, llama_server
from denoised.settings.flags import flag, flags, is_switch
from denoised.settings.option import Options
from denoised.settings.text_files import read_text

_PREFIX = "DENOISED_"
# What Kubernetes injects for any Service whose name starts with "denoised".
_INJECTED = re.compile(r".*(_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)|_PORT=(tcp|udp|sctp)://)")
# The options of a pair set the same thing, so overriding either one drops both.
_RIVALS = (
    {"model", "hf_repo"},
    {"bytes_per_token", "token_memory_kb"},
    {"chat_template_file", "chat_template_text"},
)

_NAMES = {
    spelling[2:].replace("-", "_"): name
    for name, field in Settings.model_fields.items()
    for spelling in flags(name, field)
    if spelling.startswith("--")
}

Own = TypeVar("Own", bound=Options)
Source = dict[str, tuple[Any, str]]  # each option's value, and what the user called it


def load_settings(from_flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    sources = [_from_environment(environment), {n: (v, flag(n)) for n, v in from_flags.items()}]
    if config := (sources[0] | sources[1]).get("config"):
        sources.insert(0, _from_file(Path(config[0])))
    merged: Source = {}
    for source in sources:
        replaced = {name for rivals in _RIVALS if rivals & source.keys() for name in rivals}
        merged = {name: each for name, each in merged.items() if name not in replaced} | source
    try:
        settings = Settings(**{name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        raise _ill_typed(error, merged) from None
    if settings.model and settings.hf_repo:
        raise StartupError("-m and -hf both name a model; give one of them")
    if settings.hf_file and not settings.hf_repo:
        raise StartupError("--hf-file needs the repository too; give it with -hf")
    if settings.kv_events_replay and not settings.kv_events:
        raise StartupError("--kv-events-replay needs --kv-events too")
    if settings.context_pool_strict and settings.context_pool_size == 0:
        raise StartupError("--context-pool-strict needs a pool; set --context-pool-size above 0")
    return settings


def own_options(kind: type[Own], from_flags: Mapping[str, Any]) -> Own:
    """Validates a command's own options, which come only from flags."""
    try:
        return kind(**from_flags)
    except ValidationError as error:
        raise _ill_typed(error, {n: (v, flag(n)) for n, v in from_flags.items()}) from None


def options_named(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns the values keyed by field name, whichever spelling of each option was used."""
    options: dict[str, Any] = {}
    for key, value in values.items():
        name = _NAMES.get(key.replace("-", "_"))
        if name is None:
            raise StartupError(f"unknown key {key} in {source}; {nearest(key.lower(), _NAMES)}")
        if name in options:
            raise StartupError(f"{key} and another key in {source} are the same option; keep one")
        options[name] = value
    return options


def nearest(word: str, known: Iterable[str]) -> str:
    def bare(name: str) -> str:  # what all names start with would make any two look alike
        return name.removeprefix(_PREFIX).lstrip("-")

    names = {bare(name): name for name in known}
    found = get_close_matches(bare(word), names, n=1, cutoff=0.75)
    return f"did you mean {names[found[0]]}?" if found else "see denoised serve --help"


def _from_environment(environment: Mapping[str, str]) -> Source:
    given = {variable: value for variable, value in environment.items() if value}
    source: Source = {}
    ours = {flag(spelling): name for spelling, name in _NAMES.items()}
    for variable, own_flag, value in llama_server.variables(given, ours):
        name = ours[own_flag]
        if is_switch(Settings.model_fields[name]):
            value = {"enabled": "on", "disabled": "off"}.get(value, value)
        source[name] = value, variable
    names = {_PREFIX + spelling.upper(): name for spelling, name in _NAMES.items()}
    for variable, value in given.items():
        if variable.startswith(_PREFIX) and not _INJECTED.match(f"{variable}={value}"):
            if variable not in names:
                raise StartupError(f"unknown variable {variable}; {nearest(variable, names)}")
            source[names[variable]] = value, variable
    return source


def _from_file(path: Path) -> Source:
    try:
        data = tomllib.loads(read_text(path, "--config"))
    except tomllib.TOMLDecodeError as error:
        advice = "put strings in 'single quotes', and write one `key = value` per line"
        raise StartupError(f"{path} is not TOML: {error}; {advice}") from None
    if tables := [key for key, value in data.items() if isinstance(value, dict)]:
        advice = "remove that line, as all keys go at the top level of the file"
        raise StartupError(f"{path} has the table [{tables[0]}]; {advice}")
    options = options_named(data, str(path))
    source = {name: (value, f"{name} in {path}") for name, value in options.items()}
    if "config" in source:
        raise StartupError(
            f"{path} sets config, but one config file cannot include another; "
            "put all keys in one file"
        )
    # TOML has types, so "8081" and `true` are not taken for numbers.
    try:
        Settings.model_validate_json(json.dumps(options, default=str), strict=True)
    except ValidationError as error:
        raise _ill_typed(error, source) from None
    return source


def _ill_typed(error: ValidationError, source: Source) -> StartupError:
    first = error.errors()[0]
    name = str(first["loc"][0])
    reason = first["msg"].removeprefix("Value error, ").partition(", unable")[0]
    given = "" if name == "api_key" else f", not {first['input']!r}"
    return StartupError(f"{source[name][1]}: {reason[0].lower()}{reason[1:]}{given}")
