"""Options that are both flags of the server and fields of a request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from denoised.settings.option import Also, Options

MOST_TOKENS = 1 << 31

Preset = Literal["exact", "balanced", "fast"]
RepetitionPenalty = Annotated[float | None, Also("--repeat-penalty"), Field(ge=0.01, le=10)]


class DecodingOptions(Options):
    """Decoding"""

    preset: Preset | None = None
    """`exact` is the reference sampler, and the others trade some quality for
    speed. Options that are given with it win. Unset is `balanced`."""
    seed: Annotated[int | None, Also("-s"), Field(ge=-(1 << 63), lt=1 << 64)] = None
    """The same seed gives the same reply. Unset or -1 is a fresh one for each request."""
    temperature: Annotated[float | None, Also("--temp"), Field(ge=0, le=10)] = None
    """Masked and block models: 0 takes the likeliest token. Unset is the family's own."""
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    """Masked and block models: draw from the likeliest tokens that hold this much probability."""
    top_k: Annotated[int | None, Field(ge=-1, le=MOST_TOKENS)] = None
    """Masked and block models: draw from this many likeliest tokens. 0 or -1 is all."""
    min_p: Annotated[float | None, Field(ge=0, le=1)] = None
    """Masked and block models: leave out tokens less likely than this share of the best."""
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    """Taken from the logit of each token that the reply already has. Unset is 0."""
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    """The same, once for each time that it has the token. Unset is 0."""
    repetition_penalty: RepetitionPenalty = None
    """Divides the logits of the tokens in the prompt and the reply. Unset is 1."""
    min_tokens: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Neither an end token nor a stop text can end a reply within this many tokens. Unset is 0."""
    ignore_eos: bool | None = None
    """Never choose an end token, so that a reply runs to its limit. Unset is off."""
    logprob_start_len: Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)] = None
    """The position of the first token of a prompt that gets a log-probability. A negative one
    counts from the prompt's end. Unset scores every token but the first."""
    diffusion_steps: Annotated[int | None, Field(ge=1, le=1 << 16)] = None
    """Masked models: the most steps for a whole reply. Unset is one a token (RND1: 256)."""
    ranking: Literal["confidence", "origin", "maskgit_plus", "topk_margin", "entropy"] | None = None
    """Masked models: which slots a step commits first. Unset is the family's own."""
    guidance_scale: Annotated[float | None, Field(ge=0, le=20)] = None
    """Masked models: classifier-free guidance. It takes two full passes a step."""
    block_length: Annotated[int | None, Field(ge=1, le=MOST_TOKENS)] = None
    """Slots that are filled together. For a block model, unset is 32. For a masked model it is 16
    on a CPU and 32 on a GPU, or the family's own when the dual cache and the short tail are off."""
    confidence_threshold: Annotated[float | None, Field(ge=0, le=1)] = None
    """Masked and block models: commit every slot that is this sure. 0 turns it off. Unset is 0.9,
    or LLaDA2's own."""
    confidence_factor: Annotated[float | None, Field(ge=0, le=10)] = None
    """Masked models: also commit the n surest slots while each has 1 - this / (n + 1). Unset is
    0, which is off."""
    dual_cache: bool | None = None
    """Masked models: after a block's first step, recompute only the block. Unset is on."""
    window_length: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Masked models: a cached step recomputes only the next few slots, a multiple of this. 0 is
    the whole block. Unset is 4 on a CPU (2 under load) and 0 on a GPU."""
    vicinity_refresh: bool | None = None
    """Masked models: start a block by recomputing from 16 slots before it, not from the start of
    the prompt. It needs the dual cache. Unset is off."""
    short_tail: bool | None = None
    """Masked models: leave out masks far beyond the block. Unset is on."""
    tail_length: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Masked models: masks that the short tail keeps. Unset is 24 on a CPU (8 under load) and 96
    on a GPU."""
    early_stop: bool | None = None
    """Masked models: stop once all before the first end token is settled. Unset is on."""
    block_steps: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Block models: the most steps in which a block's masks are filled. Unset is one a token."""
    edit_threshold: Annotated[float | None, Field(ge=0, le=1)] = None
    """LLaDA2: overwrite a token of the open block with another that is more than this sure. 1
    turns it off. Unset is the version's own."""
    self_speculation: bool | None = None
    """Nemotron: draft some tokens, and keep those that a causal pass confirms. Off denoises
    blocks, and checks nothing. Unset is on."""
    draft_length: Annotated[int | None, Field(ge=0, le=255)] = None
    """Self-speculation: the tokens in each draft. 0 decodes a token at a time. Unset follows the
    device, the load and the share of drafts that is accepted."""
    cache_prompt: bool | None = None
    """Canvas and block models: read and fill the prompt cache. Unset is on."""
    canvas_length: Annotated[int | None, Field(ge=1, le=4096)] = None
    """Canvas models: tokens that are denoised together. Unset is the file's, 256."""
    canvas_steps: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Canvas models: the most steps for a canvas. Unset is 48."""
    canvas_t_max: Annotated[float | None, Field(ge=0.01, le=10)] = None
    """Canvas models: the temperature of the first step. Unset is 0.8."""
    canvas_t_min: Annotated[float | None, Field(ge=0, le=10)] = None
    """Canvas models: the temperature that the steps fall towards. Unset is 0.4."""
    canvas_entropy_bound: Annotated[float | None, Field(ge=0, le=1e6)] = None
    """Canvas models: the total entropy of the slots that a step keeps. Unset is 0.1."""
    canvas_stability: Annotated[int | None, Field(ge=0, le=1024)] = None
    """Canvas models: a canvas may end once it has not changed for this many steps. Unset is 1."""
    canvas_confidence: Annotated[float | None, Field(ge=0, le=100)] = None
    """Canvas models: and once its mean entropy is below this. Unset is 0.005."""

    def decoding_options(self) -> dict[str, Any]:
        """Returns the decoding options that are set."""
        values = ((name, getattr(self, name)) for name in DecodingOptions.model_fields)
        return {name: value for name, value in values if value is not None}
