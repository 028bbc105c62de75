"""What the engine sees of any way of decoding."""

from collections.abc import Generator
from typing import Protocol

import numpy as np

from denoised.decoding.canvas.decoder import CanvasDecoder
from denoised.decoding.guiding import Guide
from denoised.decoding.infill import InfillDecoder
from denoised.decoding.masked.decoder import MaskedDecoder
from denoised.decoding.reply import Draft, Reply
from denoised.decoding.task import CanvasSampler, Task
from denoised.steps import Output, Rows


class Decoder(Protocol):
    reply: Reply
    company: int  # requests that share its steps, itself included; the engine may raise it

    def steps(self) -> Generator[Rows, Output, None]:
        """Yields the rows of each step and is sent their output, until the reply is finished."""

    def draft(self) -> Draft: ...


def decoder_for(task: Task, encoded: int = 0, guide: Guide | None = None) -> Decoder:
    """The context already holds the first `encoded` tokens of the prompt."""
    rng, sampler = np.random.default_rng(task.seed), task.sampler

    def plain(task: Task) -> MaskedDecoder | CanvasDecoder:
        nonlocal encoded
        if not isinstance(sampler, CanvasSampler):
            return MaskedDecoder(task, sampler, rng, guide)
        known, encoded = encoded, len(task.prompt)  # a later hole finds the prompt there
        return CanvasDecoder(task, sampler, rng, known, guide)

    if not len(task.suffix):
        return plain(task)
    largest = task.max_tokens
    if isinstance(sampler, CanvasSampler):  # the suffix is seen only inside the canvas
        largest = sampler.canvas_length - min(len(task.suffix), sampler.canvas_length // 2)
    return InfillDecoder(task, plain, largest)
