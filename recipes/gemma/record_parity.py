"""Records what `transformers` computes for a small DiffusionGemma with random weights.

Usage: .venv/bin/python -m recipes.gemma.record_parity      (needs the `train` extra)
"""

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import DiffusionGemmaGenerationConfig, EntropyBoundSamplerConfig

from harness.ggufs.gemma_layout import Sizes
from harness.ggufs.tiny import add_vocabulary
from recipes.gemma.small_model import build, export

DATA = Path(__file__).parents[2] / "tests" / "data"
SIZES = Sizes(
    vocabulary=288, context=4096, canvas=12, width=32, inner=48,
    sliding=(True, False, True, False), window=7, heads=4,
    sliding_kv_heads=2, sliding_head=16, global_kv_heads=1, global_head=32,
    experts=4, experts_used=2, expert_inner=16,
)  # fmt: skip
# The second canvas lies across row 256, where the ring of a sliding layer starts again.
PROMPT_TOKENS, STEPS, ENTROPY_BOUND = 239, 4, 6.0


def randomise(model):
    """A fresh model has ones in every norm and scale, which would hide a mix-up among them."""
    for name, values in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            values.data.uniform_(0.3, 0.9)
        elif name.endswith("router.proj.weight"):
            values.data.normal_(0, 2)
        elif name.endswith("self_conditioning.down_proj.weight"):
            values.data.normal_(0, 0.05)  # or each step would multiply the last one's rounding
        elif values.ndim > 1:
            values.data.normal_(
                0, (1.5 if "embed_tokens" in name else 1) * values.shape[-1] ** -0.5
            )
        elif values.ndim == 1 and name.endswith(("weight", "scale", "layer_scalar")):
            values.data.uniform_(0.5, 1.5)


def record(model):
    rng = np.random.default_rng(0)
    prompt = rng.integers(4, SIZES.vocabulary, PROMPT_TOKENS)
    seen = {"noise": [], "uniforms": [], "canvases": [], "logits": []}

    def randint(low, high, size, **_):
        seen["noise"].append(rng.integers(low, high, size[1]))
        return torch.tensor(seen["noise"][-1])[None]

    def multinomial(probabilities, num_samples):
        seen["uniforms"].append(rng.random(len(probabilities), np.float32))
        below = probabilities.cumsum(-1) < torch.tensor(seen["uniforms"][-1])[:, None]
        return below.sum(-1, keepdim=True)

    def forward(plain=model.forward, **inputs):
        output = plain(**inputs)
        seen["canvases"].append(inputs["decoder_input_ids"][0].numpy())
        seen["logits"].append(output.logits[0].numpy())
        return output

    config = DiffusionGemmaGenerationConfig(
        max_new_tokens=2 * SIZES.canvas,
        max_denoising_steps=STEPS,
        sampler_config=EntropyBoundSamplerConfig(entropy_bound=ENTROPY_BOUND),
        t_min=0.4,
        t_max=0.8,
        stability_threshold=1,
        confidence_threshold=0.005,
    )
    with (
        mock.patch.multiple(torch, randint=randint, multinomial=multinomial),
        mock.patch.object(model, "forward", forward),
    ):
        output = model.generate(torch.tensor(prompt)[None], generation_config=config)
    reply = output.sequences[0, PROMPT_TOKENS:].numpy()
    return {
        "prompt": prompt,
        "reply": reply,
        "steps": STEPS,
        "entropy_bound": ENTROPY_BOUND,
        **seen,
    }


def attempt(seed):
    """A model, its record, and how close a canvas row came to choosing another expert."""
    torch.manual_seed(seed)
    model, margins = build(SIZES).eval(), []
    randomise(model)

    def note_margin(_module, _inputs, scores):
        margins.append(-scores.topk(SIZES.experts_used + 1).values.diff()[..., -1].max().item())

    for layer in model.model.decoder.layers:
        layer.router.proj.register_forward_hook(note_margin)
    recorded = record(model)
    return min(margins), model, recorded


def main():
    # In a near tie, rounding picks the expert, and no tolerance would cover that.
    margin, model, recorded = max(map(attempt, range(100)), key=lambda each: each[0])
    print(f"the narrowest margin between experts is {margin:.3f}")
    export(model, SIZES, DATA / "random-canvas.gguf", lambda w: add_vocabulary(w, SIZES.vocabulary))
    np.savez_compressed(DATA / "random-canvas.expected.npz", **recorded)


if __name__ == "__main__":
    main()
