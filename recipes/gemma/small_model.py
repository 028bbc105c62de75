"""Small DiffusionGemma models in `transformers`, and their export in the published layout."""

import gguf
import numpy as np
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

from harness.ggufs.gemma_layout import add_metadata
from harness.ggufs.tiny import finish

NO_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 0,
    "position_embedding_size": 4,
}

OUTER_NAMES = {
    "token_embd.weight": "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "self_cond_pre_norm.weight": "self_conditioning.pre_norm.weight",
    **{
        f"self_cond_{m}.weight": f"self_conditioning.{m}_proj.weight"
        for m in ("gate", "up", "down")
    },
}
LAYER_NAMES = {
    "attn_norm.weight": "input_layernorm.weight",
    **{f"attn_{m}.weight": f"self_attn.{m}_proj.weight" for m in "qkv"},
    **{f"attn_{m}_norm.weight": f"self_attn.{m}_norm.weight" for m in "qk"},
    "attn_output.weight": "self_attn.o_proj.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    **{f"ffn_{m}.weight": f"mlp.{m}_proj.weight" for m in ("gate", "up", "down")},
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    **{
        f"post_ffw_norm{n}.weight": f"post_feedforward_layernorm{n}.weight"
        for n in ("", "_1", "_2")
    },
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}


def build(sizes, vision=NO_VISION, **more_text):
    text = {
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": len(sizes.sliding),
        "layer_types": [
            "sliding_attention" if each else "full_attention" for each in sizes.sliding
        ],
        "sliding_window": sizes.window,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.sliding_kv_heads,
        "num_global_key_value_heads": sizes.global_kv_heads,
        "head_dim": sizes.sliding_head,
        "global_head_dim": sizes.global_head,
        "num_experts": sizes.experts,
        "top_k_experts": sizes.experts_used,
        "moe_intermediate_size": sizes.expert_inner,
    }
    config = DiffusionGemmaConfig(
        text_config=text | more_text, vision_config=vision, canvas_length=sizes.canvas
    )
    return DiffusionGemmaForBlockDiffusion(config)


def checkpoint_names(sizes):
    """Returns each tensor's name in `transformers`, by its name in a GGUF."""
    names = {ours: f"decoder.{theirs}" for ours, theirs in OUTER_NAMES.items()}
    for i in range(len(sizes.sliding)):
        for ours, theirs in LAYER_NAMES.items():
            names[f"blk.{i}.{ours}"] = f"decoder.layers.{i}.{theirs}"
        scalar = f"encoder.language_model.layers.{i}.layer_scalar"
        names[f"blk.{i}.enc_layer_output_scale.weight"] = scalar
    return names


def export(model, sizes, path, add_vocabulary, matrix_type=np.float32):
    state = model.model.state_dict()
    names = checkpoint_names(sizes)
    # Global layers have no V.
    tensors = {ours: state[theirs] for ours, theirs in names.items() if theirs in state}
    writer = gguf.GGUFWriter(path, "diffusion-gemma")
    add_metadata(writer, sizes, path.stem)
    add_vocabulary(writer)
    writer.add_tensor("rope_freqs.weight", sizes.rope_divisors())
    for name, tensor in tensors.items():
        exact = tensor.ndim == 1 or "gate_inp" in name
        writer.add_tensor(
            name, tensor.detach().numpy().astype(np.float32 if exact else matrix_type)
        )
    finish(writer)
