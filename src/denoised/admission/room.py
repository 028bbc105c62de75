"""All that requests compete for, as one table of amounts.

A key is a limit, with a device for the limits on memory. Amounts may be negative.
"""

from collections import Counter

from denoised.admission.tickets import Obstacle
from denoised.host.footprint import Bytes

Resource = tuple[Obstacle, str]
Amounts = Counter[Resource]

CONCURRENCY: Resource = "concurrency", ""
WARM_CONTEXTS: Resource = "context_pool", ""
MEMORY_LIMITS: tuple[Obstacle, ...] = "memory_limit", "free_memory"


def claim(cost: Bytes, *, pooled: bool) -> Amounts:
    """Returns what a running ticket takes."""
    amounts = Amounts({CONCURRENCY: 1, WARM_CONTEXTS: 1 if pooled else 0})
    for limit in MEMORY_LIMITS:
        for device, size in cost.items():
            amounts[limit, device] = size
    return amounts


class Room:
    """What is left of each resource. One that is not listed has no limit."""

    def __init__(self, amounts: dict[Resource, int]) -> None:
        self._amounts = amounts

    def copy(self) -> "Room":
        return Room(self._amounts.copy())

    def get(self, resource: Resource) -> int | None:
        amount = self._amounts.get(resource)
        return None if amount is None else max(amount, 0)

    def memory(self, limit: Obstacle) -> Bytes:
        """Returns what one of the limits on memory leaves, on each device that it applies to."""
        return Bytes(
            {
                device: max(size, 0)
                for (kind, device), size in self._amounts.items()
                if kind == limit
            }
        )

    def least_memory(self) -> Bytes:
        """Returns what both limits on memory leave."""
        by_accounting = self.memory("memory_limit")
        measured = self.memory("free_memory")
        return Bytes(
            {
                device: min(size, measured.get(device, size))
                for device, size in by_accounting.items()
            }
        )

    def take(self, amounts: Amounts) -> None:
        for resource, amount in amounts.items():
            if resource in self._amounts:
                self._amounts[resource] -= amount

    def give(self, amounts: Amounts) -> None:
        for resource, amount in amounts.items():
            if resource in self._amounts:
                self._amounts[resource] += amount

    def lacking(self, amounts: Amounts) -> Obstacle | None:
        """Returns the first limit that taking these amounts would break."""
        for (limit, device), amount in amounts.items():
            if amount > 0 and amount > self._amounts.get((limit, device), amount):
                return limit
        return None
