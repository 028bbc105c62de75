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
    """Text joins the last piece, if that is of its kind."""
    if isinstance(piece, ToolCall):
        pieces.append(piece)
    elif pieces and isinstance(last := pieces[-1], type(piece)):
        pieces[-1] = type(piece)(last.text + piece.text)
    elif piece.text:
        pieces.append(piece)
