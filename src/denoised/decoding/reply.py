"""The tokens of a reply that can no longer change, and the scores that come with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from denoised.steps.sampling import SampleResult

FinishReason = Literal["stop", "length"]

MOST_RETRIES = 3  # of an empty reply
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for no probability at all


@dataclass(frozen=True)
class TokenLogprobs:
    """The log-probabilities at one position, from the step that settled it."""

    logprob: float
    top: list[tuple[int, float]]
    rank: int = 0  # of a prompt's token, from 1

    @classmethod
    def of(cls, result: SampleResult, row: int, confidence: float, count: int) -> "TokenLogprobs":
        """`confidence` is the token's own probability, and `count` the number of alternatives."""
        with np.errstate(divide="ignore"):
            logs = np.log([confidence, *result.candidate_confidence[row, :count]])
        own, *others = np.clip(logs, _LEAST_LOGPROB, 0).tolist()
        candidates = result.candidates[row, :count].tolist()
        return cls(own, list(zip(candidates, others, strict=True)))


@dataclass(frozen=True)
class OptionScores:
    """The answer to one question of a decision."""

    probabilities: list[float]  # of its options; they sum to 1
    label_mass: float  # the share of the whole vocabulary's probability that the options had
    best_is_label: bool


ScoredToken = tuple[int, TokenLogprobs | None]


@dataclass(frozen=True, kw_only=True)
class Preview:
    """The present guesses for the positions after the final tokens."""

    tokens: list[int]
    confidence: list[float]
    settled: list[bool]

    @classmethod
    def unsettled(cls, tokens: list[int], confidence: list[float]) -> "Preview":
        return cls(tokens=tokens, confidence=confidence, settled=[False] * len(tokens))


NO_PREVIEW = Preview.unsettled([], [])


class Reply:
    def __init__(
        self,
        *,
        max_tokens: int,
        min_tokens: int = 0,
        end_tokens: frozenset[int] = frozenset(),
        top_logprobs: int | None = None,
    ) -> None:
        self._max_tokens = max_tokens
        self._min_tokens = min_tokens
        self._end_tokens = end_tokens
        self._top_logprobs = top_logprobs
        self._taken = 0
        self.tokens: list[int] = []  # never the token that ends it, and never more than the limit
        self.logprobs: dict[int, TokenLogprobs] = {}  # by position, where the task asks for them
        self.finish: FinishReason | None = None
        self.end: ScoredToken | None = None  # the token that ended it
        self.scores: list[TokenLogprobs | OptionScores] = []  # of a prompt, or of a decision
        self.blocks = 0
        self.retries = 0  # of an empty first canvas
        self.accepted_prediction = 0  # the tokens of the task's prediction that it has

    @property
    def room(self) -> int:
        return self._max_tokens - len(self.tokens)

    def add_room(self, count: int) -> None:
        """Makes room for tokens at the start that count for no limit."""
        self._max_tokens += count
        self._min_tokens += count

    def follow(self, rest: "Reply") -> None:
        """Takes what is new in the reply of a decoder that writes the rest of this one."""
        for token, logprobs in rest.take_new():
            self.append(token, logprobs)
        self.blocks = rest.blocks
        self.retries = rest.retries
        self.accepted_prediction = rest.accepted_prediction
        self.finish = rest.finish
        self.end = rest.end

    def extend(
        self,
        tokens: Sequence[int],
        logprobs: Mapping[int, TokenLogprobs] | None = None,
        *,
        complete: bool = False,
    ) -> None:
        """Adds final tokens. `logprobs` are by index into them, and `complete` ends the reply."""
        if logprobs and self._top_logprobs is not None:
            for index, found in logprobs.items():
                top = found.top[: self._top_logprobs]
                self.logprobs[len(self.tokens) + index] = replace(found, top=top)
        for token in tokens:
            if self.finish:
                break
            self._add(token)
        if complete:
            self.finish = "stop"

    def append(self, token: int, logprobs: TokenLogprobs | None, *, complete: bool = False) -> None:
        self.extend([token], {0: logprobs} if logprobs else None, complete=complete)

    def take_new(self) -> list[ScoredToken]:
        """Returns the tokens that were added since the last call."""
        positions = range(self._taken, len(self.tokens))
        self._taken = len(self.tokens)
        return [
            (self.tokens[position], self.logprobs.pop(position, None)) for position in positions
        ]

    def take_scores(self) -> list[TokenLogprobs | OptionScores]:
        scores = self.scores
        self.scores = []
        return scores

    def _add(self, token: int) -> None:
        # End tokens are banned from early positions, but a deletion can move one there.
        if token in self._end_tokens and len(self.tokens) >= self._min_tokens:
            self.finish = "stop"
            self.end = token, self.logprobs.get(len(self.tokens))
            return
        self.tokens.append(token)
        if not self.room:
            self.finish = "length"
