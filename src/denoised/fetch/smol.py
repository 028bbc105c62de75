"""Writes SmolLM2-135M-Instruct as a diffusion model: in Nemotron's layout, or as a masked one."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np

from denoised.models.checkpoints import GGUF_NAMES, finish_gguf, paired_up, read_safetensors
from denoised.steps.arrays import Floats

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The revision that the adapters were trained on, and the SHA-256 of its files.
BASE_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
BASE_FILES = {
    "model.safetensors": "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    "vocab.json": "82b84012e3add4d01d12ba14442026e49b8cbbaead1f79ecf3d919784f82dc79",
    "merges.txt": "0b54e8aa4e53d5383e2e4bc635a56b43f9647f7b13832d5d9ecd8f82dac4f510",
    "tokenizer_config.json": "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
}

LAYERS = 30
HEADS = 9
KV_HEADS = 3
HEAD_SIZE = 64
ROPE_BASE = 100_000
NORM_EPSILON = 1e-5
_INNER = 1536

_START = 1
END = 2
MASK = 16
_CONTROL_TOKENS = 17

_MASKED_SCALE = 2  # of the masked model's LoRA
# The adapters were trained on chats that have no system message.
TRAINING_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each matrix of the masked model's adapter applies to these base weights, stacked in this order.
_FUSED = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "o": ("self_attn.o_proj",),
    "gu": ("mlp.gate_proj", "mlp.up_proj"),
    "d": ("mlp.down_proj",),
}
_DEFAULT_LIMIT = 1024  # so small a model can repeat itself for ever
_ADAPTER_TYPE = gguf.GGMLQuantizationType.Q8_0
# The rows of each matrix that has another stacked after it.
_ROWS = {
    "self_attn.q_proj": HEADS * HEAD_SIZE,
    "self_attn.k_proj": KV_HEADS * HEAD_SIZE,
    "mlp.gate_proj": _INNER,
}
_OUTER = {"embed_tokens": "token_embd", "norm": "output_norm"}
_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


def write_speculating(
    path: Path, base_folder: Path, adapter: Path | None, quant: str = "Q8_0"
) -> None:
    """The base weights are unchanged. Without an adapter, llama.cpp can run the file too."""
    writer = gguf.GGUFWriter(path, "mistral3")
    writer.add_name("smol-diffusion")
    writer.add_bool("nemotron_labs.diffusion.shift_logits", True)
    # Without its default system message, the base model often fails to end a reply.
    tokenizer = json.loads((base_folder / "tokenizer_config.json").read_bytes())
    writer.add_chat_template(tokenizer["chat_template"])
    writer.add_uint32("diffusion.default_limit", _DEFAULT_LIMIT)
    writer.add_uint32("diffusion.usual_context", 2048)
    # Shown a list of options, it takes the first, whatever the question.
    writer.add_bool("diffusion.reads_option_lists", False)
    if adapter:
        for tensor in gguf.GGUFReader(adapter).tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _write(writer, base_folder, renamed(_base(base_folder)), quant)


def write_adapter(path: Path, halves: dict[str, Floats]) -> None:
    """Takes the halves of a LoRA, named like `layers.0.mlp.up_proj.a`."""
    writer = gguf.GGUFWriter(path, "adapter")
    for name, values in halves.items():
        matrix, _, half = name.rpartition(".")
        _, layer, part = matrix.split(".", 2)
        if name.endswith(("q_proj.b", "k_proj.b")):
            values = paired_up(values, HEAD_SIZE)
        stored = f"blk.{layer}.{GGUF_NAMES[part]}.weight.lora_{half}"
        writer.add_tensor(stored, gguf.quantize(values, _ADAPTER_TYPE), raw_dtype=_ADAPTER_TYPE)
    finish_gguf(writer)


def write_masked(path: Path, base_folder: Path, adapter: Path, quant: str = "Q8_0") -> None:
    """Merges an adapter into the base weights, which makes a masked model of them."""
    writer = gguf.GGUFWriter(path, "llada")
    writer.add_name("smol-masked")
    writer.add_chat_template(TRAINING_TEMPLATE)
    writer.add_causal_attention(False)
    writer.add_bool("diffusion.shift_logits", True)
    writer.add_uint32("diffusion.default_limit", _DEFAULT_LIMIT)
    merged = _merged(_base(base_folder), dict(read_safetensors(adapter)))
    _write(writer, base_folder, renamed(merged), quant)


def _write(
    writer: gguf.GGUFWriter, base_folder: Path, tensors: Iterable[tuple[str, Floats]], quant: str
) -> None:
    describe_network(writer)
    _add_vocabulary(writer, base_folder)
    for name, values in tensors:
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else quant]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish_gguf(writer)


def _base(folder: Path) -> Iterator[tuple[str, Floats]]:
    for name, values in read_safetensors(folder / "model.safetensors"):
        yield name.removeprefix("model.").removesuffix(".weight"), values


def _merged(
    base: Iterable[tuple[str, Floats]], changes: dict[str, Floats]
) -> Iterator[tuple[str, Floats]]:
    for name, values in base:
        if name == "embed_tokens":
            values[MASK] = changes["mask"]
        elif name.endswith("_proj"):
            _, layer, matrix = name.split(".", 2)
            a, b = _halves(changes, layer, matrix)
            values = values + _MASKED_SCALE * b @ a
        yield name, values


def _halves(adapter: dict[str, Floats], layer: str, matrix: str) -> tuple[Floats, Floats]:
    """Returns one matrix's LoRA. Fused matrices share `a`, and each has its own rows of `b`."""
    (fused,) = (name for name, parts in _FUSED.items() if matrix in parts)
    parts = _FUSED[fused]
    ends = np.cumsum([_ROWS[part] for part in parts[:-1]], dtype=int)
    own_rows = np.split(adapter[f"{layer}.{fused}.b"], ends)[parts.index(matrix)]
    return adapter[f"{layer}.{fused}.a"], own_rows


def renamed(tensors: Iterable[tuple[str, Floats]]) -> Iterator[tuple[str, Floats]]:
    for name, values in tensors:
        if name.startswith("layers."):
            _, layer, part = name.split(".", 2)
            name = f"blk.{layer}.{(GGUF_NAMES | _NORMS)[part]}"
            if part.endswith(("q_proj", "k_proj")):  # ggml's RoPE rotates neighbouring rows
                values = paired_up(values, HEAD_SIZE)
        yield f"{_OUTER.get(name, name)}.weight", values


def describe_network(writer: gguf.GGUFWriter) -> None:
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
