"""A file of random weights with the tensors, shapes and types of the published ones."""

import math
import os

import gguf
import numpy as np

from harness.ggufs import toy_vocabulary
from harness.ggufs.gemma_layout import Sizes, add_metadata

SIZES = Sizes()
# The layers of a Q4_K_M to which llama.cpp's quantiser gives wider types.
WIDE_DOWN = {0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29}
WIDE_V = {0, 1, 2, 6, 9, 13, 16, 20, 24, 25, 26, 27, 28}
# Where a block keeps its F16 scales, and values that give weights of about 0.02.
SCALES = {"Q4_K": {0: 6e-5, 2: 4.5e-4}, "Q6_K": {208: 1.5e-5}, "Q5_0": {0: 2e-3}, "Q8_0": {0: 3e-4}}
SCALES |= {"Q5_K": {0: 3e-5, 2: 4.5e-4}, "Q4_0": {0: 4e-3}, "Q5_1": {0: 2e-3, 2: -0.03}}
SCALES |= {"Q2_K": {80: 1.5e-3, 82: 2.2e-3}, "Q3_K": {108: 5e-4}}
SCALES |= {"IQ4_NL": {0: 3e-4}, "IQ4_XS": {0: 1.5e-5}}
NORMS = ["attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2"]
NORMS += ["post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2"]


def layer_tensors(index, s):
    sliding, down = s.sliding[index], "Q8_0" if index in WIDE_DOWN else "Q5_0"
    head = s.sliding_head if sliding else s.global_head
    kv = head * (s.sliding_kv_heads if sliding else s.global_kv_heads)
    values = {"attn_v.weight": ("Q6_K" if index in WIDE_V else "Q4_K", s.width, kv)}
    return (values if sliding else {}) | {
        **{f"{name}.weight": ("F32", s.width) for name in NORMS},
        "attn_q.weight": ("Q4_K", s.width, head * s.heads),
        "attn_k.weight": ("Q4_K", s.width, kv),
        "attn_q_norm.weight": ("F32", head),
        "attn_k_norm.weight": ("F32", head),
        "attn_output.weight": ("Q4_K", head * s.heads, s.width),
        "ffn_gate.weight": ("Q4_K", s.width, s.inner),
        "ffn_up.weight": ("Q4_K", s.width, s.inner),
        "ffn_down.weight": (down, s.inner, s.width),
        "ffn_gate_inp.weight": ("F32", s.width, s.experts),
        "ffn_gate_inp.scale": ("F32", s.width),
        "ffn_gate_up_exps.weight": ("Q4_K", s.width, 2 * s.expert_inner, s.experts),
        "ffn_down_exps.weight": (down, s.expert_inner, s.width, s.experts),
        "ffn_down_exps.scale": ("F32", s.experts),
        "layer_output_scale.weight": ("F32", 1),
        "enc_layer_output_scale.weight": ("F32", 1),
    }


def inventory(s=SIZES):
    """Each tensor's type, then its shape in ggml's order."""
    layers = range(len(s.sliding))
    return {
        "token_embd.weight": ("Q6_K", s.width, s.vocabulary),
        "output_norm.weight": ("F32", s.width),
        "rope_freqs.weight": ("F32", s.global_head // 2),
        "self_cond_pre_norm.weight": ("F32", s.width),
        "self_cond_gate.weight": ("Q4_K", s.width, s.inner),
        "self_cond_up.weight": ("Q4_K", s.width, s.inner),
        "self_cond_down.weight": ("Q5_0", s.inner, s.width),
        **{f"blk.{i}.{name}": spec for i in layers for name, spec in layer_tensors(i, s).items()},
    }


def q3_k_m_type(name, q4_k_m_type):
    """What llama.cpp's quantiser gives a tensor in a Q3_K_M."""
    if q4_k_m_type == "F32" or name == "token_embd.weight" or "attn_output" in name:
        return q4_k_m_type
    if "attn_v" in name:
        return "Q5_K" if name.startswith(("blk.0.", "blk.1.")) else "Q4_K"
    if "ffn_down" in name:
        return "Q5_1" if name.startswith("blk.0.") else "Q5_0"
    return "Q4_0" if name == "self_cond_down.weight" else "Q3_K"


def byte_count(kind, *shape):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return math.prod(shape) // values * size


def random_values(rng, name, kind, *shape):
    if name == "rope_freqs.weight":
        return SIZES.rope_divisors()
    if kind == "F32":
        values = rng.standard_normal(shape[::-1], np.float32)
        return values if len(shape) > 1 else 0.1 * values + (0.3 if "_norm" in name else 1)
    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    size = byte_count(kind, *shape)
    blocks = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size].reshape(-1, block)
    for offset, scale in SCALES[kind].items():
        blocks[:, offset : offset + 2] = np.array([scale], np.float16).view(np.uint8)
    return blocks


def write(path, sizes=SIZES, *, sparse=False, q3_k_m=False):
    writer = gguf.GGUFWriter(path, "diffusion-gemma")
    add_metadata(writer, sizes, "rehearsal")
    alphabet = ["\n", "▁", *map(chr, range(33, 127)), "he"]
    toy_vocabulary.add_vocabulary(
        writer, alphabet, ["h e"], toy_vocabulary.TEMPLATE, sizes.vocabulary
    )
    tensors = inventory(sizes)
    if q3_k_m:
        tensors = {
            name: (q3_k_m_type(name, kind), *shape) for name, (kind, *shape) in tensors.items()
        }
    fill(writer, tensors, sparse=sparse)


def fill(writer, tensors, *, sparse=False):
    """Ends the file with random tensors, holding one at a time, or with a hole of their size."""
    for name, (kind, *shape) in tensors.items():
        raw_type = gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(name, shape[::-1], np.float32, byte_count(kind, *shape), raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if sparse:
        writer.close()
        data = sum(byte_count(*spec) + writer.data_alignment for spec in tensors.values())
        os.truncate(writer.path, writer.path.stat().st_size + data)
        return
    rng = np.random.default_rng(0)
    for name, spec in tensors.items():
        writer.write_tensor_data(random_values(rng, name, *spec))
    writer.close()
