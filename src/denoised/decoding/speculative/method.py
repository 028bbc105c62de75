"""Speculative decoding as a method."""

from dataclasses import replace
from functools import partial

from denoised.decoding.block.denoiser import SHOWN_SUFFIX
from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.infill.decoders import ContinuedInfill, HoleInfill
from denoised.decoding.method import Method, ModelFacts
from denoised.decoding.speculative.decoder import NewDrafter, SpeculativeDecoder
from denoised.decoding.speculative.drafters import usual_drafter
from denoised.decoding.speculative.parameters import SpeculativeParameters, longest_block
from denoised.decoding.speculative.scorer import CausalScorer
from denoised.decoding.speculative.unverified import UnverifiedDecoder
from denoised.decoding.task import GenerateTask


def speculative_method(
    parameters: SpeculativeParameters, new_drafter: NewDrafter = usual_drafter
) -> Method[SpeculativeParameters]:
    return Method(
        facts=ModelFacts(
            uses_mask_token=True, has_narrow_steps=True, may_be_shifted=parameters.seeded
        ),
        parameters=parameters,
        decoder=partial(_decoder, new_drafter),
        scorer=CausalScorer,
    )


def _decoder(
    new_drafter: NewDrafter, task: GenerateTask[SpeculativeParameters], setup: Setup
) -> Decoder:
    step_rows = task.traits.step_rows
    speculates = task.parameters.self_speculation
    if speculates:  # the block length then only bounds a draft, so the nearest that fits will do
        length = min(max(task.parameters.block_length, 2), longest_block(step_rows))
        task = replace(task, parameters=task.parameters.changed(block_length=length))
    speculative = partial(SpeculativeDecoder, new_drafter=new_drafter)
    if not task.is_infill:
        return speculative(task, setup) if speculates else UnverifiedDecoder(task, setup)
    largest_hole = step_rows - SHOWN_SUFFIX
    # Only a denoised block sees the suffix. But an adapter fills a hole less well than its causal
    # model continues the text.
    if speculates and task.traits.shifted:
        return ContinuedInfill(task, setup, speculative, largest_hole)
    return HoleInfill(task, setup, UnverifiedDecoder, largest_hole)
