"""The tokens of a prompt and its reply so far, and how many of them have their K/V stored."""

from typing import Any

import numpy as np

from denoised.decoding.constrained import forced_start
from denoised.decoding.decoder import Setup
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import Ints
from denoised.steps.segment import Steps


class TokenSequence:
    def __init__(self, task: GenerateTask[Any], setup: Setup) -> None:
        self.task = task
        self.reply = task.new_reply()
        self.matcher = setup.matcher
        self._prefilled_length = task.parameters.shape.prefilled_length(len(task.prompt))
        self.stored = min(setup.prefilled, self._prefilled_length)  # positions with exact K/V

    def __len__(self) -> int:
        return len(self.task.prompt) + len(self.reply.tokens)

    def tokens_from(self, start: int) -> Ints:
        prompt = self.task.prompt.tokens
        written = np.array(self.reply.tokens[max(start - len(prompt), 0) :], np.int32)
        return np.concatenate([prompt[start:], written])

    def prefill(self, end: int, *, spare: int) -> Steps:
        """Stores the K/V up to `end`.

        Up to `spare` tokens are left for the caller's next step, which saves a pass. The prompt's
        never are, because only a prefill reaches the prompt cache.
        """
        if self.stored < self._prefilled_length or end - self.stored > spare:
            yield from self.task.prefill(self.tokens_from(0)[:end], self.stored)
            self.stored = max(self.stored, end)

    def write_forced(self) -> bool:
        """Writes the tokens that the grammar leaves no choice about. Says if there were any."""
        if not self.matcher or self.reply.finish:
            return False
        path = forced_start(self.matcher, self.reply.room)
        self.reply.extend(path.tokens, path.supplied, complete=self.matcher.complete)
        return bool(path.tokens)
