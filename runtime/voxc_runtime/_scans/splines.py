"""Resamples a volume one axis at a time: a small banded matrix for each, in place of 64 taps for each voxel."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage, sparse

from .._arrays import Array
from .blend import Region, Share
from .grids import Sampling, Taps

_CHUNK = 1 << 17  # voxels, which stay in the cache as float64
_NEGLIGIBLE = 1e-9  # a spline's filter reaches every voxel, but this weight is soon passed


def resampled(volume: Array, sampling: Sampling, share: Share) -> Array:
    """As a new array, unless nothing changes."""
    moved = [axis for axis in range(3) if not np.array_equal(sampling.places[axis], np.arange(volume.shape[axis]))]
    if not moved:
        return volume
    coarse = sampling.coarse_axis
    # The volume shrinks early, and the contiguous axis, which must be transposed, comes late.
    plane = sorted(
        (axis for axis in moved if axis != coarse),
        key=lambda axis: (len(sampling.places[axis]) > volume.shape[axis], -abs(volume.strides[axis])),
    )
    result = volume
    for axis in plane:
        result = _along(result, axis, _matrix(sampling, axis, volume.shape[axis]), share)
    if plane and sampling.orders[plane[0]] > 1:  # a spline overshoots; a thick slice keeps its own range
        within = tuple(axis for axis in range(3) if axis != coarse)
        np.clip(result, volume.min(within, keepdims=True), volume.max(within, keepdims=True), out=result)
    if coarse in moved:
        result = _along(result, coarse, _matrix(sampling, coarse, volume.shape[coarse]), share)
    return result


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
        for column in range(length):
            impulse = np.eye(1, length, column)[0]
            response = ndimage.map_coordinates(impulse, places[np.newaxis], order=order, mode="nearest")
            reached = np.flatnonzero(np.abs(response) > _NEGLIGIBLE)
            found.append((reached, np.full(len(reached), column), response[reached]))
        rows, columns, weights = map(np.concatenate, zip(*found))
    matrix = sparse.csr_matrix((weights, (rows, columns)), (len(places), length))
    matrix.eliminate_zeros()
    return matrix
