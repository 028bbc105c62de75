"""POST /v1/completions and POST /completion: a raw prompt, with no template."""

from denoised.api.fields import GenerationBody, TokenCount, named
from denoised.api.writer import ChoicesWriter, Json
from denoised.chat.parser import Piece, Text
from denoised.serving.request import Request
from denoised.settings import Settings


class CompletionBody(GenerationBody):
    prompt: str
    """Markers in it count as markers."""

    def to_request(self, settings: Settings) -> Request:
        return self.request_for([self.prompt], settings)


class PlainCompletionBody(CompletionBody):
    max_tokens: TokenCount = named("n_predict", "max_tokens")
    """The output limit. Zero or less is the server's default."""


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def message(self, index: int, pieces: list[Piece]) -> Json:
        return {"text": "".join(piece.text for piece in pieces if isinstance(piece, Text))}

    def delta(self, index: int, piece: Piece | None) -> Json:
        return self.message(index, [piece] if piece else [])


class PlainCompletionWriter(CompletionWriter):
    chunk_object = "text_completion.chunk"
