"""LLaDA-MoE: a mixture of experts whose routing weights are not renormalised, with QK norm."""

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
    return Layer(scope, attention, GatedExperts(scope, Router(scope, shares="softmax")))


FAMILY = Family(
    architecture="llada-moe",
    network=partial(Transformer, make_layer=_layer),
    method=masked_method(MaskedParameters(reference_block_length=32)),
    mask_token=156895,
    shifted=False,
    end_markers=("<|endoftext|>", "<|role_end|>"),
)
