"""The gate, with plain numbers."""

import asyncio
import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from denoised.admission.gate import MOST_PASSES, Gate, Reading, Rules, Ticket
from denoised.admission.queue import Queue
from denoised.errors import NeverFits, OutOfMemory, QueueFull
from denoised.host.footprint import Bytes

BUDGET, MARGIN = Bytes(host=10, gpu=20), 2


def ticket(gpu=0, host=0, pooled=False):
    return Ticket(cost=Bytes(gpu=gpu, host=host), pooled=pooled)


def offer(gate, new):
    gate.arrive([new])
    gate.admit()
    return new


class GateMachine(RuleBasedStateMachine):
    @initialize(
        fifo=st.booleans(),
        pool=st.integers(0, 2),
        running=st.integers(0, 4),
        waiting=st.integers(0, 5),
    )
    def start(self, fifo, pool, running, waiting):
        self.outside, self.passed = 0, {}
        self.gate = Gate(
            Rules(
                budget=BUDGET,
                margin=MARGIN,
                pool_size=pool,
                max_running=running,
                max_waiting=waiting,
                fifo=fifo,
            ),
            self.readings,
        )

    def readings(self):
        """Taken just now, on a card of 24, where only allocated requests show."""
        seen = sum(t.cost["gpu"] for t in self.gate.running if t.allocated_at is not None)
        return {"gpu": Reading(total=24, free=max(24 - self.outside - seen, 0), taken_at=1.0)}

    def taken(self, device):
        return sum(t.cost[device] for t in self.gate.running)

    def fits(self, candidate):
        rules, running = self.gate.rules, self.gate.running
        gpu = self.taken("gpu") + candidate.cost["gpu"]
        return (
            not 0 < rules.max_running <= len(running)
            and not (candidate.pooled and sum(t.pooled for t in running) == rules.pool_size)
            and all(
                self.taken(name) + candidate.cost[name] <= size for name, size in BUDGET.items()
            )
            and (not candidate.cost["gpu"] or gpu + self.outside + MARGIN <= 24)
        )

    def wake(self):
        admitted = self.gate.admit()
        for each in admitted:
            for earlier in (t for t in self.gate.waiting if t.number < each.number):
                self.passed[earlier] = self.passed.get(earlier, 0) + 1
        if any(each.cost["gpu"] for each in admitted):
            assert self.taken("gpu") + self.outside + MARGIN <= 24

    @rule(gpu=st.integers(0, 22), host=st.integers(0, 6), pooled=st.booleans())
    def arrive(self, gpu, host, pooled):
        new = ticket(pooled=True) if pooled and self.gate.rules.pool_size else ticket(gpu, host)
        try:
            self.gate.arrive([new])
        except NeverFits:
            assert new.cost["gpu"] > BUDGET["gpu"]
        except QueueFull:
            assert len(self.gate.waiting) == self.gate.rules.max_waiting
        else:
            assert new.cost["gpu"] <= BUDGET["gpu"]
        self.wake()

    @precondition(lambda self: self.gate.running)
    @rule(data=st.data(), finishes=st.booleans())
    def allocate_or_finish(self, data, finishes):
        chosen = data.draw(st.sampled_from(self.gate.running))
        chosen.allocated_at = 0.5
        if finishes:
            self.gate.leave(chosen)
        self.wake()

    @precondition(lambda self: self.gate.running)
    @rule(data=st.data(), gpu=st.integers(1, 9))
    def grow(self, data, gpu):
        chosen = data.draw(st.sampled_from(self.gate.running))
        before = chosen.cost["gpu"]
        has_room = self.taken("gpu") + gpu <= min(BUDGET["gpu"], 24 - self.outside - MARGIN)
        assert self.gate.grow(chosen, Bytes(gpu=gpu)) == has_room
        assert chosen.cost["gpu"] == before + gpu * has_room

    @precondition(lambda self: self.gate.running)
    @rule(data=st.data(), gpu=st.integers(1, 9))
    def give_back(self, data, gpu):
        chosen = data.draw(st.sampled_from(self.gate.running))
        before = chosen.cost["gpu"]
        self.gate.give_back(chosen, Bytes(gpu=gpu))
        assert chosen.cost["gpu"] == max(before - gpu, 0)
        self.wake()

    @precondition(lambda self: self.gate.waiting)
    @rule(data=st.data())
    def leave_or_time_out(self, data):
        self.gate.leave(data.draw(st.sampled_from(self.gate.waiting)))
        self.wake()

    @rule(size=st.integers(0, 24))
    def another_program_changes(self, size):
        self.outside = size
        self.wake()

    @invariant()
    def order_holds(self):
        assert max(self.passed.values(), default=0) <= (0 if self.gate.rules.fifo else MOST_PASSES)

    @invariant()
    def no_limit_is_exceeded(self):
        gate, pooled = self.gate, sum(ticket.pooled for ticket in self.gate.running)
        assert all(gate.reserved[name] == self.taken(name) <= size for name, size in BUDGET.items())
        assert len(gate.running) <= (gate.rules.max_running or 99)
        assert len(gate.waiting) <= (gate.rules.max_waiting or 99)
        assert 0 <= gate.free_contexts == gate.rules.pool_size - pooled

    @invariant()
    def nobody_sleeps_while_there_is_room(self):
        for waiter in self.gate.waiting:
            assert not self.fits(waiter)
            if self.gate.rules.fifo or self.passed.get(waiter, 0) == MOST_PASSES:
                break

    def teardown(self):
        with contextlib.suppress(AttributeError):  # it never started
            self.outside = 0
            while self.gate.admit() or self.gate.running:
                self.gate.leave(self.gate.running[0])
            assert not self.gate.waiting
            assert self.gate.reserved.total() == 0
            assert self.gate.free_contexts == self.gate.rules.pool_size


