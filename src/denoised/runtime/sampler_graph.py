"""Samples a chunk of logits on the device, in one graph for all the requests that have rows in it.

Temperatures, random numbers and logit biases are inputs, so steps that differ only in them run the
same graph. `steps.sampling.sample` is the plain path.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F32, I32, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.groups import power_of_two
from denoised.runtime.runner import Inputs
from denoised.runtime.soft_embeddings import LIKELIEST, TransposedTable, of_likeliest
from denoised.steps.sampling import SampleResult, SampleSpec, SoftEmbeddings

# A request's spec, and which rows of the chunk are its own.
Share = tuple[SampleSpec, slice]

_DRAW_BLOCK = 256
_CANDIDATE_OUTPUTS = "candidates", "candidate_probability", "candidate_confidence"


class SamplerShape(NamedTuple):
    """All that the graph depends on. The graph computes for every row what any row needs."""

    rows: int
    adjusted: int  # logits, rounded up to a power of two so that few graphs serve
    tempered: bool
    draws: bool
    scores: bool
    confidence: bool
    entropy: bool
    candidates: int
    soft_embeddings: frozenset[SoftEmbeddings]

    @classmethod
    def of(cls, shares: Sequence[Share], rows: int) -> "SamplerShape":
        specs = [spec for spec, _ in shares]
        adjusted = 0
        for spec, own_rows in shares:
            if spec.adjustment:
                adjusted += len(spec.adjustment.tokens) * (own_rows.stop - own_rows.start)
        return cls(
            rows=rows,
            adjusted=power_of_two(adjusted) if adjusted else 0,
            tempered=any(spec.temperature != 1 for spec in specs),
            draws=any(spec.uniforms is not None for spec in specs),
            scores=any(spec.given is not None for spec in specs),
            confidence=any(spec.confidence for spec in specs),
            entropy=any(spec.entropy for spec in specs),
            candidates=max(spec.candidates for spec in specs),
            soft_embeddings=frozenset(
                spec.soft_embeddings for spec in specs if spec.soft_embeddings
            ),
        )


class SamplerGraph:
    """A tensor called `index` holds token ids as floats, on which ggml can do arithmetic."""

    def __init__(
        self, g: Graph, logits: Tensor, wanted: SamplerShape, table: TransposedTable | None
    ) -> None:
        self._graph = g
        self._shape = wanted
        self._vocabulary_size = shape(logits)[0]
        self._inputs: dict[str, Tensor] = {}
        if wanted.adjusted:
            logits = self._adjusted(logits)

        best_index = g.reshape(g.cast(g.argmax(logits), F32), 1, wanted.rows)
        best = self._token(best_index)
        scaled = logits
        if wanted.entropy or wanted.tempered:
            # Subtracting the best logit keeps the terms of the entropy's sum small. Tempering does
            # it too, so that a row rounds alike whether or not another asks for its entropy.
            best_logit = g.reshape(g.gather(logits, best), 1, wanted.rows)
            scaled = g.scale_rows(logits, self._input("inverse_temperature"), best_logit)
        tempered = g.softmax(scaled)
        untempered = g.softmax(logits) if wanted.tempered else tempered

        outputs = {}  # by their fields in `SampleResult`
        drawn = best
        if wanted.draws or wanted.scores:
            outputs["best"] = best
            drawn = self._token(self._drawn_index(tempered, best_index))
        outputs["drawn"] = drawn
        outputs["probability"] = g.gather(tempered, drawn)
        if wanted.entropy:
            outputs["entropy"] = self._entropy(scaled, tempered, best)
        if wanted.confidence:
            outputs["confidence"] = g.gather(untempered, drawn)
        if wanted.candidates:
            candidates = self._likeliest(logits, wanted.candidates)
            outputs["candidates"] = candidates
            outputs["candidate_probability"] = g.gather(tempered, candidates)
            outputs["candidate_confidence"] = g.gather(untempered, candidates)
        if wanted.scores:
            drawn_logit = g.reshape(g.gather(logits, drawn), 1, wanted.rows)
            outputs["rank"] = g.sum_rows(g.step(g.sub(logits, drawn_logit)))
        self.outputs = {name: g.output(tensor) for name, tensor in outputs.items()}

        self.soft: dict[SoftEmbeddings, Tensor] = {}
        if table and "likeliest" in wanted.soft_embeddings:
            likeliest = self._likeliest(logits, LIKELIEST)
            self.soft["likeliest"] = g.output(of_likeliest(g, table.table, likeliest, tempered))
        if table and "all" in wanted.soft_embeddings:
            self.soft["all"] = g.output(table.product(g, tempered))

    def inputs(self, shares: Sequence[Share]) -> Inputs:
        inverse_temperature, greedy, not_given = np.ones((3, self._shape.rows), np.float32)
        uniforms, given = np.zeros((2, self._shape.rows), np.float32)
        for spec, rows in shares:
            inverse_temperature[rows] = 1 / spec.temperature
            if spec.uniforms is not None:
                uniforms[rows] = spec.uniforms
                greedy[rows] = 0
            if spec.given is not None:
                given[rows] = spec.given
                not_given[rows] = 0
        values = {
            "inverse_temperature": inverse_temperature,
            "uniforms": uniforms,
            "greedy": greedy,
            "given": given,
            "not_given": not_given,
        }
        if self._shape.adjusted:
            values |= self._adjustments(shares)
        return [(tensor, values[name].view) for name, tensor in self._inputs.items()]

    def results(self, shares: Sequence[Share], read: list[NDArray[Any]]) -> list[SampleResult]:
        """Takes the values of `outputs`, and returns each share's rows of them."""
        count = self._shape.rows
        found = dict(zip(self.outputs, read, strict=True))
        if self._shape.candidates:  # ggml's top-k is unsorted
            confidences = found["candidate_confidence"].reshape(count, -1)
            order = (-confidences).argsort(axis=1, kind="stable")
            for name in _CANDIDATE_OUTPUTS:
                found[name] = np.take_along_axis(found[name].reshape(count, -1), order, axis=1)
        else:
            found |= dict.fromkeys(_CANDIDATE_OUTPUTS, np.empty((count, 0), np.intp))
        zeros = np.zeros(count, np.float32)
        return [
            SampleResult(
                best=found.get("best", found["drawn"])[rows],
                drawn=found["drawn"][rows],
                confidence=found.get("confidence", zeros)[rows],
                probability=found["probability"][rows],
                entropy=found.get("entropy", zeros)[rows],
                candidates=found["candidates"][rows, : spec.candidates],
                candidate_probability=found["candidate_probability"][rows, : spec.candidates],
                candidate_confidence=found["candidate_confidence"][rows, : spec.candidates],
                rank=found.get("rank", zeros)[rows],
            )
            for spec, rows in shares
        ]

    def _drawn_index(self, probabilities: Tensor, best_index: Tensor) -> Tensor:
        """Returns each row's given token if it has one, or else its draw, or else its best."""
        g = self._graph
        index = best_index
        if self._shape.draws:
            drawn = self._draw(probabilities)
            index = g.add(drawn, g.mul(g.sub(best_index, drawn), self._input("greedy")))
        if self._shape.scores:
            unless_given = g.mul(index, self._input("not_given"))
            index = g.add(unless_given, self._input("given"))
        return index

    def _draw(self, probabilities: Tensor) -> Tensor:
        """Draws a block of tokens by its sum, and then a token in it, so it reads the row once."""
        g = self._graph
        rows = self._shape.rows
        block_size = gcd(self._vocabulary_size, _DRAW_BLOCK)
        block_count = self._vocabulary_size // block_size
        blocks = g.reshape(probabilities, block_size, block_count, rows)
        sums = g.reshape(g.sum_rows(blocks), block_count, rows)
        target, passed_blocks = self._passed(sums, self._input("uniforms"))
        block = g.clamp(g.sum_rows(passed_blocks), 0, block_count - 1)

        inside = g.reshape(g.get_rows(blocks, g.cast(block, I32)), block_size, rows)
        rest = g.sub(target, g.sum_rows(g.mul(sums, passed_blocks)))
        # Rounding must not carry the draw past the block's first or last possible token.
        fraction = g.clamp(g.div(rest, g.sum_rows(inside)), 1e-7, 1 - 1e-6)
        _, passed_tokens = self._passed(inside, fraction)
        return g.add(g.scale(block, block_size), g.sum_rows(passed_tokens))

    def _passed(self, weights: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
        """Returns that fraction of each row's total, and a 1 for each running sum below it."""
        g = self._graph
        running = g.cumsum(weights)
        total = g.contiguous(g.columns(running, shape(weights)[0] - 1, 1))
        target = g.mul(total, fraction)
        shortfall = g.scale(g.sub(running, target), -1.0)
        return target, g.step(shortfall)

    def _entropy(self, scaled: Tensor, probabilities: Tensor, best: Tensor) -> Tensor:
        """The best token's scaled logit is 0, so a token's logprob is its own plus the best's."""
        g = self._graph
        sizes = (self._vocabulary_size, 1, self._shape.rows)
        mean_logit = g.matmul_f32(g.reshape(scaled, *sizes), g.reshape(probabilities, *sizes))
        best_logprob = g.log(g.gather(probabilities, best))
        return g.scale(g.add(mean_logit, best_logprob), -1.0)

    def _likeliest(self, logits: Tensor, count: int) -> Tensor:
        g = self._graph
        tokens = g.top_k_unsorted(logits, min(count, self._vocabulary_size))
        return self._token(g.cast(tokens, F32))

    def _token(self, index: Tensor) -> Tensor:
        # On a row of NaN a GPU's index can be anything, and it is about to be used as an address.
        g = self._graph
        return g.cast(g.clamp(index, 0, self._vocabulary_size - 1), I32)

    def _adjusted(self, logits: Tensor) -> Tensor:
        """Changes single logits in a copy, so that nothing as long as the vocabulary is sent."""
        g = self._graph
        count = self._shape.adjusted
        flat = g.reshape(g.contiguous(logits), 1, self._vocabulary_size * self._shape.rows)
        places = g.input(I32, count)
        self._inputs["places"] = places
        old = g.get_rows(flat, places)
        new = g.add(g.mul(old, self._input("repetition", count)), self._input("bias", count))
        new = g.add(new, g.mul(g.relu(old), self._input("above_zero", count)))
        return g.reshape(g.set_rows(flat, new, places), *shape(logits))

    def _adjustments(self, shares: Sequence[Share]) -> dict[str, NDArray[Any]]:
        parts = []
        for spec, rows in shares:
            change = spec.adjustment
            if change:
                starts = np.arange(rows.start, rows.stop, dtype=np.int32) * self._vocabulary_size
                own_places = starts[:, None] + change.tokens
                biases = change.biases(len(starts))
                parts.append(np.broadcast_arrays(own_places, biases, change.repetition))
        # The padding repeats earlier entries, which write the same values again.
        places, bias, repetition = (
            np.resize(np.concatenate(column, axis=None), self._shape.adjusted)
            for column in zip(*parts, strict=True)
        )
        # The penalty multiplies a negative logit, and divides a positive one.
        above_zero = 1 / repetition - repetition
        return {"places": places, "bias": bias, "repetition": repetition, "above_zero": above_zero}

    def _input(self, name: str, count: int | None = None) -> Tensor:
        """Adds an input of floats, by default one for each row."""
        self._inputs[name] = self._graph.input(F32, 1, count or self._shape.rows)
        return self._inputs[name]
