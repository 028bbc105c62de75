"""Reads the command line, and runs one command."""

import argparse
import sys
from difflib import get_close_matches
from typing import NoReturn

from denoised import __version__
from denoised.errors import StartupError
from denoised.settings.flags import add_flags, flags, groups, off_flags
from denoised.settings.sources import load_settings


class _UsageError(StartupError):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}; see {self.prog} --help")


def main(arguments: list[str] | None = None) -> int:
    try:
        given, unknown = _parser().parse_known_args(arguments)
        if unknown:
            raise _unknown(unknown[0])
        values = vars(given)
        del values["command"]
        settings = load_settings(values)
        from denoised.cli.serve import serve  # slow to import, and of no use to --help

        serve(settings)
    except StartupError as error:
        print(f"denoised: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, _UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="denoised", description="An OpenAI-compatible server for GGUF diffusion models."
    )
    parser.add_argument("--version", action="version", version=f"denoised {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    add_flags(
        commands.add_parser(
            "serve", help="serve a model", usage="%(prog)s [options]", allow_abbrev=False
        )
    )
    return parser


def _unknown(word: str) -> _UsageError:
    if not word.startswith("-"):
        return _UsageError(f"unexpected argument {word!r}; name a model with -m or -hf")
    known = [
        each
        for _, fields in groups()
        for name, field in fields.items()
        for each in flags(name, field) + off_flags(name, field)
    ]
    name = word.partition("=")[0]
    nearest = get_close_matches(name, known, n=1)
    advice = f"did you mean {nearest[0]}?" if nearest else "see denoised serve --help"
    return _UsageError(f"unknown flag {name}; {advice}")
