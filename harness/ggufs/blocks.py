"""GGUF files of the block-diffusion families, with random weights: tiny, and of the real shapes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file

from denoised.models.checkpoints import GGUF_NAMES, paired_up
from denoised.steps.arrays import Floats
from harness.ggufs import gemma, tiny
from harness.ggufs.tiny import HEADS, LAYERS, WIDTH

DELETE, SPLIT = 300, 301
EXPERTS, GROUPS, GROUPS_USED, EXPERTS_USED, CAPACITY = 16, 4, 2, 3, 6
ORIGINAL_CONTEXT = 16  # so short that the query scale shows
_HEAD = WIDTH // HEADS


def _llada2_layer(
    width: int, qkv: int, head: int, inner: int, experts: int
) -> dict[str, tuple[int, ...]]:
    """In NumPy's order. With no experts it is a dense layer."""
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (width,)),
        **dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (head,)),
        "attn_qkv.weight": (qkv, width),
        "attn_output.weight": (width, width),
    }
    if experts:
        shapes |= {"ffn_gate_inp.weight": (experts, width), "exp_probs_b.bias": (experts,)}
    for suffix, stack in ({"_exps": (experts,), "_shexp": ()} if experts else {"": ()}).items():
        shapes |= {f"ffn_{name}{suffix}.weight": (*stack, inner, width) for name in ("gate", "up")}
        shapes[f"ffn_down{suffix}.weight"] = *stack, width, inner
    return shapes


def _llada2_keys(head: int, inner: int, experts: int, used: int, groups: int) -> dict[str, Any]:
    return {
        "rope.dimension_count": head // 2,
        "leading_dense_block_count": 1,
        "expert_count": experts,
        "expert_used_count": used,
        "expert_shared_count": 1,
        "expert_feed_forward_length": inner,
        "expert_shared_feed_forward_length": inner,
        "expert_group_count": groups,
        "expert_group_used_count": groups // 2,
        "expert_gating_func": 2,
        "expert_weights_scale": 2.5,
        "expert_weights_norm": True,
    }


def _nemotron_keys(original_context: int) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": original_context,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }


_MISTRAL_KEYS = {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0}
_NEMOTRON_MARK = {"nemotron_labs.diffusion.block_length": 32, "diffusion.shift_logits": None}
_EDIT_KEYS = {"diffusion.delete_token_id": DELETE, "diffusion.split_token_id": SPLIT}


