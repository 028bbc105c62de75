"""SmolLM2 with a LoRA adapter, over a flat list of rows. The caller says how rows attend."""

import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from denoised.fetch import smol


class Network(torch.nn.Module):
    def __init__(self, base_folder, adapter=None):
        super().__init__()
        stored = load_file(base_folder / "model.safetensors")
        self.base = {name[len("model.") : -len(".weight")]: t.float() for name, t in stored.items()}
        for layer in range(smol.LAYERS):
            for fused, parts in smol.FUSED.items():
                stacked = [self.base.pop(f"layers.{layer}.{part}") for part in parts]
                self.base[f"{layer}.{fused}"] = torch.cat(stacked)
        self.adapter = {name: t.float().requires_grad_() for name, t in (adapter or {}).items()}

    def forward(self, tokens, attend):
        """`attend(layer, q, k, v)` gets rows by heads, before RoPE."""
        x = self.base["embed_tokens"][tokens]
        if self.adapter:
            x = torch.where(tokens[:, None] == smol.MASK, self.adapter["mask"], x)
        for layer in range(smol.LAYERS):
            qkv = self.linear(f"{layer}.qkv", self._norm(f"layers.{layer}.input_layernorm", x))
            heads = qkv.unflatten(1, (-1, smol.HEAD_SIZE))
            mixed = attend(layer, *heads.split([smol.HEADS, smol.KV_HEADS, smol.KV_HEADS], 1))
            x = x + self.linear(f"{layer}.o", mixed.flatten(1))
            normed = self._norm(f"layers.{layer}.post_attention_layernorm", x)
            gate, up = self.linear(f"{layer}.gu", normed).chunk(2, 1)
            x = x + self.linear(f"{layer}.d", F.silu(gate) * up)
        return x

    def logits(self, hidden):
        return F.linear(self._norm("norm", hidden), self.base["embed_tokens"])

    def linear(self, name, x):
        y = F.linear(x, self.base[name])
        if not self.adapter:
            return y
        low = F.linear(x, self.adapter[f"{name}.a"]) * smol.ADAPTER_SCALE
        return y.addmm_(low, self.adapter[f"{name}.b"].T)

    def _norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.base[name], smol.NORM_EPSILON)


def rotation(positions):
    """RoPE at these positions, as a function of rows by heads."""
    half = smol.HEAD_SIZE // 2
    angles = positions[:, None, None] * smol.ROPE_BASE ** (-torch.arange(half) / half)
    cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
    return lambda x: torch.addcmul(x * cos, x.roll(half, -1), sin)
