"""The server's own log, for people: ours, uvicorn's and the engine's, all on stderr."""

import logging
import os
from functools import cache

import structlog

from denoised.telemetry.sink import LineSink


@cache
def stderr() -> LineSink:
    return LineSink()


@cache
def on_terminal() -> bool:
    return os.isatty(2)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr().write(self.format(record))


def configure_logs(level: str) -> None:
    shared: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S", utc=False),
    ]
    # The richer tracebacks print local variables, and so prompts.
    renderer = structlog.dev.ConsoleRenderer(
        colors=False, pad_level=False, exception_formatter=structlog.dev.plain_traceback
    )
    handler = _Handler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared)
    )
    threshold = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.getLogger("denoised").setLevel(threshold)
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("denoised"),
        wrapper_class=structlog.make_filtering_bound_logger(threshold),
    )
