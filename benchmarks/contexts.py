"""The time of a step by the length of its context, at the published widths and types.

Nemotron's file is also run by llama.cpp, through the llama-cpp-python that is installed.

Usage: .venv/bin/python -m benchmarks.contexts FOLDER [avx512|avx2]
The models are written to FOLDER, unless they are there. They take 5 GB.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.products import least_seconds
from benchmarks.profile import profile
from denoised.cli.tables import table
from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.host import cpus
from denoised.runtime.graph_backend import GraphBackend
from denoised.runtime.kv_cache import KVCache
from denoised.steps.arrays import every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment
from denoised.telemetry.logs import configure_logs
from harness.backends import loaded, some_tokens
from harness.ggufs import shares
from harness.ggufs.published import GEMMA

NEMOTRON = "Nemotron-3B"
LLADA2 = "LLaDA2.2-mini"
KEYS = 256, 4096, 16384  # before the step's own
CHUNK = 512  # a step of this many rows is a prefill
CONTEXT = KEYS[-1] + CHUNK
ROWS = {NEMOTRON: (1, 8, 32, CHUNK), LLADA2: (32, CHUNK), GEMMA: (256,)}


def segment_of(name: str, keys: int, rows: int) -> Segment:
    tokens = some_tokens(rows, 10_000)
    every = every_row(rows)
    step = partial(Segment, tokens=tokens, start=keys, kv_length=keys + rows)
    if name == GEMMA:
        uniforms = np.full(rows, 0.5, np.float32)
        spec = SampleSpec(
            temperature=0.6, uniforms=uniforms, entropy=True, soft_embeddings="likeliest"
        )
        return step(attention=Attention.CANVAS, outputs=every, sampling=spec, conditioned=True)
    spec = SampleSpec(confidence=True)
    if rows == CHUNK:
        # Without logits we would skip the last layer's attention, which is a third of it here.
        block = 1 if name == NEMOTRON else 32
        return step(
            attention=Attention.CAUSAL, outputs=every[-1:], sampling=spec, causal_block=block
        )
    is_verifying = rows < 32
    last_visible = every if is_verifying else None
    return step(attention=Attention.BLOCK, outputs=every, sampling=spec, last_visible=last_visible)


@contextmanager
def filled(path: Path, kernels: str) -> Iterator[tuple[GraphBackend, KVCache]]:
    """Yields a back end, and a context in which the keys and values of one chunk are repeated."""
    with loaded(path, CONTEXT, CHUNK, cpu_kernels=kernels) as (backend, context):
        for segment in prefill(Prompt(some_tokens(CHUNK, 10_000)), 0, CHUNK):
            backend.run([(context, segment)])
        for window in context.layout.windows:
            blocks = np.empty((CHUNK // 16, 16, context.layout.row_width(window)), np.float16)
            context.export(window, 0, list(blocks))
            for start in range(CHUNK, CONTEXT, CHUNK):
                context.restore(window, start, list(blocks))
        yield backend, context


@contextmanager
def llama_cpp_steps(path: Path) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes a step of some rows after some keys. The keys must not rise."""
    threads = cpus.usable_cores()
    model = llama_cpp.Llama(
        str(path),
        n_ctx=CONTEXT,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )
    model.eval(some_tokens(KEYS[-1], 10_000).tolist())
    memory = llama_cpp.llama_get_memory(model.ctx)
    batch = llama_cpp.llama_batch_init(CHUNK, 0, 1)

    def step(keys: int, rows: int) -> None:
        llama_cpp.llama_memory_seq_rm(memory, 0, keys, -1)
        batch.n_tokens = rows
        for row, token in enumerate(some_tokens(rows, 10_000).tolist()):
            batch.token[row] = token
            batch.pos[row] = keys + row
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = 0
            batch.logits[row] = rows < CHUNK or row == rows - 1
        if status := llama_cpp.llama_decode(model.ctx, batch):
            raise RuntimeError(f"llama.cpp failed a step with status {status}")

    try:
        yield step
    finally:
        llama_cpp.llama_batch_free(batch)
        model.close()


def milliseconds(step: Callable[[], object], rows: int) -> str:
    return f"{1000 * least_seconds(step, 3 if rows > 32 else 9):.1f}"


def measured(
    name: str, path: Path, kernels: str, peer: Callable[[int, int], None] | None = None
) -> Iterator[list[object]]:
    with filled(path, kernels) as ours, filled(path, "ggml") as plain:
        for keys in reversed(KEYS):
            for rows in ROWS[name]:
                segment = segment_of(name, keys, rows)
                steps = [
                    partial(backend.run, [(cache, segment)]) for backend, cache in (ours, plain)
                ]
                times = [milliseconds(step, rows) for step in steps]
                times.append(milliseconds(partial(peer, keys, rows), rows) if peer else "")
                seconds = profile(ours[0], steps[0]).seconds
                yield [name, keys, rows, *times, f"{seconds['attend'] / seconds.total():.0%}"]


def main(folder: str, kernels: str = "auto") -> None:
    configure_logs("warning")
    paths = {name: shares.model_file(name, Path(folder)) for name in ROWS}
    with llama_cpp_steps(paths[NEMOTRON]) as peer:
        found = list(measured(NEMOTRON, paths[NEMOTRON], kernels, peer))
    for name in (LLADA2, GEMMA):
        found += measured(name, paths[name], kernels)
    columns = "Ours, ms", "--cpu-kernels ggml", "llama.cpp", "Our time in attention"
    print(table(["Model", "Keys", "Rows", *columns], found))


if __name__ == "__main__":
    main(*sys.argv[1:])
