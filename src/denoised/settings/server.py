"""Where the server listens, who may call it, and what it logs."""

import ipaddress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from denoised.settings.option import LISTED, Also, Options

CHUNK_CHARS = 96


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rpartition(".")[2] == "localhost"


class HttpOptions(Options):
    """HTTP"""

    host: Annotated[str, Also(env="LLAMA_ARG_HOST")] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Also(env="LLAMA_ARG_PORT"), Field(ge=0, le=65535)] = 8081
    """The port to listen on. 0 takes any free one."""
    api_prefix: Annotated[
        str, Also(env="LLAMA_ARG_API_PREFIX", metavar="/PATH"), Field(pattern=r"^(/[\w.~-]+)*/?$")
    ] = ""
    """Serve every route under this path too."""
    http_worker_threads: Annotated[int, Also("--threads-http"), Field(ge=0, le=1024)] = 0
    """Threads for tokenising and other blocking work. 0 is 4."""
    playground: Annotated[bool, Also("--webui --ui", off="--no-webui --no-ui")] = True
    """Serve the page at `/`."""
    streaming: bool = True
    """When off, a request with `stream` gets a 400."""
    stream_chunk_chars: int = CHUNK_CHARS
    """The most characters in one chunk of a stream."""
    sse_ping_interval: Annotated[float, Field(gt=0)] = 10
    """Seconds between a stream's keep-alive comments. After three, it gets an empty chunk."""
    client_timeout: Annotated[float, Also("-to --timeout"), Field(gt=0)] = 60
    """Seconds that a client has to send a whole request, or to take what we have written."""
    keep_alive_timeout: Annotated[int, Field(ge=1)] = 75
    """Seconds that an idle connection stays open. Keep it above your proxy's."""
    drain_timeout: Annotated[float, Field(ge=0)] = 30
    """Seconds that running requests get to finish after SIGTERM or Ctrl-C."""
    ssl_cert_file: Annotated[Path | None, Also(env="LLAMA_ARG_SSL_CERT_FILE")] = None
    """Serve HTTPS with this PEM certificate."""
    ssl_key_file: Annotated[Path | None, Also(env="LLAMA_ARG_SSL_KEY_FILE")] = None
    """Its private key, unless the certificate's file holds it."""

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


class AccessOptions(Options):
    """Access"""

    api_key: Annotated[list[str], Also(env="LLAMA_API_KEY", metavar="KEY,..."), LISTED] = Field(
        default_factory=list, repr=False
    )
    """Keys that clients must send. Other users of the host can read a flag, so prefer a file."""
    api_key_file: Annotated[Path | None, Also(env="LLAMA_ARG_API_KEY_FILE")] = None
    """A key on each line, and after a space the label that audit records give it."""
    cors_origin: Annotated[list[str], Also("--cors-origins", metavar="URL,..."), LISTED] = Field(
        default_factory=list
    )
    """Origins whose pages may call the server, or `*`."""
    allowed_host: Annotated[list[str], Also(metavar="NAME,..."), LISTED] = Field(
        default_factory=list
    )
    """Names in the Host header that a server on loopback answers to, such as a proxy's."""
    public_metrics: bool = False
    """Let `/metrics` be read without a key."""
    metrics: bool = True
    """Accepted, and changes nothing: `/metrics` is always on."""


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
    """Append audit records to this file. They also go to stderr, unless that is a terminal."""
    kv_events: Annotated[str | None, Also(metavar="ENDPOINT")] = None
    """Publish the prompt cache's events on this ZeroMQ endpoint, such as `tcp://*:5557`. They hold
    the prompts' token ids. It needs the `events` extra."""
    kv_events_topic: str = ""
    """Their topic."""
    kv_events_replay: Annotated[str | None, Also(metavar="ENDPOINT")] = None
    """Listen here for subscribers that ask for events which they have missed."""
