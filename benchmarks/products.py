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

INPUTS, OUTPUTS, ROWS = 4096, 10 * 2816, (4, 8, 16, 32, 64, 256)  # too large for the caches


def least_seconds(run: Callable[[], object], repeats: int = 5) -> float:
    def once() -> float:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    return min(once() for _ in range(repeats))


def peak(name: str) -> float:
    """One core's 8-bit operations a second, with nothing else to do."""
    with tempfile.TemporaryDirectory() as folder:
        compile_kernels(
            name, Path(__file__).with_name("peak.cpp"), path := Path(folder) / "peak.so"
        )
        spin = ctypes.CDLL(str(path)).spin
    spin.restype = ctypes.c_double
    return spin() / least_seconds(spin)


def rows(name: str, kinds: list[str], most: float) -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    for kind in kinds:
        weights, speeds = random_values(rng, "", kind, INPUTS, OUTPUTS), {}
        for own in (None, kernels.available()[name]):
            with multiplying(kind, weights, (INPUTS, OUTPUTS), own, threads=1) as multiply:
                inputs = (rng.standard_normal((count, INPUTS), np.float32) for count in ROWS)
                seconds = [least_seconds(partial(multiply(x), read=False)) for x in inputs]
            speeds[bool(own)] = 2 * INPUTS * OUTPUTS * np.array(ROWS) / seconds
        cells = (
            f"{a / 1e9:.0f} / {b / 1e9:.0f}"
            for a, b in zip(speeds[True], speeds[False], strict=True)
        )
        yield [kind, *cells, f"{speeds[True][-2:].min() / most:.0%}"]


def main(name: str = "", *kinds: str) -> None:
    name = name or next(iter(kernels.available()))
    print(f"The peak of {name} is {(most := peak(name)) / 1e9:.0f} GOP/s. GOP/s, ours / ggml's:")
    print(
        table(["Rows", *map(str, ROWS), "Share from 64"], rows(name, list(kinds or SCALES), most))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
