"""Routing for mixtures of experts."""

from collections.abc import Callable
from typing import Literal

from denoised.errors import StartupError
from denoised.models.layers import Scope
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph, shape

# Maps an input of [width, 1, rows] and its expert ids to [width, experts used, rows].
RunExperts = Callable[[Tensor, Tensor], Tensor]
# The last two differ only in rounding. One rounds as llama.cpp does, and one has fewer launches.
Shares = Literal["softmax", "renormalised", "softmax of chosen"]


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
        self._shares, self._logit_scale = shares, logit_scale

    def mix(self, g: Graph, routed_by: Tensor, x: Tensor, experts: RunExperts) -> Tensor:
        width, rows = shape(x)[:2]
        logits = g.matmul_f32(self._weight.tensor, routed_by)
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
            each = g.get_rows(
                g.reshape(self._scales, 1, self.count), g.reshape(ranked, self.count * rows)
            )
            shares = g.mul(shares, g.columns(g.reshape(each, self.count, rows), 0, self.used))
        results = experts(g.reshape(x, width, 1, rows), chosen)
        return g.weighted_sum(results, g.reshape(shares, 1, self.used, rows))


class GatedExperts:
    """The SwiGLU mixture of experts that the masked families use."""

    def __init__(self, scope: Scope, *, renormalise: bool) -> None:
        self._router = router = Router(scope, shares="renormalised" if renormalise else "softmax")
        usual = scope.hyper.get("feed_forward_length", 0, scope.layer) // router.used
        width, inner = scope.hyper.width, scope.count("expert_feed_forward_length", usual)
        self._gate = scope.matrix("ffn_gate_exps.weight", width, inner, router.count)
        self._up = scope.matrix("ffn_up_exps.weight", width, inner, router.count)
        self._down = scope.matrix("ffn_down_exps.weight", inner, width, router.count)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        def experts(rows: Tensor, chosen: Tensor) -> Tensor:
            gate, up = (each(g, rows, chosen) for each in (self._gate, self._up))
            return self._down(g, g.swiglu(gate, up), chosen)

        return self._router.mix(g, x, x, experts)
