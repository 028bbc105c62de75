"""Records what `transformers` and diffusers compute, so that the tests need neither.

Usage: .venv/bin/python -m recipes.blocks.record_parity      (needs the `train` extra)

`transformers` has no class for either family. GLM-4-MoE has LLaDA2's arithmetic and Ministral 3 has
Nemotron's, so each gets the tiny file's weights and a block mask.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

from denoised.models.checkpoints import GGUF_NAMES
from harness.block_parity import BLOCK, RECORDED, REPLY_END, SAMPLERS, TOKENS, toy_logits
from harness.ggufs import blocks, tiny

_SIZES = {
    "vocab_size": 320,
    "hidden_size": tiny.WIDTH,
    "intermediate_size": 3 * tiny.WIDTH // 2,
    "num_hidden_layers": tiny.LAYERS,
    "num_attention_heads": tiny.HEADS,
    "num_key_value_heads": tiny.KV_HEADS,
    "head_dim": tiny.WIDTH // tiny.HEADS,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "attn_implementation": "eager",
}
_NAMES = {f"{ours}.weight": f"{theirs}.weight" for theirs, ours in GGUF_NAMES.items()} | {
    "attn_norm.weight": "input_layernorm.weight",
    "ffn_norm.weight": "post_attention_layernorm.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "ffn_gate_inp.weight": "mlp.gate.weight",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    **{
        f"ffn_{n}_shexp.weight": f"mlp.shared_experts.{n}_proj.weight"
        for n in ("gate", "up", "down")
    },
}


def _state(path: Path) -> dict[str, torch.Tensor]:
    stored = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(path).tensors}
    state = {
        "model.embed_tokens.weight": stored.pop("token_embd.weight"),
        "model.norm.weight": stored.pop("output_norm.weight"),
        "lm_head.weight": stored.pop("output.weight"),
    }
    for name, values in stored.items():
        _, layer, part = name.split(".", 2)
        prefix = f"model.layers.{layer}."
        if part == "attn_qkv.weight":
            parts = values.split([tiny.WIDTH, tiny.WIDTH // 2, tiny.WIDTH // 2])
            state |= {
                f"{prefix}self_attn.{n}_proj.weight": p for n, p in zip("qkv", parts, strict=True)
            }
        elif part == "ffn_gate_exps.weight":
            up = stored[name.replace("gate", "up")]
            state[f"{prefix}mlp.experts.gate_up_proj"] = torch.cat([values, up], 1)
        elif part != "ffn_up_exps.weight":
            state[prefix + _NAMES[part]] = values
    return state


def _logits(model: Any, path: Path, last_visible: np.ndarray) -> np.ndarray:
    model.load_state_dict(_state(path))
    hidden = np.arange(len(TOKENS)) > last_visible[:, None]
    mask = torch.tensor(np.where(hidden, -np.inf, 0), dtype=torch.float32)[None, None]
    tokens = torch.tensor(TOKENS, dtype=torch.long)[None]
    return model.eval()(tokens, attention_mask=mask).logits[0].numpy().astype(np.float16)


def llada2_logits(folder: Path) -> np.ndarray:
    config = transformers.Glm4MoeConfig(
        **_SIZES,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.5,
        },
        moe_intermediate_size=tiny.WIDTH // 2,
        n_routed_experts=blocks.EXPERTS,
        num_experts_per_tok=blocks.EXPERTS_USED,
        n_group=blocks.GROUPS,
        topk_group=blocks.GROUPS_USED,
        routed_scaling_factor=2.5,
        use_qk_norm=True,
    )
    path, ends = blocks.write_llada2(folder / "llada2.gguf"), np.arange(len(TOKENS)) | (BLOCK - 1)
    return _logits(transformers.Glm4MoeForCausalLM(config), path, ends)


def nemotron_logits(folder: Path) -> np.ndarray:
    """The last block is bidirectional, and all before it is causal."""
    rope = {
        "rope_type": "yarn",
        "rope_theta": 5000.0,
        "factor": 16.0,
        "original_max_position_embeddings": blocks.ORIGINAL_CONTEXT,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
    longest = 16 * blocks.ORIGINAL_CONTEXT
    config = transformers.Ministral3Config(
        **_SIZES, rope_parameters=rope, max_position_embeddings=longest
    )
    path, last_visible = blocks.write_nemotron(folder / "n.gguf", "dream"), np.arange(len(TOKENS))
    last_visible[-BLOCK:] = len(TOKENS) - 1
    return _logits(transformers.Ministral3ForCausalLM(config), path, last_visible)


class _ToyModel(torch.nn.Module):
    device = torch.device("cpu")

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[np.ndarray] = []

    def forward(self, tokens: torch.Tensor, **_: object) -> SimpleNamespace:
        self.blocks.append(tokens[0, -BLOCK:].numpy().copy())
        return SimpleNamespace(logits=torch.tensor(toy_logits(tokens[0].numpy()))[None])


def sampled(prompt: int, steps: int, fill: float, edit: float) -> np.ndarray:
    """The block that each step was given, and then the last one as it ended."""
    pipeline = LLaDA2Pipeline(model := _ToyModel(), BlockRefinementScheduler())
    pipeline.set_progress_bar_config(disable=True)
    reply = pipeline(
        input_ids=torch.tensor(TOKENS[:prompt], dtype=torch.long),
        gen_length=REPLY_END - prompt,
        num_inference_steps=steps,
        threshold=fill,
        editing_threshold=edit if edit < 1 else None,
        max_post_steps=15,  # it takes one more than this, where the authors' code takes 16
        eos_early_stop=False,
        mask_token_id=tiny.MASK,
        output_type="seq",
    )
    return np.array([*model.blocks, reply.sequences[0, -BLOCK:].numpy()], np.int16)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        logits = {"llada2": llada2_logits(Path(name)), "nemotron": nemotron_logits(Path(name))}
    np.savez_compressed(
        RECORDED, **logits, **{name: sampled(*each) for name, each in SAMPLERS.items()}
    )
