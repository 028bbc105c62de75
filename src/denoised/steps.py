"""What a decoder asks of a step, and what it gets back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import astuple, dataclass, fields, replace
from enum import Enum, auto
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
SoftEmbeddings = Literal["likeliest", "all"]  # the tokens that a row's expected embedding sums over

# Far below any logit, yet finite, so that no arithmetic on it gives NaN.
NEVER = -1e9
HOST_CHUNK = 16  # rows that NumPy samples at once
MOST_HOST_OUTPUTS = 512  # rows of logits that a llama.cpp context holds; more take another pass


class Attention(Enum):
    BIDIRECTIONAL = auto()  # every row sees the first `kv_length` positions
    CAUSAL = auto()  # prefill: a row sees its own causal block, and all before it
    CANVAS = auto()  # every row sees the prefix and all the other rows
    BLOCK = auto()  # a row sees the prefix, and the rows up to its `last_visible`


@dataclass(frozen=True)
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
        banned = (np.arange(rows) < self.early_rows)[:, None] & np.isin(self.tokens, [*self.ends])
        return np.where(banned, np.float32(NEVER), self.bias)


@dataclass(frozen=True)
class SampleSpec:
    """Which numbers to compute from each row of logits."""

    temperature: float = 1.0
    uniforms: Floats | None = None  # one in (0, 1) a row to draw a token; None takes the best
    adjustment: Adjustment | None = None
    confidence: bool = False
    entropy: bool = False
    candidates: int = 0
    soft_embeddings: SoftEmbeddings | None = None  # to keep for the next step
    given: Ints | None = None  # a token for each row, which counts as drawn, and so is scored

    def __getitem__(self, rows: slice) -> "SampleSpec":
        spec = self if self.uniforms is None else replace(self, uniforms=self.uniforms[rows])
        if (change := self.adjustment) and change.early_rows > 0:
            change = replace(change, early_rows=change.early_rows - rows.start)
            spec = replace(spec, adjustment=change)
        return spec if self.given is None else replace(spec, given=self.given[rows])


@dataclass(frozen=True)
class Segment:
    """One sequence's work in a step. Its K/V replaces what the context held at these positions."""

    tokens: Ints
    start: int
    kv_length: int
    attention: Attention
    outputs: Ints  # indices into `tokens` of the rows that need logits
    sampling: SampleSpec | None = None  # of those rows; None leaves only their logits to read
    conditioned: bool = False  # add the soft embeddings that the last step kept
    causal_block: int = 1  # with causal attention, rows see each other in blocks of this many
    last_visible: Ints | None = None  # for each row, an index into `tokens`; None is the last
    draft_rows: int = 0  # the draft adapter, if there is one, applies to this many last rows

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.start + len(self.tokens), dtype=np.int32)

    def first_visible(self, window: int) -> Ints:
        """For each row, the first position that it sees in a layer with this window."""
        if not window:
            return np.zeros(len(self.tokens), np.int32)
        if self.attention is Attention.CAUSAL:
            return np.maximum(self.positions - window + 1, 0)
        # A canvas's window does not slide with its rows: all see the same end of the prefix.
        return np.full(len(self.tokens), max(self.start - window + 1, 0), np.int32)

    @property
    def visible_ends(self) -> Ints:
        """For each row, the position after the last that it sees."""
        if self.attention is Attention.CAUSAL:
            block_ends = (self.positions // self.causal_block + 1) * self.causal_block
            return np.minimum(block_ends, self.kv_length)
        if self.last_visible is not None:
            return self.last_visible + np.int32(self.start + 1)
        return np.full(len(self.tokens), self.kv_length, np.int32)

    @property
    def is_prefill(self) -> bool:
        return not len(self.outputs)


@dataclass(frozen=True)
class SampleResult:
    """A few numbers a row. Only those that the spec asked for have a meaning."""

    best: Ints
    drawn: Ints
    confidence: Floats  # of the drawn token, untempered
    probability: Floats  # of the drawn token, tempered; not finite where the logits are not
    entropy: Floats  # tempered, in nats
    candidates: Ints  # likeliest first
    candidate_probability: Floats  # tempered
    candidate_confidence: Floats  # untempered
    rank: Floats  # of a given token: how many are likelier


@dataclass(frozen=True)
class Output:
    """What a step gives back for one segment."""

    samples: SampleResult  # it has no rows where the segment has no `sampling`
    logits: Callable[[Ints], Floats]  # whole rows, by index into `outputs`, until the next step


@dataclass(frozen=True)
class StepCost:
    """The time that one sequence adds to the engine's work with a step. Only the ratios matter."""

    fixed: float  # its share of reading the weights, and reading its own keys
    row: float
    adapter: float  # if the draft adapter applies to any row

    def of(self, rows: int) -> float:
        return self.fixed + self.row * rows


@dataclass
class StepStats:
    """The steps of one reply, and where their time went."""

    steps: int = 0
    blocks: int = 0
    retries: int = 0
    positions: int = 0  # after the prompt that were denoised, padding included
    batch_sizes: int = 0  # summed over the steps
    context_seconds: float = 0.0
    prefill_seconds: float = 0.0
    denoising_seconds: float = 0.0

    @property
    def batch_size(self) -> float:
        return self.batch_sizes / max(self.steps, 1)

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def host_output(logits: Floats, spec: SampleSpec | None) -> Output:
    return Output(sample(logits, spec) if spec else joined([]), logits.__getitem__)


def sample(logits: Floats, spec: SampleSpec) -> SampleResult:
    """Samples in NumPy, a few rows at a time. It is the plain path of the sampler graph."""
    chunks = (slice(at, at + HOST_CHUNK) for at in range(0, len(logits), HOST_CHUNK))
    return joined([_sample(logits[rows].copy(), spec[rows]) for rows in chunks])


def joined(parts: Sequence[SampleResult]) -> SampleResult:
    if len(parts) == 1:
        return parts[0]
    columns = ([getattr(part, field.name) for part in parts] for field in fields(SampleResult))
    return SampleResult(*(np.concatenate(column or [[]]) for column in columns))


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
