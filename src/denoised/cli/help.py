"""`--help`, which shows only the options that most people need, and `--version`."""

import argparse
from collections.abc import Callable
from typing import Any

from denoised._version import find_version
from denoised.cli.commands import Command
from denoised.settings import Settings
from denoised.settings.flags import Group, add_flags, groups

HELP_FLAGS = ("-h", "--help", "--help-all")

# The server's options that --help shows, in this order. --help-all shows them all.
COMMON_OPTIONS = (
    "model",
    "hf_repo",
    "config",
    "alias",
    "host",
    "port",
    "api_key",
    "api_key_file",
    "mmproj",
    "n_gpu_layers",
    "n_cpu_moe",
    "device",
    "list_devices",
    "threads",
    "flash_attn",
    "n_ctx",
    "max_concurrent",
    "memory_limit_mb",
    "preset",
    "temperature",
    "max_tokens",
    "reasoning",
    "audit_log",
)


class Show(argparse.Action):
    """A flag that prints a text and exits. The text is made only when the flag is given."""

    def __init__(self, text: Callable[[], str], **options: Any) -> None:
        super().__init__(nargs=0, default=argparse.SUPPRESS, **options)
        self._text = text

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(self._text().rstrip())
        parser.exit()


def version_line() -> str:
    return f"denoised {find_version()}"


def short_help(command: Command) -> str:
    """Returns the help for a command's own options, and for the server's common ones."""
    parser = argparse.ArgumentParser(
        prog=f"denoised {command.name}",
        usage=command.usage,
        description=command.description,
        add_help=False,
    )
    if command.own_options:
        add_flags(parser, groups(command.own_options))
    if command.takes_settings:
        common = {name: Settings.model_fields[name] for name in COMMON_OPTIONS}
        add_flags(parser, [Group("The server's common options", common)])
        parser.epilog = f"denoised {command.name} --help-all shows every option."
    return parser.format_help()
