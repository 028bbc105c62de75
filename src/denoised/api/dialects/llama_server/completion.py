"""POST /completion and /infill. A reply has llama-server's keys beside OpenAI's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from denoised.api.dialects.completions import CompletionBody, CompletionWriter
from denoised.api.dialects.fields import ChoicesBody, TokenCount, biases, with_suffix
from denoised.api.dialects.logprobs import reply_logprobs, spelled
from denoised.api.dialects.writer import text_in
from denoised.api.framing import Frame
from denoised.api.http.bodies import Items, RequestModel, named
from denoised.api.http.replies import Mapped
from denoised.api.images import MEDIA_MARKER
from denoised.api.schemas import Json
from denoised.chat.images import MARK
from denoised.chat.pieces import Text
from denoised.decoding.parameters import refusal
from denoised.errors import InvalidRequest
from denoised.serving.events import Event, Finish, Logprob, Part, Usage
from denoised.serving.request import Generate, PromptSource, Request
from denoised.serving.resolved import ResolvedPrompts
from denoised.steps.sampling import NEVER

_MOST_BIASED_CHARACTERS = 8192


class _Fields(ChoicesBody):
    max_tokens: TokenCount = named("n_predict", "max_tokens")
    """The output limit. Zero or less is the server's default."""
    response_fields: Annotated[Items[str], Field(max_length=64)] = Field(default_factory=list)
    """A whole reply has only these keys. A nested one is named like `timings/prompt_n`."""
    return_tokens: bool = False
    """A whole reply has its token ids in `tokens`, as the chunks of a stream always do."""
    text_bias: SkipJsonSchema[dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _texts_apart(cls, data: dict[str, Any]) -> dict[str, Any]:
        """In llama-server's `logit_bias`, a text stands for each of its tokens."""
        try:
            given = dict(data.get("logit_bias") or {})
        except (TypeError, ValueError):
            return data  # validation says what is wrong with it
        texts = [key for key in given if isinstance(key, str) and not key.lstrip("-").isdecimal()]
        if sum(map(len, texts)) > _MOST_BIASED_CHARACTERS:
            raise refusal("logit_bias", f"its texts may have {_MOST_BIASED_CHARACTERS} characters")
        try:
            values = biases(enumerate(map(given.pop, texts))).values()
        except ValueError as error:
            raise refusal("logit_bias", str(error)) from None
        return data | {"logit_bias": given, "text_bias": dict(zip(texts, values, strict=True))}

    def request_for(self, prompts: list[PromptSource], **rest: Any) -> Generate:
        request = super().request_for(prompts, **rest)
        wanted = replace(request.format, token_ids=self.return_tokens or self.stream)
        return replace(request, format=wanted, text_bias=self.text_bias)


class PlainCompletionBody(_Fields, CompletionBody):
    pass


class _File(RequestModel):
    filename: str = ""
    text: str


class InfillBody(_Fields):
    input_prefix: str
    input_suffix: str
    input_extra: Items[_File] = Field(default_factory=list)
    """Other files, which are put before the prefix. The first are left out if not all fit."""
    prompt: str = ""
    """The start of the middle, which the user has typed."""

    def to_request(self) -> Request:
        files = [f"{file.filename}\n{file.text}\n\n".lstrip("\n") for file in self.input_extra]
        request = self.request_for([self.input_prefix + self.prompt])
        self.check_infill(request, "input_suffix")
        if request.format.scores_prompt:
            raise InvalidRequest("prompt_logprobs: use /v1/completions", param="prompt_logprobs")
        request = replace(request, prompts=replace(request.prompts, is_text=True, files=files))
        if self.max_tokens == 0:  # llama.vim sends this only to fill the prompt cache
            return replace(request, max_tokens=1)
        return with_suffix(request, self.input_suffix)


class LlamaServerWriter(CompletionWriter):
    """Adds llama-server's keys, which describe only the first choice."""

    def __init__(self, body: Any, request: ResolvedPrompts, model: str) -> None:
        super().__init__(body, request, model)
        self._wanted: list[str] = body.response_fields
        self._has_probabilities = bool(body.n_probs)
        self._has_new_line = False
        self._finish = Finish("stop")
        self._of_part: Json = self._token_keys([])

    def whole(self, events: list[Event]) -> Json:
        parts = [event for event in events if isinstance(event, Part) and event.choice == 0]
        self._note_ending(parts)
        reply = super().whole(events) | self._token_keys(parts)
        reply["prompt"] = self._prompt()
        reply["content"] = reply["choices"][0]["text"]
        reply |= self._ending(next(event for event in events if isinstance(event, Usage)))
        if not self._wanted:
            return reply
        flat = dict(reply)
        for name in "timings", "generation_settings":
            flat |= {f"{name}/{key}": value for key, value in reply[name].items()}
        return {key: flat[key] for key in self._wanted if key in flat}

    def frames(self, event: Event) -> Iterator[Frame]:
        if isinstance(event, Usage):
            self.last_chunk |= self._ending(event)
        elif isinstance(event, Part) and event.choice == 0:
            self._note_ending([event])
            self._of_part = self._token_keys([event])
        yield from super().frames(event)
        self._of_part = self._token_keys([])

    def envelope(self, choices: list[Json]) -> Json:
        text = "".join(choice["text"] for choice in choices if choice["index"] == 0)
        return super().envelope(choices) | {"content": text, "stop": False} | self._of_part

    def _note_ending(self, parts: list[Part]) -> None:
        self._has_new_line = self._has_new_line or "\n" in text_in(parts, Text)
        if parts and isinstance(parts[-1].content, Finish):
            self._finish = parts[-1].content

    def _token_keys(self, parts: list[Part]) -> Json:
        keys: Json = {"index": 0, "tokens": [token for part in parts for token in part.tokens]}
        if self._has_probabilities:
            keys["completion_probabilities"] = Mapped(_probabilities, reply_logprobs(parts))
        return keys

    def _prompt(self) -> str | Mapped:
        prompt = self.request.prompts.sources[0]
        if isinstance(prompt, list | tuple):
            return Mapped(lambda part: part, prompt)
        return MARK.sub(MEDIA_MARKER, str(prompt))

    def _ending(self, usage: Usage) -> Json:
        return {
            "stop": True,
            "stop_type": _stop_type(self._finish),
            "stopping_word": self._finish.stop or "",
            "has_new_line": self._has_new_line,
            "truncated": False,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": _generation_settings(self.request),
        }


class PlainCompletionWriter(LlamaServerWriter):
    chunk_object = "text_completion.chunk"  # as llama-diffusion-http has it


def _stop_type(finish: Finish) -> str:
    if finish.stop:
        return "word"
    return "limit" if finish.reason == "length" else "eos"


def _probabilities(scored: Logprob) -> Json:
    def entry(token: int, logprob: float) -> Json:
        piece = scored.piece(token)
        return {"id": token, "token": spelled(piece), "bytes": list(piece), "logprob": logprob}

    own, *top = scored.pairs
    return entry(*own) | {"top_logprobs": [entry(*pair) for pair in top]}


def _generation_settings(request: ResolvedPrompts) -> Json:
    """Returns the settings that were used, under llama-server's names."""
    parameters = request.parameters
    limit = -1 if request.asked.max_tokens is None else request.asked.max_tokens
    settings = {
        **parameters.model_dump(include=parameters.options_in_use),
        "seed": request.seed,
        "n_predict": limit,
        "max_tokens": limit,
        "n_probs": request.format.top_logprobs or 0,
        "stream": request.format.stream,
    }
    if generation := request.generation:
        penalties = generation.penalties
        settings |= {
            "stop": list(generation.parsing.stops),
            "ignore_eos": generation.ignores_end,
            "presence_penalty": penalties.presence,
            "frequency_penalty": penalties.frequency,
            "repeat_penalty": penalties.repetition,
            "logit_bias": [
                {"token": token, "bias": None if bias == NEVER else bias}
                for token, bias in penalties.bias.items()
            ],
        }
    return settings
