"""The fields that every generating route takes."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, field_validator

from denoised.api.bodies import Wire
from denoised.errors import InvalidRequest
from denoised.serving.request import Allocation, Prompt, Request
from denoised.settings import Settings
from denoised.settings.decoding import MOST_TOKENS, DecodingOptions

TokenCount = Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)]


def one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def named(*names: str) -> Any:
    """A field with several names. The first that has a value wins."""
    return Field(None, validation_alias=AliasChoices(*names))


class StreamOptions(Wire):
    include_usage: bool = False


class GenerationBody(Wire, DecodingOptions):
    model: str | None = None
    """Any name is accepted: the server has one model."""
    max_completion_tokens: TokenCount = None
    """The output limit. It is lowered to what fits the context."""
    max_tokens: TokenCount = named("max_tokens", "n_predict")
    """The same. Zero or less is the server's default."""
    stop: Annotated[list[str], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """The answer ends before the first of these texts."""
    stream: bool = False
    stream_options: StreamOptions | None = None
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

    @field_validator("*", mode="before")
    @classmethod
    def _numbers_are_not_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError("Input should be a number")
        return value

    def request_for(self, prompts: list[Prompt], settings: Settings) -> Request:
        if self.stream and not settings.streaming:
            raise InvalidRequest("stream: this server has streaming turned off", param="stream")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return Request(
            prompts=prompts,
            options=self,
            allocation=self._allocation(settings),
            max_tokens=_positive(limit, settings.max_tokens) or None,
            stops=tuple(stop for stop in self.stop if stop),
            stream=self.stream,
            chunk_chars=_positive(self.stream_chunk_chars, settings.stream_chunk_chars),
        )

    def _allocation(self, settings: Settings) -> Allocation:
        context, headroom = _positive(self.n_ctx, self.processing_tokens), self.ctx_headroom_tokens
        return Allocation(
            context=context,
            n_ctx=_positive(self.n_ctx, 0 if context else settings.n_ctx),
            processing_tokens=_positive(self.processing_tokens, settings.processing_tokens),
            n_batch=_positive(self.n_batch, settings.n_batch),
            n_ubatch=_positive(self.n_ubatch, settings.n_ubatch),
            headroom=max(settings.ctx_headroom_tokens if headroom is None else headroom, 0),
        )


def _positive(*values: int | None) -> int:
    return next((value for value in values if value and value > 0), 0)
