"""Several trainings of one network, called as one."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from ._arrays import Array
from ._device import Stream
from ._errors import ArgumentError
from ._executable import Executable
from ._sizes import Probe, Shapes


class MeanOfFolds(Executable):
    """It adds the folds' results on the host: for a processor, and for a GPU whose module has no kernel for that."""

    def __init__(self, folds: Sequence[Executable]) -> None:
        self._folds, self.device, self._manifest = folds, folds[0].device, folds[0]._manifest

    def probe(self) -> Probe:
        return self._folds[0].probe()

    def takes(self, shapes: Shapes) -> bool:
        return self._folds[0].takes(shapes)

    def at(self, shapes: Shapes) -> Self:
        sized = copy.copy(self)
        sized._folds = [fold.at(shapes) for fold in self._folds]
        sized._manifest, sized._ports = sized._folds[0]._manifest, sized._folds[0].ports
        return sized

    def arena_bytes(self, stream: Stream) -> int:
        return max(fold.arena_bytes(stream) for fold in self._folds)

    def enqueue(self, addresses: Sequence[int], arena: int, stream: Stream) -> None:
        raise ArgumentError(
            "this module of several folds takes only NumPy arrays, and no stream; compile it again with this voxc"
        )

    def check_indices(self, arena: int, stream: Stream) -> None:
        """Each fold's `run` has checked its own."""

    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        """`stamps` times the first fold."""
        count = len(self._manifest["inputs"])
        (first, *others), totals = self._folds, arrays[count:]
        first.run(arrays, threads, stamps)
        results = [np.empty_like(total) for total in totals]  # in the same layout
        with np.errstate(all="ignore"):  # kernels pass a NaN or an infinity on in silence
            for fold in others:
                fold.run([*arrays[:count], *results], threads)
                for total, result in zip(totals, results):
                    total += result
            for total in totals:
                total /= len(self._folds)
