"""A model's weights: each is checked as a family asks for it, and all are loaded together."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from denoised.errors import StartupError
from denoised.host import system
from denoised.host.footprint import HOST, Bytes
from denoised.runtime.devices import Device, cpu
from denoised.runtime.ggml import (
    F32,
    I32,
    USAGE_WEIGHTS,
    Tensor,
    four_axes,
    ggml,
    header,
    new_context,
    new_tensor,
)
from denoised.runtime.ggml_graph import GgmlGraph
from denoised.runtime.gguf_file import GgufFile, StoredTensor
from denoised.runtime.graph import Matrix
from denoised.runtime.held_file import HeldFile
from denoised.runtime.kernels import Kernels, PackedMatrix
from denoised.runtime.placement import Placement
from denoised.runtime.store import TensorStore, placeholder, write

_PROBE_ROWS = 32
_NOT_FOR_WEIGHTS = "i8", "i16", "i32", "i64", "f64", "q8_1", "q8_K"


@dataclass(frozen=True, kw_only=True)
class HostLayout:
    """How the host may keep a matrix. The first way that suits it wins, or else it is mapped."""

    kernels: Kernels | None = None  # packed for our kernels
    repack: bool = False  # repacked for ggml's kernels
    pin: bool = False  # pinned, for a GPU to upload
    float_kernels: Kernels | None = None  # unquantised matrices stay mapped for these


class Weights:
    def __init__(self, file: GgufFile, placement: Placement, layout: HostLayout) -> None:
        self.file = file
        self.placement = placement
        self._kernels = layout.kernels
        self._float_kernels = layout.float_kernels
        self._host_buffer_types = _host_buffer_types(placement, layout)
        self.packed: dict[PackedMatrix, StoredTensor] = {}
        self._store = TensorStore()
        self._copied: dict[Tensor, list[StoredTensor]] = {}  # whose rows follow each other
        self._mapped: dict[str, Tensor] = {}
        self._mapped_context = new_context(len(file.tensors) + 1)
        self._mappings: dict[Path, _Mapping] = {}
        self.unread = set(file.tensors)
        self.has_ggml_products = False  # on the host, with weights that our kernels cannot read

    def has(self, name: str) -> bool:
        return name in self.file.tensors

    def table(self, name: str, *shape: int) -> Tensor:
        """Returns an embedding table, which stays memory-mapped, as a step reads little of it."""
        return self._map(name, self._stored(name, shape))

    def vector(self, name: str, layer: int, length: int) -> Tensor:
        stored = self._stored(name, (length,))
        if stored.kind != F32:
            kind = ggml.type_name(stored.kind).decode()
            raise self._refusal(f"the tensor {name} has type {kind}, not f32")
        device = self.placement.layers[layer]
        return self._copy(stored, device) if device.is_gpu else self._map(name, stored)

    def matrix(self, name: str, layer: int, *shape: int, packable: bool = True) -> Matrix:
        """Places a matrix, or a stack of experts, in the first buffer that supports its matmul."""
        stored = self._stored(name, shape)
        kind = ggml.type_name(stored.kind).decode()
        if kind in _NOT_FOR_WEIGHTS:
            raise self._refusal(f"the tensor {name} has type {kind}, which is not one for weights")
        stacked = len(shape) == 3
        device = self.placement.of_experts(layer) if stacked else self.placement.layers[layer]
        if device.is_gpu and _can_multiply(device, device.buffer_type, stored):
            return Matrix(self._copy(stored, device))
        if packable and self._kernels and self._kernels.has(stored.kind):
            tensor = self._store.new(cpu(), stored.kind, self._kernels.packed_shape(stored.shape))
            packed = PackedMatrix(tensor, outputs=shape[1], kernels=self._kernels)
            self.packed[packed] = stored
            return packed
        if self._float_kernels and self._float_kernels.multiplies_floats(stored.kind, shape[0]):
            return Matrix(self._map(name, stored))
        if ggml.is_quantized(stored.kind):
            self.has_ggml_products = True
        for buffer_type in self._host_buffer_types:
            if _can_multiply(cpu(), buffer_type, stored):
                return Matrix(self._copy(stored, cpu(), buffer_type))
        return Matrix(self._map(name, stored))

    def joined_matrices(
        self, layer: int, inputs: int, outputs: dict[str, int]
    ) -> list[tuple[Matrix, list[int]]]:
        """Places matrices that multiply the same rows. Returns each with the outputs of its parts.

        On a GPU, neighbours of one type become one matrix, so that the rows are quantised once.
        """
        device = self.placement.layers[layer]
        stored = {name: self._stored(name, (inputs, count)) for name, count in outputs.items()}
        placed: list[tuple[Matrix, list[int]]] = []
        for kind, alike in groupby(stored, lambda name: stored[name].kind):
            names = list(alike)
            if not (device.is_gpu and _can_multiply(device, device.buffer_type, stored[names[0]])):
                for name in names:
                    placed.append(
                        (self.matrix(name, layer, inputs, outputs[name]), [outputs[name]])
                    )
                continue
            counts = [outputs[name] for name in names]
            tensor = self._store.new(device, kind, (inputs, sum(counts)))
            self._copied[tensor] = [stored[name] for name in names]
            placed.append((Matrix(tensor), counts))
        return placed

    def for_lookups(self, matrix: Tensor, layer: int, table: Tensor) -> Tensor:
        """Returns a GPU's copy of a table if rows can be read from it there, or else the table."""
        device = self.placement.layers[layer]
        if not device.is_gpu or header(matrix).buffer != placeholder(device.buffer_type):
            return table
        g = GgmlGraph(2)
        lookup = g.get_rows(matrix, g.input(I32, 1))
        return matrix if device.supports(lookup) else table

    def sizes(self) -> Bytes:
        return self._store.sizes() + Bytes({HOST: self.mapped_bytes})

    @property
    def mapped_bytes(self) -> int:
        return sum(self.file.tensors[name].size for name in self._mapped)

    def load(self) -> None:
        self._mappings = {part.path: _Mapping(part) for part in self.file.parts}
        self._store.allocate(weights=True)
        for tensor, parts in self._copied.items():
            first_row = 0
            for stored in parts:
                with self._mappings[stored.path].borrowed(stored) as values:
                    write(tensor, values, first_row)
                first_row += stored.shape[1]
        for matrix, stored in self.packed.items():
            with self._mappings[stored.path].borrowed(stored) as values:
                matrix.kernels.pack(matrix, values.ctypes.data)
        for name, tensor in self._mapped.items():
            stored = self.file.tensors[name]
            self._mappings[stored.path].attach(stored, tensor)

    def free(self) -> None:
        self._store.free()
        ggml.free(self._mapped_context)
        for mapping in self._mappings.values():
            ggml.backend_buffer_free(mapping.buffer)
        self._mappings = {}

    def _stored(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self.file.tensors.get(name)
        if stored is None:
            raise self._refusal(f"the tensor {name} is missing")
        if stored.shape != four_axes(shape):
            extra_axes = [size for size in stored.shape[len(shape) :] if size > 1]
            found = [*stored.shape[: len(shape)], *extra_axes]
            raise self._refusal(f"the tensor {name} has shape {found}, not {list(shape)}")
        self.unread.discard(name)
        return stored

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"{self.file.path}: {reason}; convert or download the file again")

    def _map(self, name: str, stored: StoredTensor) -> Tensor:
        if name not in self._mapped:
            self._mapped[name] = new_tensor(self._mapped_context, stored.kind, stored.shape)
            header(self._mapped[name]).buffer = placeholder(cpu().buffer_type)
        return self._mapped[name]

    def _copy(self, stored: StoredTensor, device: Device, buffer_type: int | None = None) -> Tensor:
        tensor = self._store.new(device, stored.kind, stored.shape, buffer_type)
        self._copied[tensor] = [stored]
        return tensor


