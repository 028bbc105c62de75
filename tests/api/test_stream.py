"""What a stream sends around its writer's frames, under each kind of framing."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from denoised.api.dialects.writer import Writer
from denoised.api.framing import SSE, Frame, Framing
from denoised.api.stream import Stream
from denoised.errors import EngineLost
from denoised.serving.events import Admitted
from tests.api.writing import USAGE

NDJSON = Framing(media_type="application/x-ndjson", end="\n")
SILENCE = TimeoutError()
NOT_JSON = float("inf")


class ScriptedRun:
    """Stands in for a `Run`. It raises the exceptions in its script, and returns the events."""

    def __init__(self, script):
        self._script = iter(script)
        self.failure = None

    async def next_event(self):
        event = next(self._script)
        if isinstance(event, Exception):
            raise event
        return event

    def written(self, error=None):
        self.failure = error


class NamingWriter(Writer):
    def __init__(self, last):
        self._last = last

    def whole(self, events):
        raise NotImplementedError

    def opening(self):
        yield Frame("opening")

    def frames(self, event):
        yield Frame(self._last if event is USAGE else "admitted")

    def keep_alive(self):
        return Frame("keep-alive")

    def failure(self, error):
        yield Frame(error.code)


def messages_of(run, framing, last="usage"):
    stream = Stream(
        run=run,
        request=SimpleNamespace(),  # only the text of parts needs these two
        unsent=SimpleNamespace(),
        writer=NamingWriter(last),
        framing=framing,
        ping_seconds=1e6,
    )

    async def read():
        return b"".join([piece async for piece in stream.response().body_iterator]).decode()

    *messages, rest = asyncio.run(read()).split(framing.end)
    assert rest == ""
    return [
        "ping" if text.startswith(": ping") else text.removeprefix("data: ") for text in messages
    ]


def test_with_comments_every_third_silence_gets_a_keep_alive():
    run = ScriptedRun([Admitted(), *[SILENCE] * 4, USAGE])
    expected = ["ping", "ping", "ping", "opening", "admitted", "keep-alive", "ping", "usage"]
    assert messages_of(run, SSE) == expected


def test_without_comments_every_silence_gets_a_keep_alive():
    run = ScriptedRun([SILENCE, SILENCE, USAGE])
    assert messages_of(run, NDJSON) == ["opening", "keep-alive", "keep-alive", "usage"]


@pytest.mark.parametrize("framing", [SSE, NDJSON], ids=["sse", "ndjson"])
class TestFailures:
    def test_a_failed_request_ends_its_stream(self, framing):
        run = ScriptedRun([Admitted(), EngineLost("it died")])
        assert messages_of(run, framing) == ["opening", "admitted", "engine_lost"]

    def test_a_frame_that_fails_at_its_start_leaves_no_empty_message(self, framing):
        run = ScriptedRun([USAGE])
        assert messages_of(run, framing, {"a": NOT_JSON}) == ["opening", "generation_failed"]
        assert run.failure.code == "generation_failed"

    def test_a_frame_that_fails_halfway_is_closed_before_the_failure(self, framing):
        last = {"a": "x" * 100_000, "b": NOT_JSON}
        _, cut, failure = messages_of(ScriptedRun([USAGE]), framing, last)
        assert json.dumps(last, separators=(",", ":")).startswith(cut)
        assert failure == "generation_failed"
