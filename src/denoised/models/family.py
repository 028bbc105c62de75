"""What a family of models declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from denoised.chat.syntax import Syntax
from denoised.decoding.method import Method
from denoised.runtime.network import Network
from denoised.runtime.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    network: Callable[[Weights, int], Network]  # also takes `StepShape.step_rows`
    method: Method[Any]  # with the parameters that the model's authors use
    mask_token: int | None = None  # for a file that names none
    end_markers: tuple[str, ...] = ()  # beyond those that llama.cpp knows
    syntax: Syntax | None = None  # None infers it from the chat template
    vocabulary_as: str | None = None  # a stand-in, if llama.cpp does not know the architecture
    shifted: bool = True  # for a file that does not say; this is llama.cpp's default
    trained_context: int | None = None  # where its files name a longer one
    adapter_rope: int | None = None  # how its files pair Q and K, if it can take a draft adapter

    @property
    def known_to_llama(self) -> bool:
        return self.vocabulary_as is None
