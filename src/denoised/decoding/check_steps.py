"""The steps that `denoised check` runs over a real text, for each shape of step."""

from dataclasses import replace

from denoised.decoding.prefill import prefill
from denoised.decoding.prompt import Prompt
from denoised.decoding.shape import StepShape
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import SampleSpec
from denoised.steps.segment import Attention, Segment


def check_steps(shape: StepShape, text: Ints, outputs: int, mask_token: int) -> list[Segment]:
    """Predicts the text's last `outputs` tokens. The last step repeats, so its graph is warm."""
    first = len(text) - outputs
    tokens = text.copy()
    if mask_token >= 0:
        tokens[first + 1 :: 4] = mask_token
    start = first if shape.has_prefill else 0
    causal_block = min(shape.prefix_unit, first)
    steps = list(prefill(Prompt(text[:start]), 0, len(text), causal_block))
    step = Segment(
        tokens=tokens[start:],
        start=start,
        kv_length=len(text),
        attention=shape.attention,
        outputs=first - start + every_row(outputs),
        draft_rows=outputs if shape.attention is Attention.BLOCK else 0,
    )
    if shape.soft_embeddings:
        step = replace(step, sampling=SampleSpec(soft_embeddings=shape.soft_embeddings))
        steps.append(step)
        step = replace(step, conditioned=True)
    return [*steps, step, step]
