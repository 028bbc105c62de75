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
    """Returns an empty buffer, which tells ggml the device of a tensor that is not allocated."""
    buffer = ggml.backend_buft_alloc_buffer(buffer_type, 0)
    ggml.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
    return int(buffer)


class _Buffer:
    """One ggml buffer, and the tensors in it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.context = new_context(_MOST_TENSORS)
        self.tensors: list[Tensor] = []
        self.size = 0
        self.handle: int | None = None


class TensorStore:
    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], _Buffer] = {}

    def new(
        self, device: Device, kind: int, shape: tuple[int, ...], buffer_type: int | None = None
    ) -> Tensor:
        buffer_type = buffer_type or device.buffer_type
        key = (device.name, buffer_type)
        if key not in self._buffers:
            self._buffers[key] = _Buffer(device)
        buffer = self._buffers[key]
        tensor = new_tensor(buffer.context, kind, shape)
        buffer.size += ggml.backend_buft_get_alloc_size(buffer_type, tensor)
        buffer.tensors.append(tensor)
        header(tensor).buffer = placeholder(buffer_type)
        return tensor

    def sizes(self) -> Bytes:
        total = Bytes()
        for buffer in self._buffers.values():
            total[buffer.device.name] += buffer.size
        return total

    def allocate(self, *, weights: bool = False) -> None:
        for (_, buffer_type), buffer in self._buffers.items():
            for tensor in buffer.tensors:
                header(tensor).buffer = None
            buffer.handle = ggml.backend_alloc_ctx_tensors_from_buft(buffer.context, buffer_type)
            if not buffer.handle:
                self.free()
                raise OutOfMemory(
                    f"{buffer.device.name} refused {buffer.size // MIB} MiB ({take_error()})"
                )
            if weights:
                ggml.backend_buffer_set_usage(buffer.handle, USAGE_WEIGHTS)
            else:  # this also takes the pages now, so that free memory shows them at once
                ggml.backend_buffer_clear(buffer.handle, 0)

    def free(self) -> None:
        for buffer in self._buffers.values():
            ggml.backend_buffer_free(buffer.handle)
            ggml.free(buffer.context)
        self._buffers = {}


def write(tensor: Tensor, values: NDArray[np.generic], first_row: int = 0) -> None:
    values = np.ascontiguousarray(values)
    offset = _row_offset(tensor, first_row)
    ggml.backend_tensor_set(tensor, values.ctypes.data, offset, values.nbytes)


def clear_rows(tensor: Tensor, first_row: int, count: int) -> None:
    stride = header(tensor).nb[1]
    ggml.backend_tensor_memset(tensor, 0, first_row * stride, count * stride)


def copy_rows(
    backend: int | None, *, source: Tensor, rows: slice, target: Tensor, first_row: int
) -> None:
    """Copies between two matrices of one device, without a graph. A `backend` only queues it."""
    g = GgmlGraph(2)
    count = rows.stop - rows.start
    views = g.rows(source, rows.start, count), g.rows(target, first_row, count)
    for view in views:
        if not header(view).buffer:
            ggml.backend_view_init(view)
    if backend:
        ggml.backend_tensor_copy_async(backend, backend, *views)
    else:
        ggml.backend_tensor_copy(*views)


def read_into(values: NDArray[np.generic], tensor: Tensor, first_row: int = 0) -> None:
    offset = _row_offset(tensor, first_row)
    ggml.backend_tensor_get(tensor, values.ctypes.data, offset, values.nbytes)


def _row_offset(tensor: Tensor, row: int) -> int:
    return int(row * header(tensor).nb[1]) if row else 0
