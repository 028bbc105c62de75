"""POST /tokenize, /detokenize and /apply-template, as llama-server has them."""

import sys
from array import array
from typing import ClassVar

from pydantic import StrictInt

from denoised.api.dialects.chat import ChatPromptBody
from denoised.api.dialects.dialect import Json
from denoised.api.http.bodies import Items, RequestModel, within
from denoised.api.http.replies import Joined, Mapped
from denoised.chat.effort import windows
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

    def answer(self, model: Model, settings: Settings) -> Answer:
        parts = model.render(self.to_chat())
        prompt = Joined(map(model.tokenizer.markers.unescape, windows(*parts)))
        return {"prompt": prompt}, sum(map(sys.getsizeof, parts))


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
