"""The thinking budget: ends a thought that has used its tokens, and decodes on from there."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from denoised.decoding.constrained import Matcher
from denoised.decoding.decoder import Decoder, Setup, advance
from denoised.decoding.reply import Preview, TokenLogprobs
from denoised.decoding.task import GenerateTask
from denoised.steps.segment import Steps


class ThoughtCounter(Protocol):
    def read(self, token: int) -> None: ...

    def ending(self) -> list[int]:
        """Returns the tokens that close the open thought once it is over budget, and else none."""


class BudgetDecoder:
    """Runs the method's decoder. After a cut it starts another, on the K/V that is prefilled."""

    def __init__(
        self,
        task: GenerateTask[Any],
        setup: Setup,
        *,
        new_decoder: Callable[[GenerateTask[Any], Setup], Decoder],
        counter: ThoughtCounter,
        answer_matcher: Callable[[], Matcher | None],
    ) -> None:
        self.reply = task.new_reply()
        self._task = task
        self._setup = setup
        self._new_decoder = new_decoder
        self._counter = counter
        self._answer_matcher = answer_matcher

    def steps(self) -> Steps:
        while not self.reply.finish:
            if ending := self._counter.ending():
                for token in ending[: self.reply.room]:
                    self._write(token, None)
                self._setup = replace(self._setup, matcher=self._answer_matcher())
            else:
                yield from self._until_over_budget()

    def preview(self) -> Preview:
        return self._decoder.preview()

    def _until_over_budget(self) -> Steps:
        reply = self.reply
        earlier_blocks = reply.blocks
        earlier_retries = reply.retries
        earlier_accepted = reply.accepted_prediction
        self._decoder = self._new_decoder(self._rest_of_task(), self._setup)
        written = self._decoder.reply
        steps = self._decoder.steps()
        segment = next(steps, None)
        while True:
            reply.blocks = earlier_blocks + written.blocks
            reply.retries = earlier_retries + written.retries
            reply.accepted_prediction = earlier_accepted + written.accepted_prediction
            for token, logprobs in written.take_new():
                self._write(token, logprobs)
                if self._counter.ending():
                    return
            if not segment:
                reply.finish = written.finish
                reply.end = written.end
                return
            output = yield segment
            if segment.is_prefill:
                self._setup = replace(self._setup, prefilled=segment.kv_length)
            segment = advance(steps, output)

    def _rest_of_task(self) -> GenerateTask[Any]:
        task = self._task
        written = self.reply.tokens
        return replace(
            task,
            prompt=task.prompt.extended(written),
            max_tokens=self.reply.room,
            min_tokens=task.min_tokens - len(written),
            blank_tokens=None if written else task.blank_tokens,
        )

    def _write(self, token: int, logprobs: TokenLogprobs | None) -> None:
        self.reply.append(token, logprobs)
        self._counter.read(token)
