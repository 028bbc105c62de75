"""The options of the commands other than `serve`. `--help` needs them, so keep imports light."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, Json

from denoised.decoding.parameters import Preset
from denoised.settings.option import LISTED, Also, Options

_BYTES = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


Match = Literal["contains", "equals", "number", "regex"]


class ClientOptions(Options):
    """The server and the results"""

    url: Annotated[str | None, Also(metavar="URL"), Field(pattern=r"^https?://[^\s/]")] = None
    """A running server, with or without `/v1`. `--api-key` and `--alias` then give its key and the
    model's name. Unset uses a server that is running at `--port`, if you give that and name no
    model, and otherwise starts one with the options of `serve`."""
    extra_body: Annotated[Json[dict[str, Any]] | None, Also(metavar="JSON")] = None
    """More fields for each request."""
    prompt_column: Annotated[str | None, Also(metavar="NAME")] = None
    """The column or key that holds the prompts. Unset is `prompt`, `question`, `input` or
    `messages`."""
    json_file: Annotated[Path | None, Also(flags="--json")] = None
    """Also write the results to this file, as JSON."""
    plot: Path | None = None
    """Also draw them, to a .png, .svg or .pdf. It needs the `plot` extra."""


class BenchOptions(ClientOptions):
    """The benchmark"""

    concurrency: Annotated[
        list[Annotated[int, Field(ge=1, le=256)]],
        Also(metavar="N,..."),
        LISTED,
        Field(min_length=1),
    ] = Field(default_factory=lambda: [1, 2, 4, 8])
    """How many clients ask at once, in each round. Unset is 1,2,4,8."""
    requests: Annotated[int, Field(ge=1, le=1 << 20)] = 16
    """Requests in each round, and at least one for each client."""
    prompt_tokens: Annotated[int, Field(ge=0, le=1 << 20)] = 0
    """Put about this many tokens of prose before each question."""
    prompts: Path | None = None
    """A JSONL or CSV file of your own prompts, in the form that `eval` reads. Unset asks short
    questions."""


class EvalOptions(ClientOptions):
    """The evaluation"""

    presets: Annotated[list[Preset], Also(metavar="NAME,..."), LISTED, Field(min_length=1)] = Field(
        default_factory=lambda: list(get_args(Preset))
    )
    """The presets to compare. Unset is all three."""
    expected_column: Annotated[str | None, Also(metavar="NAME")] = None
    """The column or key that holds the expected answers. Unset is `expected`, `answer` or
    `target`."""
    match: Match = "contains"
    """When a reply is right: it has the answer as whole words, it is the answer, its last number is
    the answer, or the answer is a pattern that it has. Case never counts."""
    limit: Annotated[int | None, Field(ge=1)] = None
    """Use only this many prompts, from the top of the file."""
    replies: Path | None = None
    """Where each reply is saved, so that a run can be resumed. Unset is the file's name with
    `.replies.jsonl`, in the current folder."""


def _size(text: Any) -> int:
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([mgt])(?:i?b)?", text.strip().lower())
    if not found:
        raise ValueError("Give a size like 24G or 8192M")
    number, unit = found.groups()
    return int(float(number) * _BYTES[unit])


MemorySize = Annotated[int, BeforeValidator(_size), Field(gt=0)]


class PlanOptions(Options):
    """The plan"""

    gpu_memory: Annotated[
        list[MemorySize], Also(metavar="SIZE,..."), LISTED, Field(max_length=15)
    ] = Field(default_factory=list)
    """Plan for GPUs of these sizes, such as 24G, instead of this machine's."""
    host_memory: Annotated[MemorySize | None, Also(metavar="SIZE")] = None
    """Plan for this much free memory on the host."""
    print_json: Annotated[bool, Also(flags="--json", only=True)] = False
    """Print JSON."""


class PullOptions(Options):
    """The download"""

    update: Annotated[bool, Also(flags="--update", only=True)] = False
    """Take the hub's newest revision, and serve that from the next start on."""


def _moment(text: Any) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip()):
            return datetime.now(UTC) - timedelta(seconds=float(ago[1]) * _SECONDS[ago[2]])
        moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError):
        advice = "Give a time like 2026-12-24T18:00, or an age like 90m, 2h or 7d"
        raise ValueError(advice) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class AuditOptions(Options):
    """The report"""

    since: Annotated[datetime | None, Also(metavar="TIME"), BeforeValidator(_moment)] = None
    """Leave out earlier records: an age such as 2h, or a time such as 2026-12-24T18:00, which is
    UTC unless it says otherwise."""
    request: Annotated[str | None, Also(metavar="ID")] = None
    """Show the timeline of this request, by its `request_id` or its `x-request-id`."""
    print_json: Annotated[bool, Also(flags="--json", only=True)] = False
    """Print JSON."""
