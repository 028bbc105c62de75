"""POST /tokenize, /detokenize and /apply-template, as llama-server has them."""

from typing import Annotated

from pydantic import Field, StrictInt

from denoised.api.dialects.chat import ChatPromptBody
from denoised.api.dialects.dialect import Json
from denoised.api.http.bodies import RequestModel, within
from denoised.serving.model import Model
from denoised.settings import Settings


class TokenizeBody(RequestModel):
    content: str
    add_special: bool = False
    """Start with the model's BOS token, if it takes one."""
    parse_special: bool = True
    """Markers count as markers."""
    with_pieces: bool = False

    def answer(self, model: Model, settings: Settings) -> Json:
        tokenizer = model.tokenizer
        text = self.content if self.parse_special else tokenizer.markers.escape(self.content)
        too_many = settings.max_json_values + 1
        tokens = tokenizer.encode(text, add_bos=self.add_special, at_most=too_many)
        within(settings, "max_json_values", len(tokens), "content")
        if not self.with_pieces:
            return {"tokens": tokens}
        piece = tokenizer.vocabulary.piece
        entries = {token: {"id": token, "piece": _piece(piece(token))} for token in set(tokens)}
        return {"tokens": [entries[token] for token in tokens]}


class DetokenizeBody(RequestModel):
    tokens: Annotated[list[StrictInt], Field(fail_fast=True)]

    def answer(self, model: Model, settings: Settings) -> Json:
        return {"content": model.tokenizer.decode(model.known(self.tokens, "tokens"))}


class ApplyTemplateBody(ChatPromptBody):
    def answer(self, model: Model, settings: Settings) -> Json:
        return {"prompt": model.tokenizer.markers.unescape(model.render(self.to_chat()))}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
