"""What the parameters of all methods have in common.

A field with a docstring is an option. Its flag, variable, config key, request field and help text
all come from that one declaration. Other fields are set only by a model's family.
"""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.fields import FieldInfo

from denoised.decoding.shape import StepShape
from denoised.errors import InvalidRequest

MOST_TOKENS = 1 << 31
_ROUND_LENGTH = 256

Preset = Literal["exact", "balanced", "fast"]
Probability = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, le=MOST_TOKENS)]


class Parameters(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False
    )

    file_keys: ClassVar[Mapping[str, str]] = {}  # by field, the GGUF key that holds its default
    on_cpu: ClassVar[Mapping[str, Any]] = {}  # the defaults that differ without a GPU
    refusals: ClassVar[Mapping[str, str]] = {}  # by option of another method, why it is an error

    @classmethod
    def options(cls) -> dict[str, FieldInfo]:
        return {name: field for name, field in cls.model_fields.items() if field.description}

    @property
    @abstractmethod
    def shape(self) -> StepShape: ...

    @property
    def options_in_use(self) -> set[str]:
        """The options that can change a reply, given the values of the others."""
        return set(self.options())

    def changed(self, **values: Any) -> Self:
        return type(self)(**(dict(self) | values))

    def with_preset(self, preset: Preset) -> Self:
        return self

    def check(self, step_rows: int) -> None:
        """Raises `InvalidRequest` for parameters that this server cannot run."""

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        """Returns the context that a request needs beyond its prompt and its output limit.

        `suffix` is the length of an infill's suffix. `may_be_cut` says that a grammar or a thinking
        budget may end a block early, which shifts all later blocks.
        """
        if suffix:
            raise refusal("suffix", "this model cannot fill a hole")
        return self.shape.growth_unit if may_be_cut else 0

    def first_reach(self, scheduled: int) -> int:
        """Returns how far past the prompt the first step looks. See `scheduled_length`."""
        return self.shape.growth_unit

    @property
    def index_bytes(self) -> int:
        """The bytes that the decoder needs for each token of the prompt, reply and prediction."""
        return 0

    def array_bytes(self, max_tokens: int, logits_row: int, *, logits_on_host: bool) -> int:
        """Returns the most bytes in the decoder's large arrays, given those of a row of logits."""
        return 0


class SamplingParameters(Parameters):
    """The parameters of a method that draws each token from its own distribution."""

    temperature: Annotated[float, Field(ge=0, le=10)] = 0.0
    """Masked and block models: the sampling temperature. 0 is greedy. The default depends on the
    model family. On a canvas model, 0 only fixes the seed."""
    top_p: Probability = 1.0
    """Masked and block models: sample only from the likeliest tokens whose probabilities add up to
    this."""
    top_k: Annotated[int, Field(ge=-1, le=MOST_TOKENS)] = 0
    """Masked and block models: sample only from this many of the likeliest tokens. 0 or -1 turns it
    off."""
    min_p: Probability = 0.0
    """Masked and block models: leave out tokens whose probability is below this fraction of the
    likeliest token's."""

    @field_validator("top_k")
    @classmethod
    def _off_is_zero(cls, top_k: int) -> int:
        return max(top_k, 0)


def scheduled_length(max_tokens: int, *, is_open_ended: bool) -> int:
    """Returns the length of reply that a decoder plans its steps for.

    An open-ended reply is written in rounds, so that a short one does not pay for the limit.
    """
    return min(max_tokens, _ROUND_LENGTH) if is_open_ended else max_tokens


def refusal(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {reason}", param=param)
