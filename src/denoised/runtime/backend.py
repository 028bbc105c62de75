"""The interface that both back ends offer to the engine."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from denoised.host.footprint import Footprint
from denoised.runtime.image_encoder import ImageEncoder
from denoised.runtime.placement import Placement
from denoised.steps.segment import Output, Segment


class Context(Protocol):
    """The memory that one request works in."""

    def clear(self) -> None: ...

    def free(self) -> None: ...


class Backend(Protocol):
    name: str
    kernels: str  # on the CPU: an instruction set of ours, or "ggml"
    is_batch_invariant: bool  # a row's logits are the same to the bit, whatever shares its step
    threads: int  # on the CPU; it may be changed between steps
    placement: Placement
    image_encoder: ImageEncoder | None  # which the engine loads, as it needs the vocabulary
    layers: int  # that `run_layers` can run apart; 1 where a pass cannot be cut
    abort: Callable[[], bool]  # asked during a long step, which fails if it is true

    def footprint(self, longest: int) -> Footprint:
        """Returns sizes for sequences of up to `longest` tokens, even before `load`."""

    def load(self) -> None: ...

    def declined_operations(self) -> list[str]:
        """Lists the operations that no GPU in use supports, which ggml silently runs on the CPU."""

    def reserve(self, tokens: int) -> None:
        """Grows or shrinks the shared compute buffer to serve a sequence this long."""

    def warm_up(self, context: Any, tokens: int) -> None:
        """Takes a step, so that the first request pays for nothing that happens only once."""

    def keep_transposed(self, wanted: bool) -> None:
        """Makes or frees the transposed embedding table, if the model has self-conditioning."""

    def new_contexts(self, count: int, tokens: int) -> Sequence[Context]:
        """Makes contexts. Those that are made together can share the operations of a step."""

    def has_room(self, requests: int, rows: int) -> bool:
        """Whether one step can take that many requests, with that many rows in all."""

    def run(self, work: Sequence[tuple[Any, Segment]]) -> list[Output]:
        """Runs and samples the segments as one step, each in a context from `new_contexts`.

        If a batch fails, each of its segments may be run again alone.
        """

    def run_layers(self, context: Any, segment: Segment, layers: range) -> Output | None:
        """Runs the next part of one segment's pass. Other steps may run between the parts.

        The last part returns the output.
        """

    def free(self) -> None: ...
