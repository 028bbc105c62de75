"""The fields that every generating route takes."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from denoised.admission.sizing import Allocation
from denoised.api.dialects.constraints import Constrained, Format
from denoised.api.http.bodies import Items, RequestModel
from denoised.chat.parser import ParseOptions
from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint, Constraints
from denoised.serving.request import Prompt, Request
from denoised.settings.decoding import MOST_TOKENS, DecodingOptions, RepetitionPenalty

TokenCount = Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)]
TopCount = Annotated[int | None, Field(ge=0, le=20)]
Stops = Items[Annotated[str, Field(max_length=1024)]]

_MOST_BIASES = 4096
_NO_TOOLS = Constraints(None, {})
# Features of other servers that we lack. To ignore one would give a wrong reply in silence.
_UNSUPPORTED = {
    **dict.fromkeys(("functions", "function_call"), "use `tools` and `tool_choice`"),
    "audio": "this model writes text only",
    "chat_template": "a template is never taken from a request",
    "suffix": "only the routes for completions fill in the middle",
    "web_search_options": "this server cannot search",
}


def _biases(given: Any) -> dict[int, float]:
    """Its keys are the user's text, so no error may quote them."""
    try:
        biases = {int(token): float(bias) for token, bias in dict(given).items()}
    except (TypeError, ValueError, OverflowError):
        raise ValueError("Input should map token ids to numbers") from None
    if len(biases) > _MOST_BIASES or not all(abs(bias) <= 100 for bias in biases.values()):
        raise ValueError(f"it holds up to {_MOST_BIASES} biases, from -100 to 100")
    return biases


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def named(*names: str) -> Any:
    """A field with several names. The first that has a value wins."""
    return Field(None, validation_alias=AliasChoices(*names))


class StreamOptions(RequestModel):
    include_usage: bool = False


class RequestBody(RequestModel):
    """A body that asks the engine for work."""

    unsupported: ClassVar[dict[str, str]]

    model: str | None = None
    """Any name is accepted: the server has one model."""
    request_timeout: Annotated[float, Field(ge=0, le=1e9)] = 0
    """Seconds after which an unfinished request ends with a 504. The server's own limit holds."""

    @model_validator(mode="before")
    @classmethod
    def _nothing_unsupported(cls, data: dict[str, Any]) -> dict[str, Any]:
        for name, reason in cls.unsupported.items():
            if data.get(name) not in (None, False, "", [], "none"):
                raise InvalidRequest(f"{name}: {reason}", param=name)
        return data

    @abstractmethod
    def to_request(self) -> Request: ...


class GenerationBody(RequestBody, Constrained, DecodingOptions):
    """The fields of every generating route."""

    unsupported: ClassVar[dict[str, str]] = _UNSUPPORTED

    max_completion_tokens: TokenCount = None
    """The output limit. It is lowered to what fits the context."""
    max_tokens: TokenCount = named("max_tokens", "n_predict")
    """The same. Zero or less is the server's default."""
    stop: Annotated[
        Stops,
        BeforeValidator(_one_or_many, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    """The answer ends before the first of these texts."""
    repetition_penalty: RepetitionPenalty = named("repetition_penalty", "repeat_penalty")
    thinking_budget_tokens: TokenCount = named("thinking_budget_tokens", "thinking_token_budget")
    """A thought is ended after this many tokens. It cannot lengthen `--reasoning-budget`."""
    logit_bias: Annotated[
        dict[int, float], PlainValidator(_biases, json_schema_input_type=dict[str, float])
    ] = Field(default_factory=dict)
    stream: bool = False
    stream_chunk_chars: TokenCount = named("stream_chunk_chars", "stream_chunk_size")
    """The most characters in one chunk."""
    n_ctx: TokenCount = named("n_ctx", "ctx_size", "context_size")
    """The context to allocate. One that cannot hold the prompt and the output limit is a 400."""
    processing_tokens: TokenCount = named("processing_tokens", "allocated_tokens", "alloc_tokens")
    """The same, unless `n_ctx` is given."""
    n_batch: TokenCount = named("n_batch", "batch_size")
    n_ubatch: TokenCount = named("n_ubatch", "ubatch_size", "micro_batch_size")
    ctx_headroom_tokens: TokenCount = named(
        "ctx_headroom_tokens", "context_headroom", "processing_headroom"
    )

    @property
    def choices(self) -> int:
        return 1

    @field_validator("*", mode="before")
    @classmethod
    def _numbers_are_not_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError("Input should be a number")
        return value

    @property
    def output_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def refuse_lengths(self, reason: str) -> None:
        for name in ("min_tokens", "ignore_eos"):
            if getattr(self, name):
                raise InvalidRequest(f"{name}: {reason}", param=name)

    def request_for(
        self,
        prompts: list[Prompt],
        *,
        tools: Constraints = _NO_TOOLS,
        top_logprobs: int | None = None,
        echo: bool = False,
    ) -> Request:
        constraints = replace(tools, answer=self.answer_constraint())
        if constraints.binds:
            self.refuse_lengths("a constrained reply ends where its constraint does")
        budget = self.thinking_budget_tokens
        sizes = self.n_ctx, self.processing_tokens, self.n_batch, self.n_ubatch
        n_ctx, processing, n_batch, n_ubatch = map(_positive, sizes)
        headroom = -1 if self.ctx_headroom_tokens is None else max(self.ctx_headroom_tokens, 0)
        return Request(
            prompts=prompts,
            options=self.decoding_options(),
            allocation=Allocation(
                n_ctx or processing, n_ctx, processing, n_batch, n_ubatch, headroom
            ),
            max_tokens=_positive(self.output_limit),
            choices=self.choices,
            logit_bias=self.logit_bias,
            thinking_budget=-1 if budget is None else budget,
            top_logprobs=top_logprobs,
            echo=echo,
            parsing=ParseOptions(
                [stop for stop in self.stop if stop],
                "none" if not tools.tools else "many" if tools.many_calls else "one",
                verbatim=constraints.answer is not None,
            ),
            stream=self.stream,
            timeout=self.request_timeout,
            chunk_chars=_positive(self.stream_chunk_chars),
            constraints=constraints if constraints.binds else None,
        )


class ChoicesBody(GenerationBody):
    n: Annotated[int, Field(ge=1)] = 1
    """Choices for each prompt. Each is admitted on its own, and choice i has the seed plus i."""
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    modalities: Items[Literal["text"]] | None = None
    diffusing: bool = False
    """Each chunk holds the whole text so far, with what is not settled yet. It needs `stream`."""
    prompt_logprobs: TopCount = None
    """Return the log-probabilities of the prompt's tokens, with this many alternatives."""

    @property
    def choices(self) -> int:
        return self.n

    def format_constraints(self) -> list[Constraint]:
        given = self.response_format
        return given.as_constraints("response_format") if given else []

    def request_for(self, prompts: list[Prompt], **rest: Any) -> Request:
        if self.diffusing and not self.stream:
            raise InvalidRequest("diffusing: it needs `stream` to be true", param="diffusing")
        if self.prompt_logprobs is not None and self.stream:
            message = "prompt_logprobs: a stream has no place for them; use `echo` with `logprobs`"
            raise InvalidRequest(message, param="prompt_logprobs")
        request = super().request_for(prompts, **rest)
        return replace(request, diffusing=self.diffusing, prompt_logprobs=self.prompt_logprobs)


def _positive(value: int | None) -> int:
    return max(value or 0, 0)
