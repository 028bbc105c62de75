"""Records what `transformers` computes for two images, on the model of `record_parity`.

Usage: .venv/bin/python -m recipes.gemma.record_images      (needs the `train` extra)
"""

import gguf
import numpy as np
import torch
from PIL import Image
from transformers import DiffusionGemmaForBlockDiffusion
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from harness.ggufs.vision import SMALL_TOWER, random_tower
from harness.pictures import noise
from recipes.gemma.record_parity import DATA, SIZES
from recipes.gemma.small_model import build, checkpoint_names

BUDGET = 70
OPENING, PLACEHOLDER, CLOSING = 285, 286, 287


def load_model() -> DiffusionGemmaForBlockDiffusion:
    model = build(SIZES, SMALL_TOWER, use_bidirectional_attention="vision").eval()
    model.config.image_token_id = PLACEHOLDER
    names = checkpoint_names(SIZES)
    stored = gguf.GGUFReader(DATA / "random-canvas.gguf").tensors
    tensors = {f"model.{names[t.name]}": t.data for t in stored if t.name in names}
    state = model.state_dict()
    for name, values in (tensors | dict(random_tower(SMALL_TOWER, SIZES.width))).items():
        state[name].copy_(torch.tensor(values))
    return model


def googles_masks(prompt: torch.Tensor) -> dict[str, torch.Tensor]:
    """Gemma 4's rule: an image is two-way in the sliding layers only, and within their window."""
    distance = torch.arange(len(prompt))[:, None] - torch.arange(len(prompt))
    image = (prompt == OPENING).cumsum(0) * (prompt == PLACEHOLDER)
    is_same_image = (image[:, None] == image) & (image > 0)
    visible = {
        "full_attention": distance >= 0,
        "sliding_attention": ((distance >= 0) | is_same_image) & (distance.abs() < SIZES.window),
    }
    return {kind: torch.where(seen, 0.0, -torch.inf)[None, None] for kind, seen in visible.items()}


@torch.no_grad()
def main() -> None:
    model = load_model()
    # One is enlarged and one is shrunk. Each has detail at every scale.
    images = [noise(50, 30), noise(40, 90, seed=1).resize((400, 900), Image.Resampling.NEAREST)]
    processed = Gemma4ImageProcessorPil(max_soft_tokens=BUDGET)(images, return_tensors="pt")
    pixels = {name: processed[name] for name in ("pixel_values", "image_position_ids")}
    rng = np.random.default_rng(0)
    tokens = rng.integers(4, OPENING, 9).tolist()
    for count in processed["num_soft_tokens_per_image"]:
        tokens += [OPENING, *[PLACEHOLDER] * int(count), CLOSING, *rng.integers(4, OPENING, 2)]
    prompt = torch.tensor(tokens)
    canvas = torch.tensor(rng.integers(4, OPENING, SIZES.canvas))
    encoder = model.model.encoder
    rows = encoder.get_image_features(**pixels, return_dict=True).pooler_output
    recorded = {"prompt": prompt, "canvas": canvas, "rows": torch.vstack(list(rows))}
    for rule, masking in (
        ("all", {"mm_token_type_ids": (prompt == PLACEHOLDER).long()[None]}),
        ("sliding", {"attention_mask": googles_masks(prompt)}),
    ):
        cache = encoder(input_ids=prompt[None], **pixels, **masking).cache
        recorded[rule] = model(cache=cache, decoder_input_ids=canvas[None]).logits[0]
    arrays = {name: values.numpy() for name, values in recorded.items()}
    pictures = {f"image_{index}": np.asarray(image) for index, image in enumerate(images)}
    np.savez_compressed(DATA / "random-canvas.images.npz", **arrays, **pictures)


if __name__ == "__main__":
    main()
