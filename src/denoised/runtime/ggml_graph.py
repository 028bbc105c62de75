"""A compute graph under construction, with ggml's own operations.

Shapes are in ggml's order: the fastest axis first.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

from denoised.runtime.ggml import (
    PRECISION_F32,
    Tensor,
    four_axes,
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

_SORT_DESCENDING = 1
_ALL_THREADS = -1
_POOL_MAXIMUM = 0


class GgmlGraph:
    def __init__(self, capacity: int) -> None:
        context = new_context(capacity, ggml.graph_overhead_custom(capacity, False))
        self.context = context
        weakref.finalize(self, ggml.free, context).atexit = False
        self.handle: int = ggml.new_graph_custom(context, capacity, False)
        self.on_input_device: list[Tensor] = []
        self.on_cpu: list[Tensor] = []
        self._parameters: list[Parameters] = []  # kept alive, as custom nodes point to them

        self.argmax: Unary = partial(ggml.argmax, context)
        self.contiguous: Unary = partial(ggml.cont, context)
        self.cumsum: Unary = partial(ggml.cumsum, context)
        self.exp: Unary = partial(ggml.exp, context)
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
        """Returns a copy of the graph's description, which allocating the graph changes."""
        return ctypes.string_at(ggml.get_mem_buffer(self.context), ggml.used_mem(self.context))

    def restore(self, snapshot: bytes) -> None:
        ctypes.memmove(ggml.get_mem_buffer(self.context), snapshot, len(snapshot))

    def allocate_on(self, buffer_type: int) -> int | None:
        """Puts every tensor in one new buffer, to compute without a `GraphRunner`."""
        buffer: int | None = ggml.backend_alloc_ctx_tensors_from_buft(self.context, buffer_type)
        return buffer

    def nodes(self) -> Iterator[Tensor]:
        for index in range(ggml.graph_n_nodes(self.handle)):
            yield ggml.graph_node(self.handle, index)

    def input(self, kind: int, *sizes: int, on_host: bool = False) -> Tensor:
        tensor = new_tensor(self.context, kind, sizes)
        ggml.set_input(tensor)
        return tensor if on_host else self.beside_inputs(tensor)

    def beside_inputs(self, tensor: Tensor) -> Tensor:
        """Puts a tensor on the device that reads the inputs, which saves a copy and a wait."""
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
        """Adds a node that a C function computes, on each of the CPU's threads."""
        source_array = (ctypes.c_void_p * len(sources))(*sources)
        parameters_address = None
        if parameters is not None:
            self._parameters.append(parameters)
            parameters_address = ctypes.addressof(parameters)
        node: Tensor = ggml.custom_4d(
            self.context,
            kind,
            *four_axes(sizes),
            source_array,
            len(sources),
            function,
            _ALL_THREADS,
            parameters_address,
        )
        self.on_cpu.append(node)
        return node

    def reshape(self, x: Tensor, *sizes: int) -> Tensor:
        return Tensor(ggml.reshape_4d(self.context, x, *four_axes(sizes)))

    def split_heads(self, x: Tensor, head_size: int) -> Tensor:
        """Views a matrix, or some of its columns, as [head size, heads, rows]."""
        width, rows = shape(x)[:2]
        element_bytes, row_bytes = header(x).nb[:2]
        sizes = (head_size, width // head_size, rows, 1)
        strides = (head_size * element_bytes, row_bytes, rows * row_bytes)
        return Tensor(ggml.view_4d(self.context, x, *sizes, *strides, 0))

    def join_heads(self, x: Tensor) -> Tensor:
        """Views [head size, heads, rows] as a matrix. GPUs fuse such a view, but not a reshape."""
        head_size, heads, rows, _ = shape(x)
        return Tensor(ggml.view_2d(self.context, x, head_size * heads, rows, header(x).nb[2], 0))

    def swap_middle_axes(self, x: Tensor) -> Tensor:
        return Tensor(ggml.permute(self.context, x, 0, 2, 1, 3))

    def rows(self, x: Tensor, start: int, count: int) -> Tensor:
        """Returns a view of some rows of a matrix."""
        matrix = header(x)
        if count == matrix.ne[1]:
            return x
        stride = matrix.nb[1]
        return Tensor(ggml.view_2d(self.context, x, matrix.ne[0], count, stride, start * stride))

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        """Returns a view of some columns of a matrix."""
        matrix = header(x)
        offset = start * matrix.nb[0]
        return Tensor(ggml.view_2d(self.context, x, count, matrix.ne[1], matrix.nb[1], offset))

    def split_columns(self, x: Tensor, widths: list[int]) -> list[Tensor]:
        """Returns views that cut a matrix into parts of these widths."""
        if len(widths) == 1:
            return [x]
        starts = accumulate(widths, initial=0)
        return [self.columns(x, start, width) for start, width in zip(starts, widths, strict=False)]

    def heads(
        self, x: Tensor, *, head_size: int, rows: int, streams: int, stride: int, start: int = 0
    ) -> Tensor:
        """Views a matrix as [head size, rows, heads, streams], with `stride` rows a stream."""
        matrix = header(x)
        row_bytes = matrix.nb[1]
        sizes = (head_size, rows, matrix.ne[0] // head_size, streams)
        strides = (row_bytes, head_size * matrix.nb[0], stride * row_bytes)
        return Tensor(ggml.view_4d(self.context, x, *sizes, *strides, start * row_bytes))

    def concat(self, parts: list[Tensor], axis: int) -> Tensor:
        """Joins halves, as ggml joins only two, and a chain would copy the first part each time."""
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2
        first = self.concat(parts[:middle], axis)
        second = self.concat(parts[middle:], axis)
        return Tensor(ggml.concat(self.context, first, second, axis))

    def repeat(self, x: Tensor, *sizes: int) -> Tensor:
        return Tensor(ggml.repeat_4d(self.context, x, *four_axes(sizes)))

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        """Returns each row's elements at that row of `indices`, as [1, count, rows]."""
        width, rows = shape(x)[:2]
        return self.get_rows(self.reshape(x, 1, width, rows), indices)

    def ranked(self, x: Tensor) -> Tensor:
        """Returns the indices of each row, from its largest element down. Rows must be short."""
        return Tensor(ggml.argsort(self.context, x, _SORT_DESCENDING))

    def largest_of_rows(self, x: Tensor, count: int) -> Tensor:
        """Returns a row for each `count` rows of a matrix, with their largest elements."""
        kernel = stride = (1, count)
        padding = (0.0, 0.0)
        return Tensor(ggml.pool_2d(self.context, x, _POOL_MAXIMUM, *kernel, *stride, *padding))

    def matmul_f32(self, a: Tensor, b: Tensor) -> Tensor:
        """Adds a product that a GPU must not accumulate in F16."""
        product = self.matmul(a, b)
        ggml.prec_set_acc(product, PRECISION_F32)
        return product

    def softmax(self, x: Tensor, scale: float = 1.0, mask: Tensor | None = None) -> Tensor:
        alibi_bias = 0.0
        return Tensor(ggml.soft_max_ext(self.context, x, mask, scale, alibi_bias))

    def flash_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        alibi_bias = soft_cap = 0.0
        result = ggml.flash_attn_ext(self.context, q, k, v, mask, scale, alibi_bias, soft_cap)
        ggml.prec_set_acc(result, PRECISION_F32)
        return Tensor(result)
