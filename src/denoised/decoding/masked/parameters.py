"""The parameters of masked diffusion.

`exact` is the sampler that LLaDA's or Dream's authors published. The threshold, the factor and the
dual cache follow Fast-dLLM (github.com/NVlabs/Fast-dLLM), the short tail DPad
(github.com/Crys-Chen/DPad), and the vicinity refresh dInfer (github.com/inclusionAI/dInfer).
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from denoised.decoding.parameters import MOST_TOKENS, Count, Preset, Probability, SamplingParameters
from denoised.decoding.sampling import CANDIDATE_BYTES, HOST_COPIES, most_candidates
from denoised.decoding.shape import StepShape
from denoised.steps.arrays import divided_up
from denoised.steps.sampling import HOST_CHUNK
from denoised.steps.segment import MOST_HOST_OUTPUTS, Attention

Ranking = Literal["confidence", "origin", "maskgit_plus", "topk_margin", "entropy"]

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


class MaskedParameters(SamplingParameters):
    # A CPU pays for each row of a step, so narrow steps win. On a GPU rows are nearly free.
    # On smol-masked at LLaDA-8B's step costs, no other lengths were cheaper and as often right.
    on_cpu: ClassVar[Mapping[str, Any]] = {
        "fast_block_length": 16,
        "tail_length": 24,
        "window_length": 4,
        "cheap_rows": 16,
    }

    diffusion_steps: Annotated[int | None, Field(ge=1, le=1 << 16)] = None
    """Masked models: the most denoising steps for a whole reply, or for each 256 tokens of one that
    has no limit. The default is one step per token, or 256 steps for RND1."""
    ranking: Ranking = "confidence"
    """Masked models: how a step chooses which masked positions to fill first. The default depends
    on the model family."""
    guidance_scale: Annotated[float, Field(ge=0, le=20)] = 0.0
    """Masked models: the scale of classifier-free guidance. With guidance, each step takes two full
    forward passes."""
    block_length: Annotated[int | None, Field(ge=1, le=MOST_TOKENS)] = None
    """The number of tokens in a block, the part of the reply that is denoised together. For a
    masked model the default is 16 on a CPU and 32 on a GPU, or the model family's own length if
    `--dual-cache` and `--short-tail` are both off."""
    confidence_threshold: Probability = 0.9
    """Masked and block models: each step fills every masked position whose predicted token has at
    least this probability. 0 turns it off. The default is 0.9."""
    confidence_factor: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Masked models: each step also fills the n most confident positions, for the largest n at
    which each has a probability of at least 1 - X / (n + 1). The default is 0, which turns it
    off."""
    dual_cache: bool = True
    """Masked models: after a block's first step, recompute only that block, and use a KV cache for
    the tokens before and after it. The default is on."""
    window_length: Count = 0
    """Masked models: a step that uses the KV cache recomputes only the next few positions of the
    block, in multiples of this number. 0 recomputes the whole block. The default is 4 on a CPU and
    0 on a GPU."""
    vicinity_refresh: bool = False
    """Masked models: at the start of each block, refresh the KV cache only from 16 tokens before
    the block, instead of from the start of the prompt. This needs `--dual-cache`. The default is
    off."""
    short_tail: bool = True
    """Masked models: leave mask tokens that are more than `--tail-length` past the current block
    out of the forward pass. The default is on."""
    tail_length: Count = 96
    """Masked models: how many mask tokens `--short-tail` keeps after the current block. The default
    is 24 on a CPU and 96 on a GPU."""
    early_stop: bool = True
    """Masked models: stop as soon as every position before the first end token is filled. The
    default is on."""

    schedule: Literal["even", "dream"] = "even"
    reference_block_length: int | None = None  # None makes the whole reply one block
    fast_block_length: int = 32  # with the dual cache or the short tail
    cheap_rows: int = 512  # a step with more rows is compute-bound
    end_needs_full_pass: bool = False  # stale K/V makes the model too sure that the reply ends

    @property
    def shape(self) -> StepShape:
        return StepShape(attention=Attention.BIDIRECTIONAL)

    def with_preset(self, preset: Preset) -> Self:
        return self.changed(**_PRESETS[preset])

    def block_length_for(self, max_tokens: int) -> int:
        is_fast = self.dual_cache or self.short_tail
        usual = self.fast_block_length if is_fast else self.reference_block_length
        length = self.block_length or usual or max_tokens
        # Every block takes a step, so very few steps mean wider blocks.
        return max(length, divided_up(max_tokens, self.diffusion_steps or max_tokens))

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        return suffix

    def first_reach(self, scheduled: int) -> int:
        if self.short_tail:
            return min(self.block_length_for(scheduled), scheduled) + self.tail_length
        return scheduled

    def array_bytes(self, max_tokens: int, logits_row: int, *, logits_on_host: bool) -> int:
        rows = min(self.block_length_for(max_tokens), max_tokens)
        whole_rows = 0
        if self.guidance_scale:
            whole_rows += rows + HOST_COPIES * min(rows, HOST_CHUNK)
        if logits_on_host and rows > MOST_HOST_OUTPUTS:
            whole_rows += 2 * rows
        return whole_rows * logits_row + rows * most_candidates(self) * CANDIDATE_BYTES
