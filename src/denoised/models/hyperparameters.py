"""Reads a model's hyperparameters: the GGUF keys that start with its architecture's name."""

from typing import Any

from denoised.errors import StartupError, UnsupportedByGraph
from denoised.runtime.gguf_file import GgufFile
from denoised.runtime.graph import Rope

# Keys that do not affect the graph, or that only repeat the shapes of the tensors.
_HARMLESS = {
    "attention.causal",
    "context_length",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    "vocab_size",
}
_FOREIGN_PREFIX = "prism."  # llama.cpp rotates the activations of such files


class Hyperparameters:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._prefix = f"{file.architecture}."
        self._read = {self._prefix + key for key in _HARMLESS}
        self.vocabulary_size = len(file.required("tokenizer.ggml.tokens"))
        self.layers = self.count("block_count")
        self.width = self.count("embedding_length")
        self.epsilon = float(self.get("attention.layer_norm_rms_epsilon"))

    def get(self, key: str, default: Any = None, layer: int = 0) -> Any:
        """Returns a key's value for a layer. A key holds one value, or one for each layer."""
        file = self._file
        name = self._prefix + key
        self._read.add(name)
        value = file.required(name) if default is None else file.metadata.get(name, default)
        if not isinstance(value, list):
            return value
        if layer >= len(value):
            raise StartupError(f"{file.path}: {name} lacks layer {layer}; convert it again")
        return value[layer]

    def count(self, key: str, default: int | None = None, layer: int = 0) -> int:
        value = self.get(key, default, layer)
        if not isinstance(value, int) or value < 1:
            raise StartupError(
                f"{self._file.path}: {self._prefix}{key} is not a positive number; convert it again"
            )
        return value

    def unknown_keys(self) -> list[str]:
        """Returns the keys with a non-zero value that no layer has read."""
        return [
            key
            for key, value in self._file.metadata.items()
            if key.startswith((self._prefix, _FOREIGN_PREFIX)) and value and key not in self._read
        ]

    def head_size(self, suffix: str = "", layer: int = 0, *, partial_rope: bool = False) -> int:
        usual = self.width // self.count("attention.head_count", layer=layer)
        size = self.count(f"attention.key_length{suffix}", usual)
        must_equal_size = [f"attention.value_length{suffix}"]
        if not partial_rope:
            must_equal_size.append(f"rope.dimension_count{suffix}")
        for key in must_equal_size:
            if self.get(key, size) != size:
                raise UnsupportedByGraph(f"{self._file.path}: {key} is not the head size, {size}")
        return size

    def rope(self, mode: int) -> Rope:
        kind = self.get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn"):
            raise UnsupportedByGraph(
                f"{self._file.path} has rope scaling of the unsupported kind {kind!r}"
            )
        legacy_factor = self.get("rope.scale_linear", 0.0)
        factor = self.get("rope.scaling.factor", legacy_factor) or 1.0
        original = self.get("rope.scaling.original_context_length", self.get("context_length"))
        return Rope(
            mode=mode,
            base=self.get("rope.freq_base", 10000.0),
            scale=1.0 if kind == "none" else 1 / factor,
            magnitude=self.get("rope.scaling.attn_factor", 1.0),
            yarn_context=original if kind == "yarn" else 0,
        )
