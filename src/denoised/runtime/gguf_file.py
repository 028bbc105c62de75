"""A GGUF's header, read and checked without touching the weights."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from denoised.errors import StartupError
from denoised.host import system
from denoised.runtime.ggml import ggml, gguf, load_library
from denoised.runtime.ggml_api import GgufParams
from denoised.runtime.ggml_log import take_error
from denoised.runtime.gguf_keys import type_name, wrong_type
from denoised.runtime.held_file import HeldFile

# A path to open, or the parts of a file that is open already.
Source = Path | list[HeldFile]

# Values of `gguf_type`, and NumPy's type for each one that is a number.
_STRING = 8
_ARRAY = 9
_NUMBERS = {
    0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4",
    6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8",
}  # fmt: skip
_LONGEST_KEPT_ARRAY = 4096
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True, kw_only=True)
class StoredTensor:
    kind: int
    shape: tuple[int, ...]  # in ggml's order, always four long
    path: Path
    offset: int
    size: int


@dataclass(frozen=True)
class GgufFile:
    parts: list[HeldFile]
    metadata: dict[str, Any]  # a string array or a long array is stored as range(its length)
    tensors: dict[str, StoredTensor]

    @property
    def path(self) -> Path:
        return self.parts[0].path

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def is_quantised(self) -> bool:
        return any(ggml.is_quantized(tensor.kind) for tensor in self.tensors.values())

    @property
    def has_k_quants(self) -> bool:
        return any(ggml.type_name(tensor.kind).endswith(b"_K") for tensor in self.tensors.values())

    def require_unchanged(self) -> None:
        for part in self.parts:
            part.require_unchanged()

    def required(self, key: str) -> Any:
        if key not in self.metadata:
            raise StartupError(f"{self.path} has no key {key}; convert or download it again")
        return self.metadata[key]


def split_paths(path: Path) -> list[Path]:
    """Returns the paths of all parts of a split file, given any one of them."""
    match = _SPLIT_NAME.fullmatch(path.name)
    if not match or not int(match[2]):
        return [path]
    stem = match[1]
    count = int(match[2])
    return [path.with_name(f"{stem}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)]


def held_parts(source: Source) -> list[HeldFile]:
    if not isinstance(source, Path):
        return source
    try:
        return [HeldFile(path) for path in split_paths(source)]
    except OSError as error:
        raise _unreadable(error.filename, error) from None


def read_gguf(source: Source) -> GgufFile:
    load_library()
    held = held_parts(source)
    parts = []
    for part in held:
        with part.reading() as name:
            parts.append(_read_part(part, name))
    metadata = parts[0].metadata
    if metadata.get("split.count", 1) > len(held):
        raise StartupError(
            f"{held[0].path} is one of {metadata['split.count']} parts; "
            "keep them in one folder, with names that end like -00001-of-00002.gguf"
        )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile(held, metadata, tensors)


def _unreadable(path: Path, error: OSError) -> StartupError:
    return StartupError(
        f"cannot read the model {path}: {system.reason(error)}; "
        "give a GGUF file with -m, or a repository with -hf"
    )


def _read_part(part: HeldFile, name: Path) -> GgufFile:
    path = part.path
    try:
        with name.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise _unreadable(path, error) from None
    if magic != b"GGUF":
        raise StartupError(f"{path} is not a GGUF file; download a .gguf conversion of the model")
    handle = gguf.init_from_file(os.fsencode(name), GgufParams(no_alloc=True, ctx=None))
    if not handle:
        raise StartupError(
            f"{path} is truncated, damaged or too new ({take_error()}); download it again"
        )
    try:
        indices = {
            gguf.get_key(handle, index).decode(errors="replace"): index
            for index in range(gguf.get_n_kv(handle))
        }
        metadata = {key: _value(handle, index) for key, index in indices.items()}
        types = {key: _type_name(handle, index) for key, index in indices.items()}
        tensors = dict(_tensor(handle, index, path) for index in range(gguf.get_n_tensors(handle)))
    finally:
        gguf.free(handle)
    fault = wrong_type(metadata, types)
    if fault:
        raise StartupError(f"{path}: {fault}; convert it again")
    expected = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
    size = part.opened.st_size
    if size < expected:
        raise StartupError(
            f"{path} is truncated: it has {size:,} of {expected:,} bytes; download it again"
        )
    return GgufFile([part], metadata, tensors)


def _value(handle: int, index: int) -> Any:
    kind = gguf.get_kv_type(handle, index)
    if kind == _STRING:
        return gguf.get_val_str(handle, index).decode(errors="replace")
    if kind != _ARRAY:
        return _numbers(gguf.get_val_data(handle, index), kind, 1)[0]
    kind = gguf.get_arr_type(handle, index)
    count = gguf.get_arr_n(handle, index)
    if kind not in _NUMBERS or not 0 < count <= _LONGEST_KEPT_ARRAY:
        return range(count)
    return _numbers(gguf.get_arr_data(handle, index), kind, count)


def _type_name(handle: int, index: int) -> str:
    kind = gguf.get_kv_type(handle, index)
    is_array = kind == _ARRAY
    if is_array:
        kind = gguf.get_arr_type(handle, index)
    if kind not in _NUMBERS:
        return type_name(str, is_array=is_array)
    example = np.zeros((), _NUMBERS[kind]).item()
    return type_name(type(example), is_array=is_array)


def _numbers(address: int, kind: int, count: int) -> list[Any]:
    dtype = np.dtype(_NUMBERS[kind])
    data = ctypes.string_at(address, count * dtype.itemsize)
    return list(np.frombuffer(data, dtype).tolist())


def _tensor(handle: int, index: int, path: Path) -> tuple[str, StoredTensor]:
    name = gguf.get_tensor_name(handle, index).decode(errors="replace")
    return name, StoredTensor(
        kind=gguf.get_tensor_type(handle, index),
        shape=tuple(gguf.get_tensor_ne(handle, index)[:4]),
        path=path,
        offset=gguf.get_data_offset(handle) + gguf.get_tensor_offset(handle, index),
        size=gguf.get_tensor_size(handle, index),
    )
