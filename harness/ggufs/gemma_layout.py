"""The sizes and header of a DiffusionGemma file. The defaults are those of the published model."""

from dataclasses import dataclass

import numpy as np

from harness.ggufs.tiny import add_keys


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 262144
    context: int = 262144
    canvas: int = 256
    width: int = 2816
    inner: int = 2112
    sliding: tuple[bool, ...] = (True, True, True, True, True, False) * 5
    window: int = 1024
    heads: int = 16
    sliding_kv_heads: int = 8
    sliding_head: int = 256
    global_kv_heads: int = 2
    global_head: int = 512
    experts: int = 128
    experts_used: int = 8
    expert_inner: int = 704

    def rope_divisors(self):
        """A quarter of a global head's pairs turn."""
        pairs = np.arange(self.global_head // 2)
        return np.where(pairs < self.global_head // 8, 1, 1e30).astype(np.float32)


def add_metadata(writer, sizes, name):
    kv_heads = [sizes.sliding_kv_heads if each else sizes.global_kv_heads for each in sizes.sliding]
    keys = {
        "block_count": len(sizes.sliding),
        "context_length": sizes.context,
        "embedding_length": sizes.width,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": sizes.inner,
        "expert_count": sizes.experts,
        "expert_used_count": sizes.experts_used,
        "expert_feed_forward_length": sizes.expert_inner,
        "final_logit_softcapping": 30.0,
        "attention.causal": False,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": 0,
        "attention.sliding_window": sizes.window,
        "attention.sliding_window_pattern": list(sizes.sliding),
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: sizes.global_head, f"{key}_swa": sizes.sliding_head}
    add_keys(writer, {f"diffusion-gemma.{key}": value for key, value in keys.items()})
    add_keys(writer, {"general.name": name, "diffusion.canvas_length": sizes.canvas})