def _prefixed(architecture: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def write_llada2(
    path: Path, version: str = "2.0", architecture: str = "llada2", **rest: Any
) -> Path:
    """As `bailingmoe2`, it is the twin that llama.cpp runs."""
    shapes: dict[str, Any] = {n: None for n in tiny.masked_shapes("llada", 0) if "blk." in n}
    for layer in range(LAYERS):
        inner = WIDTH // 2 if layer else 3 * WIDTH // 2
        own = _llada2_layer(WIDTH, 2 * WIDTH, _HEAD, inner, EXPERTS * (layer > 0))
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    keys = _prefixed(architecture, _llada2_keys(_HEAD, WIDTH // 2, EXPERTS, EXPERTS_USED, GROUPS))
    keys |= {"general.name": f"LLaDA{version} Mini", "diffusion.shift_logits": None}
    if version == "2.2":
        keys |= _EDIT_KEYS | {"llada2.expert_capacity": CAPACITY}
    shapes, keys = shapes | rest.pop("shapes", {}), keys | rest.pop("keys", {})
    return tiny.write_masked(path, architecture, shapes=shapes, keys=keys, **rest)


def write_nemotron(path: Path, label: str = "mistral3", **rest: Any) -> Path:
    """Under both labels it is the same model."""

    def pair(name: str, values: Floats) -> None:
        if label == "mistral3" and name.endswith(("attn_q.weight", "attn_k.weight")):
            values[:] = paired_up(values, values.shape[1] // HEADS)

    own = _nemotron_keys(ORIGINAL_CONTEXT) | (_MISTRAL_KEYS if label == "mistral3" else {})
    keys = _prefixed(label, own) | _NEMOTRON_MARK | rest.pop("keys", {})
    return tiny.write_masked(path, label, keys=keys, spoil=pair, **rest)


def write_adapter(folder: Path, rank: int = 4, alpha: int = 8) -> dict[str, Floats]:
    """Writes a LoRA of the tiny Nemotron as PEFT does. Returns what it adds to each matrix."""
    rng, shapes = np.random.default_rng(0), tiny.masked_shapes("dream", 0)
    halves, changes = {}, {}
    for layer in range(LAYERS):
        for source, name in GGUF_NAMES.items():
            outputs, inputs = shapes[matrix := f"blk.{layer}.{name}.weight"]
            a, b = (
                0.1 * rng.standard_normal(s, np.float32) for s in ((rank, inputs), (outputs, rank))
            )
            stem = f"base_model.model.encoder.layers.{layer}.{source}"
            halves |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            changes[matrix] = alpha / rank * b @ a
    save_file(halves, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": alpha}))
    return changes


@dataclass(frozen=True)
class Published:
    architecture: str
    vocabulary: int
    keys: dict[str, Any]
    layers: list[dict[str, tuple[int, ...]]]  # in NumPy's order

    def write(self, path: Path, *, sparse: bool = False) -> None:
        """In the types of a Q4_K_M file."""
        writer, width = gguf.GGUFWriter(path, self.architecture), self.layers[0]["attn_norm.weight"]
        tiny.add_keys(writer, tiny.masked_keys(self.architecture) | self.keys)
        tiny.add_vocabulary(writer, self.vocabulary)
        shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (self.vocabulary, *width))
        shapes["output_norm.weight"] = width
        for index, layer in enumerate(self.layers):
            shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
        tensors = {name: (_type_of(name, shape), *shape[::-1]) for name, shape in shapes.items()}
        gemma.fill(writer, tensors, sparse=sparse)


def _type_of(name: str, shape: tuple[int, ...]) -> str:
    if len(shape) == 1 or "gate_inp" in name:
        return "F32"
    layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
    return "Q6_K" if name == "output.weight" or ("ffn_down" in name and layer % 2) else "Q4_K"


def _sizes(
    layers: int, context: int, width: int, inner: int, heads: int, kv_heads: int
) -> dict[str, int]:
    return {
        "block_count": layers,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": 128,
        "attention.value_length": 128,
    }


def _llada2_mini(context: int, extra: dict[str, Any]) -> Published:
    keys = _sizes(20, context, 2048, 5120, 16, 4) | _llada2_keys(128, 512, 256, 8, 8)
    layers = [
        _llada2_layer(2048, 3072, 128, 5120, 0),
        *[_llada2_layer(2048, 3072, 128, 512, 256)] * 19,
    ]
    return Published("llada2", 157184, _prefixed("llada2", keys) | extra, layers)


_NEMOTRON_LAYER: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (3072,)),
    **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (1024, 3072)),
    **dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (9216, 3072)),
    "attn_q.weight": (4096, 3072),
    "attn_output.weight": (3072, 4096),
    "ffn_down.weight": (3072, 9216),
}
_NEMOTRON_KEYS = _sizes(26, 262144, 3072, 9216, 32, 8) | _nemotron_keys(16384) | _MISTRAL_KEYS
PUBLISHED = {
    "LLaDA2.0-mini": _llada2_mini(32768, {}),
    "LLaDA2.2-mini": _llada2_mini(131072, _EDIT_KEYS),
    "Nemotron-3B": Published(
        "mistral3",
        131072,
        _prefixed("mistral3", _NEMOTRON_KEYS) | _NEMOTRON_MARK,
        [_NEMOTRON_LAYER] * 26,
    ),
}
