"""The live canvas of one choice. A snapshot is drawn only when its reader is ready for one."""

import copy
from collections.abc import Callable

from denoised.chat.calls import ToolCall
from denoised.chat.parser import ReplyParser
from denoised.chat.pieces import Piece, Text
from denoised.decoding.reply import Preview
from denoised.serving.events import PreviewUpdate, Snapshot, Span


class LiveCanvas:
    def __init__(
        self,
        choice: int,
        parser: ReplyParser,
        end_tokens: frozenset[int],
        publish: Callable[[PreviewUpdate], None],
    ) -> None:
        self._choice = choice
        self._parser = parser
        self._end_tokens = end_tokens
        self._publish = publish
        self._final = Snapshot(answer=[], thought=[], step=0, progress=0.0)
        self._preview: Preview | None = None
        self._is_announced = False

    def add(self, pieces: list[Piece]) -> None:
        self.drop_preview()
        _paint(self._final, pieces, settled=True, confidence=1.0)

    def update(self, preview: Preview, step: int, progress: float) -> None:
        self._preview = preview
        self._final.step = step
        self._final.progress = progress
        if not self._is_announced:
            self._is_announced = True
            self._publish(PreviewUpdate(self._choice, self._draw))

    def drop_preview(self) -> None:
        """Forgets the preview, which no longer continues the final text."""
        self._preview = None

    def _draw(self) -> Snapshot | None:
        self._is_announced = False
        preview = self._preview
        if not preview:
            return None
        snapshot = copy.deepcopy(self._final)
        parser = self._parser.fork()
        guesses = zip(preview.tokens, preview.settled, preview.confidence, strict=True)
        for token, settled, confidence in guesses:
            if token in self._end_tokens:
                break
            shown = 1.0 if settled else round(confidence, 2)
            _paint(snapshot, parser.feed([token]), settled=settled, confidence=shown)
        return snapshot


def _paint(snapshot: Snapshot, pieces: list[Piece], *, settled: bool, confidence: float) -> None:
    for piece in pieces:
        if isinstance(piece, ToolCall) or not piece.text:
            continue
        spans = snapshot.answer if isinstance(piece, Text) else snapshot.thought
        if settled and spans and spans[-1].settled:
            spans[-1].text += piece.text
        else:
            spans.append(Span(piece.text, settled, confidence))
