"""The gate, with plain numbers."""

import pytest

from denoised.admission.books import Reading, Rules
from denoised.admission.gate import MOST_PASSES, Evicted, Gate, Granted
from denoised.admission.tickets import Need, State, Ticket
from denoised.errors import NeverFits, QueueFull
from denoised.host.footprint import Bytes

BUDGET = Bytes(host=10, gpu=20)
WARM = Need(warm=Bytes())


def fresh(gpu=0):
    return Need(fresh=Bytes(gpu=gpu))


def either(gpu):
    return Need(warm=Bytes(), fresh=Bytes(gpu=gpu))


def offer(gate, need, may_be_evicted=True):
    ticket = Ticket(need=need, may_be_evicted=may_be_evicted)
    gate.arrive([ticket])
    gate.decide()
    return ticket


def granted(gate):
    return [decision.ticket for decision in gate.decide()]


def grow(gate, ticket, gpu, moves=True):
    gate.grow(ticket, fresh(gpu), moves=moves)
    return gate.decide()


def test_without_fifo_a_large_request_is_passed_only_so_often():
    gate = Gate(Rules(budget=BUDGET, fifo=False))
    holder = offer(gate, fresh(5))
    large = offer(gate, fresh(20))
    small = [offer(gate, fresh(1)) for _ in range(MOST_PASSES + 1)]
    assert gate.waiting == [large, small[-1]]
    for ticket in (holder, *small[:-1]):
        gate.leave(ticket)
    assert granted(gate) == [large]


def test_queue_limits_are_only_for_requests_that_must_wait():
    gate = Gate(Rules(budget=BUDGET, max_waiting_bytes=5))
    assert offer(gate, fresh(18)) in gate.running
    assert offer(gate, fresh(4)) in gate.waiting
    with pytest.raises(QueueFull):
        offer(gate, fresh(2))
    with pytest.raises(NeverFits):
        offer(gate, fresh(21))


def test_a_request_passes_another_only_with_what_that_one_does_not_wait_for():
    gate = Gate(Rules(budget=BUDGET, pool_size=1), lambda: {"gpu": Reading(total=24, free=12)})
    _, head, warm, small = (
        offer(gate, need) for need in (fresh(6), fresh(10), either(1), either(1))
    )
    assert [ticket.waits_for for ticket in (head, warm, small)] == [
        "free_memory",
        None,
        "queue_order",
    ]
    assert warm.pooled and not head.starved


def test_the_last_place_under_the_limit_on_concurrency_is_kept_for_the_first_in_the_queue():
    gate = Gate(Rules(budget=BUDGET, pool_size=1, max_running=2))
    offer(gate, fresh(15))
    offer(gate, fresh(15))
    assert offer(gate, WARM).waits_for == "queue_order"


def test_a_request_that_lacks_only_a_warm_context_gets_a_fresh_one():
    gate = Gate(Rules(budget=BUDGET, pool_size=1))
    first, second, strict, huge = (
        offer(gate, need) for need in (either(5), either(5), WARM, either(21))
    )
    assert (first.pooled, second.pooled, second.cost) == (True, False, Bytes(gpu=5))
    assert strict.waits_for == huge.waits_for == "context_pool"


def test_both_copies_are_reserved_until_the_move_has_ended():
    gate = Gate(Rules(budget=BUDGET, pool_size=1))
    ticket = offer(gate, either(4))
    assert grow(gate, ticket, 6) == [Granted(ticket)]
    assert (gate.books.reserved["gpu"], gate.books.free_contexts) == (6, 0)
    gate.books.end_move(ticket)
    assert grow(gate, ticket, 8) == [Granted(ticket)]
    assert (gate.books.reserved["gpu"], gate.books.free_contexts) == (14, 1)
    gate.books.end_move(ticket)
    assert gate.books.reserved["gpu"] == 8


def test_growth_evicts_the_newest_that_help_and_they_return_before_the_queue():
    gate = Gate(Rules(budget=BUDGET, pool_size=1))
    first, second, third = (offer(gate, fresh(5)) for _ in range(3))
    scoring = offer(gate, fresh(1), may_be_evicted=False)
    warm = offer(gate, either(1))
    queued = offer(gate, fresh(5))
    assert grow(gate, first, 7) == [Evicted(third), Granted(first)]
    assert [ticket.is_paused for ticket in (second, third, scoring, warm)] == [
        False,
        True,
        False,
        False,
    ]
    gate.books.end_move(first)
    assert granted(gate) == [third] and gate.waiting == [queued]


def test_the_newest_waits_in_its_context_and_evicts_nobody():
    gate = Gate(Rules(budget=BUDGET))
    first, second = offer(gate, fresh(12)), offer(gate, fresh(6))
    assert grow(gate, second, 9) == []
    assert (second.state, second.cost["gpu"], second.waits_for) == (
        State.STALLED,
        6,
        "memory_limit",
    )
    gate.leave(first)
    assert gate.decide() == [Granted(second)]


def test_a_context_that_does_not_fit_twice_is_given_up_first():
    gate = Gate(Rules(budget=BUDGET))
    ticket = offer(gate, fresh(12))
    assert grow(gate, ticket, 20) == [Evicted(ticket), Granted(ticket)]
    assert gate.books.reserved["gpu"] == 20


def test_a_request_that_has_passed_another_cannot_grow_at_its_cost():
    gate = Gate(Rules(budget=BUDGET, pool_size=1))
    holder, waiting, passer = (offer(gate, need) for need in (fresh(12), fresh(15), either(1)))
    assert grow(gate, passer, 6) == []
    gate.leave(holder)
    assert granted(gate) == [waiting]


@pytest.mark.parametrize(
    ("rules", "need"),
    [
        (Rules(budget=BUDGET, pool_size=4), WARM),
        (Rules(budget=BUDGET, max_running=4), fresh()),
        (Rules(budget=BUDGET), fresh(5)),
    ],
)
def test_the_choices_of_a_request_leave_a_place_for_others(rules, need):
    gate = Gate(rules)
    choices = [Ticket(need=need) for _ in range(6)]
    gate.arrive(choices)
    assert granted(gate) == choices[:3]
    first, second = offer(gate, need), offer(gate, need)
    assert (first in gate.running, gate.waiting) == (True, [choices[3], second])
    gate.leave(choices[0])
    assert granted(gate) == [second]
    for ticket in (first, second, *choices[1:3]):
        gate.leave(ticket)
    assert granted(gate) == choices[3:]


def test_choices_take_turns_with_other_requests_and_one_place_in_the_queue():
    gate = Gate(Rules(budget=BUDGET, max_running=1, max_waiting=2))
    order = []
    ours, theirs = ([Ticket(need=fresh()) for _ in range(128)] for _ in range(2))
    for choices in (ours, theirs):
        gate.arrive(choices)
        gate.decide()
    with pytest.raises(QueueFull):
        offer(gate, fresh())
    while gate.running:
        assert len(gate.waiting) <= 2
        order.append(gate.running[0])
        gate.leave(order[-1])
        gate.decide()
    assert order[:6] == [ours[0], ours[1], theirs[0], ours[2], theirs[1], ours[3]]
    assert len(order) == 256
