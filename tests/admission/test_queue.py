"""The queue's timeouts, on a clock that the test moves."""

import asyncio

import pytest

from denoised.admission.books import Reading, Rules
from denoised.admission.gate import Gate
from denoised.admission.queue import Queue
from denoised.admission.tickets import Need, Ticket
from denoised.errors import OutOfMemory, QueueFull, QueueTimeout
from denoised.host.footprint import HOST, Bytes


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def new_queue(clock, *, timeout=None, free=100, **rules):
    readings = {HOST: Reading(total=100, free=free)}
    gate = Gate(Rules(budget=Bytes({HOST: 100}), **rules), lambda: readings)
    return Queue(gate, timeout, clock)


def join(queue, clock, size=10):
    ticket = Ticket(need=Need(fresh=Bytes({HOST: size})), arrived_at=clock())
    queue.join([ticket])
    return ticket


def test_the_timeout_counts_from_the_arrival(clock):
    queue = new_queue(clock, timeout=3600, max_running=1)
    join(queue, clock)
    waiting = join(queue, clock)
    clock.now += 4000
    with pytest.raises(QueueTimeout, match="waited for concurrency") as raised:
        asyncio.run(queue.turn(waiting))
    assert raised.value.numbers == {"waited_ms": 4_000_000, "queue_timeout_ms": 3_600_000}


def test_a_patient_ticket_outlasts_the_timeout(clock):
    queue = new_queue(clock, timeout=1, max_running=1)
    running = join(queue, clock)
    waiting = join(queue, clock)
    clock.now += 60

    async def wait_for_a_place():
        asyncio.get_running_loop().call_later(0.01, queue.leave, running)
        await queue.turn(waiting, patient=True)

    asyncio.run(wait_for_a_place())
    assert queue.gate.running == [waiting]


def test_a_starved_ticket_is_passed_after_a_moment_and_refused_in_the_end(clock):
    queue = new_queue(clock, free=50, starved_seconds=30)
    starved = join(queue, clock, size=80)
    small = join(queue, clock)
    assert queue.gate.running == []
    clock.now += 1
    queue.wake()  # the first lets it be passed, and the second admits the other
    queue.wake()
    assert queue.gate.running == [small]
    clock.now += 30
    queue.wake()
    with pytest.raises(OutOfMemory, match="within 30 s"):
        asyncio.run(queue.turn(starved))


@pytest.mark.parametrize(("seconds", "retry_after"), [(0, 1), (19, 20), (1000, 60)])
def test_retry_after_follows_how_long_requests_take(clock, seconds, retry_after):
    queue = new_queue(clock, max_running=1, max_waiting=1)
    first = join(queue, clock)
    clock.now += seconds  # it is averaged with a first guess of 1 s
    queue.leave(first)
    join(queue, clock)
    join(queue, clock)
    with pytest.raises(QueueFull) as raised:
        join(queue, clock)
    assert raised.value.retry_after == retry_after


def test_a_waiter_wakes_when_another_program_frees_memory(clock):
    async def scenario():
        readings = {HOST: Reading(total=100, free=3)}
        queue = Queue(Gate(Rules(budget=Bytes({HOST: 100})), lambda: readings))
        waking = asyncio.create_task(queue.keep_waking())
        waiter = join(queue, clock)
        assert waiter.waits_for == "free_memory"
        readings[HOST] = Reading(total=100, free=12)
        await asyncio.wait_for(queue.turn(waiter), 60)
        waking.cancel()
        return queue.gate.running == [waiter]

    assert asyncio.run(scenario())


class Holder(list):
    """Notes what it is told."""

    def granted(self):
        self.append("granted")

    def starved(self, error):
        self.append(error.code)


def test_a_reply_that_other_programs_keep_from_growing_is_ended_in_the_end(clock):
    queue = new_queue(clock, free=50, starved_seconds=30)
    ticket = join(queue, clock)
    queue.follow(ticket, told := Holder())
    queue.grow(ticket, Need(fresh=Bytes({HOST: 80})), moves=False)
    clock.now += 29
    queue.wake()
    assert not told
    clock.now += 2
    queue.wake()
    assert told == ["out_of_memory"]


def test_a_grant_that_a_device_refused_is_tried_again_after_a_moment(clock):
    queue = new_queue(clock)
    ticket = join(queue, clock)
    queue.follow(ticket, told := Holder())
    queue.back_off(ticket)
    assert not told and not queue.gate.books.reserved
    clock.now += 1
    queue.wake()
    assert told == ["granted"]
