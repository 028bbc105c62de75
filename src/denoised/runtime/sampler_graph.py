"""Samples a chunk of logits on the device, in one graph for all the requests that have rows in it.

Temperatures, random numbers and logit biases are inputs, so steps that differ only in them run the
same graph. `steps.sampling.sample` is the plain path.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F32, I32, Tensor, shape
from denoised.runtime.graph import Graph
from denoised.runtime.groups import power_of_two
from denoised.runtime.logit_blocks import BlockSoftmax, LogitBlocks
from denoised.runtime.runner import Inputs
from denoised.runtime.soft_embeddings import LIKELIEST, TransposedTable, of_likeliest
from denoised.steps.sampling import SampleResult, SampleSpec, SoftEmbeddings

# A request's spec, and which rows of the chunk are its own.
Share = tuple[SampleSpec, slice]

_CANDIDATE_OUTPUTS = "candidates", "candidate_probability", "candidate_confidence"


class SamplerShape(NamedTuple):
    """All that the graph depends on. The graph computes for every row what any row needs."""

    rows: int
    adjusted: int  # logits, rounded up to a power of two so that few graphs serve
    tempered: bool
    draws: bool
    greedy: bool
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
            greedy=any(spec.uniforms is None for spec in specs),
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

        blocks = LogitBlocks(g, logits)
        is_scaled = wanted.entropy or wanted.tempered
        tempered = BlockSoftmax(blocks, self._input("inverse_temperature") if is_scaled else None)
        untempered = (
            BlockSoftmax(blocks, None) if wanted.tempered and wanted.confidence else tempered
        )

        outputs = {}  # by their fields in `SampleResult`
        drawn = g.cast(blocks.best_index, I32)
        if wanted.draws or wanted.scores:
            outputs["best"] = drawn
            drawn = g.cast(self._drawn_index(tempered, blocks.best_index), I32)
        drawn_logit = blocks.logits_of(drawn)
        outputs["drawn"] = drawn
        outputs["probability"] = tempered.probability(drawn_logit)
        if wanted.entropy:
            outputs["entropy"] = tempered.entropy()
        if wanted.confidence:
            outputs["confidence"] = untempered.probability(drawn_logit)

        likeliest = blocks.likeliest(LIKELIEST) if "likeliest" in wanted.soft_embeddings else None
        if wanted.candidates:
            if likeliest and wanted.candidates <= LIKELIEST:
                candidates = likeliest
            else:
                candidates = blocks.likeliest(wanted.candidates)
            candidate_logits = blocks.logits_of(candidates)
            outputs["candidates"] = candidates
            outputs["candidate_logits"] = candidate_logits
            outputs["candidate_probability"] = tempered.probability(candidate_logits)
            if wanted.confidence:
                outputs["candidate_confidence"] = untempered.probability(candidate_logits)
        if wanted.scores:
            outputs["rank"] = g.sum_rows(g.step(g.sub(logits, drawn_logit)))
        self.outputs = {name: g.output(tensor) for name, tensor in outputs.items()}

        self.soft: dict[SoftEmbeddings, Tensor] = {}
        if table and likeliest:
            shares = tempered.among(blocks.logits_of(likeliest))
            self.soft["likeliest"] = g.output(of_likeliest(g, table.table, likeliest, shares))
        if table and "all" in wanted.soft_embeddings:
            self.soft["all"] = g.output(table.product(g, tempered.every_probability()))

    def inputs(self, shares: Sequence[Share]) -> Inputs:
        inverse_temperature, greedy, not_given = np.ones((3, self._shape.rows), np.float32)
        uniforms = np.full(self._shape.rows, 0.5, np.float32)
        given = np.zeros(self._shape.rows, np.float32)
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
            order = (-found["candidate_logits"].reshape(count, -1)).argsort(axis=1, kind="stable")
            found.setdefault("candidate_confidence", np.zeros(order.shape, np.float32))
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

    def _drawn_index(self, softmax: BlockSoftmax, best_index: Tensor) -> Tensor:
        """Returns each row's given token if it has one, or else its draw, or else its best."""
        g = self._graph
        index = best_index
        if self._shape.draws:
            index = softmax.draw(self._input("uniforms"))
            if self._shape.greedy:
                index = g.add(index, g.mul(g.sub(best_index, index), self._input("greedy")))
        if self._shape.scores:
            unless_given = g.mul(index, self._input("not_given"))
            index = g.add(unless_given, self._input("given"))
            index = g.clamp(index, 0, self._vocabulary_size - 1)
        return index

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
