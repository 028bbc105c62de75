"""SmolVLM-256M-Instruct (Apache-2.0, by Hugging Face) in Nemotron's layout, with its projector."""

import json
from pathlib import Path

import gguf
import huggingface_hub as hub
import numpy as np

from denoised.fetch import smol
from denoised.models.checkpoints import finish_gguf, read_safetensors

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Its own is 2,048, which makes up to 17 tiles of a picture. This makes up to 5.
_LONGEST_SIDE = 1024
_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ message.content }}<end_of_utterance>\n{% endfor %}Assistant:"
)
_TEXT = "model.text_model."
_TOWER = "model.vision_model."
_TOWER_NAMES = {
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "encoder.layers": "blk",
    "post_layernorm": "post_ln",
    "self_attn.out_proj": "attn_out",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    "layer_norm": "ln",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}


def write(folder: Path) -> tuple[Path, Path]:
    """Returns the model's file and the projector's."""
    hub.hf_hub_download(REPOSITORY, "tokenizer.json")
    source = Path(hub.hf_hub_download(REPOSITORY, "model.safetensors")).parent
    paths = folder / "smolvlm.gguf", folder / "mmproj-smolvlm.gguf"
    _write_model(paths[0], source)
    _write_projector(paths[1], source)
    return paths


def _write_model(path: Path, source: Path) -> None:
    writer = gguf.GGUFWriter(path, "mistral3")
    writer.add_bool("nemotron_labs.diffusion.shift_logits", True)
    writer.add_chat_template(_TEMPLATE)
    smol.describe_network(writer)
    _add_vocabulary(writer, json.loads((source / "tokenizer.json").read_bytes()))
    stored = read_safetensors(source / "model.safetensors", (_TEXT, "lm_head"))
    named = (
        (name.removeprefix(_TEXT).removesuffix(".weight").replace("lm_head", "output"), values)
        for name, values in stored
    )
    for name, values in smol.renamed(named):
        writer.add_tensor(name, values if values.ndim == 1 else values.astype(np.float16))
    finish_gguf(writer)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict) -> None:
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.__getitem__)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if token in added else kinds.NORMAL for token in tokens])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<end_of_utterance>"])
    writer.add_mask_token_id(smol.MASK)


def _write_projector(path: Path, source: Path) -> None:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_projection_dim(smol.HEADS * smol.HEAD_SIZE)
    writer.add_vision_image_size(512)
    writer.add_vision_preproc_image_size(_LONGEST_SIDE)
    writer.add_vision_patch_size(16)
    writer.add_vision_projector_scale_factor(4)
    writer.add_vision_embedding_length(768)
    writer.add_vision_feed_forward_length(3072)
    writer.add_vision_block_count(12)
    writer.add_vision_head_count(12)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    for name, values in read_safetensors(source / "model.safetensors", (_TOWER, "model.connector")):
        name = name.replace(_TOWER, "v.") if name.startswith(_TOWER) else "mm.model.fc.weight"
        for theirs, ours in _TOWER_NAMES.items():
            name = name.replace(theirs, ours)
        is_exact = values.ndim == 1 or "embd" in name
        writer.add_tensor(name, values if is_exact else values.astype(np.float16))
    finish_gguf(writer)
