"""LLaDA2: a Ling mixture of experts that denoises one block at a time.

2.1 may also edit the tokens of its block. 2.2 may delete and insert them, and routes by block.
"""

import re
from dataclasses import replace
from functools import partial

from denoised.decoding.block.method import block_method
from denoised.decoding.block.parameters import BlockParameters
from denoised.errors import StartupError, UnsupportedByGraph
from denoised.models.experts import GatedExperts, SigmoidRouter, best_groups, best_of_block
from denoised.models.family import Family
from denoised.models.layers import FeedForward, Scope, SelfAttention
from denoised.models.transformer import Layer, Transformer
from denoised.runtime.ggml import Tensor
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.graph import ROPE_HALVES, Graph

_DELETE_KEY = "diffusion.delete_token_id"
_SPLIT_KEY = "diffusion.split_token_id"
# These two are LLaDA2.2's, which its converter does not store.
_BLOCK = 32
_CAPACITY = 48

# The defaults of the authors' code for LLaDA2.1, then their quality mode and their speed mode.
_EDITING = BlockParameters(
    presets={
        "exact": {"confidence_threshold": 0.95, "edit_threshold": 0.9},
        "balanced": {"confidence_threshold": 0.7, "edit_threshold": 0.5},
        "fast": {"confidence_threshold": 0.5, "edit_threshold": 0.0},
    }
)


def _router(scope: Scope, *, by_block: bool) -> SigmoidRouter:
    count = scope.count("expert_count")
    used = scope.count("expert_used_count")
    groups = scope.count("expert_group_count")
    eligible = scope.count("expert_group_used_count")
    if by_block:  # its files keep the keys of groups, which it ignores
        capacity = min(scope.count("expert_capacity", _CAPACITY), count)
        return SigmoidRouter(scope, partial(best_of_block, _BLOCK, capacity))
    if count % groups or count < 2 * groups or not used <= count // groups * eligible <= count:
        path = scope.weights.file.path
        raise UnsupportedByGraph(f"{path}: expert_group_count does not suit its {count} experts")
    return SigmoidRouter(scope, partial(best_groups, groups, eligible))


def _layer(scope: Scope, *, by_block: bool) -> Layer:
    rope = replace(scope.hyper.rope(ROPE_HALVES), dimensions=scope.count("rope.dimension_count"))
    attention = SelfAttention(scope, rope, norm_heads=True, fused=True)
    if scope.layer < scope.hyper.get("leading_dense_block_count", 0):
        return Layer(scope, attention, FeedForward(scope))
    routed = GatedExperts(scope, _router(scope, by_block=by_block))
    inner = scope.count(
        "expert_shared_feed_forward_length", scope.count("expert_feed_forward_length")
    )
    shared = FeedForward(scope, suffix="_shexp", inner=inner * scope.count("expert_shared_count"))

    def experts(g: Graph, x: Tensor) -> Tensor:
        return g.add(routed(g, x), shared(g, x))

    return Layer(scope, attention, experts, mixes_rows=by_block)


def _minor_version(file: GgufFile) -> int:
    if _DELETE_KEY in file.metadata:
        return 2
    # Nothing but its name tells a file of 2.1 from one of 2.0.
    stored = [
        str(file.metadata.get(f"general.{key}", "")) for key in ("name", "basename", "version")
    ]
    named = re.search(r"(?i)llada[ _-]?2[._]([012])", " ".join([*stored, file.path.name]))
    return int(named[1]) if named else 0


def _parameters(file: GgufFile, minor: int) -> BlockParameters:
    if minor == 0:
        return BlockParameters(confidence_threshold=0.95)
    if minor == 1:
        return _EDITING.with_preset("balanced")
    edit_tokens = file.required(_DELETE_KEY), file.required(_SPLIT_KEY)
    if max(edit_tokens) >= len(file.required("tokenizer.ggml.tokens")):
        raise StartupError(
            f"{file.path}: {_DELETE_KEY} or {_SPLIT_KEY} is not a token id "
            "in the vocabulary; convert it again"
        )
    return BlockParameters(
        confidence_threshold=0.5,
        edit_threshold=0.0,
        edit_tokens=edit_tokens,
        fixed_block_length=_BLOCK,
    )


def family_of(file: GgufFile) -> Family | None:
    if file.architecture != "llada2":
        return None
    minor = _minor_version(file)
    return Family(
        architecture=f"LLaDA2.{minor}",
        network=partial(Transformer, make_layer=partial(_layer, by_block=minor == 2)),
        method=block_method(_parameters(file, minor)),
        mask_token=156895,
        end_markers=("<|endoftext|>", "<|role_end|>"),
        vocabulary_as="bailingmoe2",
        shifted=False,
    )
