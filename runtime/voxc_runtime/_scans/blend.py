"""Averages overlapping windows, and holds only the voxels that still wait for one."""

import bisect
import collections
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
_MOST_THREADS = 8  # more would only queue for memory, and for the GIL


@contextlib.contextmanager
def sharing(threads: int) -> Iterator[Share]:
    """Gives a function that does tasks 0 to count - 1 on these threads. NumPy releases the GIL."""
    threads = min(threads, _MOST_THREADS)

    def do_all(task: Callable[[int], None], indices: Iterator[int]) -> None:
        with np.errstate(all="ignore"):  # NaNs and infinities are the model's, and are passed on
            try:
                for index in indices:
                    task(index)
            finally:
                collections.deque(indices, 0)  # after a failure, the other threads stop too

    def share(task: Callable[[int], None], count: int) -> None:
        indices = iter(range(count))  # each thread takes the next, since tasks differ in cost
        pending = [pool.submit(do_all, task, indices) for _ in range(min(threads, count) - 1)]
        do_all(task, indices)
        for each in pending:
            each.result()

    with unpinned(), ThreadPoolExecutor(threads) as pool:
        yield share


class Bar(NamedTuple):
    """Blended scores, which end where the region does. Any margin lies before it."""

    region: Region
    scores: Array


class Overlap(NamedTuple):
    """Where a window meets a bar."""

    place: Corner  # the bar's, among the bars
    region: Region  # the bar's
    margins: list[int]
    in_bar: Region  # counted from the end of its margins
    in_window: Region
    is_last: bool

    @property
    def shape(self) -> list[int]:
        """The bar's, with its margins."""
        return [side.stop - side.start + margin for side, margin in zip(self.region, self.margins)]

    @property
    def past_margins(self) -> Region:
        return tuple(slice(margin, None) for margin in self.margins)


class Bars:
    """The windows' edges cut the volume into slabs along its longest axis, and those into bars along the next.

    A bar exists from its first window to its last. Bars are not cut again, since short rows are slow.
    With `margins`, a finished bar also has the last voxels of the bars before it, so that one can interpolate between.
    """

    def __init__(
        self, shape: Sequence[int], window: Sequence[int], starts: Sequence[Sequence[int]], margins: bool
    ) -> None:
        self._window, self._margins = window, margins
        order = sorted(range(3), key=lambda axis: (window[axis] > 1, -shape[axis]))  # slices go one by one
        self.corners: list[Corner] = [
            tuple(corner[order.index(axis)] for axis in range(3))
            for corner in itertools.product(*(starts[axis] for axis in order))
        ]
        self._cuts = [[0, length] for length in shape]
        for axis in order[:2]:
            edges = (start + side for start in starts[axis] for side in (0, window[axis]))
            self._cuts[axis] = sorted({min(max(edge, 0), shape[axis]) for edge in edges})
        self._last_corner = {bar: number for number, corner in enumerate(self.corners) for bar in self._met(corner)}

    def overlaps(self, number: int) -> list[Overlap]:
        """Those of one of `corners`. No bar comes before those that lie before it."""
        return [self._overlap(place, number) for place in self._met(self.corners[number])]

    def following(self, place: Corner) -> Iterator[tuple[Corner, int]]:
        """The bars whose margins are this bar's last voxels, each with its axis."""
        for axis in range(3):
            if place[axis] + 2 < len(self._cuts[axis]):
                yield tuple(index + (each == axis) for each, index in enumerate(place)), axis

    def _overlap(self, place: Corner, number: int) -> Overlap:
        corner = self.corners[number]
        region = tuple(slice(*cuts[index : index + 2]) for cuts, index in zip(self._cuts, place))
        common = [
            (max(side.start, start), min(side.stop, start + size))
            for side, start, size in zip(region, corner, self._window)
        ]
        in_bar = tuple(slice(low - side.start, high - side.start) for (low, high), side in zip(common, region))
        in_window = tuple(slice(low - start, high - start) for (low, high), start in zip(common, corner))
        margins = [int(self._margins and index > 0) for index in place]
        return Overlap(place, region, margins, in_bar, in_window, self._last_corner[place] == number)

    def _met(self, corner: Corner) -> Iterator[Corner]:
        return itertools.product(
            *(
                range(
                    bisect.bisect_right(cuts, max(start, 0)) - 1, bisect.bisect_left(cuts, min(start + size, cuts[-1]))
                )
                for cuts, start, size in zip(self._cuts, corner, self._window)
            )
        )


class Blender:
    """Sums windows into `Bars`, in NumPy."""

    def __init__(
        self,
        shape: Sequence[int],
        window: Sequence[int],
        starts: Sequence[Sequence[int]],
        weights: Array | None,
        margins: bool = False,
    ) -> None:
        self._weights, self._margins = weights, margins
        self._bars = Bars(shape, window, starts, margins)
        self.corners = self._bars.corners
        self._open: dict[Corner, tuple[Array, Array]] = {}  # each bar's scores, and its weights
        self._faces: dict[tuple[Corner, int], Array] = {}  # by the bar that waits for it, and the axis

    def add(self, number: int, scores: Array, finish: Callable[[Region, Array], None], share: Share) -> None:
        """As `finished`, for a blender without margins. `finish` gets the bars in pieces, on several threads."""

        def finish_piece(index: int) -> None:
            bar, start = pieces[index]
            (first, *others), piece = bar.region, bar.scores[:, start : start + _PLANES]
            finish((slice(first.start + start, first.start + start + piece.shape[1]), *others), piece)

        bars = self.finished(number, scores, share)
        pieces = [(bar, start) for bar in bars for start in range(0, bar.scores.shape[1], _PLANES)]
        share(finish_piece, len(pieces))

    def finished(self, number: int, scores: Array, share: Share) -> list[Bar]:
        """Takes the float32 scores of each of `corners` in turn, and spoils them. No later window touches the bars."""
        parts = self._bars.overlaps(number)
        for part in parts:
            if part.place not in self._open:
                self._open[part.place] = (
                    np.zeros([len(scores), *part.shape], np.float32),
                    np.zeros(part.shape, np.float32),
                )
            weight = self._open[part.place][1][part.past_margins]
            weight[part.in_bar] += 1 if self._weights is None else self._weights[part.in_window]

        def add_channel(channel: int) -> None:  # one at a time stays in the cache
            if self._weights is not None:
                scores[channel] *= self._weights
            for part in parts:
                totals, weight = self._open[part.place]
                total = totals[channel][part.past_margins]
                total[part.in_bar] += scores[channel][part.in_window]
                if part.is_last:
                    total /= weight[part.past_margins]

        share(add_channel, len(scores))
        done = {part.place: Bar(part.region, self._open.pop(part.place)[0]) for part in parts if part.is_last}
        for place, bar in done.items() if self._margins else ():
            self._pass_faces(place, bar.scores)
        return list(done.values())

    def _pass_faces(self, place: Corner, scores: Array) -> None:
        """No bar is finished before those that lie before it. A face has its own margin, which brings the corner."""
        for axis in range(3):
            if place[axis]:
                scores.swapaxes(0, axis + 1)[0] = self._faces.pop((place, axis))
        for after, axis in self._bars.following(place):
            self._faces[after, axis] = scores.swapaxes(0, axis + 1)[-1].copy()
