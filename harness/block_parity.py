"""The inputs with which `transformers` and diffusers were recorded for the block families."""

import zlib

import numpy as np

from denoised.steps.arrays import Floats, Ints
from harness.backends import some_tokens
from harness.cases import DATA
from harness.ggufs.tiny import MASK

RECORDED = DATA / "block-diffusion.expected.npz"
TOKENS = some_tokens(96)
BLOCK = 32
# The length of the prompt, the steps for a block, and the thresholds to fill and to edit.
SAMPLERS = {
    "2.0": (40, 32, 0.95, 1.0),
    "2.0 in few steps": (32, 5, 0.95, 1.0),
    "2.1": (7, 32, 0.95, 0.9),
    "2.1 for quality": (40, 32, 0.7, 0.5),
    "2.1 never settling": (64, 32, 0.5, 0.01),
}
REPLY_END = 128  # the position at which each of those replies ends
_VOCABULARY = 40


def toy_logits(sequence: Ints) -> Floats:
    """Returns the last block's logits, which depend on every token and favour those in place."""
    rng = np.random.default_rng(zlib.crc32(np.asarray(sequence, np.int32).tobytes()))
    logits = rng.standard_normal((BLOCK, _VOCABULARY)) * rng.uniform(1, 7, (BLOCK, 1))
    logits[np.arange(BLOCK), sequence[-BLOCK:] % _VOCABULARY] += 16
    logits[:, MASK] = -100
    return logits.astype(np.float32)
