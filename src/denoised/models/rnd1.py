"""RND1: a Qwen3-MoE body with bidirectional attention. It is a base model."""

from functools import partial

from denoised.decoding.masked.method import masked_method
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.models.experts import GatedExperts, Router
from denoised.models.family import Family
from denoised.models.layers import Scope, SelfAttention
from denoised.models.transformer import Layer, Transformer
from denoised.runtime.graph import ROPE_HALVES


def _layer(scope: Scope) -> Layer:
    attention = SelfAttention(scope, scope.hyper.rope(ROPE_HALVES), norm_heads=True)
    return Layer(scope, attention, GatedExperts(scope, Router(scope, shares="renormalised")))


FAMILY = Family(
    architecture="rnd1",
    network=partial(Transformer, make_layer=_layer),
    method=masked_method(MaskedParameters(temperature=0.1, ranking="entropy", diffusion_steps=256)),
    end_markers=("<|endoftext|>", "<|im_end|>"),
)
