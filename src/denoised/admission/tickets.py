"""What the gate knows of one choice of a request."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from denoised.host.footprint import Bytes

Obstacle = Literal[
    "engine", "concurrency", "context_pool", "memory_limit", "free_memory", "queue_order"
]


@dataclass(frozen=True, kw_only=True)
class Need:
    """The memory that a choice takes in each kind of context. None says that it cannot use one."""

    warm: Bytes | None = None
    fresh: Bytes | None = None

    def options(self) -> list[tuple[bool, Bytes]]:
        """Returns whether the context is a warm one, and its cost. The better option is first."""
        costs = (True, self.warm), (False, self.fresh)
        return [(pooled, cost) for pooled, cost in costs if cost is not None]

    @property
    def least(self) -> Bytes:
        _, cost = self.options()[0]
        return cost


class State(Enum):
    QUEUED = auto()  # it has not run yet
    RUNNING = auto()
    STALLED = auto()  # it keeps its context while it waits for a larger one
    EVICTED = auto()  # it has given up all that it held, and waits to get it back


@dataclass(eq=False, kw_only=True)
class Ticket:
    need: Need  # what it runs with, or waits for
    request_id: int = 0
    arrived_at: float = 0.0
    may_be_evicted: bool = False

    state: State = State.QUEUED
    number: int = 0
    place: int = 0  # the length of the queue when it arrived
    # The choices of a request that have not joined the queue yet. They all share this one list.
    unqueued: list["Ticket"] = field(default_factory=list, repr=False)

    cost: Bytes = field(default_factory=Bytes)  # what is reserved for it now
    pooled: bool = False  # it runs in a warm context
    holds_warm: bool = False  # this stays true while it moves out of that context
    is_moving: bool = False  # its old context must live until the new one has a copy
    allocated_at: float | None = None  # readings taken later include all of its cost
    measured: Bytes = field(default_factory=Bytes)  # the part that earlier readings include

    waits_for: Obstacle | None = None
    waited_for: set[Obstacle] = field(default_factory=set)
    passes: int = 0  # by later tickets, which may have delayed it
    starved: bool = False  # other programs leave too little memory for it, even if it ran alone
    may_be_passed: bool = False  # it has been starved for a while
    is_backing_off: bool = False  # a device has just refused the memory that the gate granted

    @property
    def holds_context(self) -> bool:
        return self.state in (State.RUNNING, State.STALLED)

    @property
    def is_paused(self) -> bool:
        return self.state in (State.STALLED, State.EVICTED)
