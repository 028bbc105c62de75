"""Routes that count or list a prompt's tokens. A router looks those up in the cache's events."""

import sys
from array import array
from typing import ClassVar

from denoised.api.dialects.chat import ChatBody
from denoised.api.dialects.completions import CompletionBody
from denoised.api.dialects.counting import COUNT, CountingBody
from denoised.api.dialects.dialect import Answer, Dialect, TokenisingRoute
from denoised.api.http.replies import Mapped
from denoised.api.schemas import object_schema
from denoised.serving.model import Model
from denoised.settings import Settings

_RENDERED = object_schema(token_ids="array")


class CountChatBody(ChatBody, CountingBody):
    param: ClassVar[str] = "messages"


class RenderChatBody(CountChatBody):
    def answer(self, model: Model, settings: Settings) -> Answer:
        (prompt,) = self.prompts(model, settings)
        tokens = array("i", prompt.tokens.tobytes())
        return Answer({"token_ids": Mapped(int, tokens)}, kept_bytes=sys.getsizeof(tokens))


class RenderCompletionBody(CompletionBody, CountingBody):
    param: ClassVar[str] = "prompt"

    def answer(self, model: Model, settings: Settings) -> Answer:
        prompts = [array("i", prompt.tokens.tobytes()) for prompt in self.prompts(model, settings)]
        rendered = [{"token_ids": Mapped(int, tokens)} for tokens in prompts]
        return Answer(rendered, kept_bytes=sum(map(sys.getsizeof, prompts)))


RENDERING = Dialect(
    routes=[
        TokenisingRoute(
            paths=["/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"],
            summary="The length of a chat's prompt",
            reply=COUNT,
            body=CountChatBody,
        ),
        TokenisingRoute(
            paths=["/v1/chat/completions/render"],
            summary="The tokens of a chat's prompt",
            reply=_RENDERED,
            body=RenderChatBody,
        ),
        TokenisingRoute(
            paths=["/v1/completions/render"],
            summary="The tokens of each prompt of a completion",
            reply={"type": "array", "items": _RENDERED},
            body=RenderCompletionBody,
        ),
    ]
)
