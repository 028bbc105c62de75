"""Counts how many more requests of the default size would be admitted."""

from denoised.admission.budget import Budget
from denoised.admission.gate import Gate, Obstacle

_DEFAULT_REQUEST_TOKENS = 512


def how_many_fit(budget: Budget, gate: Gate) -> dict[Obstacle, int]:
    """Returns a count for each limit that applies."""
    counts: dict[Obstacle, int] = {} if gate.open else {"engine": 0}
    if gate.is_held_back:
        return counts | {gate.waiting[0].waits_for or "queue_order": 0}
    if gate.rules.max_running:
        counts["concurrency"] = gate.rules.max_running - len(gate.running)
    if budget.pool_size:
        counts["context_pool"] = len(gate.free_contexts)
    tokens = budget.settings.n_ctx or budget.settings.processing_tokens or _DEFAULT_REQUEST_TOKENS
    cost = budget.base if budget.pool_size else budget.fresh_cost(tokens, _DEFAULT_REQUEST_TOKENS)
    for obstacle, room in gate.rooms().items():
        if by_device := [room[name] // size for name, size in cost.items() if size]:
            counts[obstacle] = min(by_device)
    return counts
