"""What a decoder offers to a step, and what it may read afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

# Far below any logit, yet finite, so that no arithmetic on it gives NaN.
NEVER = -1e9
_HOST_CHUNK = 16


class Attention(Enum):
    BIDIRECTIONAL = auto()  # every row sees the first `kv_length` positions
    CAUSAL = auto()  # prefill: a row sees its own causal block, and all before it
    CANVAS = auto()  # every row sees the prefix and all the other rows


@dataclass(frozen=True)
class Segment:
    """Tokens at consecutive positions. Their K/V replaces what the context held there."""

    tokens: Ints
    start: int
    kv_length: int
    attention: Attention
    outputs: Ints  # indices into `tokens` of the rows that need logits
    conditioned: bool = False  # add the soft embeddings that the last step kept
    causal_block: int = 1  # with causal attention, rows see each other in blocks of this many

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.start + len(self.tokens), dtype=np.int32)


@dataclass(frozen=True)
class Adjustment:
    """Changes to a few tokens' logits: the repetition penalty first, then the bias."""

    tokens: Ints
    bias: Floats
    repetition: Floats


@dataclass(frozen=True)
class SampleSpec:
    """Which numbers to compute for each row. Nothing that is not asked for is computed."""

    temperature: float = 1.0
    uniforms: Floats | None = None  # one in (0, 1) a row to draw a token; None takes the best
    adjustment: Adjustment | None = None
    confidence: bool = False
    entropy: bool = False
    candidates: int = 0
    keep_soft_embeddings: bool = False


@dataclass(frozen=True)
class SampleResult:
    """A few numbers a row. What was not asked for has no columns, or is zero."""

    best: Ints
    drawn: Ints
    confidence: Floats  # of the drawn token, untempered
    probability: Floats  # of the drawn token, tempered; not finite where the logits are not
    entropy: Floats  # tempered, in nats
    candidates: Ints  # likeliest first
    candidate_probability: Floats  # tempered
    candidate_confidence: Floats  # untempered


class Output(Protocol):
    """The output rows of one request, readable until the next step."""

    def sample(self, spec: SampleSpec) -> SampleResult: ...

    def logits(self, rows: Ints) -> Floats:
        """Whole rows, which are large: ask for few."""


@dataclass(frozen=True)
class HostOutput:
    """Logits that are already in host memory. This is the plain path of `Output`."""

    values: Floats

    def logits(self, rows: Ints) -> Floats:
        return self.values[rows]

    def sample(self, spec: SampleSpec) -> SampleResult:
        return sample_in_chunks(self._sample, spec, len(self.values), _HOST_CHUNK)

    def _sample(self, part: slice, spec: SampleSpec) -> SampleResult:
        logits = self.values[part].copy()
        if change := spec.adjustment:
            chosen = logits[:, change.tokens]
            scale = np.where(chosen > 0, 1 / change.repetition, change.repetition)
            logits[:, change.tokens] = chosen * scale + change.bias
        plain = _softmax(logits, 1.0)
        tempered = plain if spec.temperature == 1 else _softmax(logits, spec.temperature)
        drawn = best = logits.argmax(axis=1).astype(np.int32)
        if spec.uniforms is not None:
            drawn = draw(tempered, spec.uniforms)
        entropy = entropy_of(tempered) if spec.entropy else np.zeros(len(best), np.float32)
        candidates = _likeliest(logits, spec.candidates)
        return SampleResult(
            best=best,
            drawn=drawn,
            confidence=plain[np.arange(len(drawn)), drawn],
            probability=tempered[np.arange(len(drawn)), drawn],
            entropy=entropy,
            candidates=candidates,
            candidate_probability=np.take_along_axis(tempered, candidates, axis=1),
            candidate_confidence=np.take_along_axis(plain, candidates, axis=1),
        )


def sample_in_chunks(
    sample_part: Callable[[slice, SampleSpec], SampleResult],
    spec: SampleSpec,
    rows: int,
    chunk: int,
) -> SampleResult:
    """A few rows at a time, so that no memory grows with vocabulary times rows."""
    if rows <= chunk:
        return sample_part(slice(0, rows), spec)
    parts = []
    for start in range(0, rows, chunk):
        part = slice(start, start + chunk)
        uniforms = None if spec.uniforms is None else spec.uniforms[part]
        parts.append(sample_part(part, replace(spec, uniforms=uniforms)))
    columns = ([getattr(part, field.name) for part in parts] for field in fields(SampleResult))
    return SampleResult(*(np.concatenate(column) for column in columns))


def draw(weights: Floats, uniforms: Floats) -> Ints:
    """One column a row, in proportion to its weight."""
    running = weights.cumsum(axis=1, dtype=np.float64)
    below: Ints = (running < uniforms[:, None] * running[:, -1:]).sum(axis=1, dtype=np.int32)
    return below


def entropy_of(probabilities: Floats) -> Floats:
    entropy: Floats = -(probabilities * np.log(np.maximum(probabilities, 1e-30))).sum(axis=1)
    return entropy


def _softmax(logits: Floats, temperature: float) -> Floats:
    with np.errstate(invalid="ignore"):  # reported through `SampleResult.probability`
        weights: Floats = np.exp((logits - logits.max(axis=1, keepdims=True)) / temperature)
        weights /= weights.sum(axis=1, keepdims=True)
    return weights


def _likeliest(logits: Floats, count: int) -> Ints:
    count = min(count, logits.shape[1])
    if count == 0:
        return np.empty((len(logits), 0), np.int32)
    top = np.argpartition(-logits, count - 1, axis=1)[:, :count]
    order = np.argsort(-np.take_along_axis(logits, top, axis=1), axis=1, kind="stable")
    return np.take_along_axis(top, order, axis=1).astype(np.int32)
