"""The pieces that a reply is made of: its text, its thoughts and its tool calls."""

from dataclasses import dataclass

from denoised.chat.calls import ToolCall


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


Piece = Text | Thought | ToolCall


def add_piece(pieces: list[Piece], piece: Piece) -> None:
    """Appends a piece. A text or a thought is joined to a last piece of the same kind."""
    if isinstance(piece, ToolCall):
        pieces.append(piece)
        return
    if not piece.text:
        return
    last = pieces[-1] if pieces else None
    if isinstance(last, type(piece)):
        pieces[-1] = type(piece)(last.text + piece.text)
    else:
        pieces.append(piece)
