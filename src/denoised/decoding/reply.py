"""The tokens of a reply that can no longer change."""

from typing import Literal

from denoised.decoding.task import Task
from denoised.steps import Ints

FinishReason = Literal["stop", "length"]


class Reply:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._taken = 0
        self.tokens: list[int] = []  # never an end token, and never more than the limit
        self.finish: FinishReason | None = None
        self.blocks = 0

    def extend(self, tokens: Ints) -> None:
        for token in tokens.tolist():
            if self.finish:
                return
            if token in self._task.traits.end_tokens:
                self.finish = "stop"
                return
            self.tokens.append(token)
            if len(self.tokens) == self._task.max_tokens:
                self.finish = "length"

    def take_new(self) -> list[int]:
        new, self._taken = self.tokens[self._taken :], len(self.tokens)
        return new
