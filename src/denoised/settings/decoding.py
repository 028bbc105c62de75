"""Options that are both flags of the server and fields of a request. None is not given.

Those that every method has are declared here. The others come from each method's parameters.
"""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field, create_model
from pydantic.fields import FieldInfo

from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.parameters import MOST_TOKENS, Parameters, Preset, refusal
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.settings.option import Also, Options

P = TypeVar("P", bound=Parameters)
RepetitionPenalty = Annotated[float | None, Also(flags="--repeat-penalty"), Field(ge=0.01, le=10)]

RANDOM_SEED = -1
METHOD_PARAMETERS = MaskedParameters, BlockParameters, SpeculativeParameters, CanvasParameters
_OTHER_FLAGS = {"temperature": "--temp"}
# The values at which an option asks for nothing. For any other option, those are 0 and false.
_NEUTRAL = {"top_p": (1,), "top_k": (0, -1), "edit_threshold": (1,)}


class SharedOptions(Options):
    preset: Preset | None = None
    """A set of decoding options. `exact` is the model's reference sampler; `balanced` and `fast`
    trade some quality for speed. Options that you give with a preset override it. The default is
    `balanced`."""
    seed: Annotated[int | None, Also(flags="-s"), Field(ge=-(1 << 63), lt=1 << 64)] = None
    """The random seed. The same seed gives the same reply. With -1, or by default, each request
    gets a new random seed, unless its temperature is 0."""
    presence_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    """Subtract this from the logit of each token that is already in the reply. The default is 0."""
    frequency_penalty: Annotated[float | None, Field(ge=-2, le=2)] = None
    """Subtract this from a token's logit once for each time that the token is already in the reply.
    The default is 0."""
    repetition_penalty: RepetitionPenalty = None
    """Penalise tokens that are already in the prompt or the reply, by dividing their logits by
    this. The default is 1, which is no penalty."""
    repeat_last_n: Annotated[int | None, Field(ge=-1, le=MOST_TOKENS)] = None
    """The three penalties count only this many of the last tokens. The default, -1, counts all."""
    min_tokens: Annotated[int | None, Field(ge=0, le=MOST_TOKENS)] = None
    """Generate at least this many tokens before an end token or a stop string can end the reply.
    The default is 0."""
    ignore_eos: bool | None = None
    """Never sample an end token, so that a reply runs to its token limit. The default is off."""
    logprob_start_len: Annotated[int | None, Field(ge=-MOST_TOKENS, le=MOST_TOKENS)] = None
    """When a request asks for the prompt's log-probabilities, start at this token position. A
    negative position counts from the end of the prompt. By default every token but the first is
    scored."""
    cache_prompt: bool | None = None
    """Canvas and block models: reuse the KV cache of earlier prompts that start the same way, and
    store new prompts for reuse. The default is on."""


def _method_options() -> dict[str, Any]:
    """Returns an optional field for each option. Where methods share one, their help is joined."""
    declarations: dict[str, list[FieldInfo]] = {}
    for parameters in METHOD_PARAMETERS:
        for name, field in parameters.options().items():
            declarations.setdefault(name, []).append(field)
    options = {}
    for name, fields in declarations.items():
        first: Any = fields[0]
        sentences = dict.fromkeys(str(field.description) for field in fields)
        flags = Also(flags=_OTHER_FLAGS.get(name, ""))
        annotation = Annotated[first.annotation | None, flags, *first.metadata]
        options[name] = annotation, Field(None, description=" ".join(sentences))
    return options


if TYPE_CHECKING:
    _AllOptions = SharedOptions
else:
    _AllOptions = create_model("AllOptions", __base__=SharedOptions, **_method_options())


class DecodingOptions(_AllOptions):
    """Decoding"""

    def decoding_options(self) -> "DecodingOptions":
        """Returns these options alone, out of the settings or the body that holds them."""
        return DecodingOptions.model_construct(**self.given_decoding_options())

    def with_defaults(self, defaults: "DecodingOptions") -> "DecodingOptions":
        return DecodingOptions.model_construct(
            **(defaults.given_decoding_options() | self.given_decoding_options())
        )

    @property
    def asks_for_greedy(self) -> bool:
        given = self.given_decoding_options()
        return given.get("temperature") == 0 or given.get("top_k") == 1

    def applied_to(self, parameters: P) -> P:
        """Applies the preset, and then each option that the method declares."""
        if self.preset:
            parameters = parameters.with_preset(self.preset)
        declared = parameters.options()
        values = {
            name: value for name, value in self.given_decoding_options().items() if name in declared
        }
        return parameters.changed(**values) if values else parameters

    def unused_by(self, parameters: Parameters) -> list[str]:
        """Names the options that ask for something which these parameters do not do."""
        used = SharedOptions.model_fields.keys() | parameters.options_in_use
        return [
            name
            for name, value in self.given_decoding_options().items()
            if name not in used and value not in _NEUTRAL.get(name, (0,))
        ]

    def check(self, parameters: Parameters, step_rows: int) -> None:
        """Raises `InvalidRequest` unless this server can run what these options came to."""
        parameters.check(step_rows)
        for name in self.unused_by(parameters):
            if name in parameters.refusals:
                raise refusal(name, parameters.refusals[name])

    def given_decoding_options(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in DecodingOptions.model_fields}
        return {name: value for name, value in values.items() if value is not None}
