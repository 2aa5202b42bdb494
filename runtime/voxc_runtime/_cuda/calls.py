"""A user's calls of a module on a GPU: their arenas, the copies of arrays on the host, and the order between them."""

import ctypes
from collections.abc import Sequence
from typing import Any

from .._arrays import Array, Port
from .._device import Stream
from .._errors import ArgumentError
from .._executable import Executable
from .._system.memory import INTERMEDIATES
from .arrays import DeviceArray, borrow, is_on_device, stream_handle
from .device import Event, Gpu, Memory

_ARENA = -1  # beside the numbers of the ports
_LESS_MEMORY = "give a smaller input, as `voxc segment --window` does, or compile the model with --precision float16"


class _Workspace:
    """What one call uses until the GPU has finished it. It grows to the largest."""

    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._memory: dict[int, Memory] = {}
        self.finished, self.produced = Event(device), Event(device)

    def holds(self, use: int, size: int) -> bool:
        return use in self._memory and self._memory[use].size >= size

    def address(self, use: int, size: int) -> int:
        if not self.holds(use, size):
            self._memory.pop(use, None)  # before its successor is allocated
            purpose = INTERMEDIATES if use == _ARENA else "a copy of an input or an output"
            self._memory[use] = self._device.allocate(size, purpose, _LESS_MEMORY)
        return self._memory[use].address


class Calls:
    def __init__(self, device: Gpu) -> None:
        self.device = device
        self.uploads_outputs = False  # so that a test of a kernel sees what it leaves unwritten
        self._idle: list[_Workspace] = []
        # A user's graph may be replayed at any time and on any stream, so it keeps its workspace, by its capture.
        self._captured: dict[int, _Workspace] = {}

    def run(
        self,
        executable: Executable,
        arrays: Sequence[Array | DeviceArray],
        stamps: Array | None = None,
        handle: int | None = None,
    ) -> None:
        """It returns once the results are there, unless it has a stream and every array is on the device."""
        stream = Stream(handle or 0)
        waits = handle is None or not all(isinstance(array, DeviceArray) for array in arrays)
        with self.device.selected():
            if handle and (capture := self.device.capture_of(stream)):
                if waits:
                    raise ArgumentError(
                        "a CUDA graph is being captured, and an array is on the host; give arrays on the GPU for "
                        "every input, and in `out` for every output"
                    )
                self._capture(executable, arrays, capture, stream)
                return
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = _Workspace(self.device)
            try:
                # The last call that used this arena may still be running, on another stream.
                self.device.call("event_wait", workspace.finished.handle, stream.handle)
                events = [Event(self.device) for _ in (() if stamps is None else stamps)]
                arena = self._enqueue(executable, arrays, workspace, stream, events)
                if waits:
                    self.device.wait(stream)
                    executable.check_indices(arena, stream)
                if stamps is not None:
                    stamps[:] = [event.seconds_since(events[0]) for event in events]
            finally:
                self._idle.append(workspace)

    def _capture(
        self, executable: Executable, arrays: Sequence[Array | DeviceArray], capture: int, stream: Stream
    ) -> None:
        size = executable.arena_bytes(stream)
        if workspace := self._captured.get(capture):
            self.device.call("event_wait", workspace.finished.handle, stream.handle)  # an edge of the graph
        elif workspace := next((each for each in self._idle if each.holds(_ARENA, size)), None):
            self._idle.remove(workspace)
            self._captured[capture] = workspace
        if not workspace or not workspace.holds(_ARENA, size):
            raise ArgumentError(
                "a CUDA graph is being captured, in which no arena can be allocated; before each capture, call the "
                "module once with inputs of these shapes, and wait for that call"
            )
        self._enqueue(executable, arrays, workspace, stream, [])

    def _enqueue(
        self,
        executable: Executable,
        arrays: Sequence[Array | DeviceArray],
        workspace: _Workspace,
        stream: Stream,
        events: Sequence[Event],
    ) -> int:
        """Gives the arena's address. `events` are recorded before each kernel, and at the end."""
        device, input_count, addresses = self.device, len(executable._manifest["inputs"]), []
        arena = workspace.address(_ARENA, executable.arena_bytes(stream))
        handles = (ctypes.c_void_p * (len(events) + 1))(stream.handle, *(event.handle for event in events))
        try:
            for number, array in enumerate(arrays):
                if isinstance(array, DeviceArray):
                    self._accept(array, workspace, stream)
                    addresses.append(array.address)
                    continue
                addresses.append(workspace.address(number, array.nbytes))
                if number < input_count or self.uploads_outputs:
                    device.upload(addresses[-1], array, stream)
            executable.enqueue(
                addresses, arena, Stream(stream.handle, profiler=ctypes.addressof(handles) * bool(events))
            )
            for array, address in zip(arrays[input_count:], addresses[input_count:]):
                if not isinstance(array, DeviceArray):
                    device.download(array, address, stream)
        finally:
            device.call("event_record", workspace.finished.handle, stream.handle)
        return arena

    def _accept(self, array: DeviceArray, workspace: _Workspace, stream: Stream) -> None:
        if array.size and (owner := self.device.owner(array.address)) != self.device.number:
            raise ArgumentError(
                f"{array.label} is {f'on GPU {owner}' if owner >= 0 else 'not in the memory of a GPU'}, and the module "
                f"was loaded on GPU {self.device.number}; move it, or make its GPU the current one before loading"
            )
        if array.producer and array.producer != stream.handle:
            self.device.call("event_record", workspace.produced.handle, array.producer)
            self.device.call("event_wait", workspace.produced.handle, stream.handle)


def run_with_device_arrays(
    calls: Calls, executable: Executable, inputs: Sequence[Any], outputs: Sequence[Any], stream: Any
) -> list[Any]:
    """Any of the arrays may be on the GPU. An output that is None comes back as a new NumPy array."""
    handle = None if stream is None else stream_handle(stream)
    with calls.device.selected():  # a producer orders its streams on the current GPU
        given = [
            borrow(value, f"input {port.name!r}", handle or 0) if is_on_device(value) else _on_host(port, value)
            for port, value in zip(executable.ports[0], inputs, strict=True)
        ]
        executable = executable.at(tuple(array.shape for array in given))
        arrays: list[Any] = [
            array.as_port(port) if isinstance(array, DeviceArray) else port.as_input(array)
            for port, array in zip(executable.ports[0], given)
        ]
        for port, value in zip(executable.ports[1], outputs, strict=True):
            arrays.append(_output(port, value, arrays, handle or 0))
        calls.run(executable, arrays, handle=handle)
    results = arrays[len(inputs) :]
    for value, result in zip(outputs, results):
        if value is not None and not isinstance(result, DeviceArray):
            value[...] = result
    return [result if value is None else value for value, result in zip(outputs, results)]


def _on_host(port: Port, value: Any) -> Array:
    array = port.as_array(value)
    return array if array.ndim == len(port.shape) else port.with_every_axis(array)


def _output(port: Port, value: Any, others: Sequence[Array | DeviceArray], handle: int) -> Array | DeviceArray:
    if not is_on_device(value):
        if value is not None:
            port.check_out(value)
        return port.allocate()
    array = borrow(value, f"out[{port.name!r}]", handle).as_port(port)
    if not array.writable:
        raise ArgumentError(f"{array.label} is read-only; give a writable array")
    if shared := [other for other in others if isinstance(other, DeviceArray) and array.overlaps(other)]:
        raise ArgumentError(f"{array.label} shares memory with {shared[0].label}; give it its own array")
    return array
