"""Canvas diffusion as a method."""

from functools import partial

import numpy as np

from denoised.decoding.canvas.decoder import CanvasDecoder
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.canvas.scorer import CanvasScorer
from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.infill.decoders import HoleInfill
from denoised.decoding.method import Method, ModelFacts
from denoised.decoding.task import GenerateTask

_FACTS = ModelFacts(uses_mask_token=False, has_narrow_steps=False)


def canvas_method(parameters: CanvasParameters) -> Method[CanvasParameters]:
    return Method(facts=_FACTS, parameters=parameters, decoder=_decoder, scorer=CanvasScorer)


def _decoder(task: GenerateTask[CanvasParameters], setup: Setup) -> Decoder:
    new_decoder = partial(CanvasDecoder, rng=np.random.default_rng(task.seed))
    if not task.is_infill:
        return new_decoder(task, setup)
    length = task.parameters.canvas_length
    shown_suffix = min(len(task.suffix), length // 2)
    return HoleInfill(task, setup, new_decoder, largest_hole=length - shown_suffix)
