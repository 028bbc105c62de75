"""The engine's process, from its start to its end."""

import multiprocessing
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Protocol

import structlog

from denoised.engine.core.loop import Loop
from denoised.engine.messages import (
    Cancel,
    FromEngine,
    Load,
    Logged,
    Measured,
    Planned,
    Ready,
    Refused,
    ToJob,
)
from denoised.errors import DenoisedError
from denoised.host import system
from denoised.host.cpus import IdleCores
from denoised.host.footprint import Bytes, Footprint, GpuReading
from denoised.runtime.backend import Backend

log = structlog.get_logger()

_MEASURE_SECONDS = 0.5
_PEEK_SECONDS = 0.05


class Pipe(Protocol):
    def send(self, message: Any, /) -> None: ...
    def recv(self) -> Any: ...
    def poll(self, timeout: float | None = 0.0) -> bool: ...
    def close(self) -> None: ...


class _Inbox:
    """The messages for the loop. During a step it can look ahead for cancellations."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._peeked_at = 0.0
        self._early: deque[ToJob] = deque()

    def take(self, timeout: float) -> ToJob | None:
        if not self._early and self._pipe.poll(timeout):
            self._early.append(self._pipe.recv())
        return self._early.popleft() if self._early else None

    def cancelled(self) -> set[int]:
        if time.monotonic() - self._peeked_at > _PEEK_SECONDS:
            self._peeked_at = time.monotonic()
            with suppress(EOFError, OSError):  # ggml is calling us; `take` raises it afterwards
                while self._pipe.poll():
                    self._early.append(self._pipe.recv())
        return {message.job for message in self._early if isinstance(message, Cancel)}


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
        inbox = _Inbox(pipe)
        loop = _start(pipe, inbox, send, backend, longest)
        _serve(inbox, loop, backend, send)
    except DenoisedError as error:
        send(Refused(error))
    except (EOFError, ConnectionError):
        pass  # the HTTP process has closed its end


def _start(
    pipe: Pipe, inbox: _Inbox, send: Callable[[FromEngine], None], backend: Backend, longest: int
) -> Loop:
    footprint = backend.footprint(longest)
    before = backend.placement.readings()
    send(
        Planned(
            backend=backend.name,
            footprint=footprint,
            gpus=before,
            gpu_layers=backend.placement.gpu_layers,
            host_expert_layers=backend.placement.host_expert_layers,
            may_upload=backend.placement.may_upload,
            placement=backend.placement.describe(),
            threads=backend.threads,
            kernels=backend.kernels,
        )
    )
    load: Load = pipe.recv()
    with ThreadPoolExecutor(1) as beside:  # loading the weights mostly waits for the disk
        indexed = beside.submit(load.decoders.load)
        backend.load()
    indexed.result()
    if backend.image_encoder and load.decoders.text:
        backend.image_encoder.load(load.decoders.text.tokenizer.vocabulary)
    loop = Loop(backend, load, send, inbox.cancelled)
    for operation in backend.declined_operations():
        log.warning(
            f"no GPU in use supports the operation {operation}, so it falls back to the CPU"
        )
    send(Ready(_unreported(footprint, load, before, backend.placement.readings())))
    return loop


def _serve(inbox: _Inbox, loop: Loop, backend: Backend, send: Callable[[FromEngine], None]) -> None:
    measured_at = 0.0
    cache_size = 0
    most_threads = backend.threads
    idle_cores = IdleCores()
    while True:
        if time.monotonic() - measured_at >= _MEASURE_SECONDS or cache_size != loop.cache.size:
            send(
                Measured(
                    gpus=backend.placement.readings(),
                    idle=not loop.busy,
                    cache_bytes=loop.cache.size,
                )
            )
            measured_at = time.monotonic()
            cache_size = loop.cache.size
        if change := loop.cache.take_changes():
            send(change)
        backend.threads = min(most_threads, idle_cores.count())
        has_work = loop.can_step or loop.cache.has_backlog
        if message := inbox.take(timeout=0 if has_work else _MEASURE_SECONDS):
            loop.handle(message)
        elif loop.can_step:
            loop.step()
        else:
            loop.cache.copy_some()


def _unreported(
    footprint: Footprint, load: Load, before: list[GpuReading], after: list[GpuReading]
) -> Bytes:
    taken = Bytes({old.name: old.free - new.free for old, new in zip(before, after, strict=True)})
    pool = footprint.pool(load.pool_size, load.pool_tokens)
    return taken - footprint.weights - footprint.images.total - pool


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
