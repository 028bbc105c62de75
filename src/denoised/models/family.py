"""What a family of models declares."""

from collections.abc import Callable
from dataclasses import dataclass

from denoised.decoding.task import MaskedSampler
from denoised.runtime.network import Network
from denoised.runtime.weights import Weights


@dataclass(frozen=True)
class Family:
    architecture: str
    sampler: MaskedSampler  # its authors' own settings
    network: Callable[[Weights], Network] | None = None
    mask_token: int | None = None  # for a file that names none
    end_markers: tuple[str, ...] = ()  # beyond those that llama.cpp knows
