"""The memory that a GPU back end takes for itself during an operation, and does not report.

CUDA and Vulkan convert the operands of a product in a pool that grows on demand, and abort if it
cannot. So we bound that pool from the graph, and reserve it with the compute buffer.
"""

from collections.abc import Sequence
from math import prod

from denoised.errors import GenerationFailed, OutOfMemory
from denoised.host.footprint import MIB
from denoised.runtime.devices import Device
from denoised.runtime.ggml import F16, F32, PRECISION_F32, Tensor, ggml, header, shape
from denoised.runtime.ggml_graph import GgmlGraph
from denoised.runtime.ggml_log import take_error

_TILE_BYTES = 32 * MIB  # partial sums of split products and of attention, on the largest cards
# cuBLAS's handle, captured graphs, and what a batch of mixed steps adds to the compute buffer.
_SLACK_BYTES = 128 * MIB
_PROBE_WIDTH = 4096


def workspace_size(gpu: Device, graphs: Sequence[GgmlGraph]) -> int:
    """Returns what the largest operation needs, as each frees its part when it ends."""
    sizes = [_converted_bytes(node) for graph in graphs for node in graph.nodes()]
    largest = max(sizes, default=0)
    if gpu.may_run_cuda_code:
        return largest + _TILE_BYTES + _SLACK_BYTES
    return largest


def _converted_bytes(node: Tensor) -> int:
    """Returns a bound on the copies that a GPU makes of a product's operands and results."""
    operation = ggml.op_desc(node)
    if operation not in (b"MUL_MAT", b"MUL_MAT_ID"):
        return 0
    matrix, rows = header(node).src[:2]
    kind = header(matrix).type
    results = prod(shape(node))
    if operation == b"MUL_MAT_ID":
        width, height = shape(matrix)[:2]
        inputs = width * results // height  # a row counts once for each of its experts
        if ggml.is_quantized(kind):
            return 2 * inputs
        # Unquantised experts work on sorted copies of their inputs and results.
        return 4 * inputs + 6 * results
    if kind == F32:
        return 0
    if header(node).op_params[0] == PRECISION_F32:
        return 4 * prod(shape(matrix))
    return 2 * (prod(shape(rows)) + results)


def grow_cuda_pool(gpu: Device, backend: int, workspace: int) -> None:
    """Takes the pool now, when a lack of memory is still an error and not an abort.

    ggml has no call for that. So this runs a product whose F16 input must be converted to F32.
    """
    graph = GgmlGraph(8)
    rows = graph.input(F16, _PROBE_WIDTH, (workspace - _SLACK_BYTES) // (4 * _PROBE_WIDTH))
    graph.run(graph.matmul_f32(graph.input(F16, _PROBE_WIDTH, 1), rows))
    buffer = graph.allocate_on(gpu.buffer_type)
    try:
        if not buffer:
            raise OutOfMemory(f"{gpu.name} has no room for its workspace ({take_error()})")
        if gpu.reading().free < workspace:
            raise OutOfMemory(f"{gpu.name} has no room for {workspace // MIB} MiB of workspace")
        status = ggml.backend_graph_compute(backend, graph.handle)
        if status:
            raise GenerationFailed(f"{gpu.name} failed a product with status {status}")
    finally:
        ggml.backend_buffer_free(buffer)
