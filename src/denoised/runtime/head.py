"""From hidden rows to a few numbers each, on the device: the fast path of `Output`.

The head is a graph of its own, so that which rows need logits never changes the layers' graph.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F32, I32, Tensor
from denoised.runtime.graph import Graph
from denoised.runtime.network import Network
from denoised.runtime.scheduler import Scheduler
from denoised.runtime.soft_embeddings import soft_embeddings
from denoised.runtime.store import read, write
from denoised.steps import Adjustment, Floats, Ints, Question, Summary, summarise_in_chunks


class HeadGraph:
    def __init__(self, graph: Graph, network: Network, hidden: Tensor, rows: Ints) -> None:
        self._graph = graph
        self._network = network
        self._vocabulary_size = network.vocabulary_size
        self.count = len(rows)
        self.inputs: dict[Tensor, NDArray[np.generic]] = {}
        self.outputs: dict[str, Tensor] = {}
        self._logits = network.logits(graph, graph.get_rows(hidden, self._input(I32, rows)))

    def keep_logits(self) -> None:
        self.outputs = {"logits": self._graph.output(self._logits)}

    def summarise(self, question: Question, soft: Tensor | None, first_row: int) -> None:
        g = self._graph
        logits = self._adjusted(question.adjustment) if question.adjustment else self._logits
        tempered = g.softmax(logits, 1 / question.temperature)
        plain = tempered if question.temperature == 1 else g.softmax(logits)
        best = self._token(g.cast(g.argmax(logits), F32))
        drawn = best if question.uniforms is None else self._draw(tempered, question.uniforms)
        found = {"best": best, "drawn": drawn, "probability": g.gather(tempered, drawn)}
        if question.confidence:
            found["confidence"] = g.gather(plain, drawn)
        if question.entropy:
            surprise = g.log(g.clamp(tempered, 1e-30, 1.0))
            found["entropy"] = g.scale(g.sum_rows(g.mul(surprise, tempered)), -1.0)
        if question.candidates:
            top = g.top_k_unsorted(logits, min(question.candidates, self._vocabulary_size))
            top = self._valid(g.cast(top, F32))
            found["candidates"] = top
            found["candidate_probability"] = g.gather(tempered, top)
            found["candidate_confidence"] = g.gather(plain, top)
        self.outputs = {name: g.output(tensor) for name, tensor in found.items()}
        if soft and question.keep_soft_embeddings:
            expected = soft_embeddings(g, self._network.transposed_embeddings, tempered)
            g.run(g.copy_into(expected, g.rows(soft, first_row, self.count)))

    def _draw(self, probabilities: Tensor, uniforms: Floats) -> Tensor:
        """Counts the running sums that lie below a uniform share of their total."""
        g = self._graph
        running = g.cumsum(probabilities)
        total = g.contiguous(g.columns(running, self._vocabulary_size - 1, 1))
        target = g.mul(total, g.reshape(self._input(F32, uniforms), 1, self.count))
        return self._token(g.sum_rows(g.step(g.scale(g.sub(running, target), -1.0))))

    def _token(self, index: Tensor) -> Tensor:
        return self._valid(self._graph.reshape(index, 1, self.count))

    def _valid(self, index: Tensor) -> Tensor:
        # On a row of NaN a GPU's index can be anything, and it is about to be used as an address.
        return self._graph.cast(self._graph.clamp(index, 0, self._vocabulary_size - 1), I32)

    def _adjusted(self, change: Adjustment) -> Tensor:
        """Changes the logits in place, so that nothing as long as the vocabulary is sent."""
        g, size = self._graph, len(change.tokens)

        def column(values: NDArray[np.floating]) -> Tensor:
            return g.reshape(self._input(F32, values), 1, size)

        in_each_row = self._input(I32, np.tile(change.tokens, self.count))
        old = g.gather(self._logits, g.reshape(in_each_row, size, self.count))
        above_zero = g.mul(g.relu(old), column(1 / change.repetition - change.repetition))
        new = g.add(g.add(g.mul(old, column(change.repetition)), above_zero), column(change.bias))
        as_rows = g.reshape(self._logits, 1, self._vocabulary_size, self.count)
        changed = g.set_rows(as_rows, new, self._input(I32, change.tokens))
        return g.reshape(changed, self._vocabulary_size, self.count)

    def _input(self, kind: int, values: NDArray[np.generic]) -> Tensor:
        tensor = self._graph.input(kind, len(values))
        self.inputs[tensor] = values.astype(np.int32 if kind == I32 else np.float32)
        return tensor


@dataclass(frozen=True)
class DeviceOutput:
    scheduler: Scheduler
    network: Network
    hidden: Tensor
    rows: Ints  # of `hidden`
    chunk: int
    soft: Tensor | None  # where the context keeps soft embeddings

    def summary(self, question: Question) -> Summary:
        return summarise_in_chunks(self._summary, question, len(self.rows), self.chunk)

    def logits(self, rows: Ints) -> Floats:
        parts = []
        for start in range(0, len(rows), self.chunk):
            head = self.build(self.rows[rows[start : start + self.chunk]])
            head.keep_logits()
            parts.append(self._compute(head)["logits"])
        return np.concatenate(parts)

    def build(self, rows: Ints) -> HeadGraph:
        return HeadGraph(self.scheduler.new_graph(), self.network, self.hidden, rows)

    def _compute(self, head: HeadGraph) -> dict[str, NDArray[Any]]:
        self.scheduler.allocate()
        for tensor, values in head.inputs.items():
            write(tensor, values)
        self.scheduler.compute()
        return {name: read(tensor).reshape(head.count, -1) for name, tensor in head.outputs.items()}

    def _summary(self, part: slice, question: Question) -> Summary:
        head = self.build(self.rows[part])
        head.summarise(question, self.soft, part.start)
        return _as_summary(self._compute(head))


def _as_summary(found: dict[str, NDArray[Any]]) -> Summary:
    zeros = np.zeros((len(found["best"]), 1), np.float32)
    order = np.argsort(-found.get("candidate_confidence", zeros[:, :0]), axis=1, kind="stable")

    def likeliest_first(name: str) -> NDArray[Any]:
        return np.take_along_axis(found.get(name, zeros[:, :0]), order, axis=1)

    return Summary(
        best=found["best"][:, 0],
        drawn=found["drawn"][:, 0],
        confidence=found.get("confidence", zeros)[:, 0],
        entropy=found.get("entropy", zeros)[:, 0],
        probability=found["probability"][:, 0],
        candidates=likeliest_first("candidates").astype(np.int32),
        candidate_probability=likeliest_first("candidate_probability"),
        candidate_confidence=likeliest_first("candidate_confidence"),
    )
