"""Reads weights as `transformers` stores them, and writes them as GGUF."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray

GGUF_NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


def read_safetensors(
    path: Path, prefixes: tuple[str, ...] = ("",)
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yields the tensors with these prefixes as F32. A type that is not a float is a `KeyError`."""
    stored = sorted(safetensors.deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
    arrays = [
        (name, np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"]))
        for name, tensor in stored
        if name.startswith(prefixes)
    ]
    return ((name, _as_f32(values)) for name, values in arrays)


def paired_up(weight: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Permutes Q or K from a RoPE that pairs a head's halves to one that pairs neighbours."""
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    order = np.arange(0, len(weight), head_size)[:, None] + within_head
    return np.take(weight, order.ravel(), axis=0)


def finish_gguf(writer: gguf.GGUFWriter) -> None:
    """Writes the whole file, and waits until it is on the disk."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    for file in writer.fout or []:
        file.flush()
        os.fsync(file.fileno())
    writer.close()


def _as_f32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == np.uint16:  # BF16 is the upper half of F32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
