"""Samples a chunk of logits on the device, in one graph for all the requests that have rows in it.

Temperatures, random numbers and logit biases are inputs, so steps that differ only in them run the
same graph. `steps.sample` is the plain path.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F32, I32, Tensor
from denoised.runtime.graph import Graph, shape
from denoised.runtime.soft_embeddings import soft_embeddings
from denoised.runtime.store import read, write
from denoised.steps import SampleResult, SampleSpec

# A request's spec, and which rows of the chunk are its own.
Share = tuple[SampleSpec, slice]


class SamplerShape(NamedTuple):
    """All that the graph depends on. It computes for every row what any of them needs."""

    rows: int
    adjusted: int  # logits, rounded up to a power of two so that few graphs serve
    tempered: bool
    draws: bool
    confidence: bool
    entropy: bool
    candidates: int
    soft_embeddings: bool

    @classmethod
    def of(cls, shares: Sequence[Share]) -> "SamplerShape":
        specs = [spec for spec, _ in shares]
        adjusted = sum(
            len(spec.adjustment.tokens) * (rows.stop - rows.start)
            for spec, rows in shares
            if spec.adjustment
        )
        return cls(
            rows=shares[-1][1].stop,
            adjusted=adjusted and 1 << (adjusted - 1).bit_length(),
            tempered=any(spec.temperature != 1 for spec in specs),
            draws=any(spec.uniforms is not None for spec in specs),
            confidence=any(spec.confidence for spec in specs),
            entropy=any(spec.entropy for spec in specs),
            candidates=max(spec.candidates for spec in specs),
            soft_embeddings=any(spec.keep_soft_embeddings for spec in specs),
        )


class SamplerGraph:
    def __init__(self, logits: Tensor, table: Sequence[Tensor], of: SamplerShape, g: Graph) -> None:
        """`table` is the transposed embedding table, if the model has self-conditioning."""
        self._graph, self._shape, self._vocabulary_size = g, of, shape(logits)[0]
        self._inputs: dict[str, Tensor] = {}
        logits = g.rows(logits, 0, of.rows)
        logits = self._adjusted(logits) if of.adjusted else logits
        tempered = plain = g.softmax(logits)
        if of.tempered:
            tempered = g.softmax(g.mul(logits, self._input("inverse_temperature", of.rows)))
        best = g.reshape(g.cast(g.argmax(logits), F32), 1, of.rows)
        drawn = self._token(self._draw(tempered, best) if of.draws else best)
        found = {"best": self._token(best)} if of.draws else {}
        found |= {"drawn": drawn, "probability": g.gather(tempered, drawn)}
        if of.confidence:
            found["confidence"] = g.gather(plain, drawn)
        if of.entropy:
            surprise = g.log(g.clamp(tempered, 1e-30, 1.0))
            found["entropy"] = g.scale(g.sum_rows(g.mul(surprise, tempered)), -1.0)
        if of.candidates:
            top = g.top_k_unsorted(logits, min(of.candidates, self._vocabulary_size))
            found["candidates"] = top = self._token(g.cast(top, F32))
            found["candidate_probability"] = g.gather(tempered, top)
            found["candidate_confidence"] = g.gather(plain, top)
        self._outputs = {name: g.output(tensor) for name, tensor in found.items()}
        self.soft = None
        if table and of.soft_embeddings:
            self.soft = g.output(soft_embeddings(g, table, tempered))

    def feed(self, shares: Sequence[Share]) -> None:
        inverse, uniforms, greedy = np.zeros((3, self._shape.rows), np.float32)
        for spec, rows in shares:
            inverse[rows], greedy[rows] = 1 / spec.temperature, spec.uniforms is None
            uniforms[rows] = 0 if spec.uniforms is None else spec.uniforms
        values = {"inverse_temperature": inverse, "uniforms": uniforms, "greedy": greedy}
        values |= self._adjustments(shares) if self._shape.adjusted else {}
        for name, tensor in self._inputs.items():
            write(tensor, values[name])

    def read(self, shares: Sequence[Share]) -> list[SampleResult]:
        count = self._shape.rows
        found: dict[str, NDArray[Any]] = {
            name: read(each).reshape(count, -1) for name, each in self._outputs.items()
        }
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
            [each[rows, 0] for each in columns] + [each[rows, : spec.candidates] for each in ranked]
            for spec, rows in shares
        ]
        return [SampleResult(*part) for part in parts]

    def _draw(self, probabilities: Tensor, best: Tensor) -> Tensor:
        """Counts the running sums that lie below a uniform share of their total."""
        g, rows = self._graph, self._shape.rows
        running = g.cumsum(probabilities)
        total = g.contiguous(g.columns(running, self._vocabulary_size - 1, 1))
        target = g.mul(total, self._input("uniforms", rows))
        below = g.sum_rows(g.step(g.scale(g.sub(running, target), -1.0)))
        # A greedy row's share is 0, so it counts none, and takes its best token instead.
        return g.add(below, g.mul(best, self._input("greedy", rows)))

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
                each = starts[:, None] + change.tokens, change.bias, change.repetition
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
