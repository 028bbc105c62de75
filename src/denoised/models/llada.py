"""LLaDA: a Llama body with bidirectional attention."""

from functools import partial

from denoised.decoding.masked.method import masked_method
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.models.family import Family
from denoised.models.layers import FeedForward, Scope, SelfAttention
from denoised.models.transformer import Layer, Transformer
from denoised.runtime.graph import ROPE_NEIGHBOURS


def _layer(scope: Scope) -> Layer:
    return Layer(scope, SelfAttention(scope, scope.hyper.rope(ROPE_NEIGHBOURS)), FeedForward(scope))


FAMILY = Family(
    architecture="llada",
    network=partial(Transformer, make_layer=_layer),
    method=masked_method(MaskedParameters(reference_block_length=32)),
    mask_token=126336,
    shifted=False,
    end_markers=("<|endoftext|>", "<|eot_id|>"),
)
