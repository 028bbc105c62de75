"""What the engine sees of any way of decoding."""

from collections.abc import Generator
from typing import Protocol

import numpy as np

from denoised.decoding.canvas import CanvasDecoder
from denoised.decoding.masked import MaskedDecoder
from denoised.decoding.reply import Reply
from denoised.decoding.task import CanvasSampler, Task
from denoised.steps import Output, Rows


class Decoder(Protocol):
    reply: Reply
    company: int  # requests that share its steps, itself included; the engine may raise it

    def steps(self) -> Generator[Rows, Output, None]:
        """Yields the rows of each step and is sent their output, until the reply is finished."""


def decoder_for(task: Task, encoded: int = 0) -> Decoder:
    """The context already holds the first `encoded` tokens of the prompt."""
    rng = np.random.default_rng(task.seed)
    if isinstance(task.sampler, CanvasSampler):
        return CanvasDecoder(task, task.sampler, rng, encoded)
    return MaskedDecoder(task, task.sampler, rng)
