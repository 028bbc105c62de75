"""One reply to one prompt: its turn at the gate, its jobs in the engine, and its text."""

import json
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

import structlog

from denoised.chat.parser import Piece, ReplyParser, Text
from denoised.decoding.reply import MOST_RETRIES, FinishReason, TokenLogprobs
from denoised.decoding.task import Task
from denoised.engine.decoders import ThinkingBudget
from denoised.engine.messages import Start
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
        self._parser = ReplyParser(self._tokenizer, syntax, request.parsing, task.prompt)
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
        self._thinking = None
        if syntax and (tokens := self._settings.reasoning_budget) >= 0:
            message, answer = (
                self._settings.reasoning_budget_message,
                grammar.starting() if grammar else None,
            )
            self._thinking = ThinkingBudget(tokens, message, request.parsing, answer)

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
            finish = await self._denoise()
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

    def _grammar_from_here(self) -> str | None:
        if not self._grammar:
            return None
        if channel := self._parser.thinking:
            index = self._state.model.syntax.thoughts.index(channel)
            return self._grammar.starting(inside_thought=index)
        return self._grammar.starting(may_think=self._may_think and not self._parser.has_thought)

    async def _denoise(self) -> FinishReason | None:
        trace, size, ticket = self.trace, self.trace.size, self.trace.ticket
        task = replace(
            self._task, grammar=self._grammar_from_here(), blank_tokens=self._blank_tokens
        )
        place = ticket.slot, size.n_ctx, size.needed, self._state.cache_room
        job = self._state.engine.generate(Start(ticket.number, task, *place, self._thinking))
        async with aclosing(job):
            async for progress in job:
                began = time.monotonic()
                ticket.allocated_at = ticket.allocated_at or began
                trace.cached_tokens += progress.cached_tokens
                trace.stats = progress.stats
                for token, logprobs in progress.tokens:
                    self._read(token, logprobs)
                    if self._parser.stopped:
                        return "stop"
                self._outbox.flush()
                if self._preview and progress.draft:
                    share = len(self._tokens) / (size.max_tokens + 1)
                    self._preview.update(progress.draft, trace.stats.steps, round(share, 4))
                trace.parsing_seconds += time.monotonic() - began
        return progress.finish

    def _read(self, token: int, logprobs: TokenLogprobs | None) -> None:
        parser, piece = self._parser, self._tokenizer.vocabulary.piece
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
