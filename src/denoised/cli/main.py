"""Reads the command line, and runs one command."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from denoised.cli.commands import COMMANDS, Command, Invocation
from denoised.cli.help import HELP_FLAGS, Show, short_help, version_line
from denoised.errors import StartupError, UsageError
from denoised.settings.flags import add_flags, all_flags
from denoised.settings.llama_server import is_flag, translated
from denoised.settings.sources import nearest
from denoised.settings.vllm import advice_on


def main() -> int:
    try:
        invocation = parse(sys.argv[1:], os.environ)
        return invocation.command.run(invocation)
    except StartupError as error:
        print(f"denoised: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def parse(arguments: list[str], environment: Mapping[str, str]) -> Invocation:
    first = arguments[0] if arguments else ""
    if first.startswith("-") and first not in ("-h", "--help", "--version"):
        arguments = ["serve", *arguments]  # llama-diffusion-http had no subcommands
    if arguments and arguments[0] in COMMANDS:
        arguments = [arguments[0], *_checked(arguments[1:], COMMANDS[arguments[0]])]
    # Subparsers cannot mix files with flags, so the files are the words that are left over.
    namespace, files = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    command = COMMANDS[flags.pop("command")]
    if "--" in files:
        files.remove("--")
    if files and not command.most_files and not flags.keys() & {"model", "hf_repo"}:
        name = files.pop(0)
        flags["model" if _is_path(name) else "hf_repo"] = name
    if len(files) > command.most_files:
        extra = files[command.most_files]
        raise UsageError(f"unexpected argument {extra!r}; name a model with -m or -hf")
    return Invocation(command=command, flags=flags, files=files, environment=environment)


def _is_path(model: str) -> bool:
    """Tells a file's path from `SHORT[:QUANT]` and `OWNER/REPO[:QUANT]`."""
    repository = model.partition(":")[0]
    is_repository = re.fullmatch(r"\w[\w.-]+(/\w[\w.-]*)?", repository)
    return not is_repository or repository.lower().endswith(".gguf") or Path(model).is_file()


def _checked(arguments: list[str], command: Command) -> list[str]:
    """Translates llama-server's flags, and refuses the flags that are still unknown."""
    known = [*all_flags(command.groups()), *HELP_FLAGS]
    if command.takes_settings:
        arguments = translated(arguments, known)
    # This comes before argparse, which would read llama-server's -md as "-m d".
    for word in arguments:
        if word == "--":
            break
        flag = word.partition("=")[0]
        if is_flag(flag) and flag not in known:
            advice = command.takes_settings and advice_on(flag)
            raise UsageError(f"unknown flag {flag}; {advice or nearest(flag, known, command.name)}")
    return arguments


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A command has its own help flags, and its mistake may be in any of its options.
        help_flag = "--help" if self.add_help else "--help-all"
        raise UsageError(f"{message}; see {self.prog} {help_flag}")


@cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="denoised", description="An OpenAI-compatible server for GGUF diffusion models."
    )
    parser.add_argument("--version", action=Show, text=version_line, help="show the version")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in COMMANDS.values():
        subparser = subparsers.add_parser(
            command.name,
            help=command.purpose,
            usage=command.usage,
            description=command.description,
            add_help=False,
            allow_abbrev=False,
        )
        common = partial(short_help, command)
        subparser.add_argument(
            "-h", "--help", action=Show, text=common, help="show the common options"
        )
        subparser.add_argument("--help-all", action="help", help="show every option")
        add_flags(subparser, command.groups())
    return parser
