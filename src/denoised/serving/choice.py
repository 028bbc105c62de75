"""One reply to one prompt: its turn at the gate, its job in the engine, and its text."""

import json
import time
from collections.abc import Callable
from contextlib import aclosing

from denoised.chat.parser import Piece, ReplyParser, Text
from denoised.decoding.task import Task
from denoised.serving.events import Event, Finish, Part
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
        publish: Callable[[Event], None],
    ) -> None:
        self.trace = trace
        self._index = index
        self._task = task
        self._request = request
        self._station = station
        self._settings = station.budget.settings
        self._publish = publish
        self._tokens: list[int] = []

    async def generate(self) -> None:
        queue, model, trace = self._station.queue, self._station.model, self.trace
        await queue.turn(trace.ticket, patient=True)
        syntax = None if self._settings.raw else model.syntax
        parser = ReplyParser(
            model.tokenizer, syntax, self._request.stops, self._task.prompt[-64:].tolist()
        )
        try:
            finish = await self._denoise(parser)
        finally:
            queue.leave(trace.ticket)
        self._send(parser.finish())
        trace.finish_reason = "stop" if parser.stopped else finish
        self._publish(Part(self._index, Finish(trace.finish_reason)))
        raw = model.tokenizer.decode(self._tokens)
        trace.raw_chars = len(raw)
        if self._settings.log_raw:
            stderr().write(f"[raw] request {trace.ticket.request_id}: {json.dumps(raw)}")

    async def _denoise(self, parser: ReplyParser) -> str:
        trace, size = self.trace, self.trace.size
        job = self._station.engine.generate(self._task, trace.ticket.slot, size.n_ctx, size.needed)
        async with aclosing(job):
            async for progress in job:
                began = time.monotonic()
                trace.ticket.allocated_at = trace.ticket.allocated_at or began
                self._tokens += progress.tokens
                self._send(parser.feed(progress.tokens))
                trace.effort, trace.output_tokens = progress.effort, parser.tokens
                trace.parsing_seconds += time.monotonic() - began
                if parser.stopped:
                    break
        return progress.finish or "stop"

    def _send(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self.trace.clean_chars += len(piece.text) if isinstance(piece, Text) else 0
            most = self._request.chunk_chars if self._request.stream else len(piece.text)
            for start in range(0, len(piece.text), most):
                self._publish(Part(self._index, type(piece)(piece.text[start : start + most])))
