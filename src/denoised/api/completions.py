"""POST /v1/completions and POST /completion: a raw prompt, with no template."""

from pydantic import AliasChoices, Field

from denoised.api.fields import GenerationBody, TokenCount
from denoised.api.writer import ChoicesWriter, Json
from denoised.chat.parser import Piece, Text
from denoised.serving.request import Request


class CompletionBody(GenerationBody):
    prompt: str
    """Markers in it count as markers."""

    def to_request(self) -> Request:
        return self.request_for(self.prompt)


class PlainCompletionBody(CompletionBody):
    max_tokens: TokenCount = Field(None, validation_alias=AliasChoices("n_predict", "max_tokens"))
    """The output limit. Zero or less is the server's default."""


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def message(self, index: int, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces if isinstance(piece, Text))}

    def delta(self, index: int, piece: Piece | None) -> Json:
        return self.message(index, [piece] if piece else [])


class PlainCompletionWriter(CompletionWriter):
    chunk_object = "text_completion.chunk"
