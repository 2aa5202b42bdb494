"""A scan as a stage's models see it, and the way back for their labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError, VoxcError
from .._scans.blend import Region, Share
from .._scans.components import bounding_box
from .._scans.grids import Sampling, Taps, checked_shape
from .._scans.orientation import Turn, turn_to
from .._scans.splines import resampled
from .task import Stage

WHOLE: Region = (slice(None),) * 3


class View:
    """Cropped, turned and resampled. `voxels` are (C, X, Y, Z), and an affine is None for a bare array."""

    def __init__(self, voxels: Array, affine: Array | None, stage: Stage, box: Region, share: Share) -> None:
        self._scan_shape, self._box = voxels.shape[1:], box
        self._turn = turn_to(stage.orient, placed(affine)) if stage.orient else Turn()
        self.voxels = self._turn(voxels[(slice(None), *box)])
        self._turned_shape = self.shape = self.voxels.shape[1:]
        self._zooms = np.ones(3)
        if stage.crop and stage.whole_numbers:
            self.voxels = _truncated(self.voxels)
        if stage.spacing and not np.array_equal(spacing := self.spacing(affine), stage.spacing):
            self._zooms = spacing / stage.spacing
            self.shape = checked_shape(self._zooms * self.shape, spacing, stage.spacing)
            sampling = Sampling(_places(self._turned_shape, self.shape), (1, 1, 1))
            self.voxels = np.stack([resampled(channel, sampling, share) for channel in self.voxels])
            if stage.whole_numbers:
                self.voxels = _truncated(self.voxels)

    def affine(self, of_scan: Array | None) -> Array | None:
        """It has the view's directions and spacing. No recipe looks at the origin."""
        if of_scan is None:
            return None
        affine = np.eye(4)
        affine[:3, :3] = of_scan[:3, list(self._turn.sources)] * self._turn.steps / self._zooms
        return affine

    def spacing(self, of_scan: Array | None) -> Array:
        return spacing_of(self.affine(of_scan))

    def labels_from_scan(self, labels: Array) -> Array:
        return _nearest(self._turn(labels[self._box]), self.shape)

    def labels_to_scan(self, labels: Array) -> Array:
        """In Fortran's order, as files have it. What was cropped away is 0."""
        result = np.zeros(self._scan_shape, labels.dtype, order="F")
        self._turn(result[self._box])[...] = _nearest(labels, self._turned_shape)
        return result

    def scores_to_scan(self, scores: Array) -> Array:
        """For a view that is only turned."""
        sources = [self._turn.sources.index(axis) for axis in range(3)]
        return Turn(tuple(sources), tuple(self._turn.steps[source] for source in sources))(scores)


def box_around(labels: Array, wanted: Sequence[int], margin: float, affine: Array | None) -> Region | None:
    """None where the scan has none of those labels."""
    box = bounding_box(relabelled(labels, dict.fromkeys(wanted, 1)))
    if not box or not margin:
        return box
    margins = (margin / spacing_of(affine)).astype(int).tolist()
    return tuple(slice(max(side.start - more, 0), side.stop + more) for side, more in zip(box, margins))


def relabelled(labels: Array, new: Mapping[int, int]) -> Array:
    """A label that is not in the table becomes 0. It goes by slices, since NumPy widens indices to 8 bytes."""
    table = np.zeros(np.iinfo(labels.dtype).max + 1, np.min_scalar_type(max(new.values(), default=0)))
    kept = [old for old in new if old < len(table)]
    table[kept] = [new[old] for old in kept]
    result = np.empty_like(labels, table.dtype)
    outermost = int(np.argmax(np.abs(labels.strides) * (np.array(labels.shape) > 1)))
    for source, target in zip(np.moveaxis(labels, outermost, 0), np.moveaxis(result, outermost, 0)):
        target[...] = table[source]
    return result


def spacing_of(affine: Array | None) -> Array:
    """In float32's precision, as a NIfTI file has it."""
    spacing: Array = np.linalg.norm(placed(affine)[:3, :3], axis=0).astype(np.float32).astype(np.float64)
    return spacing


def placed(affine: Array | None) -> Array:
    if affine is None:
        raise ArgumentError(
            "the task needs to know the scan's spacing and how it lies, and a bare array does not say; "
            "give the scan as NIfTI, NRRD, MHA or DICOM"
        )
    return affine


def _places(shape: Sequence[int], new_shape: Sequence[int]) -> list[Array]:
    """Of the new voxels among the old. The first and the last of each axis coincide, as in SciPy's `zoom`."""
    return [np.arange(new) * ((old - 1) / max(new - 1, 1)) for old, new in zip(shape, new_shape)]


def _nearest(labels: Array, shape: Sequence[int]) -> Array:
    """The first axis is contiguous, and is gathered value by value, so it goes first."""
    result = labels.T
    for axis, (places, length) in enumerate(zip(_places(labels.shape, shape), labels.shape)):
        if len(places) != length:
            result = result.take(Taps.at(places, 0, length).indices[0], 2 - axis)
    return result.T


def _truncated(voxels: Array) -> Array:
    if voxels.dtype.kind != "f":
        return voxels
    if 0 < max(-voxels.min(), voxels.max()) <= 1 and not (voxels == voxels.flat[0]).all():
        raise VoxcError(
            "the scan's intensities lie between -1 and 1, and the task takes whole numbers, so nothing would be left; "
            "give the scan with the scanner's own intensities"
        )
    whole: Array = np.trunc(voxels)
    return whole
