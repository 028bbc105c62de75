"""Nemotron-Labs-Diffusion: a Ministral 3 body that is both causal and a block denoiser.

Its files are labelled `mistral3` or `dream`, which differ in how they pair Q and K for RoPE.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from denoised.decoding.speculative.method import speculative_method
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.models.family import Family
from denoised.models.layers import FeedForward, Scope, SelfAttention
from denoised.models.transformer import Layer, Transformer
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.graph import ROPE_HALVES, ROPE_NEIGHBOURS
from denoised.steps.arrays import Floats
from denoised.steps.segment import Segment

_ROPES = {"mistral3": ROPE_NEIGHBOURS, "dream": ROPE_HALVES}
_KEYS = "nemotron_labs.diffusion."
_MASK = 100
_VOCABULARY_SIZES = 131072, 131073
_QUERY_BETA = 0.1  # the files that are labelled `dream` do not store it


@dataclass(frozen=True)
class _QueryScale:
    """Queries grow with each multiple of the context that the model was first trained on."""

    beta: float
    original_context: int

    def __call__(self, segment: Segment) -> Floats:
        steps = segment.positions // self.original_context
        return (1 + self.beta * np.log1p(steps)).astype(np.float32)


def _layer(scope: Scope, mode: int) -> Layer:
    hyper = scope.hyper
    rope = hyper.rope(mode)
    scale = None
    beta = hyper.get("attention.temperature_scale", _QUERY_BETA)
    betas = (
        hyper.get("rope.scaling.yarn_beta_fast", 32.0),
        hyper.get("rope.scaling.yarn_beta_slow", 1.0),
    )
    multiplier = hyper.get("rope.scaling.yarn_log_multiplier", 1.0)
    if rope.yarn_context:
        # This undoes ggml's own factor for YaRN, which the model was trained without.
        magnitude = rope.magnitude / (1 + 0.1 * multiplier * math.log(max(1 / rope.scale, 1)))
        rope = replace(rope, magnitude=magnitude, yarn_betas=betas)
        scale = _QueryScale(beta, rope.yarn_context)
    return Layer(scope, SelfAttention(scope, rope, query_scale=scale), FeedForward(scope))


def family_of(file: GgufFile) -> Family | None:
    keys = file.metadata
    is_marked = any(key.startswith(_KEYS) for key in keys)
    has_its_tokens = (
        keys.get("tokenizer.ggml.mask_token_id") == _MASK
        and len(keys.get("tokenizer.ggml.tokens", ())) in _VOCABULARY_SIZES
    )
    if file.architecture not in _ROPES or not (is_marked or has_its_tokens):
        return None
    mode = _ROPES[file.architecture]
    parameters = SpeculativeParameters(
        block_length=keys.get(f"{_KEYS}block_length", 32),
        seeded=keys.get(f"{_KEYS}seed_first_token", True),
    )
    return Family(
        architecture="Nemotron-Labs-Diffusion",
        network=partial(Transformer, make_layer=partial(_layer, mode=mode)),
        method=speculative_method(parameters),
        mask_token=_MASK,
        end_markers=("<|im_end|>",),
        vocabulary_as="mistral3",
        shifted=keys.get(f"{_KEYS}shift_logits", False),
        adapter_rope=mode,
    )
