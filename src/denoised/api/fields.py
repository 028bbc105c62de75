"""The fields that every generating route takes."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, ValidationInfo, field_validator

from denoised.api.bodies import Wire
from denoised.serving.request import Prompt, Request
from denoised.settings.decoding import MOST_TOKENS, DecodingOptions

TokenCount = Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)]


def one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Wire):
    include_usage: bool = False


class GenerationBody(Wire, DecodingOptions):
    model: str | None = None
    """Any name is accepted: the server has one model."""
    max_completion_tokens: TokenCount = None
    """The output limit. It is lowered to what fits the context."""
    max_tokens: TokenCount = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    """The same. Zero or less is the server's default."""
    stop: Annotated[list[str], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """The answer ends before the first of these texts."""
    stream: bool = False
    stream_options: StreamOptions | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _numbers_are_not_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and kind in (int, float, int | None, float | None):
            raise ValueError("Input should be a number")
        return value

    def request_for(self, prompt: Prompt) -> Request:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return Request(
            prompt=prompt,
            options=self,
            max_tokens=limit if limit and limit > 0 else None,
            stops=tuple(stop for stop in self.stop if stop),
            stream=self.stream,
        )
