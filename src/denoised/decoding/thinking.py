"""The thinking budget: ends a thought that has used its tokens, and decodes on from there."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Protocol

import numpy as np

from denoised.decoding.constrained import Matcher
from denoised.decoding.method import Setup, advance
from denoised.decoding.reply import Draft, Reply, TokenLogprobs
from denoised.decoding.task import Task
from denoised.steps.segment import Output, Segment


class ThoughtCounter(Protocol):
    def read(self, token: int) -> None: ...

    def ending(self) -> list[int]:
        """The tokens that close the open thought, once it is over budget. Until then, none."""


class BudgetDecoder:
    """Runs the method's decoder. After a cut it starts another, on the K/V that is prefilled."""

    def __init__(
        self,
        task: Task,
        setup: Setup,
        counter: ThoughtCounter,
        answer_matcher: Callable[[], Matcher | None],
    ) -> None:
        self.reply = Reply(task)
        self._task, self._setup, self._counter = task, setup, counter
        self._answer_matcher = answer_matcher

    def steps(self) -> Generator[Segment, Output, None]:
        while not self.reply.finish:
            if ending := self._counter.ending():
                for token in ending[: self.reply.room]:
                    self._write(token, None)
                self._setup = replace(self._setup, matcher=self._answer_matcher())
            else:
                yield from self._until_over_budget()

    def draft(self) -> Draft:
        return self._decoder.draft()

    def _until_over_budget(self) -> Generator[Segment, Output, None]:
        task, reply = self._task, self.reply
        rest = replace(
            task,
            prompt=np.concatenate([task.prompt, np.array(reply.tokens, np.int32)]),
            max_tokens=reply.room,
            min_tokens=task.min_tokens - len(reply.tokens),
            blank_tokens=None if reply.tokens else task.blank_tokens,
        )
        self._decoder = task.method.decoder(rest, self._setup)
        steps, written = self._decoder.steps(), self._decoder.reply
        blocks, retries, segment = reply.blocks, reply.retries, next(steps, None)
        while True:
            reply.blocks, reply.retries = blocks + written.blocks, retries + written.retries
            for token, logprobs in written.take_new():
                self._write(token, logprobs)
                if self._counter.ending():
                    return
            if not segment:
                reply.finish, reply.end = written.finish, written.end
                return
            output = yield segment
            if segment.is_prefill:
                self._setup = replace(self._setup, prefilled=segment.kv_length)
            segment = advance(steps, output)

    def _write(self, token: int, logprobs: TokenLogprobs | None) -> None:
        self.reply.extend(np.array([token]), {0: logprobs} if logprobs else None)
        self._counter.read(token)
