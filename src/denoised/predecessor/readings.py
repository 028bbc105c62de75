"""The keys for the memory of the host and of the model's GPU, in each of their forms."""

from denoised.host.footprint import MIB
from denoised.telemetry.memory import Json, sized
from denoised.telemetry.readings import Readings


def os_memory(readings: Readings) -> Json:
    host = readings.host
    return sized("os_total_physical", host.total) | sized("os_available_physical", host.free)


def adapter(readings: Readings) -> Json:
    return {
        "gpu_memory_detected": readings.gpu_count > 0,
        "gpu_memory_policy": readings.policy,
        "gpu_memory_source": readings.gpu.source,
        "gpu_adapter_name": readings.gpu_name,
        "gpu_adapter_count": readings.gpu_count,
        **sized("gpu_dedicated_memory", readings.gpu.total),
    }


def gpu_use(readings: Readings, suffix: str) -> Json:
    return {
        **sized("gpu_budget", readings.gpu.total, suffix),
        **sized("gpu_current_usage", readings.gpu.total - readings.gpu.free, suffix),
        **sized("gpu_available_budget", readings.gpu.free, suffix),
    }


def brief_gpu(readings: Readings) -> Json:
    return {
        "gpu_detected": readings.gpu_count > 0,
        "gpu_source": readings.gpu.source,
        "gpu_adapter": readings.gpu_name,
        "gpu_budget_mib": readings.gpu.total / MIB,
    }


def brief(readings: Readings) -> Json:
    return {
        "system_available_mib": readings.host.free / MIB,
        "system_consumed_mib": (readings.host.total - readings.host.free) / MIB,
        "system_total_mib": readings.host.total / MIB,
        **brief_gpu(readings),
        "gpu_available_mib": readings.gpu.free / MIB,
        "gpu_consumed_mib": (readings.gpu.total - readings.gpu.free) / MIB,
        "gpu_dedicated_mib": readings.gpu.total / MIB,
    }


def pressure(readings: Readings) -> Json:
    host = readings.host
    gpu = readings.gpu
    return {
        "system_physical": {
            **sized("total", host.total),
            **sized("available", host.free),
            **sized("currently_consumed", host.total - host.free),
            "available_valid": bool(host.source),
        },
        "gpu_physical": {
            "detected": readings.gpu_count > 0,
            "source": gpu.source,
            "policy": readings.policy,
            "adapter_name": readings.gpu_name,
            **sized("dedicated_total", gpu.total),
            **sized("budget", gpu.total, "_now"),
            **sized("currently_consumed", gpu.total - gpu.free, "_now"),
            **sized("available_budget", gpu.free, "_now"),
        },
    }
