"""One choice of a request: turns the engine's tokens into events."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Piece, Text
from denoised.decoding.reply import FinishReason, OptionScores, ScoredToken, TokenLogprobs
from denoised.decoding.task import ScoreTask, reply_task
from denoised.engine.messages import Progress
from denoised.errors import GenerationFailed
from denoised.grammar.constraints import Constraints
from denoised.serving.events import Answered, Event, Finish, Logprob, PromptRead, Status
from denoised.serving.live_canvas import LiveCanvas
from denoised.serving.model import Model
from denoised.serving.outbox import Outbox
from denoised.serving.prepare import Prepared
from denoised.serving.resolved import Resolved, ResolvedPrompts
from denoised.telemetry.trace import ChoiceTrace

_TOKENS_AT_ONCE = 32  # one step can bring thousands
_NO_CONSTRAINTS = Constraints(answer=None, tools={})


class Choice:
    def __init__(
        self,
        index: int,
        prepared: Prepared,
        request: Resolved,
        model: Model,
        trace: ChoiceTrace,
        publish: Callable[[Event], None],
    ) -> None:
        self.tokens: list[int] = []
        self._index = index
        self._prepared = prepared
        self._parser = prepared.parser
        self._format = request.format
        self._model = model
        self._piece = model.tokenizer.piece
        self._trace = trace
        self._publish = publish
        self._generation = request.generation if isinstance(request, ResolvedPrompts) else None
        self._constraints = (self._generation and self._generation.constraints) or _NO_CONSTRAINTS
        self._answer: list[str] = []
        self._unchecked_calls: list[ToolCall] = []
        self._repeated = len(self._parser.repeated)
        self._first_token_at: float | None = None
        self._read_of_prompt: int | None = None
        self._scored_tokens = 0  # of the prompt
        self._outbox = Outbox(index, request.chunk_chars, publish)
        self._canvas = None
        if request.format.diffusing:
            self._canvas = LiveCanvas(index, self._parser, model.traits.end_tokens, publish)
        self._send([Text(prepared.echo)])

    @property
    def raw_text(self) -> str:
        """The reply as the model wrote it, with its markers."""
        return b"".join(map(self._piece, self.tokens))[self._repeated :].decode(errors="replace")

    async def read(self, job: AsyncIterator[Progress]) -> None:
        """Publishes the job's text, until the job ends or a stop text is found."""
        try:
            finish = await self._read_all(job)
        finally:
            if self._canvas:
                self._canvas.drop_preview()
        parser = self._parser
        self._add(parser.finish(cut_off=finish == "length"))
        await self._check_calls()
        task = reply_task(self._prepared.task)
        if task and task.grammar and parser.malformed_calls and not parser.stopped:
            raise GenerationFailed("the model wrote a call that is too large or too deep to read")
        if not self._is_whole(finish):
            reason = "length"
        elif parser.calls:
            reason = "tool_calls"
        else:
            await self._check_answer()
            reason = "stop"
        self._trace.finish_reason = reason
        self._outbox.finish(Finish(reason, parser.stop))
        self._trace.clean_chars = self._outbox.answer_chars

    def _is_whole(self, finish: FinishReason | None) -> bool:
        if not self._parser.stopped:
            return finish == "stop"
        if self._parser.lines.end == "limit" and not self._parser.stop:
            return False
        # A stop text can cut a constrained answer short, which must then not pass for valid.
        is_verbatim = self._generation is not None and self._generation.parsing.verbatim
        return bool(self._parser.calls) or not (is_verbatim or self._constraints.must_call)

    async def _check_answer(self) -> None:
        answer = self._constraints.answer
        if answer and answer.kind == "json":
            await self._model.validator.check(answer, "".join(self._answer))

    async def _check_calls(self) -> None:
        """A client acts on a call as soon as it has it, so none is sent before this."""
        calls = self._unchecked_calls
        self._unchecked_calls = []
        for call in calls:
            if arguments := self._constraints.arguments(call.name):
                await self._model.validator.check(arguments, call.arguments)

    async def _read_all(self, job: AsyncIterator[Progress]) -> FinishReason | None:
        is_first = True
        async for progress in job:
            if is_first:
                is_first = False
                self._trace.cached_tokens = progress.cached_tokens
                self._trace.slot = progress.slot
                self._publish(PromptRead(self._prepared.prompt_tokens, progress.cached_tokens))
            self._trace.stats = progress.stats
            self._read_scores(progress)
            for start in range(0, len(progress.tokens), _TOKENS_AT_ONCE):
                self._read_tokens(progress.tokens[start : start + _TOKENS_AT_ONCE])
                if self._parser.stopped:
                    return "stop"
                await asyncio.sleep(0)  # taking a message that already waits lets no other task run
            await self._check_calls()
            self._report(progress)
            self._outbox.flush()
            if progress.end and self._format.echoes_logprobs:
                token, logprobs = progress.end
                end = Logprob(token, logprobs, self._piece, is_text=False)
                self._outbox.send_scores([end], of_prompt=False)
            if self._canvas and progress.preview:
                share = len(self.tokens) / (self._trace.max_tokens + 1)
                self._canvas.update(progress.preview, progress.stats.steps, round(share, 4))
        return progress.finish

    def _report(self, progress: Progress) -> None:
        total = self._prepared.prompt_tokens
        before = self._read_of_prompt
        if before is None:
            self._read_of_prompt = self._trace.cached_tokens
        elif progress.unread_tokens:
            self._read_of_prompt = max(
                len(self._prepared.task.prompt) - progress.unread_tokens, before
            )
        else:
            self._read_of_prompt = total
        reports_progress = self._format.progress and self._read_of_prompt != before
        if reports_progress or (self._format.timings and progress.tokens):
            status = Status(
                choice=self._index,
                reports_progress=reports_progress,
                prompt_tokens=total,
                cached_tokens=self._trace.cached_tokens,
                read_tokens=self._read_of_prompt,
                completion_tokens=self._trace.output_tokens,
                prefill_seconds=0 if before is None else progress.stats.prefill_seconds,
                denoising_seconds=progress.stats.denoising_seconds,
            )
            self._publish(status)

    def _read_scores(self, progress: Progress) -> None:
        task = self._prepared.task
        scores: list[TokenLogprobs | None] = []
        is_first = not self._scored_tokens
        if is_first and isinstance(task, ScoreTask) and self._format.scores_prompt:
            scores += [None] * task.first
        for score in progress.scores:
            if isinstance(score, OptionScores):
                self._publish(Answered(score))
            else:
                scores.append(score)
        if not scores:
            return
        tokens = task.prompt.tokens[self._scored_tokens :][: len(scores)].tolist()
        logprobs = [
            Logprob(token, score, self._piece) for token, score in zip(tokens, scores, strict=True)
        ]
        if is_first and self._prepared.echo_lacks_bos:
            logprobs[0].is_text = False
        self._outbox.send_scores(logprobs, of_prompt=True)
        self._scored_tokens += len(scores)

    def _read_tokens(self, tokens: list[ScoredToken]) -> None:
        began = time.monotonic()
        self._first_token_at = self._first_token_at or began
        if seconds := self._generation and self._generation.parsing.lines.seconds:
            self._parser.lines.is_overdue = began > self._first_token_at + seconds
        for token, logprobs in tokens:
            if not self._parser.stopped:
                self._read(token, logprobs)
        self._trace.parsing_seconds += time.monotonic() - began

    def _read(self, token: int, logprobs: TokenLogprobs | None) -> None:
        parser = self._parser
        was_answer = parser.in_answer
        repeated = parser.repeated
        has_new_text = not parser.only_repeats(token)
        pieces = parser.feed([token])
        logprob = None
        if self._format.echoes_logprobs:
            # Harnesses count entries from the end, so every token has one, even if it has no text.
            entry = Logprob(token, logprobs, self._piece, is_text=parser.last_was_text)
            self._outbox.send_scores([entry], of_prompt=False)
        elif logprobs and has_new_text and was_answer and parser.in_answer and parser.last_was_text:
            logprob = self._logprob_after(repeated, token, logprobs)
        self._add(pieces, logprob)
        self.tokens.append(token)
        if self._format.token_ids and has_new_text:
            self._outbox.add_token(token)
        self._trace.output_tokens = parser.tokens
        self._trace.reasoning_tokens = parser.thought_tokens

    def _logprob_after(self, repeated: bytes, token: int, found: TokenLogprobs) -> Logprob:
        """A healed token and its alternatives are shown without the text that they repeat."""
        if not repeated:
            return Logprob(token, found, self._piece)
        top = [pair for pair in found.top if self._piece(pair[0]).startswith(repeated)]
        return Logprob(
            token, replace(found, top=top), lambda each: self._piece(each).removeprefix(repeated)
        )

    def _add(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._unchecked_calls += [piece for piece in pieces if isinstance(piece, ToolCall)]
        if self._constraints.answer:
            self._answer += [piece.text for piece in pieces if isinstance(piece, Text)]
        self._send(pieces, logprob)

    def _send(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._outbox.add(pieces, logprob)
        if self._canvas:
            self._canvas.add(pieces)
