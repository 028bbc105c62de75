"""The parameters of block diffusion. They follow github.com/inclusionAI/LLaDA2.X."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field

from denoised.decoding.parameters import (
    MOST_TOKENS,
    Preset,
    Probability,
    SamplingParameters,
    refusal,
)
from denoised.decoding.sampling import CANDIDATE_BYTES, HOST_COPIES, most_candidates
from denoised.decoding.shape import StepShape
from denoised.steps.arrays import ROW_MULTIPLE
from denoised.steps.segment import Attention

_HOST_ROWS = 3  # of logits, which an infill samples at once


class DenoisingParameters(SamplingParameters):
    """The parameters of filling one block's masks."""

    block_length: Annotated[int, Field(ge=1, le=MOST_TOKENS)] = 32
    """For a block model the default is 32."""
    block_steps: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Block models: the most denoising steps for filling one block's masks. The default is one step
    per token."""
    confidence_threshold: Probability = 0.9
    """LLaDA2 models have their own defaults."""

    def array_bytes(self, max_tokens: int, logits_row: int, *, logits_on_host: bool) -> int:
        candidates = self.block_length * most_candidates(self) * CANDIDATE_BYTES
        return _HOST_ROWS * HOST_COPIES * logits_row + candidates


class BlockParameters(DenoisingParameters):
    """Blocks are counted from position 0, and the prompt is block-causal."""

    refusals: ClassVar[Mapping[str, str]] = {
        "self_speculation": "this model has no causal pass to verify a draft"
    }

    edit_threshold: Probability = 1.0
    """LLaDA2: replace a token already written in the current block when another token's probability
    there is above this. 1 turns editing off. The default depends on the LLaDA2 version."""

    edit_tokens: tuple[int, ...] = ()  # one that deletes its position, and one that inserts a mask
    fixed_block_length: int | None = None  # where the network itself works in blocks
    presets: Mapping[Preset, Mapping[str, float]] = Field(default_factory=dict)

    @property
    def edits(self) -> bool:
        return self.edit_threshold < 1

    @property
    def shape(self) -> StepShape:
        return StepShape(
            attention=Attention.BLOCK,
            prefix_unit=self.block_length,
            growth_unit=self.block_length,
            least_rows=2 * self.block_length,  # a finished block, and the next one
            row_multiple=self.fixed_block_length or 1,
        )

    def with_preset(self, preset: Preset) -> Self:
        return self.changed(**self.presets.get(preset, {}))

    def check(self, step_rows: int) -> None:
        if self.fixed_block_length not in (None, self.block_length):
            reason = f"this model routes by blocks of {self.fixed_block_length}"
            raise refusal("block_length", reason)
        if self.shape.least_rows > step_rows:
            raise refusal("block_length", f"this server takes from 1 to {step_rows // 2}")

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        if suffix:
            raise refusal("suffix", "this model never sees what follows its block")
        # The last block ends at a multiple of its length, as a padded context usually does too.
        return self.block_length - 1 if ROW_MULTIPLE % self.block_length else 0
