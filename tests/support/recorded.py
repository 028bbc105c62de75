"""Replays on our graph the steps that `transformers` took."""

from types import SimpleNamespace

import numpy as np

from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment
from harness.backends import loaded
from harness.cases import DATA

RANDOM_CANVAS = DATA / "random-canvas.gguf"
with np.load(DATA / "random-canvas.expected.npz") as arrays:
    EXPECTED = SimpleNamespace(**arrays)


def replay(step_rows=32, path=RANDOM_CANVAS, soft="all", **options):
    """Returns the logits of each step, given the canvases that `transformers` had."""
    steps = int(EXPECTED.steps)
    length = EXPECTED.canvases.shape[1]
    every = np.arange(length, dtype=np.int32)
    found = []
    known = 0
    with loaded(path, 512, step_rows, **options) as (backend, context):
        for index, new in enumerate((EXPECTED.prompt, EXPECTED.reply[:length])):
            for chunk in np.split(new, range(step_rows, len(new), step_rows)):
                segment = Segment(
                    tokens=chunk,
                    start=known,
                    kv_length=known + len(chunk),
                    attention=Attention.CAUSAL,
                    outputs=every[:0],
                )
                backend.run([(context, segment)])
                known = segment.kv_length
            for step, canvas in enumerate(EXPECTED.canvases[index * steps :][:steps]):
                spec = SampleSpec(temperature=0.8 - 0.4 * step / steps, soft_embeddings=soft)
                segment = Segment(
                    tokens=canvas,
                    start=known,
                    kv_length=known + length,
                    attention=Attention.CANVAS,
                    outputs=every,
                    sampling=spec,
                    conditioned=step > 0,
                )
                (output,) = backend.run([(context, segment)])
                found.append(output.logits(every))
    return np.array(found)
