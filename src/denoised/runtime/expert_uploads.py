"""Uploads only the experts that a step routes to. Left to itself, ggml uploads all of them."""

import numpy as np
from numpy.typing import NDArray

from denoised.runtime.ggml import Tensor, ggml, header, shape
from denoised.runtime.ggml_api import CopyCallback

# CUDA's products read this far past a matrix and multiply it by zero, so it must not hold NaN.
_OVERREAD_BYTES = 512


def _upload(backend: int, stored: Tensor, copy: Tensor, graph: int, _: int) -> bool:
    """ggml calls this for each host weight of a graph's part. False leaves the upload to ggml."""
    # The routing is known only if the product is the first thing that this part computes.
    product = ggml.graph_node(graph, 0)
    if ggml.op_desc(product) != b"MUL_MAT_ID" or header(product).src[0] != copy:
        return False
    is_chosen = np.isin(np.arange(shape(stored)[2]), _read(backend, header(product).src[2]))
    edges = np.flatnonzero(np.diff(is_chosen, prepend=False, append=False))
    expert_bytes = header(stored).nb[2]
    address = ggml.get_data(stored)
    size = ggml.nbytes(stored)
    for first, end in edges.reshape(-1, 2).tolist():  # neighbours go in one copy
        start = first * expert_bytes
        stop = min(end * expert_bytes + _OVERREAD_BYTES, size)
        ggml.backend_tensor_set_async(backend, copy, address + start, start, stop - start)
    return True


def _read(backend: int, chosen: Tensor) -> NDArray[np.int32]:
    """Returns each row's experts. The tensor is usually some columns of a ranking."""
    data = np.empty(ggml.nbytes(chosen), np.uint8)
    ggml.backend_tensor_get_async(backend, chosen, data.ctypes.data, 0, len(data))
    ggml.backend_synchronize(backend)
    return np.ndarray(shape(chosen)[:2], np.int32, data, strides=header(chosen).nb[:2])


upload_chosen_experts = CopyCallback(_upload)
