"""The published models with a share of their layers and the same share of their vocabulary.

A step of one takes that share of the whole model's time, at the same widths and types.
"""

from dataclasses import replace
from pathlib import Path

import gguf

from scripts.ggufs import gemma, published, tiny
from scripts.ggufs.published import GEMMA, MASKED

SHARES = {GEMMA: 5, "LLaDA-8B": 8, "LLaDA-MoE": 8}  # a fifth has one global layer, as it should


def _masked(name: str) -> published.Masked:
    whole, share = MASKED[name], SHARES[name]
    return replace(whole, layers=whole.layers // share, vocabulary=whole.vocabulary // share)


def model_file(name: str, folder: Path) -> Path:
    """Writes it unless it is there."""
    if not (path := folder / f"{name}-share.gguf").exists():
        if name == GEMMA:
            gemma.write(
                path, replace(gemma.SIZES, vocabulary=52_480, sliding=gemma.SIZES.sliding[:6])
            )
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
