"""SmolLM2 with a LoRA, over a flat list of rows. The caller says how rows attend.

Products are in BF16, which is twice as fast on a CPU that has it. The residual stream is F32.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from denoised.fetch import smol

# Takes a layer, and its queries, keys and values as rows by heads, before RoPE.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

# Each adapted matrix slows a draft, and a rank of 32 is one block of Q8_0.
ADAPTED, RANK = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"), 32


class Network:
    def __init__(self, base_folder: Path) -> None:
        stored = load_file(base_folder / "model.safetensors")
        self.base = {name[len("model.") : -len(".weight")]: each for name, each in stored.items()}
        table = self.base["embed_tokens"].float()
        self.head = table - table.mean(0)  # the same probabilities, from logits that round less
        self.adapter: dict[str, Tensor] = {}

    def add_adapter(self) -> None:
        for name in (f"layers.{layer}.{each}" for layer in range(smol.LAYERS) for each in ADAPTED):
            outputs, inputs = self.base[name].shape
            self.adapter[f"{name}.a"] = (torch.randn(RANK, inputs) / inputs**0.5).requires_grad_()
            self.adapter[f"{name}.b"] = torch.zeros(outputs, RANK, requires_grad=True)

    def __call__(self, tokens: Tensor, attend: Attend) -> Tensor:
        """Returns the rows as the head takes them."""
        x = self.base["embed_tokens"][tokens].float()
        for layer in range(smol.LAYERS):
            at = f"layers.{layer}"
            normed = self._norm(f"{at}.input_layernorm", x)
            qkv = (self.linear(f"{at}.self_attn.{each}_proj", normed) for each in "qkv")
            mixed = attend(layer, *(each.unflatten(1, (-1, smol.HEAD_SIZE)) for each in qkv))
            x = x + self.linear(f"{at}.self_attn.o_proj", mixed.flatten(1))
            normed = self._norm(f"{at}.post_attention_layernorm", x)
            gate, up = (self.linear(f"{at}.mlp.{each}_proj", normed) for each in ("gate", "up"))
            x = x + self.linear(f"{at}.mlp.down_proj", F.silu(gate) * up)
        return self._norm("norm", x)

    def linear(self, name: str, x: Tensor) -> Tensor:
        y = F.linear(x, self.base[name])
        if f"{name}.a" not in self.adapter:
            return y
        down, up = (self.adapter[f"{name}.{half}"].bfloat16() for half in "ab")
        return y.addmm_(F.linear(x, down), up.T)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1]
            + smol.NORM_EPSILON
        ).rsqrt()
        return (x * scale).bfloat16() * self.base[name]


def rotation(positions: Tensor) -> Callable[[Tensor], Tensor]:
    """RoPE at these positions, as a function of rows by heads."""
    half = smol.HEAD_SIZE // 2
    angles = positions[:, None, None] * smol.ROPE_BASE ** (-torch.arange(half) / half)
    cos = angles.cos().repeat(1, 1, 2).bfloat16()
    sin = torch.cat([-angles.sin(), angles.sin()], -1).bfloat16()
    return lambda x: torch.addcmul(x * cos, x.roll(half, -1), sin)