TestGate = GateMachine.TestCase
TestGate.settings = settings(max_examples=150, stateful_step_count=40)


def test_without_fifo_a_large_request_is_passed_only_so_often():
    gate = Gate(Rules(budget=BUDGET, fifo=False))
    holder, large = offer(gate, ticket(5)), offer(gate, ticket(20))
    small = [offer(gate, ticket(1)) for _ in range(MOST_PASSES + 1)]
    assert gate.waiting == [large, small[-1]]
    for each in (holder, *small[:-1]):
        gate.leave(each)
    assert gate.admit() == [large]


def test_queue_limits_are_only_for_requests_that_must_wait():
    gate = Gate(Rules(budget=BUDGET, max_waiting_bytes=5))
    assert offer(gate, ticket(18)) in gate.running
    assert offer(gate, ticket(4)) in gate.waiting
    with pytest.raises(QueueFull):
        offer(gate, ticket(2))
    with pytest.raises(NeverFits):
        offer(gate, ticket(21))


def test_a_waiter_wakes_when_another_program_frees_memory():
    async def scenario():
        readings = {"gpu": Reading(total=24, free=3)}
        queue, waiter = Queue(Gate(Rules(budget=BUDGET), lambda: readings)), ticket(10)
        waking = asyncio.create_task(queue.keep_waking())
        queue.join([waiter])
        assert waiter.waits_for == "free_memory"
        readings["gpu"] = Reading(total=24, free=12)
        await asyncio.wait_for(queue.turn(waiter), 60)
        waking.cancel()
        return queue.gate.running == [waiter]

    assert asyncio.run(scenario())


def test_a_head_that_waits_only_for_other_programs_holds_up_nobody_and_is_refused():
    async def scenario():
        rules = Rules(budget=BUDGET, pool_size=1, starved_seconds=1.5)
        queue = Queue(Gate(rules, lambda: {"gpu": Reading(total=24, free=3)}))
        head, warm = ticket(10), ticket(pooled=True)
        queue.join([head])
        queue.join([warm])
        waking = asyncio.create_task(queue.keep_waking())
        await asyncio.wait_for(queue.turn(warm), 60)
        assert (queue.gate.waiting, queue.gate.running) == ([head], [warm])
        with pytest.raises(OutOfMemory, match="other programs"):
            await asyncio.wait_for(queue.turn(head, patient=True), 60)
        waking.cancel()

    asyncio.run(scenario())


def test_a_head_that_waits_for_our_own_requests_still_holds_the_queue():
    gate = Gate(Rules(budget=BUDGET, pool_size=1), lambda: {"gpu": Reading(total=24, free=12)})
    _, head, warm = (offer(gate, each) for each in (ticket(6), ticket(10), ticket(pooled=True)))
    assert [each.waits_for for each in (head, warm)] == ["free_memory", "queue_order"]
    assert not head.starved


@pytest.mark.parametrize(
    ("rules", "size"),
    [
        (Rules(budget=BUDGET, pool_size=4), {"pooled": True}),
        (Rules(budget=BUDGET, max_running=4), {}),
        (Rules(budget=BUDGET), {"gpu": 5}),
    ],
)
def test_the_choices_of_a_request_leave_a_place_for_others(rules, size):
    gate, choices = Gate(rules), [ticket(**size) for _ in range(6)]
    gate.arrive(choices)
    assert gate.admit() == choices[:3]
    first, second = offer(gate, ticket(**size)), offer(gate, ticket(**size))
    assert (first in gate.running, gate.waiting) == (True, [choices[3], second])
    gate.leave(choices[0])
    assert gate.admit() == [second]
    for each in (first, second, *choices[1:3]):
        gate.leave(each)
    assert gate.admit() == choices[3:]


def test_choices_take_turns_with_other_requests_and_one_place_in_the_queue():
    gate, order = Gate(Rules(budget=BUDGET, max_running=1, max_waiting=2)), []
    ours, theirs = ([ticket() for _ in range(128)] for _ in range(2))
    for choices in (ours, theirs):
        gate.arrive(choices)
        gate.admit()
    with pytest.raises(QueueFull):
        offer(gate, ticket())
    while gate.running:
        assert len(gate.waiting) <= 2
        order.append(gate.running[0])
        gate.leave(order[-1])
        gate.admit()
    assert order[:6] == [ours[0], ours[1], theirs[0], ours[2], theirs[1], ours[3]]
    assert len(order) == 256
