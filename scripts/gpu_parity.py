"""Our graphs on the GPU, against libllama on it, against the CPU, and against `transformers`.

Usage: .venv/bin/python -m scripts.gpu_parity
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from denoised.runtime.devices import choose_gpus
from denoised.telemetry.logs import configure_logs
from tests.support.backends import full_pass, loaded, logits_of, some_tokens, two_way
from tests.support.recorded import EXPECTED, replay
from tests.support.tiny import write_masked

WIDTH = 512  # heads of 128, as published models have; CUDA's flash attention takes no small ones
TOKENS = some_tokens(70)
ON_GPU = {"n_gpu_layers": 99}


def error(found, expected):
    """Of the usual row: rounding may send a few to another expert."""
    return f"{np.median(np.abs(found - expected).max(axis=-1)) / expected.std():.4f}"


def masked(path):
    plain = full_pass(path, TOKENS, **ON_GPU)
    with loaded(path, **ON_GPU) as (backend, context):
        other = backend.new_context(256)
        _, shared = backend.run([(other, two_way(TOKENS[:33])), (context, two_way(TOKENS))])
        batched = shared.logits(np.arange(len(TOKENS), dtype=np.int32))
        cached = logits_of(backend, context, two_way(TOKENS[20:52], 20, len(TOKENS)))
        other.free()
        declined = backend.declined_operations()
    return [
        error(plain, full_pass(path, TOKENS, backend="llama", **ON_GPU)),
        error(plain, full_pass(path, TOKENS)),
        error(batched, plain),
        error(cached, plain[20:52]),
        ", ".join(declined) or "none",
    ]


def main(folder):
    print("Model | libllama | CPU | batched | cached | declined")
    for family in ("llada", "llada-moe", "dream", "rnd1"):
        for quant in ("F16", "Q8_0", "Q4_0"):
            path = write_masked(folder / "m.gguf", family, quants=[quant], width=WIDTH)
            print(f"{family} {quant}", *masked(path), sep=" | ", flush=True)
    for flash in ("auto", "off"):
        found = replay(flash_attn=flash, **ON_GPU)
        print(f"diffusion-gemma, -fa {flash}, against transformers:", error(found, EXPECTED.logits))


if __name__ == "__main__":
    configure_logs("warning")
    if not choose_gpus([], []):
        sys.exit("there is no GPU to use")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
