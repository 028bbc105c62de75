"""The routes that only render and tokenise: llama-server's, and those that count a prompt."""

import sys
from array import array
from typing import Any, ClassVar

from pydantic import StrictInt, model_validator

from denoised.api.dialects.anthropic.body import MessagesBody
from denoised.api.dialects.chat import ChatPromptBody
from denoised.api.dialects.dialect import Json
from denoised.api.dialects.fields import GenerationBody
from denoised.api.dialects.responses.body import ResponsesBody
from denoised.api.http.bodies import Items, RequestModel, within
from denoised.api.http.replies import Joined, Mapped
from denoised.api.known_fields import check_fields
from denoised.chat.effort import text_chunks
from denoised.serving.model import Model
from denoised.settings import Settings

Answer = tuple[Json, int]  # and the bytes that it keeps until it is sent


class TokenizeBody(RequestModel):
    param: ClassVar[str] = "content"

    content: str
    add_special: bool = False
    """Start with the model's BOS token, if it takes one."""
    parse_special: bool = True
    """Markers count as markers."""
    with_pieces: bool = False

    def answer(self, model: Model, settings: Settings) -> Answer:
        tokenizer = model.tokenizer
        text = self.content if self.parse_special else tokenizer.markers.escape(self.content)
        too_many = settings.max_json_values + 1
        tokens = array("i", tokenizer.encode(text, add_bos=self.add_special, at_most=too_many))
        within(settings, "max_json_values", len(tokens), "content")

        def entry(token: int) -> Json:
            return {"id": token, "piece": _piece(tokenizer.piece(token))}

        return {"tokens": Mapped(entry if self.with_pieces else int, tokens)}, sys.getsizeof(tokens)


class DetokenizeBody(RequestModel):
    param: ClassVar[str] = "tokens"

    tokens: Items[StrictInt]

    def answer(self, model: Model, settings: Settings) -> Answer:
        parts = model.tokenizer.decode_in_parts(model.known(self.tokens, "tokens"))
        return {"content": Joined(parts)}, 0


class ApplyTemplateBody(ChatPromptBody):
    param: ClassVar[str] = "messages"

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_ignored(cls, data: dict[str, Any]) -> dict[str, Any]:
        check_fields(data, cls, generates=False)
        return data

    def answer(self, model: Model, settings: Settings) -> Answer:
        parts = model.render(self.to_chat())
        prompt = Joined(map(model.tokenizer.markers.unescape, text_chunks(*parts)))
        return {"prompt": prompt}, sum(map(sys.getsizeof, parts))


class _Counted(GenerationBody):
    param: ClassVar[str] = "messages"

    def answer(self, model: Model, settings: Settings) -> Answer:
        count = len(model.encode(self.to_request().prompts[0], settings.max_json_values + 1))
        within(settings, "max_json_values", count, self.param)
        return {"input_tokens": count}, 0


class CountMessagesBody(MessagesBody, _Counted):
    pass


class CountResponsesBody(ResponsesBody, _Counted):
    param: ClassVar[str] = "input"

    def answer(self, model: Model, settings: Settings) -> Answer:
        reply, kept = super().answer(model, settings)
        return {"object": "response.input_tokens"} | reply, kept


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
