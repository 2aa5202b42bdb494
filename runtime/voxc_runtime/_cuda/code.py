"""A module's code on an NVIDIA GPU. Its packed weights and its arena stay on the device."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, cast

from .._arrays import Array, Port
from .._errors import ArgumentError, VoxcError
from .._files import Contents
from .._interface import Context, DLTensor
from .._manifest import FlatManifest
from .._native import Native
from .._system.memory import Area
from .arrays import DeviceArray, borrow, is_on_device, stream_handle
from .device import Device, Event, Memory

_KERNEL_FAILED = 5


class _Frame:
    """What one call uses until the GPU has finished it."""

    def __init__(self, device: Device, manifest: FlatManifest) -> None:
        self._device, self._manifest = device, manifest
        self._fit()
        self.finished, self.produced = Event(device), Event(device)
        self.stamps: list[Event] = []

    def suit(self, manifest: FlatManifest) -> None:
        """With open sizes, a call at other sizes replaces the memory."""
        if any(manifest[key] != self._manifest[key] for key in ("inputs", "arena_bytes")):
            del self.arena, self.staged
            self._manifest = manifest
            self._fit()

    def _fit(self) -> None:
        device, ports = self._device, self._manifest["inputs"] + self._manifest["outputs"]
        self.arena = Memory(device, self._manifest["arena_bytes"], "the module's intermediate results")
        self.tensors = (DLTensor * len(ports))(*(device.tensor(0, p["shape"], p["strides"], p["dtype"]) for p in ports))
        self.staged: dict[int, Memory] = {}  # for arrays on the host, by port


class CudaNative(Native):
    def __init__(
        self, contents: Contents, manifest: FlatManifest, threads: int, siblings: Sequence[Native] = ()
    ) -> None:
        self._idle: list[_Frame] = []
        self._input_count = len(manifest["inputs"])
        self.uploads_outputs = False  # so that a test of a kernel sees what it leaves unwritten
        super().__init__(contents, manifest, threads, siblings)
        for each in siblings:  # folds run one after another, so one arena serves them all
            if isinstance(each, CudaNative) and (each._library, each.device.number) == (
                self._library,
                self.device.number,
            ):
                self._idle = each._idle

    def run(
        self,
        arrays: Sequence[Array | DeviceArray],
        threads: int,
        stamps: Array | None = None,
        stream: int | None = None,
    ) -> None:
        """It returns once the results are there, unless it has a stream and every array is on the device."""
        with self.device.selected():
            try:
                frame = self._idle.pop()
            except IndexError:
                frame = _Frame(self.device, self._manifest)
            frame.suit(self._manifest)
            handle = stream or 0
            # The last call that used this arena may still be running, on another stream.
            self.device.call("event_wait", frame.finished.handle, handle)
            try:
                self._enqueue(frame, arrays, stamps is not None, handle)
            finally:
                self.device.call("event_record", frame.finished.handle, handle)
            try:
                if stream is None or not all(isinstance(array, DeviceArray) for array in arrays):
                    self.device.call("synchronize", handle)
                    self._check_indices(Context(ctypes.sizeof(Context), stream=handle), frame.arena.tensor)
                if stamps is not None:
                    stamps[:] = [event.seconds_since(frame.stamps[0]) for event in frame.stamps]
            finally:
                self._idle.append(frame)

    def run_at(self, *arguments: Any, **keywords: Any) -> None:
        raise AssertionError("a module for a GPU takes no addresses on the host")

    def _enqueue(self, frame: _Frame, arrays: Sequence[Array | DeviceArray], profiled: bool, stream: int) -> None:
        device = self.device
        for number, array in enumerate(arrays):
            if isinstance(array, DeviceArray):
                self._accept(array, frame, stream)
                frame.tensors[number].data = array.address
                continue
            if number not in frame.staged:
                frame.staged[number] = Memory(device, array.nbytes, "a copy of an input or an output")
            frame.tensors[number].data = frame.staged[number].address
            if array.nbytes and (number < self._input_count or self.uploads_outputs):
                device.call("copy", frame.staged[number].address, array.ctypes.data, array.nbytes, stream)

        context = Context(ctypes.sizeof(Context), stream=stream)
        if profiled:
            frame.stamps = frame.stamps or [Event(device) for _ in range(len(self._manifest["kernels"]) + 1)]
            handles = (ctypes.c_void_p * (len(frame.stamps) + 1))(stream, *(event.handle for event in frame.stamps))
            context.profile, context.profiler = self._library.address("voxc_device_profile"), ctypes.addressof(handles)
        inputs = ctypes.addressof(frame.tensors)
        outputs = inputs + self._input_count * ctypes.sizeof(DLTensor)
        self._check(self._run(context, self._on_device.tensor, frame.arena.tensor, inputs, outputs))
        device.call("last_error")

        for number, array in enumerate(arrays):
            if number >= self._input_count and not isinstance(array, DeviceArray) and array.nbytes:
                device.call("copy", array.ctypes.data, frame.staged[number].address, array.nbytes, stream)

    def _accept(self, array: DeviceArray, frame: _Frame, stream: int) -> None:
        if array.size and (owner := self.device.owner(array.address)) != self.device.number:
            raise ArgumentError(
                f"{array.label} is {f'on GPU {owner}' if owner >= 0 else 'not in the memory of a GPU'}, and the module "
                f"was loaded on GPU {self.device.number}; move it, or make its GPU the current one before loading"
            )
        if array.producer and array.producer != stream:
            self.device.call("event_record", frame.produced.handle, array.producer)
            self.device.call("event_wait", frame.produced.handle, stream)

    def _prepare(self, weights: Area, threads: int) -> Area:
        self.device = device = Device(self._library, self._label)
        if device.capability < (needed := self._manifest["capability"]):
            raise VoxcError(
                f"cannot run {self._label} here: its code for {self._manifest['target']} needs compute capability "
                f"{needed / 10}, and {device.name} has {device.capability / 10}; compile the model for a target that "
                "`voxc targets` says runs here"
            )
        given = Memory(device, weights.size, "the module's weights")
        self._on_device = Memory(device, self._manifest["prepare_bytes"], "the module's packed weights")
        if weights.size:
            device.call("copy", given.address, weights.address, weights.size, 0)
        arguments = map(ctypes.byref, (Context(ctypes.sizeof(Context)), given.tensor, self._on_device.tensor))
        self._check(self._library.symbols["voxc_prepare"](*arguments))
        device.call("synchronize", 0)
        return Area(0, "nothing")

    def _check(self, status: int) -> None:
        if status == _KERNEL_FAILED:
            self.device.call("last_error")
        super()._check(status)


def run_with_device_arrays(
    native: Native, inputs: Mapping[Port, Any], outputs: Mapping[Port, Any], stream: Any
) -> list[Any]:
    """Any of the arrays may be on the GPU. An output that is None comes back as a new NumPy array."""
    assert isinstance(native, CudaNative)
    with native.device.selected():  # a producer orders its streams on the current GPU
        return _run_selected(native, inputs, outputs, None if stream is None else stream_handle(stream))


def _run_selected(
    native: CudaNative, inputs: Mapping[Port, Any], outputs: Mapping[Port, Any], handle: int | None
) -> list[Any]:
    if "sizes" in native._manifest:
        shapes = (
            tuple(value.shape) if is_on_device(value) else port.with_every_axis(port.as_array(value)).shape
            for port, value in inputs.items()
        )
        native = cast(CudaNative, native.at(tuple(shapes)))
        inputs, outputs = (dict(zip(ports, given.values())) for ports, given in zip(native.ports, (inputs, outputs)))
    arrays: list[Any] = [
        borrow(value, port, f"input {port.name!r}", handle or 0)
        if is_on_device(value)
        else port.as_input(port.as_array(value))
        for port, value in inputs.items()
    ]
    for port, value in outputs.items():
        if not is_on_device(value):
            if value is not None:
                port.check_out(value)
            arrays.append(port.allocate())
            continue
        array = borrow(value, port, f"out[{port.name!r}]", handle or 0)
        if not array.writable:
            raise ArgumentError(f"{array.label} is read-only; give a writable array")
        if shared := [other for other in arrays if isinstance(other, DeviceArray) and array.overlaps(other)]:
            raise ArgumentError(f"{array.label} shares memory with {shared[0].label}; give it its own array")
        arrays.append(array)
    native.run(arrays, 1, stream=handle)
    results = arrays[len(inputs) :]
    for value, result in zip(outputs.values(), results):
        if value is not None and not isinstance(result, DeviceArray):
            value[...] = result
    return [result if value is None else value for value, result in zip(outputs.values(), results)]
