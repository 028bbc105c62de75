"""One reply to one prompt: its turn at the gate, its jobs in the engine, and its text."""

import json
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from denoised.chat.parser import PROMPT_TAIL, ReplyParser, Text
from denoised.decoding.reply import FinishReason, Odds
from denoised.decoding.task import Task
from denoised.serving.events import Logprob, Part
from denoised.serving.outbox import Outbox
from denoised.serving.request import Request
from denoised.serving.station import Station
from denoised.serving.trace import ChoiceTrace
from denoised.telemetry.logs import stderr


class Choice:
    def __init__(
        self,
        index: int,
        task: Task,
        trace: ChoiceTrace,
        request: Request,
        station: Station,
        publish: Callable[[Part], None],
    ) -> None:
        self.trace = trace
        self._task = task
        self._station = station
        self._settings = station.budget.settings
        self._tokenizer = station.model.tokenizer
        syntax = None if self._settings.raw else station.model.syntax
        self._parser = ReplyParser(
            self._tokenizer, syntax, request.reading, task.prompt[-PROMPT_TAIL:].tolist()
        )
        self._outbox = Outbox(index, request.chunk_chars, publish)
        self._echo = request.prompts[index // request.choices] if request.echo else ""
        self._tokens: list[int] = []
        self._thinking_spent = 0

    async def generate(self) -> None:
        queue, trace, parser = self._station.queue, self.trace, self._parser
        await queue.turn(trace.ticket, patient=True)
        echo = (
            self._echo
            if isinstance(self._echo, str)
            else self._tokenizer.decode(self._task.prompt.tolist())
        )
        self._outbox.add([Text(echo)])
        try:
            finish = await self._write()
        finally:
            queue.leave(trace.ticket)
        self._outbox.add(parser.finish(cut_off=finish == "length"))
        ended = parser.stopped or finish == "stop"
        trace.finish_reason = "length" if not ended else "tool_calls" if parser.calls else "stop"
        self._outbox.finish(trace.finish_reason)
        raw = self._tokenizer.decode(self._tokens)
        trace.raw_chars, trace.clean_chars = len(raw), self._outbox.answer_chars
        if self._settings.log_raw:
            stderr().write(f"[raw] request {trace.ticket.request_id}: {json.dumps(raw)}")

    async def _write(self) -> FinishReason:
        """One job, or one more each time that the thinking budget ends a thought."""
        size, unit = self.trace.size, self.trace.size.canvas or 1
        while True:
            if self._over_budget and (channel := self._parser.thinking):
                ending = self._tokenizer.markers.disguise(self._settings.reasoning_budget_message)
                tokens = self._tokenizer.encode(ending + channel.close, add_bos=False)
                for token in tokens[: size.max_tokens - len(self._tokens)]:
                    self._read(token, None)
            prompt = np.concatenate([self._task.prompt, np.array(self._tokens, np.int32)])
            left = min(
                size.max_tokens - len(self._tokens), (size.needed - len(prompt)) // unit * unit
            )
            if left <= 0:
                return "length"
            if finish := await self._denoise(replace(self._task, prompt=prompt, max_tokens=left)):
                return finish

    async def _denoise(self, task: Task) -> FinishReason | None:
        trace, size, before = self.trace, self.trace.size, self.trace.effort
        engine, cache_room = self._station.engine, self._station.cache_room
        job = engine.generate(task, trace.ticket.slot, size.n_ctx, size.needed, cache_room)
        async with aclosing(job):
            async for progress in job:
                began = time.monotonic()
                trace.ticket.allocated_at = trace.ticket.allocated_at or began
                if not self._tokens:  # a later job finds this reply's own prompt
                    trace.cached_tokens += progress.cached_tokens
                trace.effort = before + progress.effort
                for token, odds in zip_longest(progress.tokens, progress.odds):
                    self._read(token, odds)
                    if self._parser.stopped or self._over_budget:
                        return "stop" if self._parser.stopped else None
                self._outbox.flush()
                trace.parsing_seconds += time.monotonic() - began
        return progress.finish

    def _read(self, token: int, odds: Odds | None) -> None:
        parser, piece = self._parser, self._tokenizer.vocabulary.piece
        self._thinking_spent += parser.in_thought
        was_answer, pieces = parser.in_answer, parser.feed([token])
        logprob = None
        if odds and was_answer and parser.in_answer and token not in self._tokenizer.silent:
            logprob = Logprob(piece(token), odds.logprob, [(piece(t), p) for t, p in odds.top])
        self._outbox.add(pieces, logprob)
        self._tokens.append(token)
        self.trace.output_tokens, self.trace.reasoning_tokens = parser.tokens, parser.thought_tokens

    @property
    def _over_budget(self) -> bool:
        return (
            self._parser.in_thought and 0 <= self._settings.reasoning_budget <= self._thinking_spent
        )
