"""Sends the pieces of one choice's reply as events, each with the logprobs of its tokens."""

from collections import deque
from collections.abc import Callable

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Piece, Text, add_piece
from denoised.serving.events import Finish, Logprob, Part, Scored


class Outbox:
    def __init__(self, choice: int, chunk_chars: int, publish: Callable[[Part], None]) -> None:
        self._choice = choice
        self._chunk_chars = chunk_chars
        self._publish = publish
        self._pieces: list[Piece] = []
        # A token's log-probability waits for its text, or it could give away a stop text.
        self._waiting: deque[Logprob] = deque()
        self._bytes_ahead = 0  # of the text that was sent, over that of the logprobs
        self._tokens: list[int] = []  # that go with the next part
        self.answer_chars = 0

    def add(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        if logprob:
            self._waiting.append(logprob)
        for piece in pieces:
            add_piece(self._pieces, piece)

    def add_token(self, token: int) -> None:
        self._tokens.append(token)

    def flush(self) -> None:
        pieces = self._pieces
        self._pieces = []
        for piece in pieces:
            if isinstance(piece, ToolCall):
                self._publish(Part(self._choice, piece))
                continue
            # Without logprobs to share out, the reader cuts it: an echo can make many chunks.
            size = self._chunk_chars if self._waiting else len(piece.text)
            for start in range(0, len(piece.text), size):
                chunk = type(piece)(piece.text[start : start + size])
                logprobs = self._due(chunk) if isinstance(chunk, Text) else ()
                self._publish(Part(self._choice, chunk, logprobs, self._take_tokens()))

    def send_scores(self, logprobs: list[Logprob], *, of_prompt: bool) -> None:
        self.flush()
        self._publish(Part(self._choice, Scored(of_prompt), tuple(logprobs)))

    def finish(self, finish: Finish) -> None:
        self.flush()
        self._publish(Part(self._choice, finish, tokens=self._take_tokens()))

    def _take_tokens(self) -> tuple[int, ...]:
        tokens = tuple(self._tokens)
        self._tokens = []
        return tokens

    def _due(self, sent: Text) -> tuple[Logprob, ...]:
        """Returns the logprobs of the tokens that start in this text."""
        self.answer_chars += len(sent.text)
        self._bytes_ahead += len(sent.text.encode())
        due = []
        while self._waiting and self._bytes_ahead > 0:
            due.append(self._waiting.popleft())
            self._bytes_ahead -= len(due[-1].token)
        self._bytes_ahead = min(self._bytes_ahead, 0)
        return tuple(due)
