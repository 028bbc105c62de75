"""The fields that every generating route takes."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    PlainValidator,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from denoised.api.dialects.constraints import Constrained, Format
from denoised.api.dialects.content import as_parts
from denoised.api.http.bodies import ImageBody, Items, RequestModel, named
from denoised.api.known_fields import check_fields
from denoised.chat.lines import LineLimits
from denoised.chat.parser import ParseOptions
from denoised.decoding.parameters import MOST_TOKENS
from denoised.errors import InvalidRequest
from denoised.grammar.constraints import Constraint, Constraints
from denoised.predecessor.sizes import SizeFields
from denoised.serving.request import Generate, Prompts, PromptSource, ReplyFormat, Request, Thinking
from denoised.settings.decoding import DecodingOptions, RepetitionPenalty
from denoised.steps.sampling import NEVER

TokenCount = Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)]
TopCount = Annotated[int | None, Field(ge=0, le=20)]
Stops = Items[Annotated[str, Field(max_length=1024)]]
TokenIds = Annotated[Items[StrictInt], Field(max_length=4096)]
Words = Annotated[
    Items[Annotated[str, Field(max_length=128, pattern=r"[^ ]")]], Field(max_length=256)
]

_MOST_BIASES = 4096
_NO_TOOLS = Constraints(answer=None, tools={})


def biases(given: Any) -> dict[int, float]:
    """Reads `logit_bias`. The keys are the user's text, so no error may quote them."""
    try:
        pairs = {int(token): bias for token, bias in dict(given).items()}
        numbers = {token: float(bias) for token, bias in pairs.items() if type(bias) is not bool}
    except (TypeError, ValueError, OverflowError):
        raise ValueError("Input should map token ids to numbers") from None
    if any(bias is True for bias in pairs.values()):
        raise ValueError("a bias is a number, or false to ban the token")
    if len(pairs) > _MOST_BIASES or not all(abs(bias) <= 100 for bias in numbers.values()):
        raise ValueError(f"it holds up to {_MOST_BIASES} biases, from -100 to 100")
    return {token: numbers.get(token, NEVER) for token in pairs}  # false bans a token


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(RequestModel):
    include_usage: bool = False


class _PredictedText(RequestModel):
    type: Literal["text"] = "text"
    text: str


class Prediction(RequestModel):
    type: Literal["content"] = "content"
    content: Annotated[
        Items[_PredictedText],
        BeforeValidator(as_parts, json_schema_input_type=str | list[_PredictedText]),
    ]


class RequestBody(ImageBody):
    """A body that asks the engine for work."""

    model: str | None = None
    """Any name is accepted: the server has one model."""
    request_timeout: Annotated[float, Field(ge=0, le=1e9)] = 0
    """Seconds after which an unfinished request ends with a 504. The server's own limit holds."""
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    """Requests share cached prompts only if they have the same salt."""

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_ignored(cls, data: dict[str, Any]) -> dict[str, Any]:
        check_fields(data, cls, cls.verdicts)
        return data

    @abstractmethod
    def to_request(self) -> Request: ...


