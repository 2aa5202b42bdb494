"""Several trainings of one network, called as one."""

from collections.abc import Sequence

import numpy as np

from ._arrays import Array
from ._native import Native
from ._sizes import Probe, Shapes


class MeanOfFolds(Native):
    def __init__(self, folds: Sequence[Native], inputs: int) -> None:
        self._folds, self._inputs, self._manifest = folds, inputs, folds[0]._manifest

    def probe(self) -> Probe:
        return self._folds[0].probe()

    def takes(self, shapes: Shapes) -> bool:
        return self._folds[0].takes(shapes)

    def at(self, shapes: Shapes) -> Native:
        return MeanOfFolds([fold.at(shapes) for fold in self._folds], self._inputs)

    def run(self, arrays: Sequence[Array], threads: int, stamps: Array | None = None) -> None:
        """`stamps` times the first fold."""
        (first, *others), totals = self._folds, arrays[self._inputs :]
        first.run(arrays, threads, stamps)
        results = [np.empty_like(total) for total in totals]  # in the same layout
        with np.errstate(all="ignore"):  # kernels pass a NaN or an infinity on in silence
            for fold in others:
                fold.run([*arrays[: self._inputs], *results], threads)
                for total, result in zip(totals, results):
                    total += result
            for total in totals:
                total /= len(self._folds)
