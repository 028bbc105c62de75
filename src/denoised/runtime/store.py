"""Tensors that outlive a step. They are described first, so sizes are known before allocation."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from denoised.errors import OutOfMemory
from denoised.host.footprint import MIB, Bytes
from denoised.runtime.devices import Device
from denoised.runtime.ggml import USAGE_WEIGHTS, Tensor, ggml, header, new_context, new_tensor
from denoised.runtime.ggml_graph import GgmlGraph
from denoised.runtime.ggml_log import take_error

_MOST_TENSORS = 4096


@cache
def placeholder(buffer_type: int) -> int:
    """An empty buffer. It tells ggml's scheduler where a tensor will be, before it is there."""
    buffer = ggml.backend_buft_alloc_buffer(buffer_type, 0)
    ggml.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
    return int(buffer)


class _Shelf:
    """The tensors of one buffer."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.context = new_context(_MOST_TENSORS)
        self.tensors: list[Tensor] = []
        self.size = 0
        self.buffer: int | None = None


class TensorStore:
    def __init__(self) -> None:
        self._shelves: dict[tuple[str, int], _Shelf] = {}

    def new(
        self, device: Device, kind: int, shape: tuple[int, ...], buffer_type: int | None = None
    ) -> Tensor:
        buffer_type = buffer_type or device.buffer_type
        if (key := (device.name, buffer_type)) not in self._shelves:
            self._shelves[key] = _Shelf(device)
        shelf = self._shelves[key]
        tensor = new_tensor(shelf.context, kind, shape)
        shelf.size += ggml.backend_buft_get_alloc_size(buffer_type, tensor)
        shelf.tensors.append(tensor)
        header(tensor).buffer = placeholder(buffer_type)
        return tensor

    def sizes(self) -> Bytes:
        total = Bytes()
        for shelf in self._shelves.values():
            total[shelf.device.name] += shelf.size
        return total

    def allocate(self, *, weights: bool = False) -> None:
        for (_, buffer_type), shelf in self._shelves.items():
            for tensor in shelf.tensors:
                header(tensor).buffer = None
            shelf.buffer = ggml.backend_alloc_ctx_tensors_from_buft(shelf.context, buffer_type)
            if not shelf.buffer:
                self.free()
                raise OutOfMemory(
                    f"{shelf.device.name} refused {shelf.size // MIB} MiB ({take_error()})"
                )
            if weights:
                ggml.backend_buffer_set_usage(shelf.buffer, USAGE_WEIGHTS)
            else:  # this also takes the pages now, so that free memory shows them at once
                ggml.backend_buffer_clear(shelf.buffer, 0)

    def free(self) -> None:
        for shelf in self._shelves.values():
            ggml.backend_buffer_free(shelf.buffer)
            ggml.free(shelf.context)
        self._shelves = {}


def write(tensor: Tensor, values: NDArray[np.generic], first_row: int = 0) -> None:
    values, offset = np.ascontiguousarray(values), first_row and first_row * header(tensor).nb[1]
    ggml.backend_tensor_set(tensor, values.ctypes.data, offset, values.nbytes)


def clear_rows(tensor: Tensor, first_row: int, count: int) -> None:
    stride = header(tensor).nb[1]
    ggml.backend_tensor_memset(tensor, 0, first_row * stride, count * stride)


def copy_rows(backend: int, source: Tensor, rows: slice, target: Tensor, first_row: int) -> None:
    """Queues a copy between two matrices of one device, without a graph."""
    g, count = GgmlGraph(2), rows.stop - rows.start
    views = g.rows(source, rows.start, count), g.rows(target, first_row, count)
    for view in views:
        if not header(view).buffer:
            ggml.backend_view_init(view)
    ggml.backend_tensor_copy_async(backend, backend, *views)


def read_into(values: NDArray[np.generic], tensor: Tensor, first_row: int = 0) -> None:
    offset = first_row and first_row * header(tensor).nb[1]
    ggml.backend_tensor_get(tensor, values.ctypes.data, offset, values.nbytes)
