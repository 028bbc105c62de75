"""DiffusionGemma: one set of weights prefills the prefix causally and denoises a canvas."""

from math import sqrt

from denoised.chat.syntax import GEMMA
from denoised.decoding.canvas.method import canvas_method
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.host.system import warn_once
from denoised.models.experts import Router
from denoised.models.family import Family
from denoised.models.hyperparameters import Hyperparameters
from denoised.models.layers import JoinedLinears, Linear, Norm, Scope
from denoised.runtime.batch import Batch
from denoised.runtime.ggml import Tensor
from denoised.runtime.graph import ROPE_HALVES, Graph, Rope
from denoised.runtime.kv_cache import CacheLayout, LayerCache
from denoised.runtime.placement import OUTPUT
from denoised.runtime.weights import Weights
from denoised.steps.segment import Attention


class _GemmaAttention:
    def __init__(self, scope: Scope) -> None:
        hyper = scope.hyper
        width = hyper.width
        heads = scope.count("attention.head_count")
        sliding = hyper.get("attention.sliding_window_pattern", layer=scope.layer)
        suffix = "_swa" if sliding else ""
        size = hyper.head_size(suffix, scope.layer)
        self._layer = scope.layer
        self._epsilon = hyper.epsilon
        self._head_size = size
        self.cache = LayerCache(
            heads=scope.count("attention.head_count_kv"),
            head_size=size,
            window=scope.count("attention.sliding_window") if sliding else 0,
        )
        # Global layers use partial RoPE: the frequency divisors of the other pairs are huge.
        divisors = None
        if not sliding:
            divisors = scope.weights.vector("rope_freqs.weight", scope.layer, size // 2)
        self._rope = Rope(
            mode=ROPE_HALVES, base=hyper.get(f"rope.freq_base{suffix}"), divisors=divisors
        )
        projections = {"attn_q": size * heads, "attn_k": self.cache.width}
        if sliding:
            projections["attn_v"] = self.cache.width
        self._projections = JoinedLinears(scope, width, projections)
        self._output = Linear(scope, "attn_output", size * heads, width)
        self._q_norm = Norm(scope, "attn_q_norm", size)
        self._k_norm = Norm(scope, "attn_k_norm", size)

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        g = batch.graph
        q, k, *values = (g.split_heads(part, self._head_size) for part in self._projections(g, x))
        # A global layer has no matrix for values, and uses its keys from before their norm.
        v = g.rms_norm(values[0] if values else k, self._epsilon)
        q = g.rope(self._q_norm(g, q), batch.positions, self._rope)
        k = g.rope(self._k_norm(g, k), batch.positions, self._rope)
        return self._output(g, batch.attend(self._layer, q, k, v, scale=1.0))


class _FeedForward:
    def __init__(self, scope: Scope, name: str) -> None:
        width = scope.hyper.width
        inner = scope.count("feed_forward_length")
        self._gate_up = JoinedLinears(scope, width, {f"{name}_gate": inner, f"{name}_up": inner})
        self._down = Linear(scope, f"{name}_down", inner, width)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        gates, values = self._gate_up(g, x)
        return self._down(g, g.geglu(gates, values))


class _Experts:
    def __init__(self, scope: Scope) -> None:
        width = scope.hyper.width
        self._epsilon = scope.hyper.epsilon
        self._router = Router(
            scope,
            shares="softmax of chosen",
            scales="ffn_down_exps.scale",
            logit_scale=1 / sqrt(width),
        )
        self._router_scale = scope.vector("ffn_gate_inp.scale", width)
        self._norm = Norm(scope, "pre_ffw_norm_2")
        inner = scope.count("expert_feed_forward_length")
        count = self._router.count
        self._gate_up = scope.matrix("ffn_gate_up_exps.weight", width, 2 * inner, count)
        self._down = scope.matrix("ffn_down_exps.weight", inner, width, count)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        def experts(rows: Tensor, chosen: Tensor) -> Tensor:
            inner = g.geglu_halves(self._gate_up(g, rows, chosen))
            return self._down(g, inner, chosen)

        # The router reads the residual stream, not the experts' normed input.
        routed_by = g.rms_norm(x, self._epsilon, self._router_scale)
        return self._router.mix(g, routed_by, self._norm(g, x), experts)


class _GemmaLayer:
    def __init__(self, scope: Scope) -> None:
        self.attention = _GemmaAttention(scope)
        self._dense = _FeedForward(scope, "ffn")
        self._experts = _Experts(scope)
        self._before_attention = Norm(scope, "attn_norm")
        self._after_attention = Norm(scope, "post_attention_norm")
        self._before_dense = Norm(scope, "ffn_norm")
        self._after_dense = Norm(scope, "post_ffw_norm_1")
        self._after_experts = Norm(scope, "post_ffw_norm_2")
        self._after_both = Norm(scope, "post_ffw_norm")
        self._scalars = {
            Attention.CAUSAL: scope.vector("enc_layer_output_scale.weight", 1),
            Attention.CANVAS: scope.vector("layer_output_scale.weight", 1),
        }

    def __call__(self, batch: Batch, x: Tensor) -> Tensor:
        g = batch.graph
        attended = self.attention(batch, self._before_attention(g, x))
        x = g.add(self._after_attention(g, attended), x)
        dense = self._after_dense(g, self._dense(g, self._before_dense(g, x)))
        routed = self._after_experts(g, self._experts(g, x))
        x = g.add(self._after_both(g, g.add(dense, routed)), x)
        return batch.by_attention(x, lambda attention, rows: g.mul(rows, self._scalars[attention]))


class DiffusionGemma:
    def __init__(self, weights: Weights, step_rows: int) -> None:
        hyper = Hyperparameters(weights.file)
        self.width = hyper.width
        self.vocabulary_size = hyper.vocabulary_size
        self._epsilon = hyper.epsilon
        self._cap = hyper.get("final_logit_softcapping")
        host_table = weights.table("token_embd.weight", self.width, self.vocabulary_size)
        first = Scope(weights=weights, hyper=hyper, layer=0)
        head = Scope(weights=weights, hyper=hyper, layer=OUTPUT)
        self._conditioning_norm = Norm(first, "self_cond_pre_norm")
        self._conditioning = _FeedForward(first, "self_cond")
        self._layers = [_GemmaLayer(head.of_block(layer)) for layer in range(hyper.layers)]
        self._norm = Norm(head, "output_norm")
        self._output = head.matrix("token_embd.weight", self.width, self.vocabulary_size)
        head_table = weights.for_lookups(self._output.tensor, OUTPUT, host_table)
        self.conditioning_table: Tensor | None = head_table
        # If the head's copy is on the first layer's GPU, looking tokens up there saves an upload.
        devices = weights.placement.layers
        self._looks_up_on_host = head_table == host_table or devices[0] != devices[OUTPUT]
        self._embeddings = host_table if self._looks_up_on_host else head_table
        caches = [layer.attention.cache for layer in self._layers]
        self.layout = CacheLayout(layers=caches, step_rows=step_rows, soft_width=self.width)
        for key in hyper.unknown_keys():
            warn_once(f"{weights.file.path} has the key {key}, which we do not know and pass over")

    def hidden(self, batch: Batch) -> Tensor:
        g = batch.graph

        def condition(rows: Tensor, soft: Tensor) -> Tensor:
            normed = self._conditioning_norm(g, g.scale(soft, sqrt(self.width)))
            return g.add(rows, self._conditioning(g, normed))

        def norm(attention: Attention, rows: Tensor) -> Tensor:
            return g.rms_norm(rows, self._epsilon) if attention is Attention.CANVAS else rows

        x = batch.embeddings(
            self._embeddings, on_host=self._looks_up_on_host, scale=sqrt(self.width)
        )
        x = batch.conditioned(x, condition)
        x = batch.by_attention(x, norm)
        for layer in self._layers:
            x = layer(batch, x)
        return x

    def logits(self, graph: Graph, hidden: Tensor) -> Tensor:
        logits = self._output(graph, self._norm(graph, hidden))
        return graph.soft_cap(logits, self._cap)


FAMILY = Family(
    architecture="diffusion-gemma",
    network=DiffusionGemma,
    method=canvas_method(CanvasParameters()),
    end_markers=("<eos>", "<turn|>", "<|tool_response>"),
    syntax=GEMMA,
    vocabulary_as="gemma4",
)
