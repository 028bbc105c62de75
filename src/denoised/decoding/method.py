"""A method of decoding: the only part that knows what kind of model it is.

Each family names one. The rest of the server asks it for single facts, never for its type.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from denoised.decoding.constrained import Matcher
from denoised.decoding.reply import Draft, Reply
from denoised.decoding.scorer import Predictor
from denoised.errors import InvalidRequest
from denoised.steps.arrays import Ints
from denoised.steps.segment import Attention, Output, Segment, SegmentKind
from denoised.steps.stats import StepCost

if TYPE_CHECKING:
    from denoised.decoding.task import Task

Steps = Generator[Segment, Output, None]


class Decoder(Protocol):
    """Writes one reply."""

    reply: Reply

    def steps(self) -> Generator[Segment, Output, None]:
        """Yields each step's segment and is sent its output, until the reply is finished."""

    def draft(self) -> Draft: ...


@dataclass(frozen=True)
class Setup:
    """What the engine gives a decoder besides its task."""

    prefilled: int = 0  # tokens of the prompt that the context holds already
    matcher: Matcher | None = None
    # Takes the sequence's length. Unless the engine gives measured costs, they are typical ones.
    step_cost: Callable[[int], StepCost] = lambda _: StepCost(fixed=1, row=0.04, adapter=0.08)


@dataclass(frozen=True, kw_only=True)
class AuditFacts:
    """What audit records say about a method. One that lacks a parameter keeps its default."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    diffusion_steps: int = 0
    canvas_steps: int = 0
    canvas_length: int = 0


@dataclass(frozen=True)
class Method(ABC):
    """A subclass's fields are its parameters. Those that a user may set are named as options."""

    uses_mask_token: ClassVar[bool]
    has_narrow_steps: ClassVar[bool]  # which gain from repacked weights on a CPU

    @property
    @abstractmethod
    def usual_context(self) -> int:
        """The length of a warm context."""

    @property
    @abstractmethod
    def default_limit(self) -> int | None:
        """None writes to the end of the context."""

    @property
    @abstractmethod
    def prefix_unit(self) -> int:
        """The prompt's K/V is exact in blocks of this many tokens. 0 means that it never is."""

    @property
    @abstractmethod
    def growth_unit(self) -> int:
        """The context grows in blocks of this many tokens."""

    @abstractmethod
    def step_rows(self, prefill_chunk: int) -> int:
        """The most rows that one request has in a step. 0 is its whole sequence."""

    @abstractmethod
    def largest_step(self, tokens: int, step_rows: int) -> Segment:
        """The step that needs the most memory, in a context of this length."""

    @abstractmethod
    def check_steps(self, text: Ints, outputs: int, mask_token: int) -> list[Segment]:
        """Steps over real text for `denoised check`. The last has a graph that has run before."""

    @abstractmethod
    def decoder(self, task: "Task", setup: Setup) -> Decoder: ...

    def predictor(self, task: "Task", prefilled: int) -> Predictor:
        """Returns what runs its decisions and likelihoods."""
        raise InvalidRequest("this model gives no scores, only text")

    @property
    def predicts_causally(self) -> bool:
        """Whether it has a causal pass that was trained to predict the next token."""
        return False

    @property
    def has_likelihoods(self) -> bool:
        """Whether it can predict a token from those before it, if only with a step for each."""
        return self.uses_mask_token

    @property
    def prediction_tail(self) -> int:
        """The context that its predictor needs beyond a text and one `growth_unit`."""
        return 0

    @property
    def longest_form(self) -> int | None:
        """The most tokens in the reply of a joint decision. None is as many as fit the context."""
        return None

    @property
    def needs_transposed_table(self) -> bool:
        """Whether its self-conditioning is a product with the whole embedding table."""
        return False

    @property
    def may_be_shifted(self) -> bool:
        return True

    def prefilled_part(self, prompt: Ints) -> Ints:
        """The start of a prompt whose K/V is exact once it is prefilled, and is never rewritten."""
        return prompt[: len(prompt) // self.prefix_unit * self.prefix_unit]

    def for_model(self, metadata: Mapping[str, Any], *, on_gpu: bool) -> Self:
        """Returns it with the defaults that suit this file and device."""
        return self

    def with_options(self, given: Mapping[str, Any]) -> Self:
        """Returns it with those of the options for which it has a field."""
        return replace(self, **{f.name: given[f.name] for f in fields(self) if f.name in given})

    @property
    def options_in_use(self) -> set[str]:
        """The names of the options that can change what it does."""
        return {field.name for field in fields(self)}

    def validate(self, step_rows: int) -> None:  # noqa: B027
        """Raises `InvalidRequest` for parameters that this server cannot run."""

    def extra_tokens(self, suffix: int, *, may_be_cut: bool) -> int:
        """The context that a request needs beyond its prompt and its output limit.

        `may_be_cut` says that a grammar or a thinking budget may end a block early.
        """
        if suffix:
            raise InvalidRequest("suffix: this model cannot fill a hole", param="suffix")
        return self.growth_unit * may_be_cut

    def array_bytes(self, max_tokens: int, logits_row: int, *, logits_on_host: bool) -> int:
        """The most that its decoder holds in large arrays, given the bytes of a row of logits."""
        return 0

    def audit_facts(self) -> AuditFacts:
        own = vars(self)
        return AuditFacts(**{f.name: own[f.name] for f in fields(AuditFacts) if f.name in own})


def advance(steps: Generator[Segment, Output, None], output: Output) -> Segment | None:
    """A decoder's next segment, or None once its reply is finished."""
    try:
        return steps.send(output)
    except StopIteration:
        return None


def prefill(tokens: Ints, start: int, rows: int, causal_block: int = 1) -> Iterator[Segment]:
    """The tokens from `start` on, in chunks that end where a causal block does."""
    while start < len(tokens):
        end = min((start + max(rows, causal_block)) // causal_block * causal_block, len(tokens))
        chunk = tokens[start:end]
        yield Segment(
            tokens=chunk,
            start=start,
            kv_length=end,
            attention=Attention.CAUSAL,
            outputs=chunk[:0],
            kind=SegmentKind.PREFILL,
            causal_block=causal_block,
        )
        start = end
