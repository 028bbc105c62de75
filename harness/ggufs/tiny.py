"""Small GGUFs with random weights."""

import gguf
import numpy as np

WIDTH, LAYERS, HEADS, KV_HEADS = 64, 3, 4, 2
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
END, MASK = 2, 3
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def add_vocabulary(writer, size, pre="qwen2", control=CONTROL, user_defined=()):
    """The markers, then a token for each byte, then one merge, then filler."""
    plain = [*gguf.vocab.bytes_to_unicode().values(), "he"]
    tokens = [*control, *user_defined, *plain]
    tokens += [f"filler{index}" for index in range(len(tokens), size)]
    kinds = [gguf.TokenType.CONTROL] * len(control)
    kinds += [gguf.TokenType.USER_DEFINED] * len(user_defined)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (size - len(kinds)))
    writer.add_token_merges(["h e"])


def masked_shapes(architecture, vocabulary, width=WIDTH):
    """In NumPy's order."""
    head, inner, expert = width // HEADS, 3 * width // 2, width // 2
    layer = {
        "attn_norm.weight": (width,),
        "ffn_norm.weight": (width,),
        "attn_q.weight": (width, width),
        "attn_k.weight": (KV_HEADS * head, width),
        "attn_v.weight": (KV_HEADS * head, width),
        "attn_output.weight": (width, width),
    }
    if architecture in ("llada-moe", "rnd1"):
        layer |= {
            "attn_q_norm.weight": (head,),
            "attn_k_norm.weight": (head,),
            "ffn_gate_inp.weight": (8, width),
            "ffn_gate_exps.weight": (8, expert, width),
            "ffn_up_exps.weight": (8, expert, width),
            "ffn_down_exps.weight": (8, width, expert),
        }
    else:
        layer |= {
            "ffn_gate.weight": (inner, width),
            "ffn_up.weight": (inner, width),
            "ffn_down.weight": (width, inner),
        }
    return {
        "token_embd.weight": (vocabulary, width),
        "output_norm.weight": (width,),
        "output.weight": (vocabulary, width),
        **{f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()},
    }


def masked_keys(architecture, width=WIDTH):
    usual = {
        "block_count": LAYERS,
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": 3 * width // 2,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5000.0,
    }
    if architecture in ("llada-moe", "rnd1"):
        usual |= {
            "expert_count": 8,
            "expert_used_count": 3,
            "expert_feed_forward_length": width // 2,
        }
    return {f"{architecture}.{key}": value for key, value in usual.items()} | {
        "general.name": "tiny",
        "diffusion.shift_logits": architecture in ("dream", "rnd1"),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.ggml.mask_token_id": MASK,
        "tokenizer.chat_template": CHATML,
    }


def add_keys(writer, keys):
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in keys.items():
        if value is not None:
            add = adders.get(type(value), writer.add_string)
            (writer.add_array if isinstance(value, list) else add)(key, value)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_masked(
    path,
    architecture="llada",
    *,
    quants=("F32",),
    vocabulary=320,
    width=WIDTH,
    shapes=None,
    keys=None,
    parts=1,
    spoil=None,
    **tokeniser,
):
    """`shapes` and `keys` add to the usual ones, or with None remove. The model never ends."""
    shapes = masked_shapes(architecture, vocabulary, width) | (shapes or {})
    shapes = {name: shape for name, shape in shapes.items() if shape}
    writer = gguf.GGUFWriter(
        path, architecture, split_max_tensors=-(-len(shapes) // parts) * (parts > 1)
    )
    add_keys(writer, masked_keys(architecture, width) | (keys or {}))
    add_vocabulary(writer, vocabulary, **tokeniser)
    rng = np.random.default_rng(0)
    for index, (name, shape) in enumerate(shapes.items()):
        values = rng.standard_normal(shape, np.float32)
        if len(shape) == 1:
            values = 0.3 * values + name.endswith("norm.weight")
        elif name == "output.weight":
            values *= 3 / np.sqrt(width, dtype=np.float32)
            values[: len(CONTROL)] = 0
        else:
            values /= np.sqrt(shape[-1], dtype=np.float32)
        if spoil:
            spoil(name, values)
        exact = len(shape) == 1 or "gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if exact else quants[index % len(quants)]]
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)
    return path if parts == 1 else path.with_name(f"{path.stem}-00001-of-{parts:05}.gguf")


def rewrite(source, path, tensors=None, keys=None):
    """A copy of a GGUF with some tensors and keys replaced, or with None removed."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in (keys or {}):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    add_keys(writer, keys or {})
    kinds = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    stored = {tensor.name: tensor.data for tensor in reader.tensors}
    for name, values in (stored | (tensors or {})).items():
        if values is not None:
            is_quantised = values.dtype == np.uint8
            writer.add_tensor(name, values, raw_dtype=kinds[name] if is_quantised else None)
    finish(writer)
    return path
