"""Merges a diffusion adapter into SmolLM2-135M-Instruct, and writes it as a `llada` GGUF."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import safetensors
from safetensors.numpy import load_file

from denoised.steps import Floats

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_FILES = ("model.safetensors", "vocab.json", "merges.txt")

LAYERS, HEADS, KV_HEADS, HEAD_SIZE, _INNER = 30, 9, 3, 64, 1536
_START, END, MASK, _CONTROL_TOKENS = 1, 2, 16, 17
ROPE_BASE, NORM_EPSILON = 100_000, 1e-5
ADAPTER_SCALE = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each LoRA matrix of the adapter applies to these base weights, stacked in this order.
FUSED = {
    "qkv": {
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
    },
    "o": {"self_attn.o_proj": "attn_output"},
    "gu": {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up"},
    "d": {"mlp.down_proj": "ffn_down"},
}


def write_gguf(path: Path, base_folder: Path, adapter: Path, quant: str = "Q8_0") -> None:
    writer = gguf.GGUFWriter(path, "llada")
    _describe(writer)
    _add_vocabulary(writer, base_folder)
    changes = {name: values.astype(np.float32) for name, values in load_file(adapter).items()}
    for name, values in _merged(base_folder / "model.safetensors", changes):
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else quant]
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _merged(checkpoint: Path, changes: dict[str, Floats]) -> Iterator[tuple[str, Floats]]:
    stored = dict(safetensors.deserialize(checkpoint.read_bytes()))  # type: ignore[no-untyped-call]

    def base(name: str) -> Floats:
        tensor = stored.pop(f"model.{name}.weight")
        bfloat16 = np.frombuffer(tensor["data"], np.uint16)  # the upper half of a float32
        return (bfloat16.astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])

    embeddings = base("embed_tokens")
    embeddings[MASK] = changes["mask"]
    yield "token_embd", embeddings
    yield "output_norm", base("norm")
    for layer in range(LAYERS):
        yield f"blk.{layer}.attn_norm", base(f"layers.{layer}.input_layernorm")
        yield f"blk.{layer}.ffn_norm", base(f"layers.{layer}.post_attention_layernorm")
        for fused, parts in FUSED.items():
            change = ADAPTER_SCALE * changes[f"{layer}.{fused}.b"] @ changes[f"{layer}.{fused}.a"]
            for source, name in parts.items():
                weight = base(f"layers.{layer}.{source}")
                weight, change = weight + change[: len(weight)], change[len(weight) :]
                has_rope = name in ("attn_q", "attn_k")
                yield f"blk.{layer}.{name}", _pair_up(weight) if has_rope else weight


def _pair_up(weight: Floats) -> Floats:
    """Permutes Q or K for RoPE: the checkpoint pairs i with i + 32, `llada` pairs neighbours."""
    within_head = np.arange(HEAD_SIZE).reshape(2, -1).T.ravel()
    order = np.arange(0, len(weight), HEAD_SIZE)[:, None] + within_head
    return np.take(weight, order.ravel(), axis=0)


def _describe(writer: gguf.GGUFWriter) -> None:
    writer.add_name("smol-diffusion")
    writer.add_license("apache-2.0")
    writer.add_context_length(8192)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(HEADS * HEAD_SIZE)
    writer.add_feed_forward_length(_INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_causal_attention(False)
    writer.add_bool("diffusion.shift_logits", True)


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    ids = json.loads((folder / "vocab.json").read_bytes())
    _, *merges = (folder / "merges.txt").read_text("utf-8").splitlines()
    kinds = [gguf.TokenType.CONTROL] * _CONTROL_TOKENS
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.__getitem__))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (len(ids) - len(kinds)))
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(_START)
    writer.add_eos_token_id(END)
    writer.add_pad_token_id(END)
    writer.add_mask_token_id(MASK)
    writer.add_chat_template(CHAT_TEMPLATE)
