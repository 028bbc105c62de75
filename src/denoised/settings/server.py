"""Where the server listens, and what it writes down."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from denoised.settings.option import Also, Options


class HttpOptions(Options):
    """HTTP"""

    host: Annotated[str, Also(env="LLAMA_ARG_HOST")] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Also(env="LLAMA_ARG_PORT"), Field(ge=0, le=65535)] = 8081
    """The port to listen on. 0 takes any free one."""
    http_worker_threads: Annotated[int, Field(ge=0, le=1024)] = 0
    """Threads for tokenising and other blocking work. 0 is 4."""
    streaming: bool = True
    """When off, a request with `stream` gets a 400."""
    stream_chunk_chars: Annotated[int, Field(ge=1)] = 96
    """The most characters in one chunk of a stream."""
    sse_ping_interval: Annotated[float, Field(gt=0)] = 10
    """Seconds between a stream's keep-alive comments. After three, it gets an empty chunk."""


class LogOptions(Options):
    """Logs"""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """How much the server says on stderr. `debug` includes llama.cpp's own lines."""
    log_raw: bool = False
    """Write each reply, markers included, to stderr. Nothing else ever logs users' text."""
    audit: bool = True
    """Write audit records."""
    audit_full: Annotated[bool, Also("--audit-verbose", off="--audit-summary --audit-compact")] = (
        False
    )
    """Write the long form of audit records."""
    audit_memory_pressure: bool = True
    """Add readings of memory to each record of the long form."""
    audit_log: Path | None = None
    """Append audit records to this file, as well as to stderr."""
