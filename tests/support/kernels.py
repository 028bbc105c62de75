"""The builds of our CPU kernels that this machine can run."""

import os
from pathlib import Path

import pytest

from denoised.runtime import kernels

# scripts/sanitise-kernels names another build.
OURS = kernels.available(Path(os.environ.get("KERNELS_FOLDER", kernels.FOLDER)))
each_set = pytest.mark.parametrize("ours", OURS.values(), ids=list(OURS))
# A GPU and other processors take one of the last two.
each_attention = pytest.mark.parametrize(
    "options",
    [{}, {"cpu_kernels": "ggml"}, {"flash_attn": "off"}],
    ids=["our attention", "ggml's flash attention", "ggml's plain attention"],
)
