"""One choice of a request: turns the engine's tokens into events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from denoised.chat.calls import ToolCall
from denoised.chat.pieces import Piece, Text, add_piece
from denoised.decoding.reply import FinishReason, OptionScores, TokenLogprobs
from denoised.engine.messages import Progress
from denoised.errors import GenerationFailed
from denoised.grammar.constraints import Constraints
from denoised.serving.events import Answered, Event, Finish, Logprob, Part, PromptRead, Scored
from denoised.serving.live_canvas import Preview
from denoised.serving.model import Model
from denoised.serving.prepare import Prepared
from denoised.serving.request import Request
from denoised.telemetry.trace import ChoiceTrace

_TOKENS_AT_ONCE = 32  # one step can bring thousands


class Choice:
    def __init__(
        self,
        index: int,
        prepared: Prepared,
        request: Request,
        model: Model,
        trace: ChoiceTrace,
        publish: Callable[[Event], None],
    ) -> None:
        self._task, self._parser = prepared.task, prepared.parser
        self._tokenizer, self._trace, self._publish = model.tokenizer, trace, publish
        self._validator = model.validator
        self._constraints = request.constraints or Constraints(answer=None, tools={})
        self._must_be_whole = request.parsing.verbatim or self._constraints.must_call
        self._echo_lacks_bos = prepared.echo_lacks_bos
        self._answer: list[str] = []
        self._unchecked_calls: list[ToolCall] = []
        self._outbox = _Outbox(index, request.chunk_chars, publish)
        ends = self._task.traits.end_tokens
        self._preview = Preview(index, self._parser, ends, publish) if request.diffusing else None
        self._index, self._request, self._scored = index, request, 0
        self.tokens: list[int] = []
        self._send([Text(prepared.echo)])

    async def read(self, job: AsyncIterator[Progress]) -> None:
        """Publishes the job's text, until the job ends or a stop text is found."""
        try:
            finish = await self._read_all(job)
        finally:
            if self._preview:
                self._preview.drop_draft()
        parser, trace = self._parser, self._trace
        self._add(parser.finish(cut_off=finish == "length"))
        await self._check_calls()
        if self._task.grammar and parser.malformed_calls and not parser.stopped:
            raise GenerationFailed("the model wrote a call that is too large or too deep to read")
        # A stop text can cut a constrained answer short, which must then not pass for valid.
        whole = (parser.calls or not self._must_be_whole) if parser.stopped else finish == "stop"
        if whole and not parser.calls and not self._request.prompt_only:
            await self._check_answer()
        trace.finish_reason = "length" if not whole else "tool_calls" if parser.calls else "stop"
        self._outbox.finish(Finish(trace.finish_reason, parser.stop))
        trace.clean_chars = self._outbox.answer_chars

    async def _check_answer(self) -> None:
        answer = self._constraints.answer
        if answer and answer.kind == "json":
            await self._validator.check(answer, "".join(self._answer))

    async def _check_calls(self) -> None:
        """A client acts on a call as soon as it has it, so none is sent before this."""
        calls, self._unchecked_calls = self._unchecked_calls, []
        for call in calls:
            if arguments := self._constraints.arguments(call.name):
                await self._validator.check(arguments, call.arguments)

    async def _read_all(self, job: AsyncIterator[Progress]) -> FinishReason | None:
        is_first = True
        async for progress in job:
            trace = self._trace
            if is_first:
                is_first, trace.cached_tokens = False, progress.cached_tokens
                trace.slot = progress.slot
                self._publish(PromptRead(len(self._task.prompt), trace.cached_tokens))
            trace.stats = progress.stats
            self._read_scores(progress)
            for start in range(0, len(progress.tokens), _TOKENS_AT_ONCE):
                self._read_tokens(progress.tokens[start : start + _TOKENS_AT_ONCE])
                if self._parser.stopped:
                    return "stop"
                await asyncio.sleep(0)  # taking news that is already waiting lets no other task run
            await self._check_calls()
            self._outbox.flush()
            if progress.end and self._request.echoes_logprobs:
                end = Logprob(*progress.end, self._tokenizer.piece, is_text=False)
                self._send_scores([end], of_prompt=False)
            if self._preview and progress.draft:
                share = len(self.tokens) / (self._task.max_tokens + 1)
                self._preview.update(progress.draft, progress.stats.steps, round(share, 4))
        return progress.finish

    def _read_scores(self, progress: Progress) -> None:
        scores: list[TokenLogprobs | None] = []
        if self._task.likelihood and self._request.scores_prompt and not self._scored:
            scores += [None] * self._task.likelihood.first
        for each in progress.scores:
            if isinstance(each, OptionScores):
                self._publish(Answered(each))
            else:
                scores.append(each)
        if scores:
            tokens = self._task.prompt[self._scored :][: len(scores)].tolist()
            pairs = zip(tokens, scores, strict=True)
            logprobs = [Logprob(token, score, self._tokenizer.piece) for token, score in pairs]
            if self._echo_lacks_bos and not self._scored:
                logprobs[0].is_text = False
            self._send_scores(logprobs, of_prompt=True)
            self._scored += len(scores)

    def _send_scores(self, logprobs: list[Logprob], *, of_prompt: bool) -> None:
        self._outbox.flush()
        self._publish(Part(self._index, Scored(of_prompt), tuple(logprobs)))

    def _read_tokens(self, tokens: list[tuple[int, TokenLogprobs | None]]) -> None:
        began = time.monotonic()
        for token, logprobs in tokens:
            if not self._parser.stopped:
                self._read(token, logprobs)
        self._trace.parsing_seconds += time.monotonic() - began

    def _read(self, token: int, logprobs: TokenLogprobs | None) -> None:
        parser, piece, logprob = self._parser, self._tokenizer.piece, None
        was_answer, pieces = parser.in_answer, parser.feed([token])
        if self._request.echoes_logprobs:
            # Harnesses count entries from the end, so every token has one, even if it has no text.
            entry = Logprob(token, logprobs, piece, is_text=parser.last_was_text)
            self._send_scores([entry], of_prompt=False)
        elif logprobs and was_answer and parser.in_answer and parser.last_was_text:
            logprob = Logprob(token, logprobs, piece)
        self._add(pieces, logprob)
        self.tokens.append(token)
        self._trace.output_tokens = parser.tokens
        self._trace.reasoning_tokens = parser.thought_tokens

    def _add(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._unchecked_calls += [piece for piece in pieces if isinstance(piece, ToolCall)]
        if self._constraints.answer:
            self._answer += [piece.text for piece in pieces if isinstance(piece, Text)]
        self._send(pieces, logprob)

    def _send(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._outbox.add(pieces, logprob)
        if self._preview:
            self._preview.add(pieces)


class _Outbox:
    """Sends pieces as events, with their logprobs."""

    def __init__(self, index: int, chunk_chars: int, publish: Callable[[Part], None]) -> None:
        self._index = index
        self._chunk_chars = chunk_chars
        self._publish = publish
        self._pieces: list[Piece] = []
        # A token's log-probability waits for its text, or it could give away a stop text.
        self._waiting: deque[Logprob] = deque()
        self._bytes_ahead = 0
        self.answer_chars = 0

    def add(self, pieces: list[Piece], logprob: Logprob | None = None) -> None:
        self._waiting.extend([logprob] if logprob else [])
        for piece in pieces:
            add_piece(self._pieces, piece)

    def flush(self) -> None:
        pieces, self._pieces = self._pieces, []
        for piece in pieces:
            if isinstance(piece, ToolCall):
                self._publish(Part(self._index, piece))
                continue
            # Without logprobs to share out, the reader cuts it: an echo can make many chunks.
            size = self._chunk_chars if self._waiting else len(piece.text)
            for start in range(0, len(piece.text), size):
                chunk = type(piece)(piece.text[start : start + size])
                logprobs = self._due(chunk) if isinstance(chunk, Text) else ()
                self._publish(Part(self._index, chunk, logprobs))

    def finish(self, finish: Finish) -> None:
        self.flush()
        self._publish(Part(self._index, finish))

    def _due(self, sent: Text) -> tuple[Logprob, ...]:
        self.answer_chars += len(sent.text)
        self._bytes_ahead += len(sent.text.encode())
        due = []
        while self._waiting and self._bytes_ahead > 0:
            due.append(self._waiting.popleft())
            self._bytes_ahead -= len(due[-1].token)
        self._bytes_ahead = min(self._bytes_ahead, 0)
        return tuple(due)
