"""Ways to push a GPU's memory to its limit, for the dry run and for a real card's report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from denoised.host.footprint import MIB
from denoised.runtime.devices import Device
from denoised.runtime.ggml import F32
from denoised.runtime.store import TensorStore
from harness.server import Server

_REPLY = 256  # one canvas


@contextmanager
def neighbour(gpu: Device, left: int) -> Iterator[None]:
    """Takes the card's memory as another program would, but for about `left` bytes."""
    store = TensorStore()
    for _ in range((gpu.reading().free - left) // (64 * MIB)):
        store.new(gpu, F32, (16 * MIB,))
    store.allocate()
    try:
        yield
    finally:
        store.free()


@dataclass(frozen=True)
class Served:
    tokens: int
    reserved_mib: int  # for this request, beyond the pool
    seconds: float


def send_longest_prompt(server: Server) -> Served:
    """Sends the longest prompt that /memory offers. Raises if it fails, or ends the engine."""
    engine = server.engine.pid
    tokens = server.memory()["largest_context_now"]
    prompt = np.random.default_rng(0).integers(300, 100_000, tokens - _REPLY).tolist()
    body = {"prompt": prompt, "max_tokens": _REPLY, "n_ctx": tokens, "cache_prompt": False}
    body |= {"short_tail": False, "diffusion_steps": 1, "canvas_steps": 2}
    response = server.http.post("/v1/completions", json=body, timeout=None)
    if response.status_code != 200 or server.engine.pid != engine:
        raise RuntimeError(f"a prompt of {tokens} tokens failed: {response.text}")
    record = server.closing_record(response)
    reserved = round(record["allocation"]["request_est_mib"])
    return Served(tokens=tokens, reserved_mib=reserved, seconds=record["timing_s"]["generation"])
