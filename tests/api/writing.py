"""Runs a route's writer on a list of events, with no server."""

import json
from dataclasses import replace
from functools import cache

from denoised.api.framing import SSE
from denoised.api.http.bodies import validated
from denoised.api.http.replies import json_pieces
from denoised.decoding.reply import TokenLogprobs
from denoised.models.description import describe
from denoised.serving.events import Admitted, Logprob, Part, PromptRead, Usage
from denoised.serving.model import Model
from denoised.serving.resolver import Resolver
from denoised.settings import Settings
from harness.cases import DATA
from harness.routes import GENERATING_ROUTES

MODEL = "toy"
HI = [{"role": "user", "content": "Hi"}]
USAGE = Usage(
    prompt_tokens=10,
    cached_tokens=4,
    completion_tokens=5,
    reasoning_tokens=2,
    steps=3,
    prefill_seconds=0.5,
    denoising_seconds=2.0,
)
_VOCABULARY = ["a", "é", "c"]


@cache
def _resolver():
    settings = Settings()
    model = Model(describe(DATA / "toy-canvas.gguf"), settings)
    return Resolver(
        settings=settings,
        model=model,
        parameters=model.description.method(settings).parameters,
        traits=replace(model.traits, step_rows=model.description.step_rows(settings)),
        default_limit=None,
        uses_batch_sizes=True,
    )


def writer_for(path, **fields):
    """The writer of a request with this body. No other test of a writer builds a request."""
    route = GENERATING_ROUTES[path]
    body = validated(route.body, fields)
    return route.writer(body, _resolver().resolve(body.to_request()), MODEL)


def reply_of(*contents):
    """The events of a whole request. A content that is not a `Part` is of the first choice."""
    parts = [content if isinstance(content, Part) else Part(0, content) for content in contents]
    return [Admitted(), PromptRead(USAGE.prompt_tokens, USAGE.cached_tokens), *parts, USAGE]


def logprob(text, value):
    """The log-probability of a token, whose one alternative is `c`."""
    found = TokenLogprobs(logprob=value, top=[(_VOCABULARY.index("c"), -0.25)])
    return Logprob(_VOCABULARY.index(text), found, lambda token: _VOCABULARY[token].encode())


def whole(writer, events):
    return json.loads("".join(json_pieces(writer.whole(events), json.JSONEncoder())))


def streamed(writer, events):
    """The payloads of the opening, and of each event."""
    payloads = sent(writer.opening())
    for event in events:
        payloads += sent(writer.frames(event))
    return payloads


def sent(frames):
    """The payloads of frames, read back from the wire. A frame's name must be its type."""
    payloads = []
    for frame in frames:
        text = "".join(SSE.pieces(frame))
        assert text.isascii() and text.endswith("\n\n")
        lines = dict(line.split(": ", 1) for line in text.removesuffix("\n\n").split("\n"))
        if lines["data"] == "[DONE]":
            payloads.append("[DONE]")
            continue
        payloads.append(json.loads(lines["data"]))
        assert lines.get("event") == payloads[-1].get("type")
    return payloads
