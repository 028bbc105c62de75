"""uvicorn's HTTP protocol, with deadlines for clients that send or read too slowly."""

import asyncio
import time
from typing import Any, ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_STALLED_BODY_SECONDS = 2.0


class _Deadline:
    """A timer that aborts a connection."""

    def __init__(self, transport: asyncio.Transport, seconds: float) -> None:
        self._transport = transport
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Starts the timer, unless it is already running."""
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._seconds, self._transport.abort)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None


class Connection(H11Protocol):
    seconds: ClassVar[float]  # for a client to send its request, or to read what we have sent

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.active_at = time.monotonic()
        self.lost = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        """Whether we are only waiting for the client's handshake, request or stalled body."""
        if not self.cycle:
            return True
        if self.cycle.response_complete:
            return not self.flow.write_paused
        is_stalled = time.monotonic() - self.active_at > _STALLED_BODY_SECONDS
        return is_stalled and self.conn.their_state is h11.SEND_BODY and not self.flow.read_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._sending = _Deadline(transport, self.seconds)
        self._reading = _Deadline(transport, self.seconds)
        self._sending.start()
        # With these limits, `pause_writing` is called as soon as the client stops reading.
        transport.set_write_buffer_limits(high=1, low=0)

    def handle_events(self) -> None:
        self.active_at = time.monotonic()
        super().handle_events()
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            # Between requests, with nothing received, uvicorn's own keep-alive timer runs.
            if not self.timeout_keep_alive_task:
                self._sending.start()
        else:
            self._sending.stop()

    def on_response_complete(self) -> None:
        self.active_at = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reading.stop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sending.stop()
        self._reading.stop()
        self.lost.set()
        super().connection_lost(exc)


def protocol_with_deadlines(seconds: float) -> type[H11Protocol]:
    return type("Protocol", (Connection,), {"seconds": seconds})
