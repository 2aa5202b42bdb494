"""Takes a prepared scan through its windows to labels, without leaving the device."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._arrays import Array
from ..._cuda.device import CardIsFull
from ..blend import Bars, Corner, Overlap, Region
from ..ensemble import Ensemble, blank_values
from ..labels import Collector
from ..preparation import Prepared
from ..sliding import Progress
from ..windows import PAD_MODES
from .boxes import Box
from .networks import Network, Sum, networks_of
from .resampling import resample
from .restoring import Restorer, shifted
from .totals import Totals
from .workers import Worker


@dataclass(frozen=True)
class Windows:
    starts: Sequence[Sequence[int]]  # along each axis
    weights: Array | None
    pad_mode: str


def run_job(
    ensemble: Ensemble,
    prepared: Prepared,
    windows: Windows,
    activation: str | None,
    collector: Collector,
    report: Progress,
) -> bool:
    """Fills the collector, or gives False at a score that is not finite: the kernels do not know what becomes of one.

    Where the device is too small for a region, each half of it is done alone, with the windows that reach it.
    """
    with networks_of(ensemble) as networks:
        worker = networks[0].worker

        def fill(region: Region, volume: Box | None = None) -> bool:
            restorer = Restorer(worker, prepared.back, region, activation, collector)
            return _Blending(ensemble, networks, prepared, volume, windows, region).run(restorer, report)

        pending = [tuple(slice(0, size) for size in prepared.grid)]
        if prepared.passes and not ensemble.certainty:  # it is the host that looks for blank windows
            with contextlib.suppress(CardIsFull):
                return fill(pending[0], _resampled(worker, prepared))
        prepared = prepared.resampled(ensemble.most_threads)
        while pending:
            try:
                if not fill(region := pending.pop()):
                    return False
            except CardIsFull:
                if not (halves := _halves(region, ensemble.window)):
                    raise
                pending += halves
    return True


def _resampled(worker: Worker, prepared: Prepared) -> Box:
    volume, source = worker.empty([len(prepared.volume), *prepared.grid]), worker.upload(prepared.volume)
    for channel, passes in enumerate(prepared.passes):
        resample(worker, source[channel], passes, volume[channel])
    return volume


def _halves(region: Region, window: Sequence[int]) -> list[Region]:
    """The later half comes first. A region within half a window is not cut, since it would only repeat windows."""
    shares = [(side.stop - side.start) / max(size // 2, 1) for side, size in zip(region, window)]
    if shares[axis := int(np.argmax(shares))] <= 1:
        return []
    start, stop = region[axis].start, region[axis].stop
    sides = slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)
    return [(*region[:axis], side, *region[axis + 1 :]) for side in sides]


class _Blending:
    """The windows of one region. Corners and bars count from the voxel before it, which its first voxels need."""

    def __init__(
        self,
        ensemble: Ensemble,
        networks: Sequence[Network],
        prepared: Prepared,
        volume: Box | None,
        windows: Windows,
        region: Region,
    ) -> None:
        self._ensemble, self._networks, self._worker = ensemble, networks, (worker := networks[0].worker)
        window, self._origin = ensemble.window, [max(side.start - 1, 0) for side in region]
        self._shape = [side.stop - origin for side, origin in zip(region, self._origin)]
        starts = [
            [start - origin for start in along if origin - size < start < side.stop]
            for along, origin, size, side in zip(windows.starts, self._origin, window, region)
        ]
        self._bars = Bars(self._shape, window, starts, margins=True)
        self._firsts = [along[0] for along in starts]
        tables = [
            _padded(length, along[0] + origin, along[-1] + origin + size, windows.pad_mode)
            for length, along, origin, size in zip(prepared.grid, starts, self._origin, window)
        ]
        read = [slice(int(table[table >= 0].min()), int(table.max()) + 1) for table in tables]
        whole = volume[:, *read] if volume else worker.upload(prepared.volume[:, *read])
        self._volume = whole.turned([1, 2, 3, 0])
        self._tables = [worker.upload(np.maximum(table - side.start, -1)) for table, side in zip(tables, read)]
        self._counting = worker.upload(np.arange(max(self._shape) + 1, dtype=np.int32))
        self._ones = replace(worker.upload(np.ones(1, np.float32)), shape=tuple(window), strides=(0, 0, 0))
        self._weights = self._ones if windows.weights is None else worker.upload(windows.weights)
        self._turns = list(itertools.product(networks, ensemble.flips))
        self._on_host = prepared.volume
        self._blank: tuple[bytes, Box] | None = None  # the values of the last blank window, and its mean totals
        # A head is linear, so one network's features can be blended in place of more numerous scores.
        self._blends_features = len(networks) == 1 and 0 < networks[0].features < ensemble.classes
        self._channels = networks[0].features if self._blends_features else ensemble.classes
        self._memory = Totals(worker)
        self._open: dict[Corner, Box] = {}
        self._faces: dict[tuple[Corner, int], Box] = {}  # by the bar that waits for it, and the axis

    def run(self, restorer: Restorer, report: Progress) -> bool:
        count, batch = len(self._bars.corners), self._ensemble.batch
        report(0, count)
        for first in range(0, count, batch):
            numbers = range(first, min(first + batch, count))
            overlaps = [self._bars.overlaps(number) for number in numbers]
            windows = [(self._bars.corners[number], self._sums(parts)) for number, parts in zip(numbers, overlaps)]
            if windows := [window for window in windows if not self._added_as_blank(*window)]:
                self._add(windows)
            del windows  # which would keep the finished bars
            for part in (part for part in itertools.chain(*overlaps) if part.is_last):
                self._finish(part, restorer)
            if not restorer.is_finite():
                return False
            report(numbers.stop, count)
        restorer.deliver()
        return True

    def _add(self, windows: Sequence[tuple[Corner, Sequence[Sum]]], share: float = 1) -> None:
        """A window that is sure after its first pass gets no other, and that one counts for all."""
        ensemble, unsure = self._ensemble, list(range(len(windows)))
        for number, (network, flip) in enumerate(self._turns):
            mirrored = [axis + 3 for axis in flip]
            for sample in range(ensemble.batch):
                self._cut(network.input[sample], windows[min(sample, len(windows) - 1)][0], mirrored)
            network.run()
            for sample in list(unsure):
                times = share
                if number == 0 and ensemble.certainty and network.is_certain(sample, ensemble.certainty):
                    unsure.remove(sample)
                    times *= len(self._turns)
                for sum_ in windows[sample][1]:
                    network.weigh(sample, mirrored, sum_, times, self._blends_features)
            if not unsure:
                break

    def _added_as_blank(self, corner: Corner, sums: Sequence[Sum]) -> bool:
        """An adaptive ensemble scores a window of one value once, and then reuses that."""
        window = self._ensemble.window
        sides = [
            slice(max(at + origin, 0), at + origin + size) for at, origin, size in zip(corner, self._origin, window)
        ]
        if not self._ensemble.certainty or (values := blank_values(self._on_host[:, *sides])) is None:
            return False
        if self._blank is None or self._blank[0] != values:
            self._blank = None  # before its successor is allocated
            self._blank = values, self._worker.zeros([*window, self._channels + 1])
            self._add([(corner, [Sum(self._blank[1], (), self._ones)])], 1 / len(self._turns))
        for sum_ in sums:
            sum_.add(self._worker, "weigh", self._blank[1][sum_.region].words(4), len(self._turns))
        return True

    def _cut(self, window: Box, corner: Corner, mirrored: Sequence[int]) -> None:
        tables = [
            table[start - first : start - first + size].flipped([0] if axis in mirrored else [])
            for axis, (table, start, first, size) in enumerate(zip(self._tables, corner, self._firsts, window.shape))
        ]
        self._worker.cut(window, self._volume, tables)

    def _sums(self, parts: Sequence[Overlap]) -> list[Sum]:
        for part in parts:
            if part.place not in self._open:
                self._open[part.place] = self._memory.zeros([*part.shape, self._channels + 1])
        return [
            Sum(self._open[part.place][part.past_margins][part.in_bar], part.in_window, self._weights) for part in parts
        ]

    def _finish(self, part: Overlap, restorer: Restorer) -> None:
        """As in NumPy's blender, a bar gets its margins from the faces of those before it."""
        totals, copied = self._open.pop(part.place), [self._counting] * 3
        for axis in range(3):
            if part.margins[axis]:
                margin = totals[[*[slice(None)] * axis, slice(1)]]
                self._worker.cut(margin, self._faces.pop((part.place, axis)), copied)
        for after, axis in self._bars.following(part.place):
            last = totals[[*[slice(None)] * axis, slice(-1, None)]]
            self._faces[after, axis] = self._worker.empty(last.shape)
            self._worker.cut(self._faces[after, axis], last, copied)
        region = tuple(shifted(side, -origin) for side, origin in zip(part.region, self._origin))
        restorer.put(
            totals, region, self._ensemble.classes, self._networks[0].matrix if self._blends_features else None
        )
        self._memory.give_back(totals)


def _padded(length: int, start: int, stop: int, pad_mode: str) -> Array:
    """For each place from `start` to `stop` along an axis, the voxel that it shows, or -1 for a zero."""
    before = max(-start, 0)
    padded = np.pad(np.arange(1, length + 1, dtype=np.int32), (before, max(stop - length, 0)), PAD_MODES[pad_mode])
    table: Array = padded[start + before : stop + before] - 1
    return table
