"""Resamples a volume one axis at a time: a small banded matrix for each, in place of 64 taps for each voxel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage, sparse

from .._arrays import Array
from .blend import Region, Share
from .grids import Sampling, Taps

_CHUNK = 1 << 17  # voxels, which stay in the cache as float64
_NEGLIGIBLE = 1e-9  # a spline's filter reaches every voxel, but this weight is soon passed
_APART = 96  # voxels between impulses whose responses do not meet, even in a spline of order 5


class Pass(NamedTuple):
    """One axis of a resampling."""

    axis: int
    matrix: Any  # SciPy's, in compressed rows
    bounds: tuple[Array, Array] | None  # of the result, to which they broadcast


def resampled(volume: Array, sampling: Sampling, share: Share) -> Array:
    """As a new array, unless nothing changes."""
    return applied(volume, passes_of(volume, sampling, share), share)


def resampled_labels(labels: Array, sampling: Sampling, share: Share) -> Array:
    """The label with the largest share of a new voxel wins it. Of equals it is the nearest, or else the lowest."""
    taps = [Taps.at(places, 0, length).indices[0] for places, length in zip(sampling.places, labels.shape)]
    nearest = labels[np.ix_(*taps)]
    result, best = nearest.copy(), np.zeros(nearest.shape, np.float32)
    lowest = int(labels.min())
    for label in np.flatnonzero(np.bincount(labels.ravel("K") - lowest)) + lowest:
        weight = resampled((labels == label).astype(np.float32), sampling, share)
        result[(weight > best) | ((weight == best) & (nearest == label))] = label
        np.maximum(best, weight, out=best)
    return result


def shape_after(shape: Sequence[int], passes: Sequence[Pass]) -> tuple[int, ...]:
    lengths = {each.axis: each.matrix.shape[0] for each in passes}
    return tuple(lengths.get(axis, size) for axis, size in enumerate(shape))


def applied(volume: Array, passes: Sequence[Pass], share: Share) -> Array:
    for axis, matrix, bounds in passes:
        volume = _along(volume, axis, matrix, share)
        if bounds:
            np.clip(volume, *bounds, out=volume)
    return volume


def passes_of(volume: Array, sampling: Sampling, share: Share) -> list[Pass]:
    moved = [axis for axis in range(3) if not np.array_equal(sampling.places[axis], np.arange(volume.shape[axis]))]
    coarse = sampling.coarse_axis
    # The volume shrinks early, and the contiguous axis, which is the slowest to resample, comes late.
    plane = sorted(
        (axis for axis in moved if axis != coarse),
        key=lambda axis: (len(sampling.places[axis]) > volume.shape[axis], -abs(volume.strides[axis])),
    )
    passes = [
        Pass(axis, _matrix(sampling, axis, volume.shape[axis]), None)
        for axis in plane + [coarse] * (coarse in moved)
        if axis is not None
    ]
    if plane and sampling.orders[plane[0]] > 1:  # a spline overshoots; a thick slice keeps its own range
        passes[len(plane) - 1] = passes[len(plane) - 1]._replace(bounds=_range(volume, coarse, share))
    return passes


def _range(volume: Array, apart: int | None, share: Share) -> tuple[Array, Array]:
    """The lowest and the highest value, of each slice across an axis or of all."""
    within, lows, highs = tuple(axis for axis in range(3) if axis != apart), [], []

    def measure(chunk: Region) -> None:
        lows.append(volume[chunk].min(within, keepdims=True))
        highs.append(volume[chunk].max(within, keepdims=True))

    in_chunks(volume, measure, share, apart)
    return np.min(lows, axis=0), np.max(highs, axis=0)


def in_chunks(volume: Array, task: Callable[[Region], None], share: Share, whole: int | None = None) -> None:
    """Cuts along the axis that is outermost in memory, but never along `whole`."""
    axis = max(
        (axis for axis in range(3) if axis != whole),
        key=lambda axis: (volume.shape[axis] > 1, abs(volume.strides[axis])),
    )
    step = max(1, _CHUNK * volume.shape[axis] // volume.size)
    chunks = [(*[slice(None)] * axis, slice(start, start + step)) for start in range(0, volume.shape[axis], step)]
    share(lambda index: task(chunks[index]), len(chunks))


def _along(volume: Array, axis: int, matrix: Any, share: Share) -> Array:
    """SciPy's sparse product releases the GIL, and unlike BLAS starts no threads of its own."""
    shape = [matrix.shape[0] if each == axis else size for each, size in enumerate(volume.shape)]
    result = np.empty_like(volume, np.float32, shape=shape)
    order = sorted(range(3), key=lambda each: (each != axis, -abs(volume.strides[each])))

    def multiply(chunk: Region) -> None:
        rows = np.ascontiguousarray(volume[chunk].transpose(order), np.float64)
        result[chunk].transpose(order)[...] = (matrix @ rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:])

    in_chunks(volume, multiply, share, axis)
    return result


def _matrix(sampling: Sampling, axis: int, length: int) -> Any:
    places, order = sampling.places[axis], sampling.orders[axis]
    if order <= 1:
        taps = Taps.at(places, order, length)
        rows, columns, weights = np.tile(np.arange(len(places)), 2), taps.indices.ravel(), taps.weights.ravel()
    else:
        found = []
        for first in range(min(length, _APART)):
            impulses = np.arange(length) % _APART == first
            response = ndimage.map_coordinates(impulses * 1.0, places[np.newaxis], order=order, mode="nearest")
            reached = np.flatnonzero(np.abs(response) > _NEGLIGIBLE)
            nearest = np.round((np.clip(places[reached], 0, length - 1) - first) / _APART).astype(np.intp)
            found.append((reached, first + _APART * nearest, response[reached]))
        rows, columns, weights = map(np.concatenate, zip(*found))
    matrix = sparse.csr_matrix((weights, (rows, columns)), (len(places), length))
    matrix.eliminate_zeros()
    return matrix
