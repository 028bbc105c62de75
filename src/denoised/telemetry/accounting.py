"""The books on memory that metrics, audit records and `/memory` read."""

import time

from denoised.admission.books import Reading
from denoised.admission.budget import Budget
from denoised.admission.monitor import Monitor
from denoised.admission.queue import Queue
from denoised.host.footprint import HOST, Bytes
from denoised.models.facts import ServerFacts
from denoised.telemetry.readings import Readings
from denoised.telemetry.trace import Moment


class MemoryAccounting:
    """Single numbers are bytes on the primary devices: see `Budget.primary`."""

    def __init__(
        self,
        server: ServerFacts,
        budget: Budget,
        queue: Queue,
        monitor: Monitor,
        at_start: dict[str, Reading],
    ) -> None:
        self.server = server
        self.settings = budget.settings
        self.budget = budget
        self.queue = queue
        self.gate = queue.gate
        self.monitor = monitor
        self.at_start = self._readings(at_start)
        self.model = budget.of_primary(budget.model)
        self.pool = budget.of_primary(budget.pool)
        self.limit = budget.of_primary(budget.limits)

    @property
    def reserved(self) -> int:
        return self.budget.of_primary(self.gate.books.reserved)

    @property
    def waiting_bytes(self) -> int:
        return self.budget.of_primary(self.gate.waiting_costs)

    @property
    def cache(self) -> Bytes:
        return Bytes({HOST: self.monitor.cache_bytes})

    def now(self) -> Readings:
        return self._readings(self.monitor.readings())

    def moment(self) -> Moment:
        now = self.now()
        return Moment(
            at=time.monotonic(),
            running=len(self.gate.running),
            waiting=len(self.gate.waiting),
            reserved=self.reserved,
            waiting_bytes=self.waiting_bytes,
            host_free=now.host.free,
            gpu_free=now.gpu.free,
        )

    def _readings(self, found: dict[str, Reading]) -> Readings:
        return Readings.of(
            self.monitor, found, self.budget.primary, self.settings.gpu_memory_policy
        )
