"""Masked diffusion as a method."""

from functools import partial

import numpy as np

from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.infill.decoders import HoleInfill
from denoised.decoding.masked.decoder import MaskedDecoder
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.masked.scorer import TAIL, MaskedScorer
from denoised.decoding.method import Method, ModelFacts
from denoised.decoding.parameters import MOST_TOKENS
from denoised.decoding.task import GenerateTask

_FACTS = ModelFacts(
    uses_mask_token=True,
    has_narrow_steps=True,
    usual_context=2048,  # a full pass costs as much as its context, so few want a long one
    scoring_tail=TAIL,
)


def masked_method(parameters: MaskedParameters) -> Method[MaskedParameters]:
    return Method(facts=_FACTS, parameters=parameters, decoder=_decoder, scorer=MaskedScorer)


def _decoder(task: GenerateTask[MaskedParameters], setup: Setup) -> Decoder:
    new_decoder = partial(MaskedDecoder, rng=np.random.default_rng(task.seed))
    if task.is_infill:
        return HoleInfill(task, setup, new_decoder, largest_hole=MOST_TOKENS)
    return new_decoder(task, setup)
