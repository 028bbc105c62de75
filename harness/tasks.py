"""Tasks, decoders and engine loops in the caller's own process."""

from collections.abc import Callable, Set
from typing import Any

import numpy as np

from denoised.decoding.block.method import block_method
from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.canvas.method import canvas_method
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.masked.method import masked_method
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.method import Method
from denoised.decoding.parameters import Parameters
from denoised.decoding.prompt import Prompt
from denoised.decoding.speculative.method import speculative_method
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.task import GenerateTask, Task
from denoised.engine.core.loop import Loop
from denoised.engine.decoders import Decoders
from denoised.engine.messages import FromEngine, Grant, Load, Start
from denoised.runtime.backend import Backend
from denoised.steps.arrays import Ints
from denoised.steps.segment import Segment, host_output

_METHODS: dict[type[Parameters], Callable[[Any], Method[Any]]] = {
    MaskedParameters: masked_method,
    BlockParameters: block_method,
    SpeculativeParameters: speculative_method,
    CanvasParameters: canvas_method,
}


def method_for(parameters: Parameters) -> Method[Any]:
    return _METHODS[type(parameters)](parameters)


def generate_task(*, prompt: Ints, **fields: Any) -> GenerateTask[Any]:
    return GenerateTask(prompt=Prompt(prompt), **fields)


def decoder_for(task: GenerateTask[Any], **setup: Any) -> Decoder:
    return method_for(task.parameters).decoder(task, Setup(**setup))


def decode(decoder: Decoder, run: Callable[[Segment], Any]) -> list[Segment]:
    """Runs a decoder to its end, and returns its segments. `run` gives an output, or logits."""
    steps = decoder.steps()
    segments = []
    try:
        segment = next(steps)
        while True:
            segments.append(segment)
            output = run(segment)
            if isinstance(output, np.ndarray):
                output = host_output(output, segment.sampling)
            segment = steps.send(output)
    except StopIteration:
        return segments


def starting(
    job: int, task: Task[Any], tokens: int, *, warm: bool = True, cache_room: int = 0
) -> Start:
    """Returns the message that starts a job in a context which is large enough for it."""
    grant = Grant(warm=warm, context_tokens=tokens, needed_tokens=tokens, cache_room=cache_room)
    return Start(job=job, task=task, grant=grant)


def new_loop(
    backend: Backend,
    method: Method[Any],
    send: Callable[[FromEngine], object] = id,
    *,
    contexts: int,
    tokens: int,
    cancelled: Callable[[], Set[int]] = frozenset,
) -> Loop:
    """Returns a loop with this many warm contexts, of this many tokens each."""
    load = Load(decoders=Decoders(method), pool_size=contexts, pool_tokens=tokens)
    return Loop(backend, load, send, cancelled)
