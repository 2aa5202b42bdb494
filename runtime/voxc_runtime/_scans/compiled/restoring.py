"""Turns finished bars into labels or scores on the scan's grid, a piece at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._arrays import Array
from ..blend import Region
from ..grids import Taps
from ..labels import Collector, Regions, Scores
from .boxes import Box, outermost_first
from .workers import Worker


class _Stretch(NamedTuple):
    """A piece, along one axis."""

    blended: slice  # of the prepared scan
    restored: slice  # of the scan


def owned(taps: Taps, side: slice) -> slice:
    """The voxels of the scan whose later neighbours are on this side, less any that were cropped away."""
    found = np.flatnonzero(taps.weights.any(axis=0) & (side.start <= taps.indices[1]) & (taps.indices[1] < side.stop))
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else slice(0, 0)


class Restorer:
    """Fills the part of a collector that belongs to a region of the prepared scan."""

    def __init__(
        self, worker: Worker, back: Sequence[Taps], region: Region, activation: str | None, collector: Collector
    ) -> None:
        self._worker, self._back, self._activation, self._collector = worker, back, activation, collector
        self._spans = list(map(owned, back, region))
        whole = collector.view[0] if isinstance(collector, Scores) else collector.view[:1]
        self._wanted: Array = np.moveaxis(whole, 0, -1)[tuple(self._spans)]
        self._result = worker.stand_in(self._wanted)
        self._order = outermost_first(self._result.strides[:3], self._result.shape[:3])
        self._tables = [worker.upload(_table(taps)) for taps in back]
        self._painted = worker.upload(np.array(collector.painted if isinstance(collector, Regions) else [0], np.int32))
        self._flag = worker.zeros([1])
        self._room: Box | None = None

    def put(self, totals: Box, region: Region, classes: int, matrix: Box | None) -> None:
        """The totals end where the region does. With the head's `matrix`, they are of features."""
        worker, order = self._worker, self._order
        groups = -(-classes // worker.lanes)
        padded = groups * worker.lanes
        width = min(worker.row_floats // padded, totals.shape[order[2]])
        side = max(2, math.isqrt(worker.piece_floats // (width * padded)))
        depth = min(side, totals.shape[order[0]])
        lengths = (depth, side * side // depth, width)
        stretches = [list(self._stretches(axis, region[axis], length)) for axis, length in zip(order, lengths)]
        room = math.prod(map(min, lengths, totals.turned(order).shape)) * padded
        if self._room is None or self._room.shape[0] < room:
            self._room = None  # before its successor is allocated
            self._room = worker.empty([room])
        origins = [region[axis].stop - totals.shape[axis] for axis in order]
        for piece in itertools.product(*stretches):
            source = totals.turned(order)[list(map(shifted, (each.blended for each in piece), origins))]
            *shape, channels = source.shape
            scores = Box.dense(self._room.address, [*shape, padded])
            kernel, head = ("finish_features", matrix.words(1)) if matrix else ("finish", ())
            worker.launch(
                kernel, *scores.words(3), *source.words(3), *head, self._flag.address, channels - 1, groups, *shape
            )
            if self._activation:
                worker.launch("activate", *scores.words(3), self._activation == "softmax", classes, padded, *shape)
            self._restore(scores, piece, classes)

    def is_finite(self) -> bool:
        """Whether all scores have been, so far."""
        return not self._worker.is_set(self._flag)

    def deliver(self) -> None:
        self._worker.download(self._result, self._wanted)

    def _stretches(self, axis: int, side: slice, length: int) -> Iterator[_Stretch]:
        """A stretch has the voxel before those that it owns."""
        taps, step = self._back[axis], max(length - 1, 1)
        for start in range(side.start, side.stop, step):
            span = owned(taps, slice(start, min(start + step, side.stop)))
            span = slice(max(span.start, self._spans[axis].start), span.stop)
            if span.start < span.stop:
                yield _Stretch(slice(int(taps.indices[0, span.start]), int(taps.indices[1, span.stop - 1]) + 1), span)

    def _restore(self, scores: Box, piece: Sequence[_Stretch], classes: int) -> None:
        collector, order = self._collector, self._order
        sides = [shifted(each.restored, self._spans[axis].start) for each, axis in zip(piece, order)]
        result = self._result.turned(order)[sides]
        kernel, further = "sample", list[float]()
        if not isinstance(collector, Scores):
            size = result.item_bytes  # labels are written byte by byte
            result = replace(result, strides=(*(stride * size for stride in result.strides[:3]), size - 1))
            kernel = "label"
        if isinstance(collector, Regions):
            kernel, further = "paint", [self._painted.address, float(collector.threshold)]
        tables = [self._tables[axis][each.restored].address for each, axis in zip(piece, order)]
        origins = [each.blended.start for each in piece]
        sizes = classes, scores.shape[3], scores.shape[2], *result.shape[:3]
        self._worker.launch(kernel, *result.words(4), *scores.words(3), *tables, *origins, *sizes, *further)


def shifted(side: slice, origin: int) -> slice:
    return slice(side.start - origin, side.stop - origin)


def _table(taps: Taps) -> Array:
    """For each voxel, its two neighbours and the bits of their weights."""
    rows = [taps.indices.astype(np.int32), taps.weights.astype(np.float32).view(np.int32)]
    return np.ascontiguousarray(np.concatenate(rows).T)
