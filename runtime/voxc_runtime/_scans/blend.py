"""Averages overlapping windows, and holds only the voxels that still wait for one."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._system.affinity import unpinned

Corner = tuple[int, ...]
Region = tuple[slice, ...]
Share = Callable[[Callable[[int], None], int], None]

_PLANES = 4  # finished at a time: few enough to stay in the cache, and enough to outweigh a call of NumPy


@contextlib.contextmanager
def sharing(threads: int) -> Iterator[Share]:
    """Gives a function that does tasks 0 to count - 1 on these threads. NumPy releases the GIL."""

    def do_all(task: Callable[[int], None], indices: range) -> None:
        with np.errstate(all="ignore"):  # NaNs and infinities are the model's, and are passed on
            for index in indices:
                task(index)

    def share(task: Callable[[int], None], count: int) -> None:
        first, *others = (range(count * part // threads, count * (part + 1) // threads) for part in range(threads))
        pending = [pool.submit(do_all, task, indices) for indices in others if indices]
        do_all(task, first)
        for each in pending:
            each.result()

    with unpinned(), ThreadPoolExecutor(threads) as pool:
        yield share


class _Overlap(NamedTuple):
    """Of a window and a bar."""

    region: Region  # the bar's, in the volume
    total: Array
    weight: Array
    in_bar: Region
    in_window: Region
    is_last: bool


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

    def add(self, number: int, scores: Array, finish: Callable[[Region, Array], None], share: Share) -> None:
        """Takes the float32 scores of each of `corners` in turn, and spoils them.

        `finish` gets the blended scores of each region that no later window touches, on several threads at once.
        """
        parts = [self._overlap(bar, number, len(scores)) for bar in self._bars(self.corners[number])]

        def add_channel(channel: int) -> None:  # one at a time stays in the cache
            if self._weights is not None:
                scores[channel] *= self._weights
            for part in parts:
                part.total[channel][part.in_bar] += scores[channel][part.in_window]
                if part.is_last:
                    part.total[channel] /= part.weight

        def finish_piece(index: int) -> None:
            part, start = pieces[index]
            (first, *others), piece = part.region, part.total[:, start : start + _PLANES]
            finish((slice(first.start + start, first.start + start + piece.shape[1]), *others), piece)

        share(add_channel, len(scores))
        pieces = [(part, start) for part in parts if part.is_last for start in range(0, len(part.weight), _PLANES)]
        share(finish_piece, len(pieces))

    def _overlap(self, bar: Corner, number: int, channels: int) -> _Overlap:
        """Adds the window's weights to the bar's."""
        corner = self.corners[number]
        region = tuple(slice(*cuts[index : index + 2]) for cuts, index in zip(self._cuts, bar))
        if bar not in self._open:
            shape = [side.stop - side.start for side in region]
            self._open[bar] = np.zeros([channels, *shape], np.float32), np.zeros(shape, np.float32)
        is_last = self._last_corner[bar] == number
        total, weight = self._open.pop(bar) if is_last else self._open[bar]
        common = [
            (max(side.start, start), min(side.stop, start + size))
            for side, start, size in zip(region, corner, self._window)
        ]
        in_bar = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(common, region))
        in_window = tuple(slice(low - start, high - start) for (low, high), start in zip(common, corner))
        weight[in_bar] += 1 if self._weights is None else self._weights[in_window]
        return _Overlap(region, total, weight, in_bar, in_window, is_last)

    def _bars(self, corner: Corner) -> Iterator[Corner]:
        return itertools.product(
            *(
                range(
                    bisect.bisect_right(cuts, max(start, 0)) - 1, bisect.bisect_left(cuts, min(start + size, cuts[-1]))
                )
                for cuts, start, size in zip(self._cuts, corner, self._window)
            )
        )
