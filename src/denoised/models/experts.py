"""Routing for mixtures of experts."""

from collections.abc import Callable
from functools import reduce

from denoised.errors import StartupError
from denoised.models.layers import Scope
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import Graph, shape

# Maps an input of [width, 1, rows] and its expert ids to [width, experts used, rows].
RunExperts = Callable[[Tensor, Tensor], Tensor]


class Router:
    def __init__(self, scope: Scope, *, renormalise: bool, scales: str | None = None) -> None:
        self.count = scope.count("expert_count")
        self.used = scope.count("expert_used_count")
        if self.used > self.count:
            path = scope.weights.file.path
            raise StartupError(f"{path} uses more experts than it has; convert it again")
        self._weight = scope.matrix("ffn_gate_inp.weight", scope.hyper.width, self.count)
        self._scales = scope.vector(scales, self.count) if scales else None
        self._renormalise = renormalise

    def mix(self, g: Graph, routed_by: Tensor, x: Tensor, experts: RunExperts) -> Tensor:
        width, rows = shape(x)[:2]
        probability = g.softmax(g.matmul_f32(self._weight, routed_by))
        chosen = g.top_k_of_few(probability, self.used)
        shares = g.gather(probability, chosen)
        if self._renormalise:
            flat = g.reshape(shares, self.used, rows)
            shares = g.reshape(g.div(flat, g.sum_rows(flat)), 1, self.used, rows)
        if self._scales:
            # `gather` works row by row, so repeat the scales for each row.
            shares = g.mul(shares, g.gather(g.repeat_rows(self._scales, rows), chosen))
        weighted = g.mul(experts(g.reshape(x, width, 1, rows), chosen), shares)
        side_by_side = g.reshape(weighted, width * self.used, rows)
        return reduce(g.add, (g.columns(side_by_side, i * width, width) for i in range(self.used)))


class GatedExperts:
    """The SwiGLU mixture of experts that the masked families use."""

    def __init__(self, scope: Scope, *, renormalise: bool) -> None:
        self._router = router = Router(scope, renormalise=renormalise)
        usual = scope.hyper.get("feed_forward_length", 0, scope.layer) // router.used
        width, inner = scope.hyper.width, scope.count("expert_feed_forward_length", usual)
        self._gate = scope.matrix("ffn_gate_exps.weight", width, inner, router.count)
        self._up = scope.matrix("ffn_up_exps.weight", width, inner, router.count)
        self._down = scope.matrix("ffn_down_exps.weight", inner, width, router.count)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        def experts(rows: Tensor, chosen: Tensor) -> Tensor:
            gate, up = (g.matmul_experts(each, rows, chosen) for each in (self._gate, self._up))
            return g.matmul_experts(self._down, g.swiglu(gate, up), chosen)

        return self._router.mix(g, x, x, experts)
