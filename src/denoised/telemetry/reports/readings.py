"""The readings of the host and of the model's GPU, in each of their forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from denoised.admission.gate import Reading
from denoised.admission.monitor import Monitor
from denoised.host.footprint import HOST, MIB

Json = dict[str, Any]


def sized(name: str, size: int, suffix: str = "") -> Json:
    return {f"{name}_bytes{suffix}": size, f"{name}_mib{suffix}": size / MIB}


@dataclass(frozen=True, kw_only=True)
class Readings:
    host: Reading
    gpu: Reading  # zero without one
    gpu_name: str
    gpu_count: int
    policy: str

    @classmethod
    def of(
        cls, monitor: Monitor, found: Mapping[str, Reading], primary: list[str], policy: str
    ) -> "Readings":
        names = [name for name in primary if name != HOST]
        own = [found[name] for name in names]
        source = own[0].source if own else "no_gpu_in_use"
        gpu = Reading(total=sum(r.total for r in own), free=sum(r.free for r in own), source=source)
        description = " + ".join(monitor.gpus[name].description for name in names)
        return cls(
            host=found.get(HOST) or monitor.host(),
            gpu=gpu,
            gpu_name=description,
            gpu_count=len(monitor.gpus),
            policy=policy,
        )

    def os_memory(self) -> Json:
        host = self.host
        return sized("os_total_physical", host.total) | sized("os_available_physical", host.free)

    def adapter(self) -> Json:
        return {
            "gpu_memory_detected": self.gpu_count > 0,
            "gpu_memory_policy": self.policy,
            "gpu_memory_source": self.gpu.source,
            "gpu_adapter_name": self.gpu_name,
            "gpu_adapter_count": self.gpu_count,
            **sized("gpu_dedicated_memory", self.gpu.total),
        }

    def gpu_use(self, suffix: str) -> Json:
        return {
            **sized("gpu_budget", self.gpu.total, suffix),
            **sized("gpu_current_usage", self.gpu.total - self.gpu.free, suffix),
            **sized("gpu_available_budget", self.gpu.free, suffix),
        }

    def brief_gpu(self) -> Json:
        return {
            "gpu_detected": self.gpu_count > 0,
            "gpu_source": self.gpu.source,
            "gpu_adapter": self.gpu_name,
            "gpu_budget_mib": self.gpu.total / MIB,
        }

    def brief(self) -> Json:
        return {
            "system_available_mib": self.host.free / MIB,
            "system_consumed_mib": (self.host.total - self.host.free) / MIB,
            "system_total_mib": self.host.total / MIB,
            **self.brief_gpu(),
            "gpu_available_mib": self.gpu.free / MIB,
            "gpu_consumed_mib": (self.gpu.total - self.gpu.free) / MIB,
            "gpu_dedicated_mib": self.gpu.total / MIB,
        }

    def pressure(self) -> Json:
        host, gpu = self.host, self.gpu
        return {
            "system_physical": {
                **sized("total", host.total),
                **sized("available", host.free),
                **sized("currently_consumed", host.total - host.free),
                "available_valid": bool(host.source),
            },
            "gpu_physical": {
                "detected": self.gpu_count > 0,
                "source": gpu.source,
                "policy": self.policy,
                "adapter_name": self.gpu_name,
                **sized("dedicated_total", gpu.total),
                **sized("budget", gpu.total, "_now"),
                **sized("currently_consumed", gpu.total - gpu.free, "_now"),
                **sized("available_budget", gpu.free, "_now"),
            },
        }
