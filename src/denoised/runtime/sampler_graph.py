"""From logits to a few numbers a row, on the device: the fast path of `Output.sample`."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import F32, I32, Tensor
from denoised.runtime.graph import Graph, shape
from denoised.runtime.network import Network
from denoised.runtime.soft_embeddings import soft_embeddings
from denoised.runtime.store import read, write
from denoised.steps import Ints, SampleResult, SampleSpec


def signature(spec: SampleSpec) -> Hashable:
    """Questions with equal signatures run the same graph, with other inputs."""
    adjusted = len(spec.adjustment.tokens) if spec.adjustment else 0
    wanted = spec.confidence, spec.entropy, spec.keep_soft_embeddings
    return spec.temperature, spec.uniforms is None, adjusted, spec.candidates, *wanted


class SamplerGraph:
    def __init__(self, graph: Graph, logits: Tensor, count: int) -> None:
        self._graph = graph
        self._vocabulary_size = shape(logits)[0]
        self.count = count
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._logits = graph.get_rows(logits, self._input("rows", I32, count))

    def feed(self, rows: Ints, spec: SampleSpec) -> None:
        values: dict[str, Any] = {"rows": rows, "uniforms": spec.uniforms}
        if change := spec.adjustment:
            values |= {
                "tokens": change.tokens,
                "in_each_row": change.tokens[None].repeat(self.count, axis=0),
                "above_zero": 1 / change.repetition - change.repetition,
                "repetition": change.repetition,
                "bias": change.bias,
            }
        for name, tensor in self._inputs.items():
            write(tensor, values[name])

    def read(self) -> SampleResult:
        found = {name: read(each).reshape(self.count, -1) for name, each in self._outputs.items()}
        return _as_result(found)

    def ask(self, spec: SampleSpec, network: Network, soft: Tensor | None, first_row: int) -> None:
        g, change = self._graph, spec.adjustment
        logits = self._adjusted(len(change.tokens)) if change else self._logits
        tempered = g.softmax(logits, 1 / spec.temperature)
        plain = tempered if spec.temperature == 1 else g.softmax(logits)
        best = self._token(g.cast(g.argmax(logits), F32))
        drawn = best if spec.uniforms is None else self._draw(tempered)
        found = {"best": best, "drawn": drawn, "probability": g.gather(tempered, drawn)}
        if spec.confidence:
            found["confidence"] = g.gather(plain, drawn)
        if spec.entropy:
            surprise = g.log(g.clamp(tempered, 1e-30, 1.0))
            found["entropy"] = g.scale(g.sum_rows(g.mul(surprise, tempered)), -1.0)
        if spec.candidates:
            top = g.top_k_unsorted(logits, min(spec.candidates, self._vocabulary_size))
            top = self._valid(g.cast(top, F32))
            found["candidates"] = top
            found["candidate_probability"] = g.gather(tempered, top)
            found["candidate_confidence"] = g.gather(plain, top)
        self._outputs = {name: g.output(tensor) for name, tensor in found.items()}
        if soft and spec.keep_soft_embeddings:
            expected = soft_embeddings(g, network.transposed_embeddings, tempered)
            g.run(g.copy_into(expected, g.rows(soft, first_row, self.count)))

    def _draw(self, probabilities: Tensor) -> Tensor:
        """Counts the running sums that lie below a uniform share of their total."""
        g = self._graph
        running = g.cumsum(probabilities)
        total = g.contiguous(g.columns(running, self._vocabulary_size - 1, 1))
        target = g.mul(total, g.reshape(self._input("uniforms", F32, self.count), 1, self.count))
        return self._token(g.sum_rows(g.step(g.scale(g.sub(running, target), -1.0))))

    def _token(self, index: Tensor) -> Tensor:
        return self._valid(self._graph.reshape(index, 1, self.count))

    def _valid(self, index: Tensor) -> Tensor:
        # On a row of NaN a GPU's index can be anything, and it is about to be used as an address.
        return self._graph.cast(self._graph.clamp(index, 0, self._vocabulary_size - 1), I32)

    def _adjusted(self, size: int) -> Tensor:
        """Changes the logits in place, so that nothing as long as the vocabulary is sent."""
        g = self._graph

        def column(name: str) -> Tensor:
            return g.reshape(self._input(name, F32, size), 1, size)

        in_each_row = self._input("in_each_row", I32, size * self.count)
        old = g.gather(self._logits, g.reshape(in_each_row, size, self.count))
        above_zero = g.mul(g.relu(old), column("above_zero"))
        new = g.add(g.add(g.mul(old, column("repetition")), above_zero), column("bias"))
        as_rows = g.reshape(self._logits, 1, self._vocabulary_size, self.count)
        changed = g.set_rows(as_rows, new, self._input("tokens", I32, size))
        return g.reshape(changed, self._vocabulary_size, self.count)

    def _input(self, name: str, kind: int, size: int) -> Tensor:
        self._inputs[name] = self._graph.input(kind, size)
        return self._inputs[name]


def _as_result(found: dict[str, NDArray[Any]]) -> SampleResult:
    zeros = np.zeros((len(found["best"]), 1), np.float32)
    order = (-found.get("candidate_confidence", zeros[:, :0])).argsort(axis=1, kind="stable")

    def likeliest_first(name: str) -> NDArray[Any]:
        return np.take_along_axis(found[name], order, axis=1) if name in found else zeros[:, :0]

    return SampleResult(
        best=found["best"][:, 0],
        drawn=found["drawn"][:, 0],
        confidence=found.get("confidence", zeros)[:, 0],
        entropy=found.get("entropy", zeros)[:, 0],
        probability=found["probability"][:, 0],
        candidates=likeliest_first("candidates").astype(np.int32),
        candidate_probability=likeliest_first("candidate_probability"),
        candidate_confidence=likeliest_first("candidate_confidence"),
    )