class GenerationBody(RequestBody, Constrained, DecodingOptions, SizeFields):
    """The fields of every generating route."""

    max_completion_tokens: TokenCount = None
    """The output limit. It is lowered to what fits the context."""
    max_tokens: TokenCount = named("max_tokens", "n_predict")
    """The same. Zero or less is the server's default."""
    stop: Annotated[
        Stops,
        BeforeValidator(_one_or_many, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    """The answer ends before the first of these texts."""
    stop_token_ids: TokenIds = Field(default_factory=list)
    """The reply ends before the first of these tokens."""
    include_stop_str_in_output: bool = False
    """The answer ends with the stop text or the stop token."""
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    """The model writes only these tokens."""
    bad_words: Words = Field(default_factory=list)
    """The model writes no token that would complete one of these."""
    include_reasoning: bool = True
    """False leaves the thinking out of the reply."""
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = None
    """Overrides `--reasoning-format`."""
    reasoning_budget_message: Annotated[str, Field(max_length=4096)] | None = None
    """Overrides `--reasoning-budget-message`."""
    repetition_penalty: RepetitionPenalty = named("repetition_penalty", "repeat_penalty")
    thinking_budget_tokens: TokenCount = named(
        "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens"
    )
    """A thought is ended after this many tokens. It cannot lengthen `--reasoning-budget`."""
    logit_bias: Annotated[
        dict[int, float], PlainValidator(biases, json_schema_input_type=dict[str, float])
    ] = Field(default_factory=dict)
    stream: bool = False
    stream_chunk_chars: TokenCount = named("stream_chunk_chars", "stream_chunk_size")
    """The most characters in one chunk."""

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
        self._refuse(("min_tokens", "ignore_eos"), reason)

    def check_infill(self, request: Generate, param: str) -> None:
        if request.constraints or request.bad_words:
            raise InvalidRequest(f"{param}: an infill's middle cannot be constrained", param=param)
        self.refuse_lengths("the middle ends where the suffix fits")

    def _refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name):
                raise InvalidRequest(f"{name}: {reason}", param=name)

    def request_for(
        self,
        prompts: list[PromptSource],
        *,
        tools: Constraints = _NO_TOOLS,
        top_logprobs: int | None = None,
        echo: bool = False,
    ) -> Generate:
        constraints = replace(tools, answer=self.answer_constraint())
        if constraints.binds:
            self.refuse_lengths("a constrained reply ends where its constraint does")
            self._refuse(("allowed_token_ids", "bad_words"), "a constraint could override it")
        if self.allowed_token_ids:
            self._refuse(("bad_words",), "leave their tokens out of allowed_token_ids instead")
        parsing = ParseOptions(
            stops=[stop for stop in self.stop if stop],
            calls=_calls_allowed(tools),
            verbatim=constraints.answer is not None,
            stop_tokens=frozenset(self.stop_token_ids),
            includes_stop=self.include_stop_str_in_output,
        )
        thinking = Thinking(
            budget=budget_of(self.thinking_budget_tokens),
            budget_message=self.reasoning_budget_message,
            format=self.reasoning_format,
            is_hidden=not self.include_reasoning,
        )
        return Generate(
            prompts=Prompts(sources=prompts, choices=self.choices, images=self._images),
            options=self.decoding_options(),
            sizes=self.sizes(),
            max_tokens=_if_positive(self.output_limit),
            format=ReplyFormat(stream=self.stream, echo=echo, top_logprobs=top_logprobs),
            chunk_chars=_if_positive(self.stream_chunk_chars),
            parsing=parsing,
            thinking=thinking,
            constraints=constraints if constraints.binds else None,
            logit_bias=self.logit_bias,
            allowed_tokens=self.allowed_token_ids or (),
            bad_words=self.bad_words,
            cache_salt=self.cache_salt,
            timeout=self.request_timeout or None,
        )


class ReportingBody(GenerationBody):
    """llama-server's fields that ask for reports in a stream."""

    return_progress: bool = False
    """A stream has chunks with `prompt_progress` while the prompt is read."""
    timings_per_token: bool = False
    """Each chunk has `timings`."""

    def request_for(self, prompts: list[PromptSource], **rest: Any) -> Generate:
        request = super().request_for(prompts, **rest)
        wanted = replace(
            request.format,
            progress=self.stream and self.return_progress,
            timings=self.stream and self.timings_per_token,
        )
        return replace(request, format=wanted)


class ChoicesBody(ReportingBody):
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n", "n_cmpl"))
    """Choices for each prompt. Each is admitted on its own, and choice i has the seed plus i."""
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    modalities: Items[Literal["text"]] | None = None
    diffusing: bool = False
    """Each chunk holds the whole text so far, with what is not settled yet. It needs `stream`."""
    prompt_logprobs: TopCount = None
    """Return the log-probabilities of the prompt's tokens, with this many alternatives."""
    n_probs: TopCount = None
    """Return log-probabilities with this many alternatives, unless it is 0."""
    prediction: Prediction | None = None
    """What the reply will mostly be. It can make the reply faster, and never changes it."""
    n_indent: TokenCount = None
    """The reply ends before a line that is indented by fewer spaces or tabs."""
    t_max_predict_ms: Annotated[float, Field(ge=-1e12, le=1e12)] | None = None
    """This long after the first token, the reply ends with the line that it is in."""

    @property
    def choices(self) -> int:
        return self.n

    def format_constraints(self) -> list[Constraint]:
        given = self.response_format
        return given.as_constraints("response_format") if given else []

    def request_for(self, prompts: list[PromptSource], **rest: Any) -> Generate:
        if self.diffusing and not self.stream:
            raise InvalidRequest("diffusing: it needs `stream` to be true", param="diffusing")
        if self.prompt_logprobs is not None and self.stream:
            message = "prompt_logprobs: a stream has no place for them; use `echo` with `logprobs`"
            raise InvalidRequest(message, param="prompt_logprobs")
        if self.n_probs:
            rest["top_logprobs"] = self.n_probs
        request = super().request_for(prompts, **rest)
        wanted = replace(
            request.format, diffusing=self.diffusing, prompt_logprobs=self.prompt_logprobs
        )
        lines = LineLimits(
            least_indent=max(self.n_indent or 0, 0),
            seconds=max(self.t_max_predict_ms or 0, 0) / 1000,
        )
        predicted = self.prediction.content if self.prediction else []
        return replace(
            request,
            format=wanted,
            parsing=replace(request.parsing, lines=lines),
            prediction="".join(part.text for part in predicted),
        )


def with_suffix(request: Generate, suffix: str) -> Generate:
    """Makes a request an infill. At a file's end nothing says where the middle ends, but this."""
    lines = replace(request.parsing.lines, one_block=not suffix.strip())
    return replace(request, suffix=suffix, parsing=replace(request.parsing, lines=lines))


def _calls_allowed(tools: Constraints) -> Literal["none", "one", "many"]:
    if not tools.tools:
        return "none"
    return "many" if tools.many_calls else "one"


def budget_of(tokens: int | None) -> int | None:
    """Clients send a negative thinking budget for none."""
    return tokens if tokens is not None and tokens >= 0 else None


def _if_positive(value: int | None) -> int | None:
    return value if value and value > 0 else None
