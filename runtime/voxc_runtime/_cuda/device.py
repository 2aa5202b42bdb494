"""An NVIDIA GPU, through the functions that a module's own library exports. Every status is checked."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_uint64, c_void_p
from typing import Any

from .._errors import VoxcError
from .._interface import DLTensor, host_tensor
from .._system.library import Library
from .gpus import load_driver

CUDA = 2  # DLPack's device type

_SIGNATURES: dict[str, list[Any]] = {
    "current": [POINTER(c_int32)],
    "select": [c_int32],
    "describe": [c_int32, POINTER(c_int32), c_char_p, c_uint64],
    "owner": [c_void_p, POINTER(c_int32)],
    "allocate": [POINTER(c_void_p), c_uint64],
    "free": [c_void_p],
    "copy": [c_void_p, c_void_p, c_uint64, c_void_p],
    "synchronize": [c_void_p],
    "event_create": [POINTER(c_void_p)],
    "event_destroy": [c_void_p],
    "event_record": [c_void_p, c_void_p],
    "event_wait": [c_void_p, c_void_p],
    "event_elapsed": [POINTER(c_float), c_void_p, c_void_p],
    "last_error": [],
    "message": [c_int32],
}

_OUT_OF_MEMORY = 2
_ELSEWHERE = "or compile the model for this machine's processor"
_DRIVER = f"install or update the NVIDIA driver, {_ELSEWHERE}"
_OWN_TARGET = "or compile the model for this GPU's own target, which needs no PTX (see `voxc targets`)"
# By cudaError_t.
_REMEDIES = {
    _OUT_OF_MEMORY: "free some of the GPU's memory",
    3: "if this process was forked from one that used CUDA, start it with the 'spawn' method instead",
    34: _DRIVER,
    35: f"there is no NVIDIA driver, or it is older than the nvcc that built the module; {_DRIVER}",
    36: _DRIVER,
    46: "another process holds the GPU; wait for it, or choose another with CUDA_VISIBLE_DEVICES",
    100: f"check `nvidia-smi` and CUDA_VISIBLE_DEVICES, {_ELSEWHERE}",
    209: "compile the model for this GPU's target",
    214: "the GPU's memory has a fault that ECC could not correct; check `nvidia-smi -q`, or use another GPU",
    218: f"the driver could not compile the module's PTX; update it, {_OWN_TARGET}",
    221: f"install the driver's PTX compiler, libnvidia-ptxjitcompiler, in a container too, {_OWN_TARGET}",
    222: f"PTX needs a driver as new as the nvcc that wrote it; update the NVIDIA driver, {_OWN_TARGET}",
    223: f"unset CUDA_DISABLE_PTX_JIT, {_OWN_TARGET}",
    400: "give a stream of the module's own GPU",
    802: "start the driver's daemons, such as nvidia-fabricmanager on a machine with NVSwitch, and try again",
    803: _DRIVER,
    804: _DRIVER,
}
_FAULT = "CUDA may now be unusable in this process, so restart it; check that device arrays outlive the call"


class Device:
    """The GPU that is current when a module loads."""

    def __init__(self, library: Library, label: str) -> None:
        self._library, self._label = library, label
        self.functions = {name: library.symbols[f"voxc_device_{name}"] for name in _SIGNATURES}
        for name, arguments in _SIGNATURES.items():
            self.functions[name].argtypes = arguments
        self.functions["message"].restype = c_char_p
        self.number = self._current()
        capability, text = c_int32(), ctypes.create_string_buffer(256)
        self.call("describe", self.number, byref(capability), text, len(text))
        self.capability, self.name = capability.value, text.value.decode(errors="replace")

    def call(self, name: str, *arguments: Any) -> None:
        self.check(self.functions[name](*arguments))

    def check(self, status: int, out_of_memory: str | None = None) -> None:
        if not status:
            return
        self.functions["last_error"]()  # clears it, unless it is of the kind that stays
        if status == _OUT_OF_MEMORY and out_of_memory:
            raise VoxcError(out_of_memory)
        cause = self.functions["message"](status).decode(errors="replace")
        raise VoxcError(
            f"cannot run {self._label} on a GPU: {cause} (CUDA error {status}); {_REMEDIES.get(status, _FAULT)}"
        )

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Each thread has a current context, or none, which other libraries rely on.

        The driver puts it back: cudaSetDevice would make a context on GPU 0 for a thread that had none.
        """
        is_current, driver, context = self._current() == self.number, load_driver(), c_void_p()
        if driver:
            driver.cuCtxGetCurrent(byref(context))
        if is_current and context:
            yield
            return
        self.call("select", self.number)
        try:
            yield
        finally:
            if driver:
                driver.cuCtxSetCurrent(context)

    def owner(self, address: int) -> int:
        """The number of the GPU that an address is on, or -1."""
        number = c_int32()
        self.call("owner", address, byref(number))
        return number.value

    def tensor(self, address: int, shape: Any, strides: Any, dtype: str) -> DLTensor:
        tensor = host_tensor(address, shape, strides, dtype)
        tensor.device_type, tensor.device_id = CUDA, self.number
        return tensor

    def _current(self) -> int:
        number = c_int32()
        self.call("current", byref(number))
        return number.value


class Memory:
    """Bytes on the device. Freeing them waits for the work that is queued there."""

    def __init__(self, device: Device, size: int, purpose: str) -> None:
        address = c_void_p()
        device.check(
            device.functions["allocate"](byref(address), size) if size else 0,
            f"out of memory on {device.name}: {size:,} bytes ({size / 1e9:.2f} GB) are needed for {purpose}; "
            "free some of the GPU's memory, or compile the model for a smaller input",
        )
        self.address = address.value or 0
        self.tensor = device.tensor(self.address, (size,), (1,), "uint8")
        _release_with(self, device, "free", self.address)


class Event:
    def __init__(self, device: Device) -> None:
        handle = c_void_p()
        device.call("event_create", byref(handle))
        self._device, self.handle = device, handle.value
        _release_with(self, device, "event_destroy", self.handle)

    def seconds_since(self, start: "Event") -> float:
        milliseconds = c_float()
        self._device.call("event_elapsed", byref(milliseconds), start.handle, self.handle)
        return milliseconds.value / 1000


def _release_with(owner: object, device: Device, function: str, handle: int | None) -> None:
    """A failure here has no caller to tell. One that matters stays, and the next call reports it."""

    def release() -> None:
        with contextlib.suppress(VoxcError), device.selected():
            device.call(function, handle)

    if handle:
        weakref.finalize(owner, release).atexit = False
