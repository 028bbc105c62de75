"""Samples a chunk of logits on the device, in one graph for all the requests that have rows in it.

Temperatures, random numbers and logit biases are inputs, so steps that differ only in them run the
same graph. `steps.sample` is the plain path.
"""

from collections.abc import Sequence
from dataclasses import fields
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


class SamplerShape(NamedTuple):
    """All that the graph depends on. It computes for every row what any of them needs."""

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
        adjusted = sum(
            len(spec.adjustment.tokens) * (own.stop - own.start)
            for spec, own in shares
            if spec.adjustment
        )
        return cls(
            rows=rows,
            adjusted=adjusted and power_of_two(adjusted),
            tempered=any(spec.temperature != 1 for spec in specs),
            draws=any(spec.uniforms is not None for spec in specs),
            scores=any(spec.given is not None for spec in specs),
            confidence=any(spec.confidence for spec in specs),
            entropy=any(spec.entropy for spec in specs),
            candidates=max(spec.candidates for spec in specs),
            soft_embeddings=frozenset(s.soft_embeddings for s in specs if s.soft_embeddings),
        )


class SamplerGraph:
    def __init__(
        self, g: Graph, logits: Tensor, of: SamplerShape, table: TransposedTable | None
    ) -> None:
        self._graph, self._shape, self._vocabulary_size = g, of, shape(logits)[0]
        self._inputs: dict[str, Tensor] = {}
        logits = self._adjusted(logits) if of.adjusted else logits
        index = g.reshape(g.cast(g.argmax(logits), F32), 1, of.rows)
        best, scores = self._token(index), logits
        if of.entropy or of.tempered:
            # Measured from the best, the terms of the entropy's sum are small. It is done for all,
            # so that a row rounds alike whatever the others ask for.
            origins = g.reshape(g.gather(logits, best), 1, of.rows)
            scores = g.scale_rows(logits, self._input("inverse_temperature", of.rows), origins)
        tempered = g.softmax(scores)
        plain = g.softmax(logits) if of.tempered else tempered
        chosen = self._draw(tempered, index) if of.draws else index
        if of.scores:
            unless_given = g.mul(chosen, self._input("not_given", of.rows))
            chosen = g.add(unless_given, self._input("given", of.rows))
        drawn = best if chosen is index else self._token(chosen)
        found = {} if drawn is best else {"best": best}
        found |= {"drawn": drawn, "probability": g.gather(tempered, drawn)}
        if of.entropy:
            columns = (g.reshape(x, self._vocabulary_size, 1, of.rows) for x in (scores, tempered))
            negative = g.add(g.matmul_f32(*columns), g.log(g.gather(tempered, best)))
            found["entropy"] = g.scale(negative, -1.0)
        if of.confidence:
            found["confidence"] = g.gather(plain, drawn)
        if of.candidates:
            found["candidates"] = top = self._likeliest(logits, of.candidates)
            found["candidate_probability"] = g.gather(tempered, top)
            found["candidate_confidence"] = g.gather(plain, top)
        if of.scores:
            own = g.reshape(g.gather(logits, drawn), 1, of.rows)
            found["rank"] = g.sum_rows(g.step(g.sub(logits, own)))
        self.outputs = {name: g.output(tensor) for name, tensor in found.items()}
        self.soft: dict[SoftEmbeddings | None, Tensor] = {}
        if table and "likeliest" in of.soft_embeddings:
            top = self._likeliest(logits, LIKELIEST)
            self.soft["likeliest"] = g.output(of_likeliest(g, table.table, top, tempered))
        if table and "all" in of.soft_embeddings:
            self.soft["all"] = g.output(table.product(g, tempered))

    def inputs(self, shares: Sequence[Share]) -> Inputs:
        inverse, greedy, not_given = np.ones((3, self._shape.rows), np.float32)
        uniforms, given = np.zeros((2, self._shape.rows), np.float32)
        for spec, rows in shares:
            inverse[rows], greedy[rows] = 1 / spec.temperature, spec.uniforms is None
            uniforms[rows] = 0 if spec.uniforms is None else spec.uniforms
            if spec.given is not None:
                given[rows], not_given[rows] = spec.given, 0
        values = {"inverse_temperature": inverse, "uniforms": uniforms, "greedy": greedy}
        values |= {"given": given, "not_given": not_given}
        values |= self._adjustments(shares) if self._shape.adjusted else {}
        return [(tensor, values[name].view) for name, tensor in self._inputs.items()]

    def results(self, shares: Sequence[Share], read: list[NDArray[Any]]) -> list[SampleResult]:
        count = self._shape.rows
        found = {n: each.reshape(count, -1) for n, each in zip(self.outputs, read, strict=True)}
        zeros = np.zeros((count, 1), np.float32)
        order = (-found.get("candidate_confidence", zeros[:, :0])).argsort(axis=1, kind="stable")
        columns = [
            found.get("best", found["drawn"]),
            *(found.get(n, zeros) for n in ("drawn", "confidence", "probability", "entropy")),
        ]
        ranked = [
            np.take_along_axis(found[name], order, axis=1) if name in found else order
            for name in ("candidates", "candidate_probability", "candidate_confidence")
        ]
        parts = [
            [each[rows, 0] for each in columns]
            + [each[rows, : spec.candidates] for each in ranked]
            + [found.get("rank", zeros)[rows, 0]]
            for spec, rows in shares
        ]
        names = [field.name for field in fields(SampleResult)]
        return [SampleResult(**dict(zip(names, part, strict=True))) for part in parts]

    def _draw(self, probabilities: Tensor, best: Tensor) -> Tensor:
        """Draws a block of tokens by its sum, and then a token in it, so it reads the row once."""
        g, rows = self._graph, self._shape.rows
        size = gcd(self._vocabulary_size, _DRAW_BLOCK)
        count = self._vocabulary_size // size
        blocks = g.reshape(probabilities, size, count, rows)
        sums = g.reshape(g.sum_rows(blocks), count, rows)
        target, passed = self._passed(sums, self._input("uniforms", rows))
        block = g.clamp(g.sum_rows(passed), 0, count - 1)
        inside = g.reshape(g.get_rows(blocks, g.cast(block, I32)), size, rows)
        rest = g.sub(target, g.sum_rows(g.mul(sums, passed)))
        # Rounding must not carry the draw past the block's first or last possible token.
        _, passed = self._passed(inside, g.clamp(g.div(rest, g.sum_rows(inside)), 1e-7, 1 - 1e-6))
        drawn = g.add(g.scale(block, size), g.sum_rows(passed))
        greedy = self._input("greedy", rows)
        return g.add(drawn, g.mul(g.sub(best, drawn), greedy))

    def _passed(self, weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Returns that share of each row's total, and a 1 for each running sum that is below it."""
        g = self._graph
        running = g.cumsum(weights)
        target = g.mul(g.contiguous(g.columns(running, shape(weights)[0] - 1, 1)), share)
        return target, g.step(g.scale(g.sub(running, target), -1.0))

    def _likeliest(self, logits: Tensor, count: int) -> Tensor:
        g = self._graph
        return self._token(g.cast(g.top_k_unsorted(logits, min(count, self._vocabulary_size)), F32))

    def _token(self, index: Tensor) -> Tensor:
        # On a row of NaN a GPU's index can be anything, and it is about to be used as an address.
        return self._graph.cast(self._graph.clamp(index, 0, self._vocabulary_size - 1), I32)

    def _adjusted(self, logits: Tensor) -> Tensor:
        """Changes single logits in a copy, so that nothing as long as the vocabulary is sent."""
        g, count = self._graph, self._shape.adjusted
        flat = g.reshape(g.contiguous(logits), 1, self._vocabulary_size * self._shape.rows)
        places = self._inputs["places"] = g.input(I32, count)
        old = g.get_rows(flat, places)
        new = g.add(g.mul(old, self._input("repetition", count)), self._input("bias", count))
        new = g.add(new, g.mul(g.relu(old), self._input("above_zero", count)))
        return g.reshape(g.set_rows(flat, new, places), *shape(logits))

    def _adjustments(self, shares: Sequence[Share]) -> dict[str, NDArray[Any]]:
        parts = []
        for spec, rows in shares:
            if change := spec.adjustment:
                starts = np.arange(rows.start, rows.stop, dtype=np.int32) * self._vocabulary_size
                each = (
                    starts[:, None] + change.tokens,
                    change.biases(len(starts)),
                    change.repetition,
                )
                parts.append(np.broadcast_arrays(*each))
        # The padding repeats earlier entries, which write the same values again.
        places, bias, repetition = (
            np.resize(np.concatenate(column, axis=None), self._shape.adjusted)
            for column in zip(*parts, strict=True)
        )
        above_zero = 1 / repetition - repetition
        return {"places": places, "bias": bias, "repetition": repetition, "above_zero": above_zero}

    def _input(self, name: str, rows: int) -> Tensor:
        self._inputs[name] = self._graph.input(F32, 1, rows)
        return self._inputs[name]
