"""The time of a step by its rows, at the published widths and types, and where that time goes.

Usage: .venv/bin/python -m benchmarks.steps FOLDER [avx512|avx2]
The models are written to FOLDER, unless they are there. They take 5 GB.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.products import least_seconds, peak
from benchmarks.profile import profile
from denoised.cli.tables import table
from denoised.host import cpus
from denoised.runtime import kernels
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment
from denoised.telemetry.logs import configure_logs
from harness.backends import bidirectional, loaded, some_tokens
from harness.ggufs import shares
from harness.ggufs.published import GEMMA

PROMPT = 256
ROWS = {GEMMA: (64, 256), "LLaDA-8B": (4, 8, 16, 256), "LLaDA-MoE": (4, 8, 16, 256)}


def segment_of(name: str, rows: int) -> Segment:
    tokens = some_tokens(rows, 10_000)
    if name != GEMMA:  # a cached step, or a block's full pass
        segment = bidirectional(tokens, PROMPT - rows, PROMPT)
        return replace(segment, outputs=segment.outputs[-16:], sampling=SampleSpec(confidence=True))
    spec = SampleSpec(
        temperature=0.6,
        uniforms=np.full(rows, 0.5, np.float32),
        entropy=True,
        soft_embeddings="likeliest",
    )
    canvas = replace(bidirectional(tokens, PROMPT, PROMPT + rows), attention=Attention.CANVAS)
    return replace(canvas, sampling=spec, conditioned=True)


def rows_of(name: str, path: Path, own: str, most: float) -> Iterator[list[object]]:
    with (
        loaded(path, 1024, 512, cpu_kernels=own) as ours,
        loaded(path, 1024, 512, cpu_kernels="ggml") as theirs,
    ):
        for rows in ROWS[name]:
            segment = segment_of(name, rows)
            steps = [partial(backend.run, [(cache, segment)]) for backend, cache in (ours, theirs)]
            times = [least_seconds(step, 3 if rows > 16 else 9) for step in steps]
            found = profile(ours[0], steps[0])
            total = found.seconds.total()
            costliest = found.seconds.most_common(5)
            parts = [f"{operation} {seconds / total:.0%}" for operation, seconds in costliest]
            cells = [f"{1000 * seconds:.0f}" for seconds in times]
            share_of_peak = found.arithmetic / times[0] / most
            yield [name, rows, *cells, f"{share_of_peak:.0%}", ", ".join(parts)]


def single_token_seconds(folder: Path) -> float:
    threads = cpus.usable_cores()
    twin = llama_cpp.Llama(
        str(shares.autoregressive_twin(folder)), n_threads=threads, verbose=False
    )
    twin.eval(some_tokens(PROMPT).tolist())
    return least_seconds(partial(twin.eval, [5]), 30)


def main(folder: str, own: str = "") -> None:
    configure_logs("warning")
    own = own or next(iter(kernels.available()))
    models = Path(folder)
    paths = {name: shares.model_file(name, models) for name in ROWS}
    most = peak(own) * cpus.usable_cores()
    found = [row for name, path in paths.items() for row in rows_of(name, path, own, most)]
    print(table(["Model", "Rows", "Ours, ms", "ggml's", "Share of the peak", "Time in"], found))
    print(
        f"A token of LLaDA-8B's twin takes llama.cpp {1000 * single_token_seconds(models):.1f} ms"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
