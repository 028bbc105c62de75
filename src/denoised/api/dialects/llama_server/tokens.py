"""The bodies of llama-server's routes that only render and tokenise."""

import sys
from array import array
from typing import Any, ClassVar

from pydantic import StrictInt, model_validator

from denoised.api.dialects.chat import ChatPromptBody
from denoised.api.dialects.dialect import Answer, TokenisingBody
from denoised.api.http.bodies import ImageBody, Items, within
from denoised.api.http.replies import Joined, Mapped
from denoised.api.known_fields import check_fields
from denoised.api.schemas import Json
from denoised.chat.effort import text_chunks
from denoised.serving.model import Model
from denoised.settings import Settings


class TokenizeBody(TokenisingBody):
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

        entries = Mapped(entry if self.with_pieces else int, tokens)
        return Answer({"tokens": entries}, kept_bytes=sys.getsizeof(tokens))


class DetokenizeBody(TokenisingBody):
    param: ClassVar[str] = "tokens"

    tokens: Items[StrictInt]

    def answer(self, model: Model, settings: Settings) -> Answer:
        parts = model.tokenizer.decode_in_parts(model.known(self.tokens, "tokens"))
        return Answer({"content": Joined(parts)})


class ApplyTemplateBody(ChatPromptBody, ImageBody, TokenisingBody):
    param: ClassVar[str] = "messages"

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_ignored(cls, data: dict[str, Any]) -> dict[str, Any]:
        check_fields(data, cls, cls.verdicts, generates=False)
        return data

    def answer(self, model: Model, settings: Settings) -> Answer:
        parts = model.render(self.to_chat())
        if model.vision and self._images:
            parts = [model.vision.with_placeholders("".join(parts))]
        prompt = Joined(map(model.tokenizer.markers.unescape, text_chunks(*parts)))
        return Answer({"prompt": prompt}, kept_bytes=sum(map(sys.getsizeof, parts)))


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
