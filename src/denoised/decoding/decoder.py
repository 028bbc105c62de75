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

    def steps(self) -> Generator[Rows, Output, None]:
        """Yields the rows of each step and is sent their output, until the reply is finished."""


def decoder_for(task: Task) -> Decoder:
    rng = np.random.default_rng(task.seed)
    if isinstance(task.sampler, CanvasSampler):
        return CanvasDecoder(task, task.sampler, rng)
    return MaskedDecoder(task, task.sampler, rng)
