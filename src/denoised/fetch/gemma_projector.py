"""Writes a projector for libmtmd from the vision tensors of a DiffusionGemma checkpoint."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from denoised.errors import StartupError
from denoised.models.checkpoints import finish_gguf
from denoised.steps.arrays import Floats

_TOWER = "model.encoder.vision_tower."
_PROJECTION = "model.encoder.embed_vision."
PREFIXES = (_TOWER, _PROJECTION)

_PATCHES = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"
_OUTER_NAMES = {
    f"{_TOWER}patch_embedder.input_proj.weight": _PATCHES,
    f"{_TOWER}patch_embedder.position_embedding_table": _POSITIONS,
    f"{_TOWER}std_bias": "v.std_bias",
    f"{_TOWER}std_scale": "v.std_scale",
    f"{_PROJECTION}embedding_projection.weight": "mm.input_projection.weight",
}
_LAYER_NAMES = {
    "input_layernorm": "ln1",
    "self_attn.q_proj.linear": "attn_q",
    "self_attn.k_proj.linear": "attn_k",
    "self_attn.v_proj.linear": "attn_v",
    "self_attn.o_proj.linear": "attn_out",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "mlp.gate_proj.linear": "ffn_gate",
    "mlp.up_proj.linear": "ffn_up",
    "mlp.down_proj.linear": "ffn_down",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_COLOURS = 3


def write_projector(
    path: Path, config: dict[str, Any], tensors: Iterable[tuple[str, Floats]]
) -> None:
    """`config` is the checkpoint's config.json."""
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(path, "clip")
    _describe(writer, vision, config["text_config"]["hidden_size"])
    names = dict(_OUTER_NAMES)
    for layer in range(vision["num_hidden_layers"]):
        for theirs, ours in _LAYER_NAMES.items():
            names[f"{_TOWER}encoder.layers.{layer}.{theirs}.weight"] = (
                f"v.blk.{layer}.{ours}.weight"
            )
    for stored_name, values in tensors:
        if stored_name not in names:
            raise StartupError(f"--mmproj-from: we do not know the tensor {stored_name}")
        name = names.pop(stored_name)
        if name == _PATCHES:  # ggml's convolution has the colours first
            side = vision["patch_size"]
            values = values.reshape(-1, side, side, _COLOURS).transpose(0, 3, 1, 2)
        kind = np.float16 if values.ndim == 2 else np.float32
        writer.add_tensor(name, np.ascontiguousarray(values, kind))
    # libmtmd would do without most tensors in silence.
    absent = [name for name in names if vision.get("standardize") or "std_" not in name]
    if absent:
        raise StartupError(f"--mmproj-from: the checkpoint has no tensor {absent[0]}")
    finish_gguf(writer)


def _describe(writer: gguf.GGUFWriter, vision: dict[str, Any], model_width: int) -> None:
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_vision_projector_type("gemma4v")
    writer.add_vision_projection_dim(model_width)
    writer.add_vision_image_size(224)  # libmtmd demands it, but this projector takes any size
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_projector_scale_factor(vision["pooling_kernel_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["rms_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.0] * _COLOURS)
    writer.add_vision_image_std([1.0] * _COLOURS)
