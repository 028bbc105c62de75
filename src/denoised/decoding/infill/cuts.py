"""Scores all the places where a middle could end, from the probabilities that it was written with.

A cut's *fit* is the log-probability that the suffix's first tokens come next. The steps that wrote
the middle also gave each position's likeliest tokens, so every fit can be estimated without a step.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from denoised.decoding.decoder import Spelling
from denoised.decoding.reply import Reply, TokenLogprobs
from denoised.decoding.task import GenerateTask

ALTERNATIVES = 20  # that are read at each position

_USUAL_LOGPROB = -2.0  # of a token of the suffix that no step has seen
_BELOW_ALTERNATIVES = 1.0  # how much less likely a token is than the last of them, in nats
_SPELLED_SUFFIX = 16


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The middle is `length` of the written tokens, and the bytes `head` of the next one."""

    length: int
    head: bytes
    is_empty: bool  # it is at the cursor
    logprob: float  # of those whole tokens
    fit: float
    is_open: bool  # all that is written after it agrees with the suffix, so its fit may change


class Cuts:
    def __init__(
        self, task: GenerateTask[Any], spelling: Spelling, written: Reply, scored: int
    ) -> None:
        """`scored` is the number of the suffix's tokens that a fit covers."""
        self._spelling = spelling
        self._written = written
        self._suffix = task.suffix
        self._suffix_text = b"".join(map(spelling.piece, task.suffix[:_SPELLED_SUFFIX].tolist()))
        self._scored = min(scored, len(task.suffix))
        self._cursor = len(task.healing.text) if task.healing else 0
        self._starts = [0]  # of each token in the written text, in bytes
        self._logprobs = [0.0]  # of the tokens before each
        self._by_length: list[list[Cut]] = []

    def update(self) -> list[Cut]:
        """Returns the cuts of what is written by now, from the shortest to the longest."""
        tokens = self._written.tokens
        # Only the last few estimates can have lacked tokens that are there now.
        del self._by_length[max(len(self._starts) - 1 - self._scored, 0) :]
        for position in range(len(self._starts) - 1, len(tokens)):
            self._starts.append(self._starts[-1] + len(self._spelling.piece(tokens[position])))
            self._logprobs.append(self._logprobs[-1] + self._written.logprobs[position].logprob)
        for length in range(len(self._by_length), len(tokens) + 1):
            self._by_length.append([self._cut(length, head) for head in self._heads(length)])
        return [cut for cuts in self._by_length for cut in cuts]

    def has_line_break(self) -> bool:
        return b"\n" in b"".join(map(self._spelling.piece, self._written.tokens))[self._cursor :]

    def middle(self, cut: Cut) -> list[int]:
        if cut.is_empty:
            return []
        return self._written.tokens[: cut.length] + self._spelling.tokens_of(cut.head)

    def following(self, cut: Cut) -> list[int]:
        """Returns the tokens that come after the cut's whole tokens."""
        first = int(self._suffix[0])
        rest: list[int] = self._suffix[1:_SPELLED_SUFFIX].tolist()
        if not cut.head:
            return [first, *rest]
        joined = self._spelling.tokens_of(cut.head + self._spelling.piece(first))
        return (joined + rest)[: len(rest) + 2]  # the context has room for no more

    def _heads(self, length: int) -> Iterator[bytes]:
        """A token is cut at the cursor, and where its end is the suffix's start, as in `):\\n`."""
        cursor = self._cursor - self._starts[length]
        if cursor <= 0:
            yield b""
        if length == len(self._written.tokens):
            return
        piece = self._spelling.piece(self._written.tokens[length])
        for offset in range(max(cursor, 1), len(piece)):
            may_end = offset == cursor or _agree(piece[offset:], self._suffix_text)
            if may_end and self._spelling.tokens_of(piece[:offset]):
                yield piece[:offset]

    def _cut(self, length: int, head: bytes) -> Cut:
        fit, is_open = self._estimate(length, head + self._suffix_text)
        return Cut(
            length=length,
            head=head,
            is_empty=self._starts[length] + len(head) == self._cursor,
            logprob=self._logprobs[length],
            fit=fit,
            is_open=is_open,
        )

    def _estimate(self, start: int, text: bytes) -> tuple[float, bool]:
        """Follows the written tokens for as long as they spell this text."""
        fit = 0.0
        unseen = self._scored
        for position, token in enumerate(self._written.tokens[start:][:unseen], start):
            unseen -= 1
            found = self._written.logprobs[position]
            piece = self._spelling.piece(token)
            if not _agree(piece, text):
                return fit + self._logprob_of_start(text, found) + _USUAL_LOGPROB * unseen, False
            fit += found.logprob
            text = text[len(piece) :]
            if not text:
                return fit, False
        return fit + _USUAL_LOGPROB * unseen, unseen > 0

    def _logprob_of_start(self, text: bytes, found: TokenLogprobs) -> float:
        piece = self._spelling.piece
        chance = sum(math.exp(value) for token, value in found.top if _agree(piece(token), text))
        return math.log(chance) if chance else found.top[-1][1] - _BELOW_ALTERNATIVES


def _agree(piece: bytes, text: bytes) -> bool:
    return bool(piece) and (text.startswith(piece) or piece.startswith(text))
