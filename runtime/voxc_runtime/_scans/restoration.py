"""Brings blended scores back to the scan's grid and takes the label there, in tiles that stay in the cache.

A mean with positive weights keeps an order. So a class that is below another throughout a tile wins nowhere between its
voxels, and is not resampled. Inside an organ, one class is left and nothing is.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from .._arrays import Array
from .blend import Bar, Region, Share
from .grids import Taps
from .labels import Argmax, Regions, Scores

_TILE = 1 << 15  # voxels of the scan
_DEPTH, _WIDTH = 8, 256


class Restorer:
    """Takes bars with margins. A voxel of the scan belongs to the bar that holds its later neighbours."""

    def __init__(self, back: Sequence[Taps], activation: str | None, collector: Argmax | Regions | Scores) -> None:
        self._activation, self._collector = activation, collector
        self._back = [Taps(taps.indices, taps.weights.astype(np.float32)) for taps in back]
        self._is_kept = [taps.weights.any(axis=0) for taps in self._back]

    def put(self, bars: Sequence[Bar], share: Share) -> None:
        tiles = [(bar, tile) for bar in bars for tile in self._tiles(bar.region)]
        share(lambda index: self._put_tile(*tiles[index]), len(tiles))

    def _tiles(self, region: Region) -> Iterator[Region]:
        spans = [
            np.flatnonzero(is_kept & (side.start <= taps.indices[1]) & (taps.indices[1] < side.stop))
            for side, taps, is_kept in zip(region, self._back, self._is_kept)
        ]
        if not all(map(len, spans)):
            return iter(())
        depths, widths = _cut(spans[0], _DEPTH), _cut(spans[2], _WIDTH)
        rows = _TILE * len(depths) * len(widths) // (len(spans[0]) * len(spans[2]))
        return itertools.product(depths, _cut(spans[1], rows), widths)

    def _put_tile(self, bar: Bar, tile: Region) -> None:
        sides, taps = [], []
        for (indices, weights), side, within, size in zip(self._back, tile, bar.region, bar.scores.shape[1:]):
            first, last, origin = indices[0, side.start], indices[1, side.stop - 1], within.stop - size
            sides.append(slice(first - origin, last + 1 - origin))
            taps.append(Taps(indices[:, side] - first, weights[:, side]))
        scores = np.ascontiguousarray(bar.scores[(slice(None), *sides)])
        if self._activation:
            scores = special.softmax(scores, axis=0) if self._activation == "softmax" else special.expit(scores)
        if not isinstance(self._collector, Argmax):
            self._collector.put(0, tile, _interpolated(scores, taps))
            return
        classes, scores = _contenders(scores)
        if len(classes) == 1:
            self._collector.fill(0, tile, classes[0])
        else:
            self._collector.put(0, tile, _interpolated(scores, taps), classes)


def _cut(span: Array, most: int) -> list[slice]:
    count = -(-len(span) // most)
    edges = [int(span[0]) + len(span) * part // count for part in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def _contenders(scores: Array) -> tuple[Array, Array]:
    """The classes that may win in a tile, and their scores. One with a NaN is below no other, so it stays."""
    classes = np.arange(len(scores))
    samples = scores.reshape(len(scores), -1)[:, :: scores[0].size // 7 + 1]
    for rival in np.unique(samples.argmax(axis=0)):
        if rival in classes:
            is_below = (scores < scores[np.searchsorted(classes, rival)]).reshape(len(scores), -1).all(axis=1)
            if not is_below.any():
                break
            classes, scores = classes[~is_below], scores[~is_below]
    return classes, scores


def _interpolated(scores: Array, taps: Sequence[Taps]) -> Array:
    """Axes that shrink go first. Of the rest the last goes first, since it is gathered value by value."""
    for axis in sorted(range(3), key=lambda axis: (taps[axis].indices.shape[1] >= scores.shape[axis + 1], -axis)):
        (low, high), weights = taps[axis]
        low_weight, high_weight = weights.reshape(2, -1, *[1] * (2 - axis))
        if high_weight.any() or (low_weight != 1).any():
            earlier, later = (scores.take(indices, axis + 1, mode="clip") for indices in (low, high))
            earlier *= low_weight
            later *= high_weight
            earlier += later
            scores = earlier
        elif not np.array_equal(low, np.arange(scores.shape[axis + 1])):
            scores = scores.take(low, axis + 1, mode="clip")
    return scores
