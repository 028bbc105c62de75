"""Back ends and decoders in the test's own process."""

from contextlib import contextmanager

import numpy as np

from denoised.decoding.method import Setup
from denoised.models.loading import plan_backend
from denoised.settings import Settings
from denoised.steps.segment import Attention, Segment, host_output


@contextmanager
def loaded(path, tokens=256, step_rows=32, **options):
    """A back end and one context of it."""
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
    every = np.arange(len(tokens), dtype=np.int32)
    return Segment(
        tokens=tokens,
        start=start,
        kv_length=kv_length or len(tokens),
        attention=Attention.BIDIRECTIONAL,
        outputs=every,
    )


def logits_of(backend, context, segment):
    (output,) = backend.run([(context, segment)])
    return output.logits(np.arange(len(segment.outputs), dtype=np.int32))


def full_pass(path, tokens, **options):
    with loaded(path, len(tokens), **options) as (backend, context):
        return logits_of(backend, context, bidirectional(tokens))


def decoder_for(task, **options):
    return task.method.decoder(task, Setup(**options))


def decode(decoder, run):
    """Runs a decoder to its end, and returns its segments. `run` gives an output, or logits."""
    steps, offered = decoder.steps(), []
    try:
        offered.append(next(steps))
        while True:
            if isinstance(output := run(segment := offered[-1]), np.ndarray):
                output = host_output(output, segment.sampling)
            offered.append(steps.send(output))
    except StopIteration:
        return offered
