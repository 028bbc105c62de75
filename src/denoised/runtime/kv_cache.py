"""A context of the `graph` back end: the keys and values of one sequence."""

from dataclasses import dataclass
from itertools import count

from denoised.footprint import padded
from denoised.runtime.ggml import F16
from denoised.runtime.placement import Placement
from denoised.runtime.store import TensorStore

_serials = count()


@dataclass(frozen=True)
class CacheLayout:
    widths: list[int]  # of a row of keys, in each layer


class KVCache:
    """A layer's keys and values live on the device of its weights."""

    def __init__(self, layout: CacheLayout, placement: Placement, tokens: int) -> None:
        self.serial = next(_serials)  # graphs refer to it, and an address can be reused
        self.tokens = padded(tokens)
        self.store = TensorStore()
        shapes = [(placement.layers[i], (w, self.tokens)) for i, w in enumerate(layout.widths)]
        self.keys = [self.store.new(device, F16, sizes) for device, sizes in shapes]
        self.values = [self.store.new(device, F16, sizes) for device, sizes in shapes]

    def clear(self) -> None:
        self.store.clear()

    def free(self) -> None:
        self.store.free()
