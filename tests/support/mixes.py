"""Seeded steps of many requests, beside one that is all NaN, against each request alone."""

import numpy as np

from denoised.runtime.store import write
from denoised.steps.arrays import every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment
from harness.backends import bidirectional, loaded
from harness.ggufs.tiny import rewrite, write_masked
from tests.support.recorded import RANDOM_CANVAS

TOKENS = 1024
SLICES = 6
SICK = 2  # the slice that holds NaN


def write_with_nan_padding(path, canvas):
    """Token 0, which padding has, is NaN. A canvas model's head is tied, so it keeps its table."""
    if canvas:
        return RANDOM_CANVAS
    table = np.random.default_rng(0).standard_normal((320, 64), np.float32)
    table[0] = np.nan
    return rewrite(write_masked(path.with_suffix(".plain")), path, {"token_embd.weight": table})


def masked_segments(rng):
    """Full passes, cached steps, and passes from the middle on, of a sequence that grows."""
    length = int(rng.integers(5, 130))
    while True:
        length += int(rng.integers(0, 60))
        yield bidirectional(rng.integers(4, 288, length, np.int32))
        for _ in range(rng.integers(0, 4)):
            rows = min(int(rng.choice([1, 7, 32, 33, 100])), length)
            start = int(rng.integers(0, length - rows + 1))
            yield bidirectional(rng.integers(4, 288, rows, np.int32), start, length)


def canvas_segments(rng):
    known = 0
    while True:
        tokens = rng.integers(4, 288, rng.integers(1, 101), np.int32)
        yield Segment(
            tokens=tokens,
            start=known,
            kv_length=known + len(tokens),
            attention=Attention.CAUSAL,
            outputs=tokens[:0],
        )
        known += len(tokens)
        rows = int(rng.choice([5, 32, 64]))
        for step in range(rng.integers(0, 3)):
            tokens = rng.integers(4, 288, rows, np.int32)
            yield Segment(
                tokens=tokens,
                start=known,
                kv_length=known + rows,
                attention=Attention.CANVAS,
                outputs=every_row(rows),
                sampling=SampleSpec(soft_embeddings="all"),
                conditioned=step > 0,
            )


def poison(context):
    storage = context.storage
    for layer, *tensors in zip(storage.layout.layers, storage.keys, storage.values, strict=True):
        # Bits that are all set are NaN both in F16 and in the scales of our kernels.
        nans = np.full((storage.length(layer.window), layer.width), -1, np.int16)
        for tensor in tensors:
            write(tensor, nans, context.first_row(layer.window))
    if storage.soft:
        nans = np.full((storage.layout.step_rows, storage.layout.soft_width), np.nan, np.float32)
        write(storage.soft, nans, context.first_soft_row)


def logits_in_mixed_steps(path, canvas, seed, *, together, steps=10, **options):
    """Returns the logits of each healthy segment that has any."""
    rng = np.random.default_rng(seed)
    found = []
    with loaded(path, TOKENS, 100, max_concurrent=64, **options) as (backend, fresh):
        contexts = [*backend.new_contexts(SLICES, TOKENS), fresh]
        sources = [(canvas_segments if canvas else masked_segments)(rng) for _ in contexts]
        for _ in range(steps):
            chosen = rng.permutation(len(contexts))[: rng.integers(1, len(contexts) + 1)]
            work = [(contexts[index], next(sources[index])) for index in chosen]
            poison(contexts[SICK])
            for step in [work] if together else [[pair] for pair in work]:
                for (context, segment), output in zip(step, backend.run(step), strict=True):
                    if len(segment.outputs) and context is not contexts[SICK]:
                        found.append(output.logits(segment.outputs))
        for context in contexts[:SLICES]:
            context.free()
    return found
