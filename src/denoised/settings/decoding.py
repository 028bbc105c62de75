"""Options that are both flags of the server and fields of a request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from denoised.settings.option import Also, Options

MOST_TOKENS = 1 << 31

Preset = Literal["exact", "balanced", "fast"]
RepetitionPenalty = Annotated[float | None, Also(flags="--repeat-penalty"), Field(ge=0.01, le=10)]


class DecodingOptions(Options):
    """Decoding"""

    preset: Preset | None = None
    """A set of decoding options. `exact` is the model's reference sampler; `balanced` and `fast`
    trade some quality for speed. Options that you give with a preset override it. The default is
    `balanced`."""
    seed: Annotated[int | None, Also(flags="-s"), Field(ge=-(1 << 63), lt=1 << 64)] = None
    """The random seed. The same seed gives the same reply. With -1, or by default, each request
    gets a new random seed, unless its temperature is 0."""
    temperature: Annotated[float | None, Also(flags="--temp"), Field(ge=0, le=10)] = None
    """Masked and block models: the sampling temperature. 0 is greedy. The default depends on the
    model family. On a canvas model, 0 only fixes the seed."""
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    """Masked and block models: sample only from the likeliest tokens whose probabilities add up to
    this."""
    top_k: Annotated[int | None, Field(ge=-1, le=MOST_TOKENS)] = None
    """Masked and block models: sample only from this many of the likeliest tokens. 0 or -1 turns it
    off."""
    min_p: Annotated[float | None, Field(ge=0, le=1)] = None
    """Masked and block models: leave out tokens whose probability is below this fraction of the
    likeliest token's."""
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    """Subtract this from the logit of each token that is already in the reply. The default is 0."""
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    """Subtract this from a token's logit once for each time that the token is already in the reply.
    The default is 0."""
    repetition_penalty: RepetitionPenalty = None
    """Penalise tokens that are already in the prompt or the reply, by dividing their logits by
    this. The default is 1, which is no penalty."""
    repeat_last_n: Annotated[int | None, Field(ge=-1, le=MOST_TOKENS)] = None
    """The three penalties count only this many of the last tokens. The default, -1, counts all."""
    min_tokens: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Generate at least this many tokens before an end token or a stop string can end the reply.
    The default is 0."""
    ignore_eos: bool | None = None
    """Never sample an end token, so that a reply runs to its token limit. The default is off."""
    logprob_start_len: Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)] = None
    """When a request asks for the prompt's log-probabilities, start at this token position. A
    negative position counts from the end of the prompt. By default every token but the first is
    scored."""
    diffusion_steps: Annotated[int | None, Field(ge=1, le=1 << 16)] = None
    """Masked models: the most denoising steps for a whole reply. The default is one step per token,
    or 256 steps for RND1."""
    ranking: Literal["confidence", "origin", "maskgit_plus", "topk_margin", "entropy"] | None = None
    """Masked models: how a step chooses which masked positions to fill first. The default depends
    on the model family."""
    guidance_scale: Annotated[float | None, Field(ge=0, le=20)] = None
    """Masked models: the scale of classifier-free guidance. With guidance, each step takes two full
    forward passes."""
    block_length: Annotated[int | None, Field(ge=1, le=MOST_TOKENS)] = None
    """The number of tokens in a block, the part of the reply that is denoised together. The default
    for a block model is 32. For a masked model it is 16 on a CPU and 32 on a GPU, or the model
    family's own length if `--dual-cache` and `--short-tail` are both off."""
    confidence_threshold: Annotated[float | None, Field(ge=0, le=1)] = None
    """Masked and block models: each step fills every masked position whose predicted token has at
    least this probability. 0 turns it off. The default is 0.9, except that LLaDA2 models have their
    own."""
    confidence_factor: Annotated[float | None, Field(ge=0, le=10)] = None
    """Masked models: each step also fills the n most confident positions, for the largest n at
    which each has a probability of at least 1 - X / (n + 1). The default is 0, which turns it
    off."""
    dual_cache: bool | None = None
    """Masked models: after a block's first step, recompute only that block, and use a KV cache for
    the tokens before and after it. The default is on."""
    window_length: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Masked models: a step that uses the KV cache recomputes only the next few positions of the
    block, in multiples of this number. 0 recomputes the whole block. The default is 4 on a CPU and
    0 on a GPU."""
    vicinity_refresh: bool | None = None
    """Masked models: at the start of each block, refresh the KV cache only from 16 tokens before
    the block, instead of from the start of the prompt. This needs `--dual-cache`. The default is
    off."""
    short_tail: bool | None = None
    """Masked models: leave mask tokens that are more than `--tail-length` past the current block
    out of the forward pass. The default is on."""
    tail_length: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Masked models: how many mask tokens `--short-tail` keeps after the current block. The default
    is 24 on a CPU and 96 on a GPU."""
    early_stop: bool | None = None
    """Masked models: stop as soon as every position before the first end token is filled. The
    default is on."""
    block_steps: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Block models: the most denoising steps for filling one block's masks. The default is one step
    per token."""
    edit_threshold: Annotated[float | None, Field(ge=0, le=1)] = None
    """LLaDA2: replace a token already written in the current block when another token's probability
    there is above this. 1 turns editing off. The default depends on the LLaDA2 version."""
    self_speculation: bool | None = None
    """Nemotron: use speculative decoding in which the model drafts several tokens itself, and keeps
    those that a causal pass verifies. When off, it denoises blocks and does not verify them. The
    default is on."""
    draft_length: Annotated[int | None, Field(ge=0, le=255)] = None
    """The number of tokens in each draft of `--self-speculation`. 0 decodes one token at a time. By
    default it adapts to the device, the load and the acceptance rate."""
    cache_prompt: bool | None = None
    """Canvas and block models: reuse the KV cache of earlier prompts that start the same way, and
    store new prompts for reuse. The default is on."""
    canvas_length: Annotated[int | None, Field(ge=1, le=4096)] = None
    """Canvas models: the number of tokens in a canvas, the part of the reply that is denoised
    together. The default is the GGUF file's value, 256."""
    canvas_steps: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Canvas models: the most denoising steps for one canvas. The default is 48."""
    canvas_t_max: Annotated[float | None, Field(ge=0.01, le=10)] = None
    """Canvas models: the temperature of a canvas's first step. The default is 0.8."""
    canvas_t_min: Annotated[float | None, Field(ge=0, le=10)] = None
    """Canvas models: the temperature falls from `--canvas-t-max` towards this value over a canvas's
    steps. The default is 0.4."""
    canvas_entropy_bound: Annotated[float | None, Field(ge=0, le=1e6)] = None
    """Canvas models: each step keeps its most confident tokens until their entropies add up to
    this, and turns the rest back into noise. The default is 0.1."""
    canvas_stability: Annotated[int | None, Field(ge=0, le=1024)] = None
    """Canvas models: a canvas finishes early once its likeliest tokens have not changed for this
    many steps, if `--canvas-confidence` is also met. The default is 1."""
    canvas_confidence: Annotated[float | None, Field(ge=0, le=100)] = None
    """Canvas models: a canvas finishes early once its mean entropy is below this, if
    `--canvas-stability` is also met. The default is 0.005."""

    def decoding_options(self) -> dict[str, Any]:
        """Returns the decoding options that are set."""
        values = ((name, getattr(self, name)) for name in DecodingOptions.model_fields)
        return {name: value for name, value in values if value is not None}
