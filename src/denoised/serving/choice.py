"""One reply to one prompt: its turn at the gate, its jobs in the engine, and its text."""

import json
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import structlog

from denoised.chat.parser import PROMPT_TAIL, Piece, ReplyParser, Text
from denoised.decoding.reply import MOST_RETRIES, FinishReason, TokenLogprobs
from denoised.decoding.task import Task
from denoised.errors import GenerationFailed
from denoised.grammar.constraints import Grammar
from denoised.serving.events import Logprob, Part, PreviewUpdate
from denoised.serving.outbox import Outbox
from denoised.serving.preview import Preview
from denoised.serving.request import Chat, Request
from denoised.serving.state import ServerState
from denoised.serving.trace import ChoiceTrace
from denoised.telemetry.logs import stderr

log = structlog.get_logger()


class Choice:
    def __init__(
        self,
        index: int,
        task: Task,
        grammar: Grammar | None,
        trace: ChoiceTrace,
        request: Request,
        state: ServerState,
        publish: Callable[[Part | PreviewUpdate], None],
    ) -> None:
        self.trace = trace
        self._task = task
        self._state = state
        self._settings = state.budget.settings
        self._tokenizer = state.model.tokenizer
        syntax = None if self._settings.raw else state.model.syntax
        self._parser = ReplyParser(
            self._tokenizer, syntax, request.parsing, task.prompt[-PROMPT_TAIL:].tolist()
        )
        self._outbox = Outbox(index, request.chunk_chars, publish)
        ends = task.traits.end_tokens
        self._preview = Preview(index, self._parser, ends, publish) if request.diffusing else None
        prompt = request.prompts[index // request.choices]
        self._blank_tokens = state.model.blank_tokens if isinstance(prompt, Chat) else None
        self._echo = prompt if request.echo else ""
        self._grammar = grammar
        self._must_be_whole = request.parsing.verbatim
        self._may_think = (
            bool(syntax) and isinstance(prompt, Chat) and state.model.may_think(prompt)
        )
        self._tokens: list[int] = []
        self._thinking_spent = 0

    async def generate(self) -> None:
        queue, trace, parser = self._state.queue, self.trace, self._parser
        await queue.turn(trace.ticket, patient=True)
        echo = (
            self._echo
            if isinstance(self._echo, str)
            else self._tokenizer.decode(self._task.prompt.tolist())
        )
        self._add([Text(echo)])
        try:
            finish = await self._write()
        finally:
            queue.leave(trace.ticket)
            if self._preview:
                self._preview.drop_draft()
        self._outbox.add(parser.finish(cut_off=finish == "length"))
        if self._grammar and parser.malformed_calls:
            raise GenerationFailed("the model wrote a call that is too large or too deep to read")
        # What a stop text has cut short need not be valid, so it must not pass for whole.
        ended = (
            bool(parser.calls or not self._must_be_whole) if parser.stopped else finish == "stop"
        )
        trace.finish_reason = "length" if not ended else "tool_calls" if parser.calls else "stop"
        self._outbox.finish(trace.finish_reason)
        is_blank = set(self._tokens).issubset(self._blank_tokens or ())
        if is_blank and trace.stats.retries == MOST_RETRIES:
            log.warning(
                f"request {trace.ticket.request_id} has an empty reply after {MOST_RETRIES} "
                "retries; try --reasoning on"
            )
        raw = self._tokenizer.decode(self._tokens)
        trace.raw_chars, trace.clean_chars = len(raw), self._outbox.answer_chars
        if self._settings.log_raw:
            stderr().write(f"[raw] request {trace.ticket.request_id}: {json.dumps(raw)}")

    async def _write(self) -> FinishReason:
        """One job, or one more each time that the thinking budget ends a thought."""
        size, method = self.trace.size, self._task.method
        unit, extra = (
            method.growth_unit,
            method.extra_tokens(len(self._task.suffix), may_be_cut=False),
        )
        while True:
            if self._over_budget and (channel := self._parser.thinking):
                ending = self._tokenizer.markers.escape(self._settings.reasoning_budget_message)
                tokens = self._tokenizer.encode(ending + channel.close, add_bos=False)
                for token in tokens[: size.max_tokens - len(self._tokens)]:
                    self._read(token, None)
            prompt = np.concatenate([self._task.prompt, np.array(self._tokens, np.int32)])
            room = size.needed - len(prompt) - extra
            left = min(size.max_tokens - len(self._tokens), room // unit * unit)
            if left <= 0:
                return "length"
            task = replace(
                self._task,
                prompt=prompt,
                max_tokens=left,
                grammar=self._grammar_from_here(),
                blank_tokens=None if self._tokens else self._blank_tokens,
            )
            if finish := await self._denoise(task):
                return finish

    def _grammar_from_here(self) -> str | None:
        if not self._grammar:
            return None
        if channel := self._parser.thinking:
            index = self._state.model.syntax.thoughts.index(channel)
            return self._grammar.starting(inside_thought=index)
        return self._grammar.starting(may_think=self._may_think and not self._parser.has_thought)

    async def _denoise(self, task: Task) -> FinishReason | None:
        trace, size, before = self.trace, self.trace.size, self.trace.stats
        engine, cache_room = self._state.engine, self._state.cache_room
        job = engine.generate(task, trace.ticket.slot, size.n_ctx, size.needed, cache_room)
        async with aclosing(job):
            async for progress in job:
                began = time.monotonic()
                trace.ticket.allocated_at = trace.ticket.allocated_at or began
                if not self._tokens:  # a later job finds this reply's own prompt
                    trace.cached_tokens += progress.cached_tokens
                trace.stats = before + progress.stats
                for token, logprobs in zip_longest(progress.tokens, progress.logprobs):
                    self._read(token, logprobs)
                    if self._parser.stopped or self._over_budget:
                        return "stop" if self._parser.stopped else None
                self._outbox.flush()
                if self._preview and progress.draft:
                    share = len(self._tokens) / (size.max_tokens + 1)
                    self._preview.update(progress.draft, trace.stats.steps, round(share, 4))
                trace.parsing_seconds += time.monotonic() - began
        return progress.finish

    def _read(self, token: int, logprobs: TokenLogprobs | None) -> None:
        parser, piece = self._parser, self._tokenizer.vocabulary.piece
        self._thinking_spent += parser.in_thought
        was_answer, pieces = parser.in_answer, parser.feed([token])
        logprob = None
        if logprobs and was_answer and parser.in_answer and token not in self._tokenizer.silent:
            logprob = Logprob(
                piece(token), logprobs.logprob, [(piece(t), p) for t, p in logprobs.top]
            )
        self._add(pieces, logprob)
        self._tokens.append(token)
        self.trace.output_tokens, self.trace.reasoning_tokens = parser.tokens, parser.thought_tokens

    def _add(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._outbox.add(pieces, logprob)
        if self._preview:
            self._preview.add(pieces)

    @property
    def _over_budget(self) -> bool:
        return (
            self._parser.in_thought and 0 <= self._settings.reasoning_budget <= self._thinking_spent
        )
