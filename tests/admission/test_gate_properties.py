"""The gate under arrivals, growth, pauses, cancels, other programs and deaths of the engine.

A model of the engine carries out the gate's decisions in order, and holds the memory that a real
one would.
"""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from denoised.admission.books import Reading, Rules
from denoised.admission.gate import MOST_PASSES, Evicted, Gate
from denoised.admission.tickets import Need, State, Ticket
from denoised.errors import NeverFits, QueueFull
from denoised.host.footprint import Bytes

BUDGET = Bytes(host=10, gpu=20)
CARD = 24
MARGIN = 2
LONGEST_WARM = 4


@dataclass
class Job:
    sizes: list[int]  # on the card: the present one, and those that it will grow to
    host: int
    base: int  # what it costs in a warm context too
    holds: int = 0  # of the card, in the engine
    is_warm: bool = False

    def need(self, has_pool):
        size = self.sizes[0]
        warm = Bytes(gpu=self.base) if has_pool and size <= LONGEST_WARM else None
        return Need(warm=warm, fresh=Bytes(gpu=max(size, self.base), host=self.host))


class GateMachine(RuleBasedStateMachine):
    gate = None

    @initialize(
        fifo=st.booleans(),
        pool=st.integers(0, 2),
        running=st.integers(0, 4),
        waiting=st.integers(0, 5),
    )
    def start(self, fifo, pool, running, waiting):
        self.outside = 0
        self.jobs = {}
        self.delays = {}
        self.rules = Rules(
            budget=BUDGET,
            margin=MARGIN,
            pool_size=pool,
            max_running=running,
            max_waiting=waiting,
            fifo=fifo,
        )
        self.gate = Gate(self.rules, self.readings)

    def readings(self):
        """Taken just now. They show only what the engine is known to have allocated."""
        seen = sum(
            ticket.measured["gpu"] if ticket.allocated_at is None else ticket.cost["gpu"]
            for ticket in self.gate.books.holders
        )
        return {"gpu": Reading(total=CARD, free=CARD - self.outside - seen, taken_at=1.0)}

    def in_state(self, *states):
        return [ticket for ticket in self.gate.tickets if ticket.state in states]

    def wake(self):
        queued = self.gate.waiting
        places = {ticket: place for place, ticket in enumerate(self.gate.tickets)}
        decisions = self.gate.decide()
        for index, decision in enumerate(decisions):
            ticket = decision.ticket
            job = self.jobs[ticket]
            if isinstance(decision, Evicted):
                job.holds = 0
                job.is_warm = False
                cause = next(later for later in decisions[index:] if not isinstance(later, Evicted))
                assert ticket.may_be_evicted and places[cause.ticket] <= places[ticket]
                continue
            cost = (ticket.need.warm if ticket.pooled else ticket.need.fresh)["gpu"]
            others = sum(other.holds for other in self.jobs.values()) - job.holds
            peak = others + cost + (job.holds if ticket.is_moving else 0)
            assert peak <= BUDGET["gpu"]
            assert cost <= job.holds or peak + self.outside + MARGIN <= CARD
            job.holds = cost
            job.is_warm = ticket.pooled
            assert sum(job.is_warm for job in self.jobs.values()) <= self.rules.pool_size
            if ticket in queued:
                self.count_delays(ticket)

    def count_delays(self, admitted):
        """A ticket is delayed by a later one that takes of what it lacks."""
        for earlier in self.gate.tickets[: self.gate.tickets.index(admitted)]:
            if earlier.state is State.QUEUED:
                room = self.gate.books.room()
                devices = [name for name, size in admitted.cost.items() if size]
                lacks = [
                    name for name in devices if earlier.need.fresh[name] > room.least_memory()[name]
                ]
                self.delays[earlier] = self.delays.get(earlier, 0) + bool(lacks)

    def end(self, ticket):
        self.gate.leave(ticket)
        del self.jobs[ticket]

    def advance(self, ticket, moves):
        """Lets a running job reach the end of its context."""
        ticket.allocated_at = 0.5
        if ticket.is_moving:
            self.gate.books.end_move(ticket)
        job = self.jobs[ticket]
        if len(job.sizes) == 1:
            self.end(ticket)
            return
        job.sizes.pop(0)
        stays_warm = ticket.pooled and job.sizes[0] <= LONGEST_WARM
        self.gate.grow(ticket, job.need(self.rules.pool_size), moves=moves and not stays_warm)

    @rule(
        sizes=st.lists(st.integers(1, BUDGET["gpu"]), min_size=1, max_size=4, unique=True),
        host=st.integers(0, 6),
        base=st.integers(0, 1),
        is_scoring=st.booleans(),
    )
    def arrive(self, sizes, host, base, is_scoring):
        job = Job(sorted(sizes), host, base)
        ticket = Ticket(
            need=job.need(self.rules.pool_size), may_be_evicted=len(sizes) > 1 or not is_scoring
        )
        try:
            self.gate.arrive([ticket])
        except QueueFull:
            assert len(self.gate.waiting) >= self.rules.max_waiting > 0
        else:
            self.jobs[ticket] = job
        self.wake()

    @rule(size=st.integers(BUDGET["gpu"] + 1, CARD))
    def arrive_too_large(self, size):
        try:
            self.gate.arrive([Ticket(need=Need(fresh=Bytes(gpu=size)))])
        except NeverFits:
            return
        raise AssertionError("it was queued")

    @precondition(lambda self: self.in_state(State.RUNNING))
    @rule(data=st.data(), moves=st.booleans())
    def grow_or_finish(self, data, moves):
        self.advance(data.draw(st.sampled_from(self.in_state(State.RUNNING))), moves)
        self.wake()

    @precondition(lambda self: self.gate.tickets)
    @rule(data=st.data())
    def cancel(self, data):
        self.end(data.draw(st.sampled_from(self.gate.tickets)))
        self.wake()

    @rule(size=st.integers(0, CARD))
    def another_program_changes(self, size):
        self.outside = size
        self.wake()

    @precondition(lambda self: len(self.gate.running) > 2)
    @rule()
    def the_engine_dies(self):
        self.gate.open = False
        waiting = self.gate.waiting
        for ticket in self.gate.running:
            self.end(ticket)
            self.wake()
        assert self.gate.tickets == waiting and not self.gate.books.holders
        self.gate.open = True
        self.wake()

    @invariant()
    def the_books_are_right_and_within_the_limits(self):
        books = self.gate.books
        holders = self.in_state(State.RUNNING, State.STALLED)
        assert set(books.holders) == set(holders)
        for device, size in BUDGET.items():
            assert books.reserved[device] == sum(ticket.cost[device] for ticket in holders) <= size
        assert all(job.holds <= ticket.cost["gpu"] for ticket, job in self.jobs.items())
        assert len(holders) <= (self.rules.max_running or len(holders))
        assert (
            0
            <= books.free_contexts
            == self.rules.pool_size - sum(ticket.holds_warm for ticket in holders)
        )

    @invariant()
    def no_ticket_is_delayed_more_than_its_order_allows(self):
        assert max(self.delays.values(), default=0) <= (0 if self.rules.fifo else MOST_PASSES)

    @invariant()
    def the_first_ticket_waits_only_for_a_reason(self):
        if self.gate.tickets and self.gate.tickets[0].state is not State.RUNNING:
            assert self.gate.tickets[0].waits_for != "queue_order"
            assert self.outside + MARGIN > CARD - BUDGET["gpu"] or self.in_state(State.RUNNING)

    def teardown(self):
        """Every request runs to its end, and all returns to zero."""
        if not self.gate:
            return
        self.outside = 0
        self.wake()
        while running := self.in_state(State.RUNNING):
            self.advance(running[-1], moves=True)
            self.wake()
        assert not self.gate.tickets and not self.jobs
        assert self.gate.books.reserved.total() == 0
        assert self.gate.books.free_contexts == self.rules.pool_size


TestGate = GateMachine.TestCase
TestGate.settings = settings(max_examples=120, stateful_step_count=40)
