"""What a step computes from each row of logits, and the same in plain NumPy."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

import numpy as np

from denoised.steps.arrays import Floats, Ints

SoftEmbeddings = Literal["likeliest", "all"]  # the tokens that a row's expected embedding sums over

# Far below any logit, yet finite, so that no arithmetic on it gives NaN.
NEVER = -1e9
HOST_CHUNK = 16  # rows that NumPy samples at once


@dataclass(frozen=True, kw_only=True)
class Adjustment:
    """Changes to a few tokens' logits: the repetition penalty first, then the bias."""

    tokens: Ints
    bias: Floats
    repetition: Floats
    ends: Collection[int] = ()  # among `tokens`, and banned from the first `early_rows` rows
    early_rows: int = 0

    def biases(self, rows: int) -> Floats:
        """Returns the bias, with a row for each row of logits if they differ."""
        if self.early_rows <= 0:
            return self.bias
        is_early = np.arange(rows) < self.early_rows
        is_end = np.isin(self.tokens, list(self.ends))
        return np.where(is_early[:, None] & is_end, np.float32(NEVER), self.bias)


@dataclass(frozen=True, kw_only=True)
class SampleSpec:
    """Which numbers to compute from each row of logits."""

    temperature: float = 1.0
    uniforms: Floats | None = None  # one in (0, 1) a row to draw a token; None takes the best
    adjustment: Adjustment | None = None
    confidence: bool = False  # of the drawn token, and of the candidates
    entropy: bool = False
    candidates: int = 0
    soft_embeddings: SoftEmbeddings | None = None  # to keep for the next step
    given: Ints | None = None  # a token for each row, which counts as drawn, and so is scored

    def __getitem__(self, rows: slice) -> "SampleSpec":
        spec = self
        if self.uniforms is not None:
            spec = replace(spec, uniforms=self.uniforms[rows])
        if self.given is not None:
            spec = replace(spec, given=self.given[rows])
        if self.adjustment and self.adjustment.early_rows > 0:
            early_rows = self.adjustment.early_rows - rows.start
            spec = replace(spec, adjustment=replace(self.adjustment, early_rows=early_rows))
        return spec


@dataclass(frozen=True, kw_only=True)
class SampleResult:
    """A few numbers for each row. Only those that the spec asked for have a meaning."""

    best: Ints
    drawn: Ints
    confidence: Floats  # of the drawn token, untempered
    probability: Floats  # of the drawn token, tempered; not finite where the logits are not
    entropy: Floats  # tempered, in nats
    candidates: Ints  # likeliest first
    candidate_probability: Floats  # tempered
    candidate_confidence: Floats  # untempered
    rank: Floats  # of a given token: how many are likelier


def sample(logits: Floats, spec: SampleSpec) -> SampleResult:
    """Samples in NumPy, a few rows at a time. The sampler graph is tested against this."""
    chunks = (slice(start, start + HOST_CHUNK) for start in range(0, len(logits), HOST_CHUNK))
    return joined([_sample(logits[rows].copy(), spec[rows]) for rows in chunks])


def joined(parts: Sequence[SampleResult]) -> SampleResult:
    if len(parts) == 1:
        return parts[0]
    columns = {}
    for field in fields(SampleResult):
        pieces = [getattr(part, field.name) for part in parts]
        columns[field.name] = np.concatenate(pieces or [[]])
    return SampleResult(**columns)


def _sample(logits: Floats, spec: SampleSpec) -> SampleResult:
    if change := spec.adjustment:
        chosen = logits[:, change.tokens]
        scale = np.where(chosen > 0, 1 / change.repetition, change.repetition)
        logits[:, change.tokens] = chosen * scale + change.biases(len(logits))
    plain = _softmax(logits, 1.0)
    tempered = plain if spec.temperature == 1 else _softmax(logits, spec.temperature)
    best = logits.argmax(axis=1).astype(np.int32)
    drawn = best if spec.uniforms is None else draw(tempered, spec.uniforms)
    rank = np.zeros(len(best), np.float32)
    if spec.given is not None:
        drawn = spec.given
        rank += (logits > np.take_along_axis(logits, drawn[:, None], axis=1)).sum(axis=1)
    candidates = _likeliest(logits, spec.candidates)
    return SampleResult(
        best=best,
        drawn=drawn,
        confidence=plain[np.arange(len(drawn)), drawn],
        probability=tempered[np.arange(len(drawn)), drawn],
        entropy=entropy_of(tempered) if spec.entropy else np.zeros(len(best), np.float32),
        candidates=candidates,
        candidate_probability=np.take_along_axis(tempered, candidates, axis=1),
        candidate_confidence=np.take_along_axis(plain, candidates, axis=1),
        rank=rank,
    )


def draw(weights: Floats, uniforms: Floats) -> Ints:
    """Draws one column for each row, in proportion to its weight."""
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
