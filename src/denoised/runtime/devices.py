"""The devices that this build of ggml can compute on."""

import ctypes
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from denoised.errors import StartupError
from denoised.host import cards, system
from denoised.host.footprint import MIB, GpuReading
from denoised.runtime.ggml import ggml, library_folder, load_library
from denoised.runtime.ggml_api import DeviceProperties
from denoised.runtime.ggml_log import take_error

# Values of `ggml_backend_dev_type`.
_CPU = 0
_GPU = 1
_INTEGRATED_GPU = 2

_IMAGINED = "imagined"
# An estimate of what the driver, a CUDA context and its libraries take of an imagined GPU.
_DRIVER_BYTES = 1024 * MIB
_DRIVER_SHARE = 0.005


@dataclass(frozen=True, kw_only=True)
class Device:
    handle: int
    name: str
    kind: int
    library: str  # CUDA, Vulkan, RPC and so on

    @property
    def is_gpu(self) -> bool:
        return self.kind in (_GPU, _INTEGRATED_GPU)

    @property
    def is_integrated(self) -> bool:
        return self.kind == _INTEGRATED_GPU

    @property
    def shares_host_memory(self) -> bool:
        return self.is_integrated or self.library == "MTL"

    @property
    def takes_host_layers(self) -> bool:
        """Whether ggml uploads host weights to this device, for a batch of 32 tokens or more."""
        return self.is_gpu and self.library != "RPC"

    @property
    def may_run_cuda_code(self) -> bool:
        """Whether it may use ggml's CUDA kernels, which AMD and Moore Threads builds share."""
        return self.library in ("CUDA", "ROCm", "MUSA", _IMAGINED)

    def carve_out(self) -> int:
        """Returns the memory that the firmware keeps for an integrated GPU, unseen by the host."""
        try:
            return cards.drm_memory(self.reading().pci_id or "")[0]
        except OSError:
            return 0

    @property
    def buffer_type(self) -> int:
        return int(ggml.backend_dev_buffer_type(self.handle))

    @property
    def pinned_buffer_type(self) -> int | None:
        """Host memory that this GPU can read directly, if it has to upload at all."""
        if self.library == _IMAGINED:
            return self.buffer_type
        return None if self.shares_host_memory else ggml.backend_dev_host_buffer_type(self.handle)

    def reading(self) -> GpuReading:
        """Reads the device's memory. CUDA takes 500 MB to answer, so ask only cards in use."""
        found = DeviceProperties()
        ggml.backend_dev_get_props(self.handle, ctypes.byref(found))
        pci_id = found.device_id.decode() if found.device_id else None
        description = found.description.decode(errors="replace")
        return GpuReading(
            name=self.name,
            description=description,
            pci_id=pci_id,
            total=found.memory_total,
            free=found.memory_free,
        )

    @cached_property
    def total_memory(self) -> int:
        return self.reading().total

    def supports(self, operation: int) -> bool:
        return bool(ggml.backend_dev_supports_op(self.handle, operation))

    def repacking_buffer_types(self) -> list[int]:
        pointers = ctypes.POINTER(ctypes.c_void_p)
        function = self._extension(b"ggml_backend_dev_get_extra_bufts", pointers, ctypes.c_void_p)
        listed = function(self.handle) if function else None
        types: list[int] = []
        while listed and listed[len(types)]:  # a null pointer ends the list
            types.append(listed[len(types)])
        return types

    def open(self, threads: int) -> int:
        backend = ggml.backend_dev_init(self.handle, None)
        if not backend:
            raise StartupError(f"cannot open the device {self.name}; try -ngl 0 for the CPU")
        self.set_threads(backend, threads)
        return int(backend)

    def set_threads(self, backend: int, threads: int) -> None:
        name = b"ggml_backend_set_n_threads"
        function = self._extension(name, None, ctypes.c_void_p, ctypes.c_int)
        if function:
            function(backend, threads)

    def set_abort_callback(self, backend: int, callback: Any) -> None:
        """Sets an `AbortCallback`, or with None removes it."""
        name = b"ggml_backend_set_abort_callback"
        function = self._extension(name, None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        if function:
            function(backend, callback, None)

    def _extension(self, name: bytes, *signature: Any) -> Any:
        return _extension(ggml.backend_dev_backend_reg(self.handle), name, *signature)


@dataclass(frozen=True, kw_only=True)
class ImaginedGpu(Device):
    """The CPU under another name, so that ggml can size graphs for a GPU that is not there."""

    total: int
    free: int

    def reading(self) -> GpuReading:
        return GpuReading(
            name=self.name, description=_IMAGINED, pci_id=None, total=self.total, free=self.free
        )


def imagined_gpus(sizes: Sequence[int]) -> list[Device]:
    def free(size: int) -> int:
        return max(size - _DRIVER_BYTES - int(_DRIVER_SHARE * size), 0)

    return [
        ImaginedGpu(
            handle=cpu().handle,
            name=f"GPU{index}",
            kind=_GPU,
            library=_IMAGINED,
            total=size,
            free=free(size),
        )
        for index, size in enumerate(sizes)
    ]


def all_devices(rpc_servers: Sequence[str] = ()) -> list[Device]:
    _load_back_ends()
    for endpoint in rpc_servers:
        _add_rpc_server(endpoint)
    devices = []
    for index in range(ggml.backend_dev_count()):
        handle = ggml.backend_dev_get(index)
        name = ggml.backend_dev_name(handle).decode()
        kind = ggml.backend_dev_type(handle)
        library = ggml.backend_reg_name(ggml.backend_dev_backend_reg(handle)).decode()
        devices.append(Device(handle=handle, name=name, kind=kind, library=library))
    return devices


@cache
def cpu() -> Device:
    for device in all_devices():
        if device.kind == _CPU:
            return device
    raise StartupError(
        f"no ggml CPU library in {library_folder()} runs on this processor; "
        "build llama-cpp-python on this machine"
    )


def choose_gpus(names: Sequence[str], rpc_servers: Sequence[str]) -> list[Device]:
    """Returns the named GPUs, or else those that llama.cpp would choose, in its order."""
    gpus = {device.name: device for device in all_devices(rpc_servers) if device.is_gpu}
    if list(names) == ["none"]:
        return []
    for name in names:
        if name not in gpus:
            raise StartupError(f"--device: there is no GPU {name}; see --list-devices")
    if names:
        return [gpus[name] for name in names]
    remote = [gpu for gpu in gpus.values() if gpu.library == "RPC"]
    local = [gpu for gpu in gpus.values() if gpu not in remote]
    discrete = [gpu for gpu in local if not gpu.is_integrated]
    if discrete:
        local = discrete
    if len({gpu.library for gpu in local}) < 2:
        return [*remote, *local]
    # One card may be seen by two libraries, such as CUDA and Vulkan.
    by_card: dict[str, Device] = {}
    for gpu in local:
        by_card.setdefault(gpu.reading().pci_id or gpu.name, gpu)
    return [*remote, *by_card.values()]


def describe_devices(devices: Sequence[Device]) -> str:
    lines = ["Available devices:"]
    for device in devices:
        reading = device.reading()
        line = f"  {device.name}: {reading.description}"
        if device.is_gpu:
            line += f" ({reading.total // MIB} MiB, {reading.free // MIB} MiB free)"
        lines.append(line)
    return "\n".join(lines)


def unusable_card() -> str | None:
    """If the host has a card but ggml finds no GPU, names the card and says what to do."""
    if any(device.is_gpu for device in all_devices()) or system.cards_are_hidden():
        return None
    if card := cards.nvidia_card():
        library = "cuda"
    elif card := cards.amd_card():
        library = "vulkan"
    else:
        return None
    if any(library_folder().glob(f"*ggml-{library}.*")):
        return (
            f"this build's {library} back end cannot open {card} ({take_error()}); "
            "update the driver, or build with a toolkit that is no newer than it"
        )
    install = f"{sys.executable} -m denoised.install"
    if library == "cuda":
        return f"this build has no back end for {card}; use the cuda image, or run: {install}"
    # The installer finds an AMD card only through tools that this machine may lack.
    return f"this build has no back end for {card}; run: CMAKE_ARGS=-DGGML_VULKAN=ON {install}"


@cache
def _add_rpc_server(endpoint: str) -> None:
    registry = ggml.backend_reg_by_name(b"RPC")
    if not registry:
        raise StartupError("--rpc needs a llama-cpp-python built with -DGGML_RPC=ON")
    host, _, port = endpoint.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()  # ggml would abort
    except (OSError, ValueError, OverflowError):
        raise StartupError(
            f"--rpc: no ggml-rpc-server answers at {endpoint}; "
            "check that it is running, and that the address is HOST:PORT"
        ) from None
    add = _extension(registry, b"ggml_backend_rpc_add_server", ctypes.c_void_p, ctypes.c_char_p)
    ggml.backend_register(add(endpoint.encode()))


@cache
def _load_back_ends() -> None:
    load_library()
    if not ggml.backend_dev_count():  # a build whose back ends are all plug-ins
        ggml.backend_load_all_from_path(os.fsencode(library_folder()))
    elif plug_in := os.environ.get("GGML_BACKEND_PATH"):
        ggml.backend_load(os.fsencode(plug_in))


def _extension(registry: int, name: bytes, *signature: Any) -> Any:
    """Returns an optional function of a back end, or None. `signature` starts with the result."""
    address = ggml.backend_reg_get_proc_address(registry, name)
    return ctypes.CFUNCTYPE(*signature)(address) if address else None
