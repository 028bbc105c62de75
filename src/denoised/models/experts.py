"""Routing for mixtures of experts."""

from collections.abc import Callable
from typing import Literal

from denoised.errors import StartupError, UnsupportedByGraph
from denoised.models.layers import Scope
from denoised.runtime.ggml import Tensor, shape
from denoised.runtime.graph import Graph

# Maps an input of [width, 1, rows] and its expert ids to [width, experts used, rows].
RunExperts = Callable[[Tensor, Tensor], Tensor]
# "renormalised" and "softmax of chosen" differ only in rounding. The first rounds as llama.cpp
# does, and the second launches fewer kernels.
Shares = Literal["softmax", "renormalised", "softmax of chosen"]

_SIGMOID = 2  # among llama.cpp's gating functions
_NOT_ELIGIBLE = -1e4


class Router:
    def __init__(
        self, scope: Scope, *, shares: Shares, scales: str | None = None, logit_scale: float = 1.0
    ) -> None:
        self.count = scope.count("expert_count")
        self.used = scope.count("expert_used_count")
        if self.used > self.count:
            path = scope.weights.file.path
            raise StartupError(f"{path} uses more experts than it has; convert it again")
        self._weight = scope.matrix(
            "ffn_gate_inp.weight", scope.hyper.width, self.count, packable=False
        )
        self._scales = scope.vector(scales, self.count) if scales else None
        self._shares = shares
        self._logit_scale = logit_scale

    def mix(self, g: Graph, routed_by: Tensor, x: Tensor, experts: RunExperts) -> Tensor:
        width, rows = shape(x)[:2]
        logits = g.project(self._weight.tensor, routed_by, in_f32=True)
        softmax_is_last = self._shares == "softmax of chosen"
        scores = logits if softmax_is_last else g.softmax(logits, self._logit_scale)
        ranked = g.ranked(scores)
        chosen = g.columns(ranked, 0, self.used)
        shares = g.reshape(g.gather(scores, chosen), self.used, rows)
        if softmax_is_last:
            shares = g.softmax(shares, self._logit_scale)
        elif self._shares == "renormalised":
            shares = g.div(shares, g.sum_rows(shares))
        if self._scales:
            table = g.reshape(self._scales, 1, self.count)
            ranked_scales = g.get_rows(table, g.reshape(ranked, self.count * rows))
            chosen_scales = g.columns(g.reshape(ranked_scales, self.count, rows), 0, self.used)
            shares = g.mul(shares, chosen_scales)
        results = experts(g.reshape(x, width, 1, rows), chosen)
        return g.weighted_sum(results, g.reshape(shares, 1, self.used, rows))


class SigmoidRouter(Router):
    """DeepSeek-V3's router: only some experts are eligible, and a bias shifts only the choice."""

    def __init__(self, scope: Scope, penalty: Callable[[Graph, Tensor], Tensor]) -> None:
        """`penalty` takes [experts, rows] of scores, and lowers those that are not eligible."""
        super().__init__(scope, shares="renormalised")
        if scope.hyper.get("expert_gating_func", _SIGMOID) != _SIGMOID:
            raise UnsupportedByGraph(
                f"{scope.weights.file.path}: expert_gating_func is not sigmoid"
            )
        self._bias = scope.vector("exp_probs_b.bias", self.count)
        self._renormalises = scope.hyper.get("expert_weights_norm", True)
        self._scale = scope.hyper.get("expert_weights_scale")
        self._penalty = penalty

    def mix(self, g: Graph, routed_by: Tensor, x: Tensor, experts: RunExperts) -> Tensor:
        width, rows = shape(x)[:2]
        scores = g.sigmoid(g.project(self._weight.tensor, routed_by, in_f32=True))
        penalised = self._penalty(g, g.add(scores, self._bias))
        chosen = _best(g, penalised, self.used)
        shares = g.reshape(g.gather(scores, chosen), self.used, rows)
        if self._renormalises:
            shares = g.div(shares, g.sum_rows(shares))
        shares = g.scale(shares, self._scale)
        results = experts(g.reshape(x, width, 1, rows), chosen)
        return g.weighted_sum(results, g.reshape(shares, 1, self.used, rows))


def best_groups(groups: int, used: int, g: Graph, scores: Tensor) -> Tensor:
    """Only the best groups of experts are eligible for a row. A group scores its two best."""
    count, rows = shape(scores)[:2]
    by_group = g.reshape(scores, count // groups, groups * rows)
    two_best = g.reshape(g.gather(by_group, _best(g, by_group, 2)), 2, groups, rows)
    group_scores = g.reshape(g.sum_rows(two_best), groups, rows)
    penalties = g.reshape(_unless_among_best(g, group_scores, used), 1, groups * rows)
    return g.reshape(g.add(by_group, penalties), count, rows)


def best_of_block(block: int, capacity: int, g: Graph, scores: Tensor) -> Tensor:
    """Only `capacity` experts are eligible in a block of rows. Each scores its best row."""
    count, rows = shape(scores)[:2]
    blocks = rows // block
    block_scores = g.largest_of_rows(scores, block)
    penalties = g.reshape(_unless_among_best(g, block_scores, capacity), count, 1, blocks)
    by_block = g.reshape(scores, count, block, blocks)
    return g.reshape(g.add(by_block, penalties), count, rows)


def _best(g: Graph, scores: Tensor, count: int) -> Tensor:
    """Returns the indices of each row's `count` best scores, the best first."""
    return g.columns(g.ranked(scores), 0, count)


def _unless_among_best(g: Graph, scores: Tensor, count: int) -> Tensor:
    """Returns 0 for the `count` best scores of each row, and far less for the others."""
    rows = shape(scores)[1]
    best = g.reshape(g.gather(scores, _best(g, scores, count)), count, rows)
    threshold = g.contiguous(g.columns(best, count - 1, 1))
    is_below = g.step(g.scale(g.sub(scores, threshold), -1.0))
    return g.scale(is_below, _NOT_ELIGIBLE)


class GatedExperts:
    """A SwiGLU mixture of experts."""

    def __init__(self, scope: Scope, router: Router) -> None:
        self._router = router
        usual = scope.hyper.get("feed_forward_length", 0, scope.layer) // router.used
        width = scope.hyper.width
        inner = scope.count("expert_feed_forward_length", usual)
        self._gate = scope.matrix("ffn_gate_exps.weight", width, inner, router.count)
        self._up = scope.matrix("ffn_up_exps.weight", width, inner, router.count)
        self._down = scope.matrix("ffn_down_exps.weight", inner, width, router.count)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        def experts(rows: Tensor, chosen: Tensor) -> Tensor:
            gate = self._gate(g, rows, chosen)
            up = self._up(g, rows, chosen)
            return self._down(g, g.swiglu(gate, up), chosen)

        return self._router.mix(g, x, x, experts)
