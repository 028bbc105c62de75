"""A compute graph under construction. Shapes are in ggml's order: the fastest axis first."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial, reduce

from denoised.runtime.ggml import (
    F32,
    PRECISION_F32,
    Tensor,
    ggml,
    header,
    new_context,
    new_tensor,
    shape,
)

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]
Ternary = Callable[[Tensor, Tensor, Tensor], Tensor]
Parameters = ctypes.Structure | ctypes.c_float  # of a custom node

ROPE_NEIGHBOURS, ROPE_HALVES = 0, 2  # which elements of a head turn together
_DESCENDING, _ALL_THREADS, _MAXIMUM = 1, -1, 0


@dataclass(frozen=True, kw_only=True)
class Rope:
    mode: int
    base: float
    scale: float = 1.0
    magnitude: float = 1.0
    yarn_context: int = 0  # the length before scaling, where YaRN is used
    divisors: Tensor | None = None
    dimensions: int = 0  # the first elements of a head that turn; 0 is all
    yarn_betas: tuple[float, float] = 32.0, 1.0


class Graph:
    def __init__(self, capacity: int, kernels: ctypes.CDLL | None = None) -> None:
        """With our kernels, some operations use them, and so run on the CPU."""
        self._kernels = kernels
        context = new_context(capacity, ggml.graph_overhead_custom(capacity, False))
        self._context = context
        weakref.finalize(self, ggml.free, context).atexit = False
        self.handle: int = ggml.new_graph_custom(context, capacity, False)
        self.on_input_device: list[Tensor] = []
        self.on_cpu: list[Tensor] = []
        self._parameters: list[Parameters] = []  # that its custom nodes point to
        self.shared: dict[Hashable, Tensor] = {}  # nodes that several others may want
        self.adapter_gate: Tensor | None = None  # 1 for each row that the draft adapter applies to

        self.argmax: Unary = partial(ggml.argmax, context)
        self.contiguous: Unary = partial(ggml.cont, context)
        self.cumsum: Unary = partial(ggml.cumsum, context)
        self.log: Unary = partial(ggml.log, context)
        self.relu: Unary = partial(ggml.relu, context)
        self.sigmoid: Unary = partial(ggml.sigmoid, context)
        self.step: Unary = partial(ggml.step, context)
        self.transpose: Unary = partial(ggml.transpose, context)
        self.add: Binary = partial(ggml.add, context)
        self.sub: Binary = partial(ggml.sub, context)
        self.mul: Binary = partial(ggml.mul, context)
        self.div: Binary = partial(ggml.div, context)
        self.copy_into: Binary = partial(ggml.cpy, context)
        self.get_rows: Binary = partial(ggml.get_rows, context)
        self.matmul: Binary = partial(ggml.mul_mat, context)
        self.swiglu: Binary = partial(ggml.swiglu_split, context)
        self.set_rows: Ternary = partial(ggml.set_rows, context)
        self.cast: Callable[[Tensor, int], Tensor] = partial(ggml.cast, context)
        self.scale: Callable[[Tensor, float], Tensor] = partial(ggml.scale, context)
        self.clamp: Callable[[Tensor, float, float], Tensor] = partial(ggml.clamp, context)
        self.top_k_unsorted: Callable[[Tensor, int], Tensor] = partial(ggml.top_k, context)

    def snapshot(self) -> bytes:
        """Allocating writes addresses and device copies into a graph. This can undo that."""
        return ctypes.string_at(ggml.get_mem_buffer(self._context), ggml.used_mem(self._context))

    def restore(self, snapshot: bytes) -> None:
        ctypes.memmove(ggml.get_mem_buffer(self._context), snapshot, len(snapshot))

    def allocate_on(self, buffer_type: int) -> int | None:
        """Puts every tensor in one new buffer, to compute without ggml's scheduler."""
        buffer: int | None = ggml.backend_alloc_ctx_tensors_from_buft(self._context, buffer_type)
        return buffer

    def nodes(self) -> Iterator[Tensor]:
        return (ggml.graph_node(self.handle, i) for i in range(ggml.graph_n_nodes(self.handle)))

    def input(self, kind: int, *sizes: int, on_host: bool = False) -> Tensor:
        tensor = new_tensor(self._context, kind, sizes)
        ggml.set_input(tensor)
        return tensor if on_host else self.beside_inputs(tensor)

    def beside_inputs(self, tensor: Tensor) -> Tensor:
        """Puts it on the device that reads the inputs, which spares ggml a copy and a wait."""
        self.on_input_device.append(tensor)
        return tensor

    def run(self, *tensors: Tensor) -> None:
        """Has these computed, with all that they depend on, before whatever is added later."""
        for tensor in tensors:
            ggml.build_forward_expand(self.handle, tensor)

    def output(self, tensor: Tensor) -> Tensor:
        ggml.set_output(tensor)
        self.run(tensor)
        return tensor

    def custom(
        self,
        function: object,
        kind: int,
        sizes: tuple[int, ...],
        *sources: Tensor,
        parameters: Parameters | None = None,
    ) -> Tensor:
        """A node that a C function computes, on each of the CPU's threads."""
        listed = (ctypes.c_void_p * len(sources))(*sources), len(sources)
        result = kind, *(*sizes, 1, 1, 1)[:4]
        address = None
        if parameters is not None:
            self._parameters.append(parameters)
            address = ctypes.addressof(parameters)
        self.on_cpu.append(
            ggml.custom_4d(self._context, *result, *listed, function, _ALL_THREADS, address)
        )
        return self.on_cpu[-1]

    def reshape(self, x: Tensor, *sizes: int) -> Tensor:
        return Tensor(ggml.reshape_4d(self._context, x, *(*sizes, 1, 1, 1)[:4]))

    def split_heads(self, x: Tensor, head_size: int) -> Tensor:
        width, rows = shape(x)[:2]
        return self.reshape(x, head_size, width // head_size, rows)

    def swap_middle_axes(self, x: Tensor) -> Tensor:
        return Tensor(ggml.permute(self._context, x, 0, 2, 1, 3))

    def rows(self, x: Tensor, start: int, count: int) -> Tensor:
        """A view of some rows of a matrix."""
        found = header(x)
        if count == found.ne[1]:
            return x
        stride = found.nb[1]
        return Tensor(ggml.view_2d(self._context, x, found.ne[0], count, stride, start * stride))

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        """A view of the same stretch of each row of a matrix."""
        found = header(x)
        offset = start * found.nb[0]
        return Tensor(ggml.view_2d(self._context, x, count, found.ne[1], found.nb[1], offset))

    def project(
        self, weights: Tensor, x: Tensor, chosen: Tensor | None = None, *, in_f32: bool = False
    ) -> Tensor:
        """Multiplies rows by a matrix, or by those of a stack of experts that each has chosen."""
        inputs, outputs = shape(weights)[:2]
        if self._kernels and self._kernels.has_float_product(header(weights).type, inputs):
            rows = shape(chosen)[:2] if chosen else shape(x)[1:3]
            sources = filter(None, (weights, x, chosen))
            return self.custom(self._kernels.float_product, F32, (outputs, *rows), *sources)
        if chosen:
            return Tensor(ggml.mul_mat_id(self._context, weights, x, chosen))
        return self.matmul_f32(weights, x) if in_f32 else self.matmul(weights, x)

    def rms_norm(self, x: Tensor, epsilon: float, weight: Tensor | None = None) -> Tensor:
        if self._kernels:
            sources, parameters = filter(None, (x, weight)), ctypes.c_float(epsilon)
            return self.custom(
                self._kernels.rms_norm, F32, shape(x), *sources, parameters=parameters
            )
        normed = Tensor(ggml.rms_norm(self._context, x, epsilon))
        return self.mul(normed, weight) if weight else normed

    def geglu(self, gates: Tensor, x: Tensor) -> Tensor:
        if self._kernels:
            return self.custom(self._kernels.geglu, F32, shape(x), gates, x)
        return Tensor(ggml.geglu_split(self._context, gates, x))

    def geglu_halves(self, x: Tensor) -> Tensor:
        """The first half of each row gates the second."""
        if not self._kernels:
            return Tensor(ggml.geglu(self._context, x))
        width, count, rows, _ = shape(x)
        half, matrix = width // 2, self.reshape(x, width, count * rows)
        gated = self.geglu(self.columns(matrix, 0, half), self.columns(matrix, half, half))
        return self.reshape(gated, half, count, rows)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Squeezes each number between minus and plus the cap, with tanh."""
        if self._kernels:
            parameters = ctypes.c_float(cap)
            return self.custom(self._kernels.soft_cap, F32, shape(x), x, parameters=parameters)
        return self.scale(ggml.tanh(self._context, self.scale(x, 1 / cap)), cap)

    def sum_rows(self, x: Tensor) -> Tensor:
        if self._kernels:
            return self.custom(self._kernels.sum_rows, F32, (1, *shape(x)[1:]), x)
        return Tensor(ggml.sum_rows(self._context, x))

    def scale_rows(self, x: Tensor, factors: Tensor, origins: Tensor) -> Tensor:
        """Subtracts from each row of a matrix its origin, and multiplies it by its factor."""
        if self._kernels:
            return self.custom(self._kernels.scale_rows, F32, shape(x), x, factors, origins)
        return self.mul(self.sub(x, origins), factors)

    def weighted_sum(self, parts: Tensor, shares: Tensor) -> Tensor:
        """Takes [width, count, rows] and [1, count, rows], and returns [width, rows]."""
        width, count, rows, _ = shape(parts)
        if self._kernels:
            return self.custom(self._kernels.weighted_sum, F32, (width, rows), parts, shares)
        # CUDA fuses this into one kernel only if it is written just so.
        weighted = self.mul(parts, shares)
        view = partial(ggml.view_2d, self._context, weighted, width, rows, header(weighted).nb[2])
        return reduce(self.add, (Tensor(view(i * header(weighted).nb[1])) for i in range(count)))

    def mean_of_many(self, parts: Tensor, weights: Tensor) -> Tensor:
        """A weighted mean of too many parts for a GPU to add one by one. See `weighted_sum`."""
        width, count, rows, _ = shape(parts)
        weights = self.reshape(weights, count, 1, rows)
        shares = self.div(weights, self.sum_rows(weights))
        if self._kernels:
            return self.weighted_sum(parts, self.reshape(shares, 1, count, rows))
        by_part = self.contiguous(self.transpose(parts))
        return self.reshape(self.matmul_f32(by_part, shares), width, rows)

    def heads(
        self, x: Tensor, head_size: int, rows: int, streams: int, stride: int, start: int = 0
    ) -> Tensor:
        """Views a matrix as [head size, rows, heads, streams], with `stride` rows a stream."""
        found = header(x)
        sizes, row = (head_size, rows, found.ne[0] // head_size, streams), found.nb[1]
        strides = row, head_size * found.nb[0], stride * row
        return Tensor(ggml.view_4d(self._context, x, *sizes, *strides, start * row))

    def concat(self, parts: list[Tensor], axis: int) -> Tensor:
        """Joins halves, as ggml joins only two, and a chain would copy the first part each time."""
        if len(parts) == 1:
            return parts[0]
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        return Tensor(ggml.concat(self._context, *(self.concat(h, axis) for h in halves), axis))

    def repeat(self, x: Tensor, *sizes: int) -> Tensor:
        return Tensor(ggml.repeat_4d(self._context, x, *(*sizes, 1, 1, 1)[:4]))

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        """For each row of `x`, its elements at that row of `indices`, as [1, count, rows]."""
        width, rows = shape(x)[:2]
        return self.get_rows(self.reshape(x, 1, width, rows), indices)

    def ranked(self, x: Tensor) -> Tensor:
        """The indices of each row, from its largest element down. It suits only short rows."""
        return Tensor(ggml.argsort(self._context, x, _DESCENDING))

    def largest_of_rows(self, x: Tensor, count: int) -> Tensor:
        """Returns a row for each `count` rows of a matrix, with their largest elements."""
        return Tensor(ggml.pool_2d(self._context, x, _MAXIMUM, 1, count, 1, count, 0.0, 0.0))

    def matmul_f32(self, a: Tensor, b: Tensor) -> Tensor:
        """A product that a GPU must not accumulate in F16."""
        product = self.matmul(a, b)
        ggml.prec_set_acc(product, PRECISION_F32)
        return product

    def softmax(self, x: Tensor, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
        return Tensor(ggml.soft_max_ext(self._context, x, mask, scale, 0.0))

    def rope(self, x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
        yarn = float(rope.yarn_context > 0), rope.magnitude, *rope.yarn_betas
        turning = (
            rope.dimensions or header(x).ne[0],
            rope.mode,
            rope.yarn_context,
            rope.base,
            rope.scale,
        )
        return Tensor(ggml.rope_ext(self._context, x, positions, rope.divisors, *turning, *yarn))

    def flash_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        result = ggml.flash_attn_ext(self._context, q, k, v, mask, scale, 0.0, 0.0)
        ggml.prec_set_acc(result, PRECISION_F32)
        return Tensor(result)


@dataclass(frozen=True)
class Matrix:
    """Weights that multiply rows: a matrix, or a stack of experts and each row's choice of them."""

    tensor: Tensor

    def __call__(self, g: Graph, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        return g.project(self.tensor, x, chosen)
