"""Where the server listens, and what it writes down."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from denoised.settings.option import Also, Options


class HttpOptions(Options):
    """HTTP"""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8081
    """The port to listen on. 0 takes any free one."""


class LogOptions(Options):
    """Logs"""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """How much the server says on stderr. `debug` includes llama.cpp's own lines."""
    audit_log: Annotated[Path | None, Also(metavar="FILE")] = None
    """Append audit records to this file, as well as to stderr."""
