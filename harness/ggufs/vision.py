"""Projectors of Gemma's kind with random weights, and models that have the tokens for them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from denoised.fetch.gemma_projector import PREFIXES, write_projector
from denoised.steps.arrays import Floats
from harness.ggufs.tiny import rewrite

IMAGE_TOKENS = ["<|image>", "<|image|>", "<image|>"]
PUBLISHED_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
    "rms_norm_eps": 1e-6,
    "standardize": True,
}
SMALL_TOWER = PUBLISHED_TOWER | {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 1024,
}


def checkpoint_config(tower: dict[str, Any], model_width: int) -> dict[str, Any]:
    text = {"hidden_size": model_width}
    return {"model_type": "diffusion_gemma", "vision_config": tower, "text_config": text}


def random_tower(tower: dict[str, Any], model_width: int) -> Iterator[tuple[str, Floats]]:
    """Yields the tensors under the names of Google's checkpoint. Every call gives the same."""
    rng = np.random.default_rng(0)
    for name, shape in sorted(_shapes(tower, model_width).items()):
        values = rng.random(shape, np.float32)
        if len(shape) == 1:
            yield name, 0.25 + 0.5 * values
        else:
            yield name, (values - 0.5) * (12 / shape[-1]) ** 0.5


def _shapes(tower: dict[str, Any], model_width: int) -> dict[str, tuple[int, ...]]:
    width = tower["hidden_size"]
    inner = tower["intermediate_size"]
    layer: dict[str, tuple[int, ...]] = {
        **{f"self_attn.{name}_proj.linear": (width, width) for name in "qkvo"},
        **{f"self_attn.{name}_norm": (tower["head_dim"],) for name in "qk"},
        **{f"mlp.{name}_proj.linear": (inner, width) for name in ("gate", "up")},
        "mlp.down_proj.linear": (width, inner),
    }
    for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        layer[f"{name}_layernorm"] = (width,)
    own: dict[str, tuple[int, ...]] = {
        "std_bias": (width,),
        "std_scale": (width,),
        "patch_embedder.position_embedding_table": (2, tower["position_embedding_size"], width),
        "patch_embedder.input_proj.weight": (width, 3 * tower["patch_size"] ** 2),
    }
    for index in range(tower["num_hidden_layers"]):
        own |= {f"encoder.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    tower_prefix, projection_prefix = PREFIXES
    shapes = {tower_prefix + name: shape for name, shape in own.items()}
    return shapes | {f"{projection_prefix}embedding_projection.weight": (model_width, width)}


def write_random_projector(
    path: Path, model_width: int, tower: dict[str, Any] = SMALL_TOWER
) -> Path:
    write_projector(path, checkpoint_config(tower, model_width), random_tower(tower, model_width))
    return path


def with_image_tokens(source: Path, path: Path, ids: list[int]) -> Path:
    """Writes a copy of a model in which these three tokens are those of images."""
    fields = gguf.GGUFReader(source).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    kinds = fields["tokenizer.ggml.token_type"].contents()
    for token, text in zip(ids, IMAGE_TOKENS, strict=True):
        tokens[token] = text
        kinds[token] = int(gguf.TokenType.CONTROL)
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}
    return rewrite(source, path, keys=keys)


def seeing_toy(toy: Path, folder: Path) -> tuple[Path, Path]:
    """Returns the toy model with the tokens of images, and a projector for it."""
    fields = gguf.GGUFReader(toy).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    ids = [tokens.index(byte) for byte in ("<0xFD>", "<0xFE>", "<0xFF>")]  # no UTF-8 has these
    width = fields["diffusion-gemma.embedding_length"].contents()
    model = with_image_tokens(toy, folder / "seeing-toy.gguf", ids)
    return model, write_random_projector(folder / "mmproj.gguf", width)
