"""The envelope that chat completions and text completions share."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from denoised._version import find_version
from denoised.api.dialects.fields import ChoicesBody
from denoised.api.dialects.timings import prompt_progress, timings
from denoised.api.dialects.writer import Writer
from denoised.api.errors import openai_error
from denoised.api.framing import Frame
from denoised.api.schemas import Json
from denoised.errors import RequestError
from denoised.serving.events import Event, Finish, Part, Status, Usage
from denoised.serving.resolved import ResolvedPrompts


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, request: ResolvedPrompts, model: str) -> None:
        self.request = request
        options = body.stream_options
        self._has_stream_options = options is not None
        self._includes_usage = bool(options and options.include_usage)
        self._heading = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"build-{find_version()}",
            "preset": request.preset,
        }
        self._unfinished = set(range(request.prompts.all_choices))
        self._timings: Json = {}  # for each chunk
        self.last_chunk: Json = {}

    @abstractmethod
    def message(self, parts: list[Part]) -> Json:
        """Returns a whole choice, without its index and its finish reason."""

    @abstractmethod
    def delta(self, part: Part | None) -> Json:
        """Returns what a part adds to its choice. With no part, it adds nothing."""

    @abstractmethod
    def replacement(self, answer: str, thought: str, parts: list[Part]) -> Json:
        """Returns a delta that holds the whole text, and the log-probabilities of these parts."""

    def whole(self, events: list[Event]) -> Json:
        by_choice: dict[int, list[Part]] = {index: [] for index in sorted(self._unfinished)}
        for event in events:
            if isinstance(event, Part):
                by_choice[event.choice].append(event)
        choices = [_choice(parts[-1], self.message(parts)) for parts in by_choice.values()]
        totals = next(_totals(event) for event in events if isinstance(event, Usage))
        return self._heading | {"object": self.whole_object, "choices": choices, **totals}

    def frames(self, event: Event) -> Iterator[Frame]:
        if isinstance(event, Usage):
            yield from self._closing(_totals(event))
        elif isinstance(event, Status):
            yield from self._report(event)
        elif isinstance(event, Part):
            chunk = self.envelope([_choice(event, self.delta(event))])
            if isinstance(event.content, Finish):
                yield from self.finish(event.choice, chunk)
            else:
                yield Frame(chunk)

    def finish(self, choice: int, chunk: Json) -> Iterator[Frame]:
        self._unfinished.remove(choice)
        if self._unfinished:
            yield Frame(chunk)
        else:
            self.last_chunk = chunk  # held back, because the usage may have to go in it

    def keep_alive(self) -> Frame:
        return Frame(self._empty_chunk(min(self._unfinished, default=0)))

    def failure(self, error: RequestError) -> Iterator[Frame]:
        yield Frame(openai_error(error))

    def chunk(self, choices: list[Json]) -> Frame:
        return Frame(self.envelope(choices))

    def envelope(self, choices: list[Json]) -> Json:
        payload: Json = self._heading | {"object": self.chunk_object, "choices": choices}
        payload |= self._timings
        if self._includes_usage:
            payload["usage"] = None
        return payload

    def _empty_chunk(self, index: int) -> Json:
        return self.envelope(
            [{"index": index, "logprobs": None, **self.delta(None), "finish_reason": None}]
        )

    def _report(self, status: Status) -> Iterator[Frame]:
        if self.request.format.timings:
            self._timings = {"timings": timings(status)}
        if status.reports_progress:
            chunk = self._empty_chunk(status.choice)
            yield Frame(chunk | {"prompt_progress": prompt_progress(status)})

    def _closing(self, totals: Json) -> Iterator[Frame]:
        if self._has_stream_options:
            yield Frame(self.last_chunk | {"timings": totals["timings"]})
        else:
            yield Frame(self.last_chunk | totals)  # where llama-diffusion-http put it
        if self._includes_usage:
            yield Frame(self.envelope([]) | totals)
        yield Frame("[DONE]")


def _choice(part: Part, content: Json) -> Json:
    reason = part.content.reason if isinstance(part.content, Finish) else None
    return {"index": part.choice, "logprobs": None, **content, "finish_reason": reason}


def _totals(usage: Usage) -> Json:
    return {"usage": _usage(usage), "timings": timings(usage)}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
        "steps": usage.steps,
    }
