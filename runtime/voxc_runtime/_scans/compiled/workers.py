"""A device's memory and a module's kernels, for one scan at a time."""

import contextlib
import copy
import ctypes
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._arrays import Array
from ..._device import Stream
from ..._executable import LibraryExecutable
from ..._interface import ALIGNMENT, Context
from ..._module import Module
from ..._system.affinity import unpinned
from .boxes import Box, outermost_first

_VERSION = 1  # of the kernels' arguments
_PURPOSE, _REMEDY = "a part of the scan", "compile the model for a smaller window"
# A piece of blended scores stays in a processor's last cache, and fills a GPU.
_PIECE_FLOATS, _PIECE_FLOATS_OF_THREAD, _PIECE_FLOATS_OF_GPU = 1 << 21, 1 << 18, 1 << 24


def has_kernels(module: Module) -> bool:
    return bool(module._manifest.get("job", {}).get("version") == _VERSION)


def executable_of(module: Module) -> LibraryExecutable:
    """The module is one fold."""
    executable = module._native or module._load()
    assert isinstance(executable, LibraryExecutable)
    return executable


@contextlib.contextmanager
def working(module: Module, threads: int) -> Iterator["Worker"]:
    executable = executable_of(module)
    with unpinned(), executable.device.stream(threads) as stream:
        yield Worker(executable, stream)


class Worker:
    """A processor works on the host's arrays where they lie. A GPU has copies, and only queues its work."""

    def __init__(self, executable: LibraryExecutable, stream: Stream) -> None:
        self.device, self.stream = executable.device, stream
        self.is_host = executable._manifest["device"] == "cpu"
        facts = executable._manifest["job"]
        self.lanes: int = facts["lanes"]
        self.row_floats: int = facts["row_floats"]
        on_host = max(_PIECE_FLOATS, _PIECE_FLOATS_OF_THREAD * stream.threads)
        self.piece_floats = on_host if self.is_host else _PIECE_FLOATS_OF_GPU
        self._scratch = self.empty([stream.threads * facts["scratch_bytes"]], 1)
        self._context = context = executable._context()
        context.threads, context.stream = stream.threads, stream.handle
        context.scratch, context.scratch_bytes = self._scratch.address, facts["scratch_bytes"]
        self._take_kernels(executable)

    def with_kernels_of(self, executable: LibraryExecutable) -> "Worker":
        worker = copy.copy(self)
        worker._take_kernels(executable)
        return worker

    def launch(self, kernel: str, *arguments: float) -> None:
        """The arguments are those of its definition in the compiler's `job/voxels.py`."""
        words = [
            struct.unpack("I", struct.pack("f", each))[0] if isinstance(each, float) else each for each in arguments
        ]
        self._executable._check(
            self._launch(self._context, self._kernels.index(kernel), (ctypes.c_int64 * len(words))(*words))
        )

    def cut(self, target: Box, source: Box, tables: Sequence[Box]) -> None:
        self.launch(
            "cut",
            *target.words(4),
            *source.words(4),
            *(word for table in tables for word in table.words(1)),
            *target.shape,
        )

    def empty(self, shape: Sequence[int], item_bytes: int = 4) -> Box:
        """A vector may be read past its end."""
        memory = self.device.allocate(math.prod(shape) * item_bytes + ALIGNMENT, _PURPOSE, _REMEDY)
        return Box.dense(memory.address, shape, item_bytes, memory)

    def zeros(self, shape: Sequence[int]) -> Box:
        box = self.empty(shape)
        if not self.is_host:  # there new pages are zeros, and each is cleared by the thread that first writes it
            self.device.clear(box.address, 4 * math.prod(shape), self.stream)
        return box

    def upload(self, array: Array) -> Box:
        if self.is_host:
            return Box.of(array)
        box = self.stand_in(array)
        self.device.upload(box.owner.address, np.ascontiguousarray(_as_it_lies(array)), self.stream)
        return box

    def stand_in(self, array: Array) -> Box:
        """What kernels write in place of an array of the host's, until `download`. Its axes lie in the same way."""
        if self.is_host:
            return Box.of(array)
        order = outermost_first(array.strides, array.shape)
        box = self.empty([array.shape[axis] for axis in order], array.itemsize).turned(np.argsort(order).tolist())
        return box.flipped([axis for axis, stride in enumerate(array.strides) if stride < 0])

    def download(self, box: Box, array: Array) -> None:
        if self.is_host:
            return
        target = _as_it_lies(array)
        dense = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        self.device.download(dense, box.owner.address, self.stream)
        if dense is not target:
            target[...] = dense

    def is_set(self, flag: Box) -> bool:
        """It waits for the work so far."""
        self.device.download(word := np.zeros(1, np.int32), flag.address, self.stream)
        return bool(word[0])

    def _take_kernels(self, executable: LibraryExecutable) -> None:
        self._executable, self._kernels = executable, executable._manifest["job"]["kernels"]
        self._launch: Any = executable._library.symbols["voxc_job"]
        self._launch.argtypes = [ctypes.POINTER(Context), ctypes.c_int64, ctypes.c_void_p]


def _as_it_lies(array: Array) -> Array:
    """A view that runs forwards through memory."""
    forwards = array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)]
    return forwards.transpose(outermost_first(array.strides, array.shape))
