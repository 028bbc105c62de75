"""When the supervisor starts an engine again, and when it gives up. No test waits."""

import asyncio
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from denoised.engine.client.supervisor import MOST_FAILURES, Supervisor
from denoised.errors import EngineLost, FileOverwritten, StartupError

PAUSES = [0.25, 0.5, 1, 2]


class DyingEngine:
    """Each process lives for the next of `lives` in seconds, and after those dies at once."""

    def __init__(self, lives=(), serves=()):
        self.lives = list(lives)
        self.serves = list(serves)  # whether each process finishes a job
        self.now = 0.0
        self.footprint = "as planned"
        self.load_error = None

    async def serve(self):
        self.now += self.lives.pop(0) if self.lives else 0
        self.has_served = self.serves.pop(0) if self.serves else False
        raise EngineLost("the engine exited with 3")

    def spawn(self, plan):
        pass

    async def planned(self):
        return SimpleNamespace(footprint=self.footprint)

    async def load(self, load):
        if self.load_error:
            raise self.load_error

    async def stop(self):
        pass


def supervise(engine):
    """Runs a supervisor until it gives up, and returns what it did."""
    seen = SimpleNamespace(pauses=[], available=[])

    async def sleep(seconds):
        seen.pauses.append(seconds)

    planned = SimpleNamespace(footprint="as planned")
    supervisor = Supervisor(engine, None, planned, None, clock=lambda: engine.now, sleep=sleep)
    with capture_logs(), pytest.raises(StartupError) as raised:
        asyncio.run(supervisor.run(seen.available.append))
    seen.error = raised.value
    seen.restarts = supervisor.restarts
    return seen


def test_the_pauses_double_until_it_gives_up():
    seen = supervise(DyingEngine())
    assert seen.pauses == PAUSES
    assert seen.available == [False, True] * 4 + [False]
    assert f"after {MOST_FAILURES} failures" in str(seen.error)
    assert "exited with 3" in str(seen.error)


@pytest.mark.parametrize("history", [{"lives": [0, 0, 61]}, {"serves": [False, False, True]}])
def test_an_engine_that_lived_long_or_served_starts_the_count_again(history):
    assert supervise(DyingEngine(**history)).pauses == [0.25, 0.5, *PAUSES]


def test_an_engine_with_other_devices_is_never_put_to_work():
    engine = DyingEngine()
    engine.footprint = "one GPU fewer"
    seen = supervise(engine)
    assert (seen.restarts, seen.available) == (0, [False])
    assert "devices have changed" in str(seen.error)


def test_an_overwritten_file_is_not_tried_again():
    engine = DyingEngine()
    engine.load_error = FileOverwritten("m.gguf was overwritten")
    seen = supervise(engine)
    assert seen.error is engine.load_error
    assert seen.pauses == [0.25]
