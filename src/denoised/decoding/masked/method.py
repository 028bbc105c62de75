"""Masked diffusion as a method.

`exact` is the sampler that LLaDA's or Dream's authors published. The threshold, the factor and the
dual cache follow Fast-dLLM (github.com/NVlabs/Fast-dLLM), the short tail DPad
(github.com/Crys-Chen/DPad), and the vicinity refresh dInfer (github.com/inclusionAI/dInfer).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from denoised.decoding.infill import InfillDecoder
from denoised.decoding.masked.decoder import MaskedDecoder
from denoised.decoding.masked.parameters import MaskedParams
from denoised.decoding.masked.schedule import blocks
from denoised.decoding.masked.scorer import TAIL, MaskedPredictor
from denoised.decoding.method import Decoder, Method, Setup
from denoised.decoding.sampling import CANDIDATE_BYTES, HOST_COPIES, most_candidates
from denoised.decoding.task import Task
from denoised.steps.arrays import Ints, every_row
from denoised.steps.sampling import HOST_CHUNK
from denoised.steps.segment import MOST_HOST_OUTPUTS, Attention, Segment

_EXACT = {
    "confidence_threshold": 0.0,
    "confidence_factor": 0.0,
    "dual_cache": False,
    "short_tail": False,
    "vicinity_refresh": False,
}
_BALANCED = _EXACT | {"confidence_threshold": 0.9, "dual_cache": True, "short_tail": True}
_FAST = _BALANCED | {"confidence_factor": 1.0, "vicinity_refresh": True}
_PRESETS = {"exact": _EXACT, "balanced": _BALANCED, "fast": _FAST}

# A CPU pays for each row of a step, so narrow windows win. On a GPU rows are nearly free.
_ON_CPU: dict[str, Any] = {
    "fast_block_length": 16,
    "tail_length": 24,
    "window_length": 4,
    "cheap_rows": 16,
}


@dataclass(frozen=True)
class MaskedMethod(MaskedParams, Method):
    uses_mask_token = True
    usual_context = 2048  # a full pass costs as much as its context, so few want a long one
    default_limit = 256
    has_narrow_steps = True
    prefix_unit = 0  # the prompt attends to the reply
    growth_unit = 1
    prediction_tail = TAIL

    def for_model(self, metadata: Mapping[str, Any], *, on_gpu: bool) -> Self:
        return self if on_gpu else replace(self, **_ON_CPU)

    def with_options(self, given: Mapping[str, Any]) -> Self:
        given = {**_PRESETS.get(given.get("preset", ""), {}), **given}
        top_k = max(given.get("top_k", self.top_k), 0)
        return super().with_options(given | {"top_k": top_k})

    def step_rows(self, prefill_chunk: int) -> int:
        return 0

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        return suffix

    def array_bytes(self, max_tokens: int, logits_row: int, *, logits_on_host: bool) -> int:
        rows = next(blocks(self, max_tokens)).end
        whole_rows = (rows + HOST_COPIES * min(rows, HOST_CHUNK)) * bool(self.guidance_scale)
        whole_rows += 2 * rows * (logits_on_host and rows > MOST_HOST_OUTPUTS)
        return whole_rows * logits_row + rows * most_candidates(self) * CANDIDATE_BYTES

    def largest_step(self, tokens: int, step_rows: int) -> Segment:
        every = every_row(tokens)
        return Segment(
            tokens=np.zeros_like(every),
            start=0,
            kv_length=tokens,
            attention=Attention.BIDIRECTIONAL,
            outputs=every,
        )

    def check_steps(self, text: Ints, outputs: int, mask_token: int) -> list[Segment]:
        masked, start = text.copy(), len(text) - outputs
        masked[start + 1 :: 4] = mask_token
        last = start + every_row(outputs)
        return [
            Segment(
                tokens=masked,
                start=0,
                kv_length=len(text),
                attention=Attention.BIDIRECTIONAL,
                outputs=last,
            )
        ] * 2

    def decoder(self, task: Task, setup: Setup) -> Decoder:
        rng = np.random.default_rng(task.seed)

        def plain(task: Task) -> MaskedDecoder:
            return MaskedDecoder(task, self, rng, setup)

        return InfillDecoder(task, plain, task.max_tokens) if len(task.suffix) else plain(task)

    def predictor(self, task: Task, prefilled: int) -> MaskedPredictor:
        return MaskedPredictor(task, prefilled)
