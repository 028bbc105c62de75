"""Quantised products on one core, ours against ggml's, and as a share of the processor's peak.

Usage: .venv/bin/python -m benchmarks.products [avx512|avx2] [types]
"""

import ctypes
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from denoised.cli.tables import table
from denoised.runtime import kernels
from harness.ggufs.gemma import SCALES, random_values
from harness.products import multiplying
from scripts.build_hook import compile_kernels

# The weights are too large for the processor's caches.
INPUTS = 4096
OUTPUTS = 10 * 2816
ROWS = (4, 8, 16, 32, 64, 256)


def least_seconds(run: Callable[[], object], repeats: int = 5) -> float:
    def once() -> float:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    return min(once() for _ in range(repeats))


def peak(name: str) -> float:
    """Returns one core's 8-bit operations a second, with nothing else to do."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "peak.so"
        compile_kernels(name, Path(__file__).with_name("peak.cpp"), path)
        spin = ctypes.CDLL(str(path)).spin
    spin.restype = ctypes.c_double
    return spin() / least_seconds(spin)


def speeds(kind: str, kernel_set: kernels.Kernels | None) -> list[float]:
    """Returns the operations a second for each number of rows. None means ggml's kernels."""
    rng = np.random.default_rng(0)
    weights = random_values(rng, "", kind, INPUTS, OUTPUTS)
    found = []
    with multiplying(kind, weights, (INPUTS, OUTPUTS), kernel_set, threads=1) as multiply:
        for count in ROWS:
            product = multiply(rng.standard_normal((count, INPUTS), np.float32))
            seconds = least_seconds(partial(product, read=False))
            found.append(2 * INPUTS * OUTPUTS * count / seconds)
    return found


def rows(name: str, kinds: list[str], most: float) -> Iterator[list[object]]:
    for kind in kinds:
        theirs = speeds(kind, None)
        ours = speeds(kind, kernels.available()[name])
        cells = [
            f"{our / 1e9:.0f} / {their / 1e9:.0f}" for our, their in zip(ours, theirs, strict=True)
        ]
        yield [kind, *cells, f"{min(ours[-2:]) / most:.0%}"]


def main(name: str = "", *kinds: str) -> None:
    name = name or next(iter(kernels.available()))
    most = peak(name)
    print(f"The peak of {name} is {most / 1e9:.0f} GOP/s. GOP/s, ours / ggml's:")
    titles = ["Rows", *map(str, ROWS), "Share from 64"]
    print(table(titles, rows(name, list(kinds or SCALES), most)))


if __name__ == "__main__":
    main(*sys.argv[1:])
