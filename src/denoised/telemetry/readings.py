"""The memory of the host and of the model's GPU, as measured at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass

from denoised.admission.books import Reading
from denoised.admission.monitor import Monitor
from denoised.host.footprint import HOST


@dataclass(frozen=True, kw_only=True)
class Readings:
    host: Reading
    gpu: Reading  # summed over the GPUs that reports speak of; zero without one
    gpu_name: str
    gpu_count: int
    policy: str  # which GPUs those are

    @classmethod
    def of(
        cls, monitor: Monitor, found: Mapping[str, Reading], primary: list[str], policy: str
    ) -> "Readings":
        names = [name for name in primary if name != HOST]
        gpu = Reading(
            total=sum(found[name].total for name in names),
            free=sum(found[name].free for name in names),
            source=found[names[0]].source if names else "no_gpu_in_use",
        )
        return cls(
            host=found.get(HOST) or monitor.host(),
            gpu=gpu,
            gpu_name=" + ".join(monitor.gpus[name].description for name in names),
            gpu_count=len(monitor.gpus),
            policy=policy,
        )
