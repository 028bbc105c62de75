"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from denoised.api.bodies import Wire
from denoised.api.fields import GenerationBody
from denoised.api.writer import ChoicesWriter, Frame, Json
from denoised.chat.parser import Piece, Text
from denoised.serving.request import Chat, Request
from denoised.settings import Settings


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("this model reads text only, so every part needs a text")
    return "".join(part["text"] for part in content)


class Message(Wire):
    role: Literal["system", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_as_text)]


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(min_length=1)]

    def to_request(self, settings: Settings) -> Request:
        return self.request_for(
            [Chat([message.model_dump() for message in self.messages])], settings
        )


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Frame]:
        delta = {"role": "assistant", "content": ""}
        yield self.chunk([{"index": 0, "delta": delta, "finish_reason": None}])

    def message(self, index: int, pieces: list[Piece]) -> Json:
        return {
            "message": {
                "role": "assistant",
                "content": "".join(p.text for p in pieces if isinstance(p, Text)),
            }
        }

    def delta(self, index: int, piece: Piece | None) -> Json:
        return {"delta": {"content": piece.text} if isinstance(piece, Text) else {}}
