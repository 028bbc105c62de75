"""Back ends in the test's own process."""

from contextlib import contextmanager

import numpy as np

from denoised.models.loading import plan_backend
from denoised.settings import Settings
from denoised.steps.arrays import every_row
from denoised.steps.segment import Attention, Segment


@contextmanager
def loaded(path, tokens=256, step_rows=32, **options):
    """Yields a back end and one context of it."""
    options.setdefault("n_gpu_layers", 0)  # devices that another test added stay registered
    backend = plan_backend(path, Settings(n_ubatch=step_rows, **options))
    backend.load()
    backend.reserve(tokens)
    context = backend.new_contexts(1, tokens)[0]
    try:
        yield backend, context
    finally:
        context.free()
        backend.free()


def some_tokens(count, vocabulary=320, seed=1):
    return np.random.default_rng(seed).integers(4, vocabulary, count, dtype=np.int32)


def bidirectional(tokens, start=0, kv_length=None):
    return Segment(
        tokens=tokens,
        start=start,
        kv_length=kv_length or len(tokens),
        attention=Attention.BIDIRECTIONAL,
        outputs=every_row(len(tokens)),
    )


def logits_of(backend, context, segment):
    (output,) = backend.run([(context, segment)])
    return output.logits(every_row(len(segment.outputs)))


def full_pass(path, tokens, **options):
    with loaded(path, len(tokens), **options) as (backend, context):
        return logits_of(backend, context, bidirectional(tokens))
