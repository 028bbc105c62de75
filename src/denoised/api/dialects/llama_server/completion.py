"""POST /completion and /infill. A reply has llama-server's keys beside OpenAI's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from denoised.api.dialects.completions import CompletionBody, CompletionWriter
from denoised.api.dialects.fields import ChoicesBody, TokenCount, with_suffix
from denoised.api.framing import Frame
from denoised.api.http.bodies import Items, RequestModel, named
from denoised.api.schemas import Json
from denoised.errors import InvalidRequest
from denoised.serving.events import Event, Finish, Part, Usage
from denoised.serving.request import Request
from denoised.serving.resolved import ResolvedPrompts


class _Fields(RequestModel):
    max_tokens: TokenCount = named("n_predict", "max_tokens")
    """The output limit. Zero or less is the server's default."""
    response_fields: Annotated[Items[str], Field(max_length=64)] = Field(default_factory=list)
    """A whole reply has only these keys. A nested one is named like `timings/prompt_n`."""


class PlainCompletionBody(_Fields, CompletionBody):
    pass


class _File(RequestModel):
    filename: str = ""
    text: str


class InfillBody(_Fields, ChoicesBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[_File] = Field(default_factory=list)
    """Other files, which are put before the prefix. The first are left out if not all fit."""
    prompt: str = ""
    """The start of the middle, which the user has typed."""

    def to_request(self) -> Request:
        files = [f"{file.filename}\n{file.text}\n\n".lstrip("\n") for file in self.input_extra]
        request = self.request_for([self.input_prefix + self.prompt])
        if request.constraints or request.bad_words:
            raise InvalidRequest(
                "input_suffix: the middle cannot be constrained", param="input_suffix"
            )
        if request.format.scores_prompt:
            raise InvalidRequest("prompt_logprobs: use /v1/completions", param="prompt_logprobs")
        self.refuse_lengths("the middle ends where the suffix fits")
        request = replace(request, prompts=replace(request.prompts, is_text=True, files=files))
        if self.max_tokens == 0:  # llama.vim sends this only to fill the prompt cache
            return replace(request, max_tokens=1)
        return with_suffix(request, self.input_suffix)


class LlamaServerWriter(CompletionWriter):
    """Adds llama-server's keys, which describe only the first choice."""

    def __init__(self, body: Any, request: ResolvedPrompts, model: str) -> None:
        super().__init__(body, request, model)
        self._wanted: list[str] = body.response_fields
        self._finish = Finish("stop")

    def whole(self, events: list[Event]) -> Json:
        reply = super().whole(events)
        reply["content"] = reply["choices"][0]["text"]
        for event in events:
            reply |= self._ending(event)
        if not self._wanted:
            return reply
        flat = reply | {f"timings/{key}": value for key, value in reply["timings"].items()}
        return {key: flat[key] for key in self._wanted if key in flat}

    def frames(self, event: Event) -> Iterator[Frame]:
        self.last_chunk |= self._ending(event)
        return super().frames(event)

    def envelope(self, choices: list[Json]) -> Json:
        text = "".join(choice["text"] for choice in choices if choice["index"] == 0)
        return super().envelope(choices) | {"content": text, "stop": False}

    def _ending(self, event: Event) -> Json:
        """Returns the keys of a finished reply, if this is its last event."""
        if isinstance(event, Part) and isinstance(event.content, Finish) and event.choice == 0:
            self._finish = event.content
        if not isinstance(event, Usage):
            return {}
        prefilled = event.prompt_tokens - event.cached_tokens
        return {
            "stop": True,
            "stop_type": _stop_type(self._finish),
            "stopping_word": self._finish.stop or "",
            "truncated": False,
            "tokens_predicted": event.completion_tokens,
            "tokens_evaluated": event.prompt_tokens,
            "tokens_cached": event.cached_tokens,
            "timings": {
                "cache_n": event.cached_tokens,
                **_timing("prompt", prefilled, event.prefill_seconds),
                **_timing("predicted", event.completion_tokens, event.denoising_seconds),
            },
        }


class PlainCompletionWriter(LlamaServerWriter):
    chunk_object = "text_completion.chunk"  # as llama-diffusion-http has it


def _stop_type(finish: Finish) -> str:
    if finish.stop:
        return "word"
    return "limit" if finish.reason == "length" else "eos"


def _timing(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(tokens, 1),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