class _Mapping:
    def __init__(self, part: HeldFile) -> None:
        with part.reading() as name, name.open("rb") as file:
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes = np.frombuffer(self._pages, np.uint8)
        self.buffer = ggml.backend_cpu_buffer_from_ptr(self._bytes.ctypes.data, len(self._bytes))
        ggml.backend_buffer_set_usage(self.buffer, USAGE_WEIGHTS)

    def attach(self, stored: StoredTensor, tensor: Tensor) -> None:
        header(tensor).buffer = None
        ggml.backend_tensor_alloc(self.buffer, tensor, self._bytes.ctypes.data + stored.offset)
        # Touch each page now, or the first request would wait for the disk.
        self._bytes[stored.offset : stored.offset + stored.size : mmap.PAGESIZE].max()

    @contextmanager
    def borrowed(self, stored: StoredTensor) -> Iterator[NDArray[np.uint8]]:
        """Yields a tensor's bytes to be copied, and then lets go of their pages."""
        yield self._bytes[stored.offset : stored.offset + stored.size]
        system.release_pages(self._pages, stored.offset, stored.size)


def _host_buffer_types(placement: Placement, layout: HostLayout) -> list[int]:
    """Returns ggml's buffer types that a host matrix may be copied into, the best first."""
    types = cpu().repacking_buffer_types() if layout.repack else []
    pinned = placement.gpus[0].pinned_buffer_type if layout.pin else None
    if pinned:
        types.append(pinned)
    return types


def _can_multiply(device: Device, buffer_type: int, stored: StoredTensor) -> bool:
    context = new_context(4)
    weight = new_tensor(context, stored.kind, stored.shape)
    header(weight).buffer = placeholder(buffer_type)
    if stored.shape[2] == 1:
        rows = new_tensor(context, F32, (stored.shape[0], _PROBE_ROWS))
        product = ggml.mul_mat(context, weight, rows)
    else:
        rows = new_tensor(context, F32, (stored.shape[0], 1, _PROBE_ROWS))
        chosen = new_tensor(context, I32, (2, _PROBE_ROWS))
        product = ggml.mul_mat_id(context, weight, rows, chosen)
    supported = device.supports(product)
    ggml.free(context)
    return supported
