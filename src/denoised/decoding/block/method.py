"""Block diffusion as a method.

The samplers follow LLaDA2's own (github.com/inclusionAI/LLaDA2.X), and Nemotron-Labs-Diffusion's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from denoised.decoding.block.decoder import SHOWN_SUFFIX, BlockDecoder
from denoised.decoding.block.parameters import BlockParams
from denoised.decoding.block.scorer import BlockPredictor, CausalPredictor
from denoised.decoding.block.speculation import ShiftedDecoder, SpeculativeDecoder
from denoised.decoding.infill import Filler, InfillDecoder
from denoised.decoding.method import Decoder, Method, Setup, prefill
from denoised.decoding.sampling import CANDIDATE_BYTES, HOST_COPIES, most_candidates
from denoised.decoding.scorer import Predictor
from denoised.decoding.task import Task
from denoised.errors import InvalidRequest
from denoised.steps.arrays import ROW_MULTIPLE, Ints, every_row, rounded_up
from denoised.steps.segment import Attention, Segment

_FILE_KEYS = {
    "usual_context": "diffusion.usual_context",
    "default_limit": "diffusion.default_limit",
}


@dataclass(frozen=True)
class BlockMethod(BlockParams, Method):
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    fixed_block_length: int = 0  # where the network itself works in blocks
    usual_context: int = 8192
    default_limit: int | None = None

    uses_mask_token = True
    has_narrow_steps = True

    @property
    def prefix_unit(self) -> int:
        return 1 if self.causal else self.block_length

    @property
    def growth_unit(self) -> int:
        return 1 if self.self_speculation else self.block_length

    @property
    def may_be_shifted(self) -> bool:
        return self.seeded

    def prefilled_part(self, prompt: Ints) -> Ints:
        return prompt[:-1] if self.causal else super().prefilled_part(prompt)

    def for_model(self, metadata: Mapping[str, Any], *, on_gpu: bool) -> Self:
        stored = {name: metadata[key] for name, key in _FILE_KEYS.items() if key in metadata}
        return replace(self, **stored)

    def with_options(self, given: Mapping[str, Any]) -> Self:
        top_k = max(given.get("top_k", self.top_k), 0)
        return super().with_options(
            {**self.presets.get(given.get("preset", ""), {}), **given, "top_k": top_k}
        )

    @property
    def options_in_use(self) -> set[str]:
        if self.self_speculation:
            return super().options_in_use - {"block_steps", "confidence_threshold"}
        return super().options_in_use - {"draft_length"}

    def validate(self, step_rows: int) -> None:
        if self.fixed_block_length not in (0, self.block_length):
            raise _refusal(
                "block_length", f"this model routes by blocks of {self.fixed_block_length}"
            )
        if not self.self_speculation and (
            self.block_length <= self.seeded or self._block_rows > step_rows
        ):
            most = (step_rows - SHOWN_SUFFIX * self.causal) // 2
            raise _refusal("block_length", f"this server takes from {1 + self.seeded} to {most}")
        if (self.draft_length or 0) >= self.block_length:
            raise _refusal(
                "draft_length", f"it must be below the block length, {self.block_length}"
            )
        if self.self_speculation and not self.causal:
            raise _refusal("self_speculation", "this model has no causal pass to verify a draft")
        if self.edits and self.causal:
            raise _refusal("edit_threshold", "this model was not trained to edit its tokens")

    def step_rows(self, prefill_chunk: int) -> int:
        return rounded_up(max(prefill_chunk, self._block_rows), self.fixed_block_length or 1)

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        if suffix and not self.causal:
            raise _refusal("suffix", "this model never sees what follows its block")
        if self.causal:  # a cut block shifts all later ones
            return min(suffix, SHOWN_SUFFIX) or (self.growth_unit - 1) * may_be_cut
        # The last block ends at a multiple of its length, as a padded context usually does too.
        return self.block_length - 1 if ROW_MULTIPLE % self.block_length else 0

    def array_bytes(self, max_tokens: int, logits_row: int, *, logits_on_host: bool) -> int:
        candidates = self.block_length * most_candidates(self) * CANDIDATE_BYTES
        return 3 * HOST_COPIES * logits_row + candidates  # infill samples three rows on the host

    def largest_step(self, tokens: int, step_rows: int) -> Segment:
        every = every_row(rounded_up(min(tokens, step_rows), self.fixed_block_length or 1))
        end = max(tokens, len(every))
        return Segment(
            tokens=np.zeros_like(every),
            start=end - len(every),
            kv_length=end,
            attention=Attention.BLOCK,
            outputs=every,
            draft_rows=1,
        )

    def check_steps(self, text: Ints, outputs: int, mask_token: int) -> list[Segment]:
        start = len(text) - outputs
        block = text[start:].copy()
        block[1::4] = mask_token
        step = Segment(
            tokens=block,
            start=start,
            kv_length=len(text),
            attention=Attention.BLOCK,
            outputs=every_row(outputs),
            draft_rows=outputs,
        )
        return [*prefill(text[:start], 0, len(text), min(self.prefix_unit, start)), step, step]

    def decoder(self, task: Task, setup: Setup) -> Decoder:
        if self.self_speculation:  # there the block's length only bounds a draft, so any will do
            most = (task.traits.step_rows - SHOWN_SUFFIX) // 2
            self = replace(self, block_length=min(max(self.block_length, 2), most))
        if not len(task.suffix):
            drafting = ShiftedDecoder if task.traits.shifted else SpeculativeDecoder
            return (drafting if self.self_speculation else BlockDecoder)(task, self, setup)
        prefilled = setup.prefilled

        # An adapter fills holes less well than its causal model continues a text.
        kind = ShiftedDecoder if task.traits.shifted and self.self_speculation else BlockDecoder

        def filler(task: Task) -> Filler:
            nonlocal prefilled
            known, prefilled = prefilled, len(task.prompt)  # a later hole finds the prompt there
            return kind(task, self, replace(setup, prefilled=known))

        return InfillDecoder(task, filler, task.traits.step_rows - SHOWN_SUFFIX)

    def predictor(self, task: Task, prefilled: int) -> Predictor:
        return (CausalPredictor if self.causal else BlockPredictor)(task, prefilled)

    @property
    def predicts_causally(self) -> bool:
        return self.causal

    @property
    def _block_rows(self) -> int:
        """A finished block, the next one, and the start of a suffix."""
        return 2 * self.block_length + SHOWN_SUFFIX * self.causal


def _refusal(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {reason}", param=param)
