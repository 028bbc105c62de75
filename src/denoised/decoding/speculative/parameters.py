"""The parameters of speculative decoding. They follow NVIDIA's Nemotron-Labs-Diffusion."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field

from denoised.decoding.block.denoiser import SHOWN_SUFFIX
from denoised.decoding.block.parameters import DenoisingParameters
from denoised.decoding.parameters import refusal
from denoised.decoding.shape import StepShape
from denoised.steps.segment import Attention

_MATCHING_BYTES = 32  # a token in the text that drafts come from, and in the arrays of a search


class SpeculativeParameters(DenoisingParameters):
    """The prompt is causal, and blocks start where the reply does. A block bounds a draft."""

    refusals: ClassVar[Mapping[str, str]] = {
        "edit_threshold": "this model was not trained to edit its tokens"
    }

    self_speculation: bool = True
    """Nemotron: use speculative decoding in which the model drafts several tokens itself, and keeps
    those that a causal pass verifies. When off, it denoises blocks and does not verify them. The
    default is on."""
    draft_length: Annotated[int | None, Field(ge=0, le=255)] = None
    """The number of tokens in each draft of `--self-speculation`. 0 decodes one token at a time. By
    default it adapts to the device, the load and the acceptance rate, and drafts also come from the
    prompt and from `prediction`."""

    seeded: bool = True  # a causal pass gives each denoised block its first token

    @property
    def shape(self) -> StepShape:
        return StepShape(
            attention=Attention.BLOCK,
            is_causal=True,
            growth_unit=1 if self.self_speculation else self.block_length,
            # A finished block, the next one, and the start of a suffix.
            least_rows=2 * self.block_length + SHOWN_SUFFIX,
        )

    @property
    def options_in_use(self) -> set[str]:
        if self.self_speculation:
            return super().options_in_use - {"block_steps", "confidence_threshold"}
        return super().options_in_use - {"draft_length"}

    @property
    def longest_draft(self) -> int:
        if self.draft_length is None:
            return self.block_length - 1
        return min(self.draft_length, self.block_length - 1)

    @property
    def index_bytes(self) -> int:
        return _MATCHING_BYTES if self.self_speculation and self.draft_length is None else 0

    def check(self, step_rows: int) -> None:
        shortest = 2 if self.seeded else 1
        longest = longest_block(step_rows)
        if not self.self_speculation and not shortest <= self.block_length <= longest:
            raise refusal("block_length", f"this server takes from {shortest} to {longest}")
        if (self.draft_length or 0) >= self.block_length:
            raise refusal("draft_length", f"it must be below the block length, {self.block_length}")

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        if suffix:
            return min(suffix, SHOWN_SUFFIX)
        return self.shape.growth_unit - 1 if may_be_cut else 0


def longest_block(step_rows: int) -> int:
    return (step_rows - SHOWN_SUFFIX) // 2
