"""Builds validated settings. Flags override the environment, which overrides the config file."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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

# The option that each key names. Every long flag gives a key.
_NAMES = {
    spelling[2:].replace("-", "_"): name
    for name, field in Settings.model_fields.items()
    for spelling in flags(name, field)
    if spelling.startswith("--")
}

Own = TypeVar("Own", bound=Options)


class _Given(NamedTuple):
    value: Any
    called: str  # the flag, variable or key, for an error to name


_Source = dict[str, _Given]  # by the options' names


def load_settings(from_flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    variables = _from_environment(environment)
    command_line = _from_flags(from_flags)
    config = (variables | command_line).get("config")
    file = _from_file(Path(config.value)) if config else {}
    settings = _validated(Settings, _merged(file, variables, command_line))
    _check_combinations(settings)
    return settings


def own_options(kind: type[Own], from_flags: Mapping[str, Any]) -> Own:
    """Validates a command's own options, which come only from flags."""
    return _validated(kind, _from_flags(from_flags))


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


def nearest(word: str, known: Iterable[str], command: str = "serve") -> str:
    """Returns advice on an unknown name: the known one that is most like it, or else the help."""

    def bare(name: str) -> str:  # a prefix that all names share would make any two look alike
        return name.removeprefix(_PREFIX).lstrip("-")

    names = {bare(name): name for name in known}
    if found := get_close_matches(bare(word), names, n=1, cutoff=0.75):
        return f"did you mean {names[found[0]]}?"
    return f"see denoised {command} --help-all"


def _merged(*sources: _Source) -> _Source:
    """Lets each source override those before it."""
    merged: _Source = {}
    for source in sources:
        for rivals in _RIVALS:
            if rivals & source.keys():
                merged = {name: given for name, given in merged.items() if name not in rivals}
        merged |= source
    return merged


def _validated(kind: type[Own], source: _Source) -> Own:
    try:
        return kind(**{name: given.value for name, given in source.items()})
    except ValidationError as error:
        raise _ill_typed(error, source) from None


def _check_combinations(settings: Settings) -> None:
    if settings.model and settings.hf_repo:
        raise StartupError("-m and -hf both name a model; give one of them")
    if settings.hf_file and not settings.hf_repo:
        raise StartupError("--hf-file needs the repository too; give it with -hf")
    if settings.kv_events_replay and not settings.kv_events:
        raise StartupError("--kv-events-replay needs --kv-events too")
    if settings.context_pool_strict and settings.context_pool_size == 0:
        raise StartupError("--context-pool-strict needs a pool; set --context-pool-size above 0")


def _from_flags(values: Mapping[str, Any]) -> _Source:
    return {name: _Given(value, flag(name)) for name, value in values.items()}


def _from_environment(environment: Mapping[str, str]) -> _Source:
    filled = {variable: value for variable, value in environment.items() if value}
    return _from_llama_variables(filled) | _from_our_variables(filled)


def _from_llama_variables(environment: Mapping[str, str]) -> _Source:
    source: _Source = {}
    name_of_flag = {flag(key): name for key, name in _NAMES.items()}
    for variable, our_flag, value in llama_server.variables(environment, name_of_flag):
        name = name_of_flag[our_flag]
        if is_switch(Settings.model_fields[name]):
            value = {"enabled": "on", "disabled": "off"}.get(value, value)
        source[name] = _Given(value, variable)
    return source


def _from_our_variables(environment: Mapping[str, str]) -> _Source:
    source: _Source = {}
    name_of_variable = {_PREFIX + key.upper(): name for key, name in _NAMES.items()}
    for variable, value in environment.items():
        if not variable.startswith(_PREFIX) or _INJECTED.match(f"{variable}={value}"):
            continue
        if variable not in name_of_variable:
            advice = nearest(variable, name_of_variable)
            raise StartupError(f"unknown variable {variable}; {advice}")
        source[name_of_variable[variable]] = _Given(value, variable)
    return source


def _from_file(path: Path) -> _Source:
    try:
        data = tomllib.loads(read_text(path, "--config"))
    except tomllib.TOMLDecodeError as error:
        advice = "put strings in 'single quotes', and write one `key = value` per line"
        raise StartupError(f"{path} is not TOML: {error}; {advice}") from None
    if tables := [key for key, value in data.items() if isinstance(value, dict)]:
        advice = "remove that line, as all keys go at the top level of the file"
        raise StartupError(f"{path} has the table [{tables[0]}]; {advice}")
    options = options_named(data, str(path))
    source = {name: _Given(value, f"{name} in {path}") for name, value in options.items()}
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


def _ill_typed(error: ValidationError, source: _Source) -> StartupError:
    first = error.errors()[0]
    name = str(first["loc"][0])
    reason = first["msg"].removeprefix("Value error, ").partition(", unable")[0]
    message = f"{source[name].called}: {reason[0].lower()}{reason[1:]}"
    if name != "api_key":  # a key must not reach a log
        message += f", not {first['input']!r}"
    return StartupError(message)
