"""The live canvas of one choice. A snapshot is drawn only when its reader is ready for one."""

import copy
from collections.abc import Callable

from denoised.chat.calls import ToolCall
from denoised.chat.parser import ReplyParser
from denoised.chat.pieces import Piece, Text
from denoised.decoding.reply import Draft
from denoised.serving.events import PreviewUpdate, Snapshot, Span


class Preview:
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
        self._draft: Draft | None = None
        self._announced = False

    def add(self, pieces: list[Piece]) -> None:
        self.drop_draft()
        _paint(self._final, pieces, True, 1.0)

    def update(self, draft: Draft, step: int, progress: float) -> None:
        self._draft, self._final.step, self._final.progress = draft, step, progress
        if not self._announced:
            self._announced = True
            self._publish(PreviewUpdate(self._choice, self._draw))

    def drop_draft(self) -> None:
        """Forgets the draft, which no longer continues the final text."""
        self._draft = None

    def _draw(self) -> Snapshot | None:
        self._announced, draft = False, self._draft
        if not draft:
            return None
        snapshot, parser = copy.deepcopy(self._final), self._parser.fork()
        slots = zip(draft.tokens, draft.settled, draft.confidence, strict=True)
        for token, settled, confidence in slots:
            if token in self._end_tokens:
                break
            shown = 1.0 if settled else round(confidence, 2)
            _paint(snapshot, parser.feed([token]), settled, shown)
        return snapshot


def _paint(snapshot: Snapshot, pieces: list[Piece], settled: bool, confidence: float) -> None:
    for piece in pieces:
        if isinstance(piece, ToolCall) or not piece.text:
            continue
        spans = snapshot.answer if isinstance(piece, Text) else snapshot.thought
        if settled and spans and spans[-1].settled:
            spans[-1].text += piece.text
        else:
            spans.append(Span(piece.text, settled, confidence))
