"""The engine's process, from its start to its end."""

import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import structlog

from denoised import system
from denoised.engine.core.loop import Loop
from denoised.engine.core.pool import ContextPool
from denoised.engine.messages import FromEngine, Load, Logged, Measured, Planned, Ready, Refused
from denoised.errors import DenoisedError
from denoised.footprint import Bytes, Footprint, GpuReading
from denoised.runtime.backend import Backend

log = structlog.get_logger()

_MEASURE_SECONDS = 0.5


class Pipe(Protocol):
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...
    def poll(self, timeout: float | None = 0.0) -> bool: ...
    def close(self) -> None: ...


def main(pipe: Pipe, stderr: socket.socket, plan: Callable[[], Backend], longest: int) -> None:
    system.leave_signals_to_parent()
    system.redirect_stderr(stderr)
    # Before it aborts, ggml would run a debugger for seconds to print a backtrace.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    send = _serialised(pipe.send)
    _send_logs_to(send)
    try:
        backend = plan()
        loop = _start(pipe, send, backend, longest)
        readings = backend.placement.readings
        _serve(pipe, loop, lambda: send(Measured(readings(), not loop.busy, loop.cache.size)))
    except DenoisedError as error:
        send(Refused(error))
    except (EOFError, ConnectionError):
        pass  # the HTTP process has closed its end


def _start(pipe: Pipe, send: Callable[[FromEngine], None], backend: Backend, longest: int) -> Loop:
    footprint, before = backend.footprint(longest), backend.placement.readings()
    send(Planned(backend.name, footprint, before, backend.placement.gpu_layers, backend.threads))
    load = pipe.recv()
    backend.load()
    if load.reads_thoughts:
        _ = load.decoders.tokenizer  # now, so that no running request waits for it
    pool = ContextPool(backend, load)
    for operation in backend.declined_operations():
        log.warning(f"no GPU in use can do {operation}, so it falls back to the CPU")
    send(Ready(_unreported(footprint, load, before, backend.placement.readings())))
    return Loop(backend, pool, send, batching=load.batching, decoders=load.decoders)


def _serve(pipe: Pipe, loop: Loop, measure: Callable[[], None]) -> None:
    measured_at, cache_size = 0.0, 0
    while True:
        if time.monotonic() - measured_at >= _MEASURE_SECONDS or cache_size != loop.cache.size:
            measure()
            measured_at, cache_size = time.monotonic(), loop.cache.size
        if pipe.poll(0 if loop.busy else _MEASURE_SECONDS):
            loop.handle(pipe.recv())
        elif loop.busy:
            loop.step()


def _unreported(
    footprint: Footprint, load: Load, before: list[GpuReading], after: list[GpuReading]
) -> Bytes:
    taken = Bytes({old.name: old.free - new.free for old, new in zip(before, after, strict=True)})
    return taken - footprint.weights - footprint.pool(load.pool_size, load.pool_tokens)


def _exit_with_parent() -> None:
    """An engine that outlived a killed server would hold the GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serialised(send: Callable[[FromEngine], None]) -> Callable[[FromEngine], None]:
    lock = threading.Lock()  # ggml may log from a thread of its own

    def locked(message: FromEngine) -> None:
        with lock:
            send(message)

    return locked


def _send_logs_to(send: Callable[[FromEngine], None]) -> None:
    def forward(_: object, level: str, record: structlog.typing.EventDict) -> str:
        send(Logged(level, record["event"]))
        raise structlog.DropEvent

    structlog.configure(processors=[forward])
