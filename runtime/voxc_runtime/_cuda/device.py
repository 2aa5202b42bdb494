"""An NVIDIA GPU, through the functions that a module's own library exports. Every status is checked."""

import contextlib
import ctypes
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_uint64, c_void_p
from typing import Any

from .._device import Device, Stream
from .._errors import VoxcError
from .._interface import DLTensor, host_tensor
from .._system.library import Library
from .._system.memory import SMALLER_INPUT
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
# A module from before module format 3 lacks these, and cannot be captured.
_LATER_SIGNATURES: dict[str, list[Any]] = {
    "free_bytes": [POINTER(c_uint64)],
    "clear": [c_void_p, c_uint64, c_void_p],
    "stream_create": [POINTER(c_void_p)],
    "stream_destroy": [c_void_p],
    "capture_begin": [c_void_p],
    "capture_end": [c_void_p, POINTER(c_void_p)],
    "capture_of": [c_void_p, POINTER(c_uint64)],
    "graph_launch": [c_void_p, c_void_p],
    "graph_destroy": [c_void_p],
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
    **dict.fromkeys(
        range(900, 909),
        "a CUDA graph is being captured, so load the module before, and give it that capture's stream and only arrays "
        "that are on the GPU",
    ),
}
_FAULT = "CUDA may now be unusable in this process, so restart it; check that device arrays outlive the call"
_capturing = threading.Lock()  # the collector's switch is the whole process's


class GpuError(VoxcError):
    """A failure of one GPU, which another may not have."""


class CardIsFull(GpuError):
    """An allocation failed. CUDA is still usable, so a smaller one may be tried."""


class Gpu(Device):
    """The GPU of that number, or else the one that is current when a module loads."""

    def __init__(self, library: Library, label: str, number: int | None = None) -> None:
        self._library, self._label = library, label
        self._has_graphs = hasattr(library.symbols, "voxc_device_graph_launch")
        signatures = _SIGNATURES | _LATER_SIGNATURES if self._has_graphs else _SIGNATURES
        self.functions = {name: library.symbols[f"voxc_device_{name}"] for name in signatures}
        for name, arguments in signatures.items():
            self.functions[name].argtypes = arguments
        self.functions["message"].restype = c_char_p
        self.number = self._current() if number is None else number
        capability, text = c_int32(), ctypes.create_string_buffer(256)
        self.call("describe", self.number, byref(capability), text, len(text))
        self.capability, self.name = capability.value, text.value.decode(errors="replace")

    def allocate(self, size: int, purpose: str, remedy: str = SMALLER_INPUT) -> "Memory":
        with self.selected():
            return Memory(self, size, purpose, remedy)

    def free_bytes(self) -> int | None:
        if not self._has_graphs:
            return None
        with self.selected():
            self.call("free_bytes", byref(free := c_uint64()))
        return free.value

    @contextlib.contextmanager
    def stream(self, threads: int) -> Iterator[Stream]:
        with self.selected():
            handle = c_void_p()
            if self._has_graphs:
                self.call("stream_create", byref(handle))
            try:
                yield (stream := Stream(handle.value or 0))
                self.wait(stream)
            finally:
                if handle:
                    self.functions["stream_destroy"](handle)

    def copy(self, to: int, source: int, size: int, stream: Stream) -> None:
        if size:
            self.call("copy", to, source, size, stream.handle)

    def clear(self, address: int, size: int, stream: Stream) -> None:
        if size:
            self.call("clear", address, size, stream.handle)

    def wait(self, stream: Stream) -> None:
        self.call("synchronize", stream.handle)

    def record(self, work: Callable[[], object], stream: Stream) -> Callable[[], object]:
        return _Graph(self, work, stream) if self._has_graphs else work

    def capture_of(self, stream: Stream) -> int | None:
        """The number of the capture that a stream is in, which no other in this process has."""
        capture = c_uint64()
        if self._has_graphs:
            self.call("capture_of", stream.handle, byref(capture))
        return capture.value or None

    def call(self, name: str, *arguments: Any) -> None:
        self.check(self.functions[name](*arguments))

    def check(self, status: int, out_of_memory: Callable[[], str] | None = None) -> None:
        if not status:
            return
        self.functions["last_error"]()  # clears it, unless it is of the kind that stays
        if status == _OUT_OF_MEMORY and out_of_memory:
            raise CardIsFull(out_of_memory())
        cause = self.functions["message"](status).decode(errors="replace")
        raise GpuError(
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

    def __init__(self, device: Gpu, size: int, purpose: str, remedy: str = SMALLER_INPUT) -> None:
        def out_of_memory() -> str:
            free = device.free_bytes()
            left = "" if free is None else f", and {free:,} are free"
            return (
                f"out of memory on {device.name}: {size:,} bytes ({size / 1e9:.2f} GB) are needed for {purpose}{left}; "
                f"free some of the GPU's memory (`nvidia-smi` shows who holds it), or {remedy}"
            )

        address = c_void_p()
        device.check(device.functions["allocate"](byref(address), size) if size else 0, out_of_memory)
        self.address, self.size = address.value or 0, size
        self.tensor = device.tensor(self.address, (size,), (1,), "uint8")
        _release_with(self, device, "free", self.address)


class Event:
    def __init__(self, device: Gpu) -> None:
        handle = c_void_p()
        device.call("event_create", byref(handle))
        self._device, self.handle = device, handle.value
        _release_with(self, device, "event_destroy", self.handle)

    def seconds_since(self, start: "Event") -> float:
        milliseconds = c_float()
        self._device.call("event_elapsed", byref(milliseconds), start.handle, self.handle)
        return milliseconds.value / 1000


class _Graph:
    def __init__(self, device: Gpu, work: Callable[[], object], stream: Stream) -> None:
        self._device, self._stream, self._handle = device, stream, c_void_p()
        self._work = work  # which may hold the memory that the graph uses
        with _without_collecting():  # freeing some other memory would end the capture
            device.call("capture_begin", stream.handle)
            try:
                work()
            finally:
                status = device.functions["capture_end"](stream.handle, byref(self._handle))
                device.functions["last_error"]()  # or the next launch would report a failed capture again
                _release_with(self, device, "graph_destroy", self._handle.value)
        device.check(status)

    def __call__(self) -> None:
        self._device.call("graph_launch", self._handle, self._stream.handle)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    with _capturing:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def _release_with(owner: object, device: Gpu, function: str, handle: int | None) -> None:
    """A failure here has no caller to tell. One that matters stays, and the next call reports it."""

    def release() -> None:
        with contextlib.suppress(VoxcError), device.selected():
            device.call(function, handle)

    if handle:
        weakref.finalize(owner, release).atexit = False
