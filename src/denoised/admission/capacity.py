"""How many more requests of the default size would be admitted."""

from collections.abc import Iterator

from denoised.admission.budget import Budget
from denoised.admission.gate import Gate, Obstacle

_DEFAULT_REQUEST_TOKENS = 512


def how_many_fit(budget: Budget, gate: Gate) -> dict[Obstacle, int]:
    """Under each limit that applies."""
    return dict(_counts(budget, gate))


def _counts(budget: Budget, gate: Gate) -> Iterator[tuple[Obstacle, int]]:
    if not gate.open:
        yield "engine", 0
    if gate.is_held_back:
        yield gate.waiting[0].waits_for or "queue_order", 0
        return
    if gate.rules.max_running:
        yield "concurrency", gate.rules.max_running - len(gate.running)
    if budget.pool_size:
        yield "context_pool", len(gate.free_slots)
    tokens = budget.settings.n_ctx or budget.settings.processing_tokens or _DEFAULT_REQUEST_TOKENS
    cost = budget.base if budget.pool_size else budget.fresh_cost(tokens, _DEFAULT_REQUEST_TOKENS)
    for obstacle, room in gate.rooms().items():
        if counts := [room[name] // size for name, size in cost.items() if size]:
            yield obstacle, min(counts)
