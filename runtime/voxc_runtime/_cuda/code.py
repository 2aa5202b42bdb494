"""A module's code on an NVIDIA GPU. Its packed weights stay on the device."""

import ctypes
from collections.abc import Sequence
from typing import Self

from .._arrays import Array
from .._device import Stream
from .._errors import VoxcError
from .._executable import LibraryExecutable
from .._files import Contents
from .._interface import Context, DLTensor
from .._manifest import FlatManifest
from .._system.memory import Area
from .calls import Calls
from .device import Gpu
from .gpus import Card, card_of, why_card_unfit

_KERNEL_FAILED = 5
_LESS_MEMORY = "compile the model with fewer folds, or with --precision float16"


class CudaExecutable(LibraryExecutable):
    device: Gpu
    calls: Calls

    def __init__(self, contents: Contents, manifest: FlatManifest, threads: int, siblings: Sequence[Self] = ()) -> None:
        self._gpu = contents.gpu
        super().__init__(contents, manifest, threads, siblings)
        # Folds run one after another, so one arena serves them all.
        beside = [each.calls for each in siblings if each.device.number == self.device.number]
        self.calls = beside[0] if beside else Calls(self.device)

    def arena_bytes(self, stream: Stream) -> int:
        return self._arena_bytes

    def enqueue(self, addresses: Sequence[int], arena: int, stream: Stream) -> None:
        frame = self._take_frame()
        frame.bind(addresses, arena)
        context = frame.context
        context.stream, context.profiler = stream.handle, stream.profiler
        context.profile = self._library.address("voxc_device_profile") if stream.profiler else None
        status = self._run(context, self._packed.tensor, frame.arena, frame.inputs, frame.outputs)
        self._free_frames.append(frame)
        self._check(status)
        self.device.call("last_error")

    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        self.calls.run(self, arrays, stamps)

    def _context(self) -> Context:
        return Context(ctypes.sizeof(Context))

    def _tensor(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: str) -> DLTensor:
        return self.device.tensor(address, shape, strides, dtype)

    def _prepare(self, weights: Area, pool: bytes, threads: int) -> None:
        self.device = device = Gpu(self._library, self._label, self._gpu)
        if reason := why_card_unfit(self._manifest, card_of(device.number) or Card(device.name, device.capability)):
            raise VoxcError(
                f"cannot run {self._label} here: its code for {self._manifest['target']} {reason}; compile the model "
                "on this machine with --target cuda"
            )
        with device.selected():
            self._pack(weights)

    def _pack(self, weights: Area) -> None:
        device = self.device
        given = device.allocate(weights.size, "the module's weights", _LESS_MEMORY)
        self._packed = device.allocate(self._manifest["prepare_bytes"], "the module's packed weights", _LESS_MEMORY)
        device.copy(given.address, weights.address, weights.size, Stream())
        arguments = map(ctypes.byref, (self._context(), given.tensor, self._packed.tensor))
        self._check(self._library.symbols["voxc_prepare"](*arguments))
        device.wait(Stream())

    def _check(self, status: int) -> None:
        if status == _KERNEL_FAILED:
            self.device.call("last_error")
        super()._check(status)
