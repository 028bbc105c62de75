"""POST /v1/completions and /v1/fim/completions: a raw prompt, with no template."""

from array import array
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any

from pydantic import PlainValidator

from denoised.api.dialects.choices import ChoicesWriter
from denoised.api.dialects.content import NEEDS_PROJECTOR
from denoised.api.dialects.fields import ChoicesBody, TopCount, with_suffix
from denoised.api.dialects.logprobs import prompt_logprobs, reply_logprobs, spelled
from denoised.api.dialects.writer import text_in
from denoised.api.http.bodies import has_tokens
from denoised.api.http.replies import Mapped
from denoised.api.images import ImageCollector
from denoised.api.schemas import Json
from denoised.chat.pieces import Text
from denoised.errors import InvalidRequest
from denoised.serving.events import Logprob, Part
from denoised.serving.request import PromptSource, Request
from denoised.serving.resolved import ResolvedPrompts


def _as_prompts(value: Any) -> list[PromptSource]:
    is_many = isinstance(value, list) and value and not has_tokens(value)
    return list(map(_as_prompt, value if is_many else [value]))


def _as_prompt(value: Any) -> PromptSource:
    match value:
        case {"multimodal_data": images} if images:
            raise ValueError(NEEDS_PROJECTOR)
        case str(text) | {"prompt_string": str(text)}:
            return text
        case list() if has_tokens(value):
            kinds = set(map(type, value))
            if kinds <= {int, str}:
                return tuple(value) if str in kinds else value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


_PROMPT_FORMS = str | list[int | str] | list[str | list[int | str]]


class CompletionBody(ChoicesBody):
    prompt: Annotated[list[Any], PlainValidator(_as_prompts, json_schema_input_type=_PROMPT_FORMS)]
    """Markers in it count as markers."""
    suffix: str = ""
    """The text after the reply, which then is what is missing between the two."""
    echo: bool = False
    """The reply starts with the prompt, which `logprobs` then covers too. With `max_tokens` 0, the
    prompt is the whole reply."""
    logprobs: TopCount = None
    """Return log-probabilities, with this many alternatives."""
    best_of: int | None = None
    """Only the value of `n` is accepted."""
    add_special_tokens: bool = True
    """Start a text with the model's BOS token, if it takes one."""
    skip_special_tokens: bool = True
    """False leaves the thinking and the special tokens in the reply's text."""

    @classmethod
    def take_images(cls, data: dict[str, Any], collector: ImageCollector) -> None:
        prompt = data.get("prompt")
        if isinstance(prompt, dict):
            data["prompt"] = collector.take_from_prompt(prompt, "prompt")
        elif isinstance(prompt, list):
            for index, one in enumerate(prompt):
                if isinstance(one, dict):
                    prompt[index] = collector.take_from_prompt(one, f"prompt[{index}]")

    @property
    def is_infill(self) -> bool:
        return bool(self.suffix)

    def to_request(self) -> Request:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of: this server cannot rank choices", param="best_of")
        prompts: list[PromptSource] = self.prompt
        request = self.request_for(prompts, top_logprobs=self.logprobs, echo=self.echo)
        if self.suffix:
            self.check_infill(request, "suffix")
        for name in ("suffix", "diffusing"):
            if request.format.scores_prompt and getattr(self, name):
                raise InvalidRequest(f"{name}: not with logprobs of the prompt", param=name)
        request = replace(
            request,
            prompts=replace(request.prompts, adds_bos=self.add_special_tokens),
            raw=not self.skip_special_tokens,
        )
        if self.is_infill:
            request = with_suffix(request, self.suffix)
        return request.without_reply() if self.echo and self.output_limit == 0 else request


class FimBody(CompletionBody):
    @property
    def is_infill(self) -> bool:
        return True


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: Any, request: ResolvedPrompts, model: str) -> None:
        super().__init__(body, request, model)
        self._offsets: Counter[int] = Counter()  # the characters so far, by choice

    def message(self, parts: list[Part]) -> Json:
        choice: Json = {"text": text_in(parts, Text)}
        if self.request.format.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(parts, self.request.format.prompt_logprobs)
        if self.request.format.top_logprobs is not None:
            choice["logprobs"] = self._logprobs(parts)
        return choice

    def delta(self, part: Part | None) -> Json:
        return self.message([part] if part else [])

    def replacement(self, answer: str, thought: str, parts: list[Part]) -> Json:
        return self.message(parts) | {"text": answer}

    def _logprobs(self, parts: list[Part]) -> Json:
        logprobs: list[Logprob] = []
        offsets = array("q")
        for part in parts:
            shown = part.logprobs if self.request.format.echo else reply_logprobs([part])
            for scored in shown:
                logprobs.append(scored)
                offsets.append(self._offsets[part.choice])
                if scored.is_text:
                    self._offsets[part.choice] += _characters_begun(scored.token)
        return {
            "tokens": Mapped(lambda scored: spelled(scored.token), logprobs),
            "token_logprobs": Mapped(_logprob_or_null, logprobs),
            "top_logprobs": Mapped(self._top, logprobs),
            "text_offset": Mapped(int, offsets),
        }

    def _top(self, scored: Logprob) -> dict[str, float] | None:
        if not scored.is_scored:
            return None
        top = scored.top[: self.request.format.top_logprobs]
        if self.request.format.echo:
            top.append((scored.token, scored.logprob))  # as vLLM has it
        # Two tokens can have one spelling. Reversed, the likelier one keeps it.
        return {spelled(token): logprob for token, logprob in reversed(top)}


def _logprob_or_null(scored: Logprob) -> float | None:
    return scored.logprob if scored.is_scored else None


def _characters_begun(token: bytes) -> int:
    """Counts the bytes that start a character. In UTF-8, the others are 10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in token)


class FimWriter(CompletionWriter):
    """Clients of Mistral's route read the text where a chat has it."""

    def message(self, parts: list[Part]) -> Json:
        choice = super().message(parts)
        return choice | {"message": {"role": "assistant", "content": choice["text"]}}

    def delta(self, part: Part | None) -> Json:
        choice = super().message([part] if part else [])
        return choice | {"delta": {"content": choice["text"]}}

    def replacement(self, answer: str, thought: str, parts: list[Part]) -> Json:
        return super().message(parts) | {"text": answer, "delta": {"content": answer}}
