"""The published models with a share of their layers and the same share of their vocabulary.

A step of one takes that share of the whole model's time, at the same widths and types.
"""

from dataclasses import replace
from pathlib import Path

import gguf

from denoised.steps.arrays import rounded_up
from harness.ggufs import blocks, gemma, published, tiny
from harness.ggufs.published import GEMMA, MASKED

SHARES = {GEMMA: 5, "LLaDA-8B": 8, "LLaDA-MoE": 8}  # a fifth has one global layer, as it should
BLOCK_LAYERS = 3  # of LLaDA2-mini's 20, and of Nemotron 3B's 26


def _masked(name: str) -> published.Masked:
    whole, share = MASKED[name], SHARES[name]
    return replace(whole, layers=whole.layers // share, vocabulary=whole.vocabulary // share)


def _block_model(name: str) -> blocks.Published:
    whole = blocks.PUBLISHED[name]
    vocabulary = rounded_up(whole.vocabulary * BLOCK_LAYERS // len(whole.layers), 256)
    keys = whole.keys | {f"{whole.architecture}.block_count": BLOCK_LAYERS}
    return replace(whole, vocabulary=vocabulary, keys=keys, layers=whole.layers[:BLOCK_LAYERS])


def model_file(name: str, folder: Path) -> Path:
    """Writes it unless it is there."""
    if not (path := folder / f"{name}-share.gguf").exists():
        if name == GEMMA:
            gemma.write(
                path, replace(gemma.SIZES, vocabulary=52_480, sliding=gemma.SIZES.sliding[:6])
            )
        elif name in blocks.PUBLISHED:
            _block_model(name).write(path)
        else:
            published.write_masked(path, _masked(name))
    return path


def autoregressive_twin(folder: Path) -> Path:
    """LLaDA-8B's share, under the architecture that llama.cpp decodes a token at a time."""
    if not (path := folder / "twin.gguf").exists():
        model = replace(_masked("LLaDA-8B"), architecture="llama")
        writer = gguf.GGUFWriter(path, "llama")
        tiny.add_keys(writer, model.keys())
        tiny.add_vocabulary(writer, model.vocabulary)
        gemma.fill(writer, model.tensors())
    return path
