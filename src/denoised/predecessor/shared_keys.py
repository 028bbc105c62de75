"""What both forms of audit record say of a server and of a request."""

from denoised.predecessor.sampler import SamplerFacts
from denoised.steps.arrays import divided_up
from denoised.telemetry.accounting import MemoryAccounting
from denoised.telemetry.memory import Json
from denoised.telemetry.trace import Asked, Trace


def server_facts(accounting: MemoryAccounting, port: int) -> Json:
    server = accounting.server
    settings = accounting.settings
    return {
        "host": settings.host,
        "port": port,
        "model_name": server.name,
        "model_arch": server.architecture,
        "model_path": server.path,
        "canvas_length": SamplerFacts.of(server.parameters).canvas_length,
        "default_max_tokens": server.default_limit or 0,
        "max_concurrent_requests": accounting.gate.rules.max_running,
        "http_worker_threads": settings.http_worker_threads,
    }


def request_facts(asked: Asked) -> Json:
    temperature = asked.temperature
    if temperature is None:
        temperature = SamplerFacts.of(asked.parameters).temperature
    return {
        "max_tokens": asked.max_tokens or 0,
        "temperature": temperature,
        "stream": asked.stream,
        **asked.size_fields,
    }


def allocated_sizes(trace: Trace, asked: Asked) -> Json:
    n_ctx = trace.choices[0].context_tokens
    n_batch = asked.size_fields["n_batch"] or n_ctx
    return {
        "n_ctx": n_ctx,
        "n_batch": n_batch,
        "n_ubatch": asked.size_fields["n_ubatch"] or n_batch,
    }


def blocks_requested(trace: Trace, sampler: SamplerFacts) -> int:
    """Counts canvases. For any other model the whole reply is one block."""
    limit = trace.choices[0].max_tokens
    return divided_up(limit, sampler.canvas_length or limit or 1)


def cost_of(accounting: MemoryAccounting, trace: Trace) -> int:
    return sum(accounting.budget.of_primary(choice.cost) for choice in trace.choices)


def pool_number(trace: Trace) -> int:
    """Returns the slot counted from 1, or -1 for a fresh context."""
    slot = trace.choices[0].slot
    return -1 if slot is None else slot + 1


def rate(count: int, seconds: float) -> float:
    return count / seconds if seconds else 0.0
