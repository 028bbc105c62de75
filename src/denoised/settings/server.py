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

    host: str = "127.0.0.1"
    """The address to listen on."""
    default_host: str | None = None
    """The address to listen on if `--host` is not given. The server then refuses to start without
    an API key. The Docker images set this to `0.0.0.0`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8081
    """The port to listen on. 0 takes any free one."""
    api_prefix: Annotated[str, Also(metavar="/PATH"), Field(pattern=r"^(/[\w.~-]+)*/?$")] = ""
    """Also serve every route under this URL prefix."""
    http_worker_threads: Annotated[int, Also(flags="--threads-http"), Field(ge=0, le=1024)] = 0
    """The number of threads for tokenising and other blocking work. 0 uses 4 threads."""
    playground: Annotated[bool, Also(flags="--webui --ui", off="--no-webui --no-ui")] = True
    """Serve the playground, a web UI, at `/`."""
    streaming: bool = True
    """Allow streamed replies. When off, a request that sets `stream` gets HTTP 400."""
    stream_chunk_chars: int = CHUNK_CHARS
    """The most characters in one chunk of a stream."""
    sse_ping_interval: Annotated[float, Field(gt=0)] = 10
    """Seconds between the SSE comments that keep a silent stream alive. After three comments, the
    server sends an empty chunk."""
    client_timeout: Annotated[float, Also(flags="-to --timeout"), Field(gt=0)] = 60
    """Seconds that a client has to send its whole request, or to read output that the server has
    sent it."""
    keep_alive_timeout: Annotated[int, Field(ge=1)] = 75
    """Seconds that an idle connection stays open. Keep it longer than the idle timeout of any proxy
    in front of the server."""
    drain_timeout: Annotated[float, Field(ge=0)] = 30
    """Seconds that running requests get to finish after SIGTERM or Ctrl-C."""
    ssl_cert_file: Path | None = None
    """Serve HTTPS with this PEM certificate."""
    ssl_key_file: Path | None = None
    """The private key for `--ssl-cert-file`. It is not needed if that file also holds the key."""

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


class AccessOptions(Options):
    """Access"""

    api_key: Annotated[list[str], Also(metavar="KEY,..."), LISTED] = Field(
        default_factory=list, repr=False
    )
    """Require clients to send one of these API keys. Other users of this machine can see command
    lines, so prefer `--api-key-file`."""
    api_key_file: Path | None = None
    """Read API keys from this file, one per line. A key may be followed by a space and a label,
    which identifies it in audit records. SIGHUP reads the file again."""
    cors_origin: Annotated[list[str], Also(flags="--cors-origins", metavar="URL,..."), LISTED] = (
        Field(default_factory=list)
    )
    """Allow browser requests (CORS) from these origins, or from any with `*`. Their names are
    allowed hosts too."""
    allowed_host: Annotated[list[str], Also(metavar="NAME,..."), LISTED] = Field(
        default_factory=list
    )
    """The names of reverse proxies. A server on a loopback address accepts them in the Host header,
    besides `localhost`."""
    public_metrics: bool = False
    """Allow `/metrics` to be read without an API key."""
    metrics: bool = True
    """Has no effect, and is accepted for compatibility: `/metrics` is always served."""

    @property
    def requires_key(self) -> bool:
        return bool(self.api_key or self.api_key_file)


class LogOptions(Options):
    """Logs"""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """How much the server logs to stderr. `debug` includes llama.cpp's own log."""
    log_raw: bool = False
    """Log the text of each reply, with its special tokens, to stderr. No other option ever logs
    users' text."""
    audit: bool = True
    """Write audit records: JSON lines that describe each request."""
    audit_full: Annotated[
        bool, Also(flags="--audit-verbose", off="--audit-summary --audit-compact")
    ] = False
    """Write full audit records instead of the shorter summaries."""
    audit_memory_pressure: bool = True
    """Add memory readings to each audit record when `--audit-full` is on."""
    audit_log: Path | None = None
    """Append audit records to this file. They also go to stderr, unless that is a terminal."""
    kv_events: Annotated[str | None, Also(metavar="ENDPOINT")] = None
    """Publish the prompt cache's KV events on this ZeroMQ endpoint, such as `tcp://*:5557`. The
    events contain the prompts' token ids. This needs the package's `events` extra."""
    kv_events_topic: str = ""
    """The ZeroMQ topic on which `--kv-events` publishes."""
    kv_events_replay: Annotated[str | None, Also(metavar="ENDPOINT")] = None
    """A ZeroMQ endpoint at which subscribers can ask for KV events that they missed."""
