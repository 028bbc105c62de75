"""A decoding method: facts about the model, parameters, a decoder and a scorer.

Each family names one. The rest of the server reads these four parts, and never asks which method
it has. The engine gets the method once, and a request brings only its own parameters.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from denoised.decoding.decoder import Decoder, Setup
from denoised.decoding.parameters import Parameters
from denoised.decoding.scorer import Scorer
from denoised.decoding.task import GenerateTask, Task

P = TypeVar("P", bound=Parameters)

_FILE_KEYS = {
    "usual_context": "diffusion.usual_context",
    "default_limit": "diffusion.default_limit",
}


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What holds for every request to a model."""

    uses_mask_token: bool
    has_narrow_steps: bool  # these gain from repacked weights on a CPU
    may_be_shifted: bool = True  # its files may say that row i - 1 predicts position i
    usual_context: int = 8192  # the length of a warm context
    default_limit: int | None = None  # None writes to the end of the context
    scoring_tail: int = 0  # the context that the scorer needs beyond a text and one block


@dataclass(frozen=True, kw_only=True)
class Method(Generic[P]):
    facts: ModelFacts
    parameters: P  # the defaults
    decoder: Callable[[GenerateTask[P], Setup], Decoder]
    scorer: Callable[[Task[P], int], Scorer] | None = None  # also takes the prefilled length

    @property
    def has_likelihoods(self) -> bool:
        """Whether it can predict a token from those before it, if only with a step for each."""
        return self.scorer is not None and self.facts.uses_mask_token

    def for_model(self, metadata: Mapping[str, Any], *, on_gpu: bool) -> Self:
        """Returns the method with the defaults that suit this file and this device."""
        facts = replace(self.facts, **_stored(_FILE_KEYS, metadata))
        parameters = self.parameters.changed(**_stored(self.parameters.file_keys, metadata))
        if not on_gpu:
            parameters = parameters.changed(**parameters.on_cpu)
        return replace(self, facts=facts, parameters=parameters)


def _stored(keys: Mapping[str, str], metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: metadata[key] for name, key in keys.items() if key in metadata}
