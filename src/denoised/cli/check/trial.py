"""Loads a model one way, and takes a few steps. The last one is timed."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil

from denoised.host.footprint import HOST, Bytes
from denoised.models.loading import Fits, plan_backend
from denoised.runtime.backend import Backend, Context
from denoised.runtime.kv_cache import KVCache, LayerCache
from denoised.settings import Settings
from denoised.steps.arrays import Floats
from denoised.steps.sampling import Adjustment, SampleResult, SampleSpec, sample
from denoised.steps.segment import Segment

ROWS = 32
_CONTEXT = 512


@dataclass(frozen=True, kw_only=True)
class Trial:
    backend: str
    kernels: str
    placement: str
    logits: Floats
    sampling_error: float  # of the device's probabilities against NumPy's, on the same logits
    packed_layers: set[LayerCache]  # the kinds of layer whose attention is ours
    threads: int
    declined: list[str]
    predicted: Bytes
    taken: Bytes
    step_seconds: float


def run_trial(path: Path, settings: Settings, fits: Fits, steps: list[Segment]) -> Trial:
    backend = plan_backend(path, settings, fits, may_measure=True)
    footprint = backend.footprint(_CONTEXT)
    before = _in_use(backend)
    *preparation, last = steps
    with ExitStack() as cleanup:
        cleanup.callback(backend.free)
        backend.load()
        backend.reserve(_CONTEXT)
        (context,) = backend.new_contexts(1, _CONTEXT)
        cleanup.callback(context.free)
        for segment in preparation:
            backend.run([(context, replace(segment, sampling=segment.sampling or SampleSpec()))])
        spec = _spec()
        began = time.perf_counter()
        (output,) = backend.run([(context, replace(last, sampling=spec))])
        seconds = time.perf_counter() - began
        taken = _in_use(backend) - before
        logits = output.logits(np.arange(ROWS, dtype=np.int32))
        return Trial(
            backend=backend.name,
            kernels=backend.kernels,
            placement=backend.placement.describe(),
            logits=logits,
            sampling_error=_sampling_error(output.samples, sample(logits, spec)),
            packed_layers=_packed_layers(context),
            threads=backend.threads,
            declined=backend.declined_operations(),
            predicted=footprint.weights + footprint.pool(1, _CONTEXT),
            taken=taken,
            step_seconds=seconds,
        )


def _sampling_error(found: SampleResult, reference: SampleResult) -> float:
    differences = (
        found.candidate_probability - reference.candidate_probability,
        found.entropy - reference.entropy,
        # On a flat distribution, rounding may move a draw to a neighbour, so only most must agree.
        np.median(found.confidence - reference.confidence),
    )
    return float(np.max([np.abs(difference).max() for difference in differences]))


def _packed_layers(context: Context) -> set[LayerCache]:
    if isinstance(context, KVCache) and context.layout.is_packed:
        return set(context.layout.layers)
    return set()


def _spec() -> SampleSpec:
    uniforms = np.linspace(0.05, 0.95, ROWS, dtype=np.float32)
    change = Adjustment(
        tokens=np.arange(2, dtype=np.int32),
        bias=np.ones(2, np.float32),
        repetition=np.full(2, 2, np.float32),
    )
    return SampleSpec(
        temperature=0.7,
        uniforms=uniforms,
        adjustment=change,
        confidence=True,
        entropy=True,
        candidates=8,
    )


def _in_use(backend: Backend) -> Bytes:
    gpus = {gpu.name: gpu.total - gpu.free for gpu in backend.placement.readings()}
    return Bytes({HOST: psutil.Process().memory_info().rss, **gpus})
