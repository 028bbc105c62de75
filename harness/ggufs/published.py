"""GGUF files with the shapes and types of the published models, and random weights."""

from dataclasses import dataclass
from pathlib import Path

import gguf

from harness.ggufs import blocks, gemma, tiny

Tensor = tuple[str, *tuple[int, ...]]  # a type, then a shape in ggml's order


@dataclass(frozen=True)
class Masked:
    architecture: str
    vocabulary: int
    context: int
    layers: int
    width: int
    inner: int  # of each expert, where there are any
    heads: int
    kv_heads: int
    experts: int = 0
    experts_used: int = 8
    head_size: int = 128
    types: tuple[str, str] = ("Q4_K", "Q6_K")  # of most matrices, and of the sensitive ones

    def tensors(self) -> dict[str, Tensor]:
        layer = self._attention() | self._feed_forward()
        return {
            "token_embd.weight": (self.types[0], self.width, self.vocabulary),
            "output_norm.weight": ("F32", self.width),
            "output.weight": (self.types[1], self.width, self.vocabulary),
            **{f"blk.{i}.{name}": each for i in range(self.layers) for name, each in layer.items()},
        }

    def keys(self) -> dict[str, object]:
        sizes = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }
        if self.experts:
            sizes["expert_count"], sizes["expert_used_count"] = self.experts, self.experts_used
            sizes["expert_feed_forward_length"] = self.inner
        prefixed = {f"{self.architecture}.{key}": value for key, value in sizes.items()}
        return tiny.masked_keys(self.architecture) | prefixed

    def _attention(self) -> dict[str, Tensor]:
        usual, queries = self.types[0], self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        found: dict[str, Tensor] = {
            "attn_norm.weight": ("F32", self.width),
            "attn_output.weight": (usual, queries, self.width),
        }
        for name, size in (("q", queries), ("k", keys), ("v", keys)):
            found[f"attn_{name}.weight"] = usual, self.width, size
            if self.architecture == "dream":
                found[f"attn_{name}.bias"] = "F32", size
            if self.experts and name != "v":
                found[f"attn_{name}_norm.weight"] = "F32", self.head_size
        return found

    def _feed_forward(self) -> dict[str, Tensor]:
        suffix, stack = ("_exps", (self.experts,)) if self.experts else ("", ())
        found: dict[str, Tensor] = {
            "ffn_norm.weight": ("F32", self.width),
            f"ffn_gate{suffix}.weight": (self.types[0], self.width, self.inner, *stack),
            f"ffn_up{suffix}.weight": (self.types[0], self.width, self.inner, *stack),
            f"ffn_down{suffix}.weight": (self.types[1], self.inner, self.width, *stack),
        }
        if self.experts:
            found["ffn_gate_inp.weight"] = "F32", self.width, self.experts
        return found


MASKED = {
    "LLaDA-8B": Masked("llada", 126464, 4096, 32, 4096, 12288, 32, 32),
    "LLaDA-MoE": Masked("llada-moe", 157184, 8192, 16, 2048, 1024, 16, 16, experts=64),
    "Dream-7B": Masked("dream", 152064, 131072, 28, 3584, 18944, 28, 4),
    "RND1": Masked("rnd1", 151936, 40960, 48, 2048, 768, 32, 4, 128, types=("Q8_0", "Q8_0")),
}
GEMMA = "DiffusionGemma"
SMALL_GEMMA = "DiffusionGemma-Q3_K_M"
NAMES = [GEMMA, *MASKED, *blocks.PUBLISHED]


def write_masked(path: Path, model: Masked, *, sparse: bool = False) -> Path:
    writer = gguf.GGUFWriter(path, model.architecture)
    tiny.add_keys(writer, model.keys())
    tiny.add_vocabulary(writer, model.vocabulary)
    gemma.fill(writer, model.tensors(), sparse=sparse)
    return path


def model_file(name: str, folder: Path, *, sparse: bool = False) -> Path:
    """Writes it unless it is there. A sparse file has a hole for weights, and takes no disk."""
    path = folder / f"{name}{'-sparse' * sparse}.gguf"
    if not path.exists():
        unfinished = path.with_suffix(".partial")
        if name in (GEMMA, SMALL_GEMMA):
            gemma.write(unfinished, sparse=sparse, q3_k_m=name == SMALL_GEMMA)
        elif name in blocks.PUBLISHED:
            blocks.PUBLISHED[name].write(unfinished, sparse=sparse)
        else:
            write_masked(unfinished, MASKED[name], sparse=sparse)
        unfinished.replace(path)
    return path
