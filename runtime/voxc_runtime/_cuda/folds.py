"""Several trainings of one network, whose results are averaged on their GPU."""

import ctypes
import math
import struct
from collections.abc import Sequence

from .._arrays import Array
from .._device import Stream
from .._executable import aligned
from .._folds import MeanOfFolds
from .._interface import Context
from .._manifest import FlatManifest
from .code import CudaExecutable

_KERNEL = "add_fold"  # among the job's


def can_add_folds(manifest: FlatManifest) -> bool:
    has_kernel = _KERNEL in manifest.get("job", {}).get("kernels", ())
    return has_kernel and all(port["dtype"] == "float32" for port in manifest["outputs"])


class MeanOnGpu(MeanOfFolds):
    """Its arena has one fold's results, and then the arena that the folds share.

    Folds that check indices each have their own instead, since that is where a check leaves its answer.
    """

    _folds: Sequence[CudaExecutable]

    def arena_bytes(self, stream: Stream) -> int:
        arenas = len(self._folds) if self._manifest.get("index_checks") else 1
        return sum(self._result_bytes()) + arenas * super().arena_bytes(stream)

    def enqueue(self, addresses: Sequence[int], arena: int, stream: Stream) -> None:
        """A profile is of the first fold."""
        count, sizes = len(self._manifest["inputs"]), self._result_bytes()
        results = [arena + sum(sizes[:number]) for number in range(len(sizes))]
        for number, (fold, its_arena) in enumerate(zip(self._folds, self._arenas(arena, stream))):
            if not number:
                fold.enqueue(addresses, its_arena, stream)
                continue
            fold.enqueue([*addresses[:count], *results], its_arena, Stream(stream.handle))
            divisor = len(self._folds) if number == len(self._folds) - 1 else 1
            for total, result, port in zip(addresses[count:], results, self._manifest["outputs"]):
                self._add(total, result, divisor, math.prod(port["shape"]), stream)

    def check_indices(self, arena: int, stream: Stream) -> None:
        for fold, its_arena in zip(self._folds, self._arenas(arena, stream)):
            fold.check_indices(its_arena, stream)

    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        self._folds[0].calls.run(self, arrays, stamps)

    def _result_bytes(self) -> list[int]:
        return [aligned(4 * math.prod(port["shape"])) for port in self._manifest["outputs"]]

    def _arenas(self, arena: int, stream: Stream) -> list[int]:
        step = super().arena_bytes(stream) if self._manifest.get("index_checks") else 0
        return [arena + sum(self._result_bytes()) + number * step for number in range(len(self._folds))]

    def _add(self, total: int, result: int, divisor: int, count: int, stream: Stream) -> None:
        first, context = self._folds[0], Context(ctypes.sizeof(Context), stream=stream.handle)
        (bits,) = struct.unpack("I", struct.pack("f", divisor))
        kernel = ctypes.c_int64(self._manifest["job"]["kernels"].index(_KERNEL))
        words = (ctypes.c_int64 * 4)(total, result, bits, count)
        first._check(first._library.symbols["voxc_job"](ctypes.byref(context), kernel, words))
