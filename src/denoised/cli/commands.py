"""The table of commands. Each imports its code only when it runs, so that --help is quick."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from denoised.cli.options import AuditOptions, BenchOptions, EvalOptions, PlanOptions, PullOptions
from denoised.errors import UsageError
from denoised.settings import Settings
from denoised.settings.flags import Group, as_arguments, groups
from denoised.settings.option import Options
from denoised.settings.sources import Own, load_settings, own_options


@dataclass(frozen=True, kw_only=True)
class Command:
    name: str
    purpose: str  # its line in the list of commands
    run: Callable[["Invocation"], int]  # returns the exit status
    own_options: type[Options] | None = None
    takes_settings: bool = True  # whether it takes the options of `serve`
    most_files: int = 0  # a command that takes no files takes a model's name
    usage: str = "%(prog)s [MODEL] [options]"
    description: str = "MODEL is a GGUF file, a short name such as nemotron, or OWNER/REPO[:QUANT]."

    def groups(self) -> list[Group]:
        found = groups(self.own_options) if self.own_options else []
        if self.takes_settings:
            found += groups()
        return found


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """A command line that has been parsed. Its values are validated when they are asked for."""

    command: Command
    flags: dict[str, Any]  # the values that were given, by the options' names
    files: list[str]
    environment: Mapping[str, str]

    def settings(self) -> Settings:
        return load_settings(self._flags_of(Settings), self.environment)

    def options(self, kind: type[Own]) -> Own:
        return own_options(kind, self._flags_of(kind))

    def server_arguments(self) -> list[str]:
        """Returns the flags to pass on to a server that the command starts."""
        return as_arguments(self._flags_of(Settings))

    def _flags_of(self, kind: type[Options]) -> dict[str, Any]:
        fields = kind.model_fields
        return {name: value for name, value in self.flags.items() if name in fields}


def _serve(invocation: Invocation) -> int:
    settings = invocation.settings()
    if settings.list_devices:
        return _list_devices(settings)
    from denoised.engine.client.launch import launched_early

    with launched_early():
        from denoised.cli.serve import serve

        return serve(settings)


def _check(invocation: Invocation) -> int:
    settings = invocation.settings()
    if settings.list_devices:
        return _list_devices(settings)
    from denoised.cli.check.command import check

    return check(settings, invocation.server_arguments())


def _list_devices(settings: Settings) -> int:
    from denoised.runtime.devices import all_devices, describe_devices
    from denoised.telemetry.logs import configure_logs

    configure_logs("warning")
    print(describe_devices(all_devices(settings.rpc)))
    return 0


def _bench(invocation: Invocation) -> int:
    settings = invocation.settings()
    options = invocation.options(BenchOptions)
    from denoised.cli.bench.command import bench

    return bench(options, settings, invocation.server_arguments())


def _eval(invocation: Invocation) -> int:
    settings = invocation.settings()
    options = invocation.options(EvalOptions)
    if not invocation.files:
        raise UsageError("name a file of prompts: denoised eval FILE [options]")
    from denoised.cli.eval.command import evaluate

    return evaluate(Path(invocation.files[0]), options, settings, invocation.server_arguments())


def _plan(invocation: Invocation) -> int:
    settings = invocation.settings()
    options = invocation.options(PlanOptions)
    from denoised.cli.plan.command import plan

    return plan(options, settings)


def _pull(invocation: Invocation) -> int:
    settings = invocation.settings()
    options = invocation.options(PullOptions)
    from denoised.cli.pull import pull

    return pull(options, settings)


def _audit(invocation: Invocation) -> int:
    options = invocation.options(AuditOptions)
    from denoised.cli.audit.command import audit

    return audit(invocation.files, options)


_COMMANDS = (
    Command(name="serve", purpose="serve a model", run=_serve),
    Command(
        name="pull",
        purpose="download a model, and print its path",
        run=_pull,
        own_options=PullOptions,
    ),
    Command(
        name="check",
        purpose="test a model on this machine's devices, with the options of serve",
        run=_check,
    ),
    Command(
        name="bench",
        purpose="time a model, or any OpenAI-compatible server, under several loads",
        run=_bench,
        own_options=BenchOptions,
    ),
    Command(
        name="eval",
        purpose="compare the presets on your own prompts: their accuracy and their speed",
        run=_eval,
        own_options=EvalOptions,
        most_files=1,
        usage="%(prog)s FILE [options]",
        description="FILE holds the prompts and their expected answers, as JSONL or CSV.",
    ),
    Command(
        name="plan",
        purpose="say whether a model fits, and for how many, with the options of serve",
        run=_plan,
        own_options=PlanOptions,
    ),
    Command(
        name="audit",
        purpose="sum up audit logs",
        run=_audit,
        own_options=AuditOptions,
        takes_settings=False,
        most_files=sys.maxsize,
        usage="%(prog)s [FILE ...] [options]",
        description="A FILE is a log or captured stderr, plain or gzipped. - is standard input.",
    ),
)
COMMANDS = {command.name: command for command in _COMMANDS}
