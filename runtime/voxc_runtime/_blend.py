"""Averages overlapping windows, and holds only the voxels that still wait for one."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ._arrays import Array

Corner = tuple[int, ...]
Region = tuple[slice, ...]


class Blender:
    """The windows' edges cut the volume into slabs along its longest axis, and those into bars along the next.

    A bar exists from its first window to its last. Bars are not cut again, since NumPy is slow on short rows.
    """

    def __init__(
        self, shape: Sequence[int], window: Sequence[int], starts: Sequence[Sequence[int]], weights: Array | None
    ) -> None:
        self._window, self._weights = window, weights
        order = sorted(range(3), key=lambda axis: -shape[axis])
        self.corners: list[Corner] = [
            tuple(corner[order.index(axis)] for axis in range(3))
            for corner in itertools.product(*(starts[axis] for axis in order))
        ]
        self._cuts = [[0, length] for length in shape]
        for axis in order[:2]:
            edges = (start + side for start in starts[axis] for side in (0, window[axis]))
            self._cuts[axis] = sorted({min(max(edge, 0), shape[axis]) for edge in edges})
        self._last_corner = {bar: number for number, corner in enumerate(self.corners) for bar in self._bars(corner)}
        self._open: dict[Corner, tuple[Array, Array]] = {}

    def add(self, number: int, scores: Array) -> Iterator[tuple[Region, Array]]:
        """Takes the float32 scores of each of `corners` in turn, and spoils them. Gives the finished regions."""
        corner = self.corners[number]
        if self._weights is not None:
            scores *= self._weights
        for bar in self._bars(corner):
            region = tuple(slice(*cuts[index : index + 2]) for cuts, index in zip(self._cuts, bar))
            if bar not in self._open:
                shape = [side.stop - side.start for side in region]
                self._open[bar] = np.zeros([len(scores), *shape], np.float32), np.zeros(shape, np.float32)
            total, weight = self._open[bar]
            common = [
                (max(side.start, start), min(side.stop, start + size))
                for side, start, size in zip(region, corner, self._window)
            ]
            in_bar = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(common, region))
            in_window = tuple(slice(low - start, high - start) for (low, high), start in zip(common, corner))
            total[(..., *in_bar)] += scores[(..., *in_window)]
            weight[in_bar] += 1 if self._weights is None else self._weights[in_window]
            if self._last_corner[bar] == number:
                del self._open[bar]
                total /= weight
                yield region, total

    def _bars(self, corner: Corner) -> Iterator[Corner]:
        return itertools.product(
            *(
                range(
                    bisect.bisect_right(cuts, max(start, 0)) - 1, bisect.bisect_left(cuts, min(start + size, cuts[-1]))
                )
                for cuts, start, size in zip(self._cuts, corner, self._window)
            )
        )
