"""What a loaded model takes of each device's memory, in plain numbers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from denoised.steps.arrays import ROW_MULTIPLE, padded

MIB = 1 << 20
HOST = "CPU"
KEPT_IMAGES = 32  # whose pixels and embeddings stay in memory, beside those in use

# By device name. Counters add, and their subtraction stops at zero.
Bytes = Counter[str]


def times(sizes: Bytes, factor: int) -> Bytes:
    return Bytes({name: size * factor for name, size in sizes.items()})


def fits_in(cost: Bytes, room: Bytes) -> bool:
    return all(size <= room[name] for name, size in cost.items())


def doublings(longest: int) -> list[int]:
    """Returns the sizes at which to sample a `Curve`, up to `longest` tokens."""
    sizes = [ROW_MULTIPLE]
    while sizes[-1] < longest:
        sizes.append(min(2 * sizes[-1], padded(longest)))
    return sizes


@dataclass(frozen=True)
class Curve:
    """Bytes by token count. Linear interpolation never underestimates a convex function."""

    samples: dict[int, Bytes]

    def map(self, change: Callable[[Bytes], Bytes]) -> "Curve":
        return Curve({tokens: change(sizes) for tokens, sizes in self.samples.items()})

    def at(self, tokens: int) -> Bytes:
        tokens = padded(tokens)
        sizes = [0, *sorted(self.samples)]
        index = min(max(bisect_left(sizes, tokens), 1), len(sizes) - 1)
        low = sizes[index - 1]
        high = sizes[index]
        below = self.samples.get(low, Bytes())
        above = self.samples[high]
        interpolated = Bytes()
        for name in above:
            rise = above[name] - below[name]
            interpolated[name] = below[name] + rise * (tokens - low) // (high - low)
        return interpolated


@dataclass(frozen=True, kw_only=True)
class ImageMemory:
    weights: Bytes = field(default_factory=Bytes)  # the projector's
    buffers: Bytes = field(default_factory=Bytes)  # its compute buffer, and pixels and embeddings

    @property
    def total(self) -> Bytes:
        return self.weights + self.buffers


@dataclass(frozen=True, kw_only=True)
class Footprint:
    weights: Bytes
    mapped: int  # the host's share of the weights that the system counts as reclaimable
    context: Curve
    compute_buffer: Curve  # for the largest step of a sequence; all requests share it
    vocabulary_size: int = 0
    paused_row: int = 0  # host bytes for each token of a full pass that waits between two layers
    transposed_table: Bytes = field(default_factory=Bytes)  # for requests that need it
    images: ImageMemory = field(default_factory=ImageMemory)

    def pool(self, size: int, tokens: int) -> Bytes:
        """Returns the bytes of `size` contexts, plus the compute buffer reserved for them."""
        return times(self.context.at(tokens), size) + self.standing_compute_buffer(size, tokens)

    def standing_compute_buffer(self, pool_size: int, pool_tokens: int) -> Bytes:
        return self.compute_buffer.at(pool_tokens if pool_size else 1)

    def also_on_host(self, gpu: str, carve_out: int) -> "Footprint":
        """Counts a unified-memory GPU's buffers on the host too, less weights in its carve-out."""

        def charged(sizes: Bytes, spared: int = 0) -> Bytes:
            return sizes + Bytes({HOST: max(sizes[gpu] - spared, 0)})

        return replace(
            self,
            weights=charged(self.weights, spared=carve_out),
            context=self.context.map(charged),
            compute_buffer=self.compute_buffer.map(charged),
            transposed_table=charged(self.transposed_table),
            images=ImageMemory(
                weights=charged(self.images.weights), buffers=charged(self.images.buffers)
            ),
        )

    def on_any_card(self, gpu: str, largest_upload: int) -> "Footprint":
        """Turns a compute buffer that was sized with the CPU's graphs into a bound for a GPU's.

        A GPU also holds the weights that it uploads. Vulkan reorders the graph, which costs up to
        an eighth more, and cuts its buffer into blocks of 1 GiB, which can waste as much again.
        """

        def bounded(sizes: Bytes) -> Bytes:
            reordering = sizes[gpu] // 8
            block_waste = max(sizes[gpu] - 1024 * MIB, 0)
            return sizes + Bytes({gpu: largest_upload + reordering + block_waste})

        return replace(self, compute_buffer=self.compute_buffer.map(bounded))


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """The contexts that a model's memory is planned for, in tokens."""

    usual: int  # of a warm context
    long: int  # of one long request, for which the GPUs keep room if they can


@dataclass(frozen=True, kw_only=True)
class Fit:
    """How a footprint compares with the memory that is free."""

    starts: bool  # the GPUs hold their weights and one warm context
    holds_long_request: bool  # they hold such a request too
    host_holds_rest: bool


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    name: str
    description: str
    pci_id: str | None
    total: int
    free: int
