"""What a family of models declares."""

from collections.abc import Callable
from dataclasses import dataclass

from denoised.chat.syntax import Syntax
from denoised.decoding.method import Method
from denoised.runtime.network import Network
from denoised.runtime.weights import Weights


@dataclass(frozen=True)
class Family:
    architecture: str
    network: Callable[[Weights, int], Network]  # also takes `Method.step_rows`
    method: Method  # with its authors' own parameters
    mask_token: int | None = None  # for a file that names none
    end_markers: tuple[str, ...] = ()  # beyond those that llama.cpp knows
    syntax: Syntax | None = None  # else the chat template tells
    vocabulary_as: str | None = None  # where llama.cpp does not know the architecture itself

    @property
    def known_to_llama(self) -> bool:
        return self.vocabulary_as is None
