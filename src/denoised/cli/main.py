"""Reads the command line, and runs one command."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from denoised import __version__
from denoised.cli.options import AuditOptions, BenchOptions, EvalOptions, PlanOptions
from denoised.errors import StartupError, UsageError
from denoised.settings import Settings
from denoised.settings.flags import Group, add_flags, flags, groups, is_switch, off_flags
from denoised.settings.llama_server import translated
from denoised.settings.option import Options
from denoised.settings.sources import Own, load_settings, nearest, own_options

_COMMANDS = {
    "serve": "serve a model",
    "check": "test a model on this machine's devices, with the options of serve",
    "bench": "time a model, or any OpenAI-compatible server, under several loads",
    "eval": "compare the presets on your own prompts: their accuracy and their speed",
    "plan": "say whether a model fits, and for how many, with the options of serve",
    "audit": "sum up audit logs",
}
_OWN_OPTIONS: dict[str, type[Options]] = {
    "bench": BenchOptions,
    "eval": EvalOptions,
    "plan": PlanOptions,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def main() -> int:
    try:
        match sys.argv[1:]:
            case ["bench", *arguments]:
                return _bench(arguments)
            case ["eval", *arguments]:
                return _eval(arguments)
            case ["plan", *arguments]:
                return _plan(arguments)
            case ["audit", *arguments]:
                return _audit(arguments)
        return _run(*parse(sys.argv[1:], os.environ))
    except StartupError as error:
        print(f"denoised: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _run(command: str, settings: Settings) -> int:
    # These imports are slow, so each command makes its own, and --help makes none.
    if settings.list_devices:
        from denoised.runtime.devices import all_devices, describe_devices
        from denoised.telemetry.logs import configure_logs

        configure_logs("warning")
        print(describe_devices(all_devices(settings.rpc)))
        return 0
    if command == "check":
        from denoised.cli.check.command import check

        return check(settings)
    from denoised.cli.serve import serve

    return serve(settings)


def _bench(arguments: list[str]) -> int:
    options, settings, for_server = _with_own(BenchOptions, "bench", arguments)
    from denoised.cli.bench.command import bench

    return bench(options, settings, for_server)


def _eval(arguments: list[str]) -> int:
    arguments = translated(arguments, _flags_of("eval"))  # llama-server's flags have values too
    fields = [each for _, group in _groups_of("eval") for each in group.items()]
    with_values = {flag for each in fields if not is_switch(each[1]) for flag in flags(*each)}
    pairs = enumerate(pairwise(["", *arguments]))
    places = [i for i, (last, word) in pairs if last not in with_values and word[:1] != "-"]
    name = arguments.pop(places[0]) if places else ""
    options, settings, for_server = _with_own(EvalOptions, "eval", arguments)
    if not name:
        raise UsageError("name a file of prompts: denoised eval FILE [options]")
    from denoised.cli.eval.command import evaluate

    return evaluate(Path(name), options, settings, for_server)


def _plan(arguments: list[str]) -> int:
    options, settings, _ = _with_own(PlanOptions, "plan", arguments)
    from denoised.cli.plan.command import plan

    return plan(options, settings)


def _audit(arguments: list[str]) -> int:
    parser = _Parser(prog="denoised audit", allow_abbrev=False)
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a log or captured stderr, plain or gzipped; - is standard input",
    )
    add_flags(parser, groups(AuditOptions))
    given = vars(parser.parse_intermixed_args(arguments))
    names, options = given.pop("files"), own_options(AuditOptions, given)
    from denoised.cli.audit.command import audit

    return audit(names, options)


def _with_own(
    kind: type[Own], command: str, arguments: list[str]
) -> tuple[Own, Settings, list[str]]:
    """Returns a command's own options, the server's settings, and the server's arguments."""
    parser = _Parser(prog=f"denoised {command}", add_help=False, allow_abbrev=False)
    add_flags(parser, groups(kind))
    own, for_server = parser.parse_known_args(arguments)
    _, settings = parse([command, *for_server], os.environ)
    return own_options(kind, vars(own)), settings, for_server


def parse(arguments: list[str], environment: Mapping[str, str]) -> tuple[str, Settings]:
    """Returns the command's name and its settings."""
    first = arguments[0] if arguments else ""
    if first.startswith("-") and first not in ("-h", "--help", "--version"):
        arguments = ["serve", *arguments]  # llama-diffusion-http had no subcommands
    known = _flags_of(arguments[0] if arguments else "")
    arguments = translated(arguments, known)
    # Check before argparse, which would read llama-server's -md as "-m d".
    for word in arguments[1:]:
        _refuse_if_unknown(word.partition("=")[0], known)
    given, extra = _parser().parse_known_args(arguments)
    if extra:
        raise UsageError(f"unexpected argument {extra[0]!r}; name a model with -m or -hf")
    values = vars(given)
    return values.pop("command"), load_settings(values, environment)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="denoised", description="An OpenAI-compatible server for GGUF diffusion models."
    )
    parser.add_argument("--version", action="version", version=f"denoised {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        usage = "%(prog)s FILE [options]" if name == "eval" else "%(prog)s [options]"
        own = commands.add_parser(name, help=purpose, usage=usage, allow_abbrev=False)
        add_flags(own, _groups_of(name))
    return parser


def _groups_of(command: str) -> list[Group]:
    return [*(groups(_OWN_OPTIONS[command]) if command in _OWN_OPTIONS else ()), *groups()]


def _flags_of(command: str) -> list[str]:
    return [
        spelling
        for _, fields in _groups_of(command)
        for name, field in fields.items()
        for spelling in flags(name, field) + off_flags(name, field)
    ]


def _refuse_if_unknown(word: str, known: list[str]) -> None:
    if word in (*known, "-h", "--help") or not re.fullmatch(r"--[\w.-]+|-[a-zA-Z][a-zA-Z-]*", word):
        return
    raise UsageError(f"unknown flag {word}; {nearest(word, known)}")
