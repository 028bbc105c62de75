"""The options that only `denoised bench` has."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, Json

from denoised.settings.option import LISTED, Also, Options


class BenchOptions(Options):
    """The benchmark"""

    url: Annotated[str | None, Also(metavar="URL"), Field(pattern=r"^https?://[^\s/]")] = None
    """A running server, with or without `/v1`. `--api-key` and `--alias` then give its key and the
    model's name. Unset starts a server with the options below."""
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
    extra_body: Annotated[Json[dict[str, Any]] | None, Also(metavar="JSON")] = None
    """More fields for each request."""
    json_file: Annotated[Path | None, Also("--json")] = None
    """Also write the results to this file, as JSON."""
    plot: Path | None = None
    """Also draw them, to a .png, .svg or .pdf. It needs the `plot` extra."""
