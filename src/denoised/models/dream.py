"""Dream: a Qwen2 body with bidirectional attention."""

from functools import partial

from denoised.decoding.masked.method import masked_method
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.models.family import Family
from denoised.models.layers import FeedForward, Scope, SelfAttention
from denoised.models.transformer import Layer, Transformer
from denoised.runtime.graph import ROPE_HALVES


def _layer(scope: Scope) -> Layer:
    attention = SelfAttention(scope, scope.hyper.rope(ROPE_HALVES))
    return Layer(scope, attention, FeedForward(scope))


FAMILY = Family(
    architecture="dream",
    network=partial(Transformer, make_layer=_layer),
    method=masked_method(
        MaskedParameters(
            temperature=0.2,
            top_p=0.95,
            ranking="entropy",
            schedule="dream",
            end_needs_full_pass=True,
        )
    ),
    mask_token=151666,
    trained_context=2048,  # its files have the length of the Qwen model that it started from
    end_markers=("<|endoftext|>", "<|im_end|>"),
)
