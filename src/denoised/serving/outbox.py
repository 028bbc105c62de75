"""Turns the pieces of one choice into events of a bounded size, with their log-probabilities."""

from collections import deque
from collections.abc import Callable

from denoised.chat.calls import ToolCall
from denoised.chat.parser import Piece, Text, add_piece
from denoised.serving.events import Finish, Logprob, Part


class Outbox:
    def __init__(self, index: int, chunk_chars: int, publish: Callable[[Part], None]) -> None:
        self._index = index
        self._chunk_chars = chunk_chars
        self._publish = publish
        self._pieces: list[Piece] = []
        # A token's log-probability waits for its text, or it could give away a stop text.
        self._waiting: deque[Logprob] = deque()
        self._bytes_ahead = 0
        self.answer_chars = 0

    def add(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._waiting.extend([logprob] if logprob else [])
        for piece in pieces:
            add_piece(self._pieces, piece)

    def flush(self) -> None:
        pieces, self._pieces = self._pieces, []
        for piece in pieces:
            if isinstance(piece, ToolCall):
                self._publish(Part(self._index, piece))
                continue
            for start in range(0, len(piece.text), self._chunk_chars):
                chunk = type(piece)(piece.text[start : start + self._chunk_chars])
                self._publish(
                    Part(self._index, chunk, self._due(chunk) if isinstance(chunk, Text) else [])
                )

    def finish(self, reason: str) -> None:
        self.flush()
        self._publish(Part(self._index, Finish(reason)))

    def _due(self, sent: Text) -> list[Logprob]:
        self.answer_chars += len(sent.text)
        self._bytes_ahead += len(sent.text.encode())
        due = []
        while self._waiting and self._bytes_ahead > 0:
            due.append(self._waiting.popleft())
            self._bytes_ahead -= len(due[-1].token)
        self._bytes_ahead = min(self._bytes_ahead, 0)
        return due
