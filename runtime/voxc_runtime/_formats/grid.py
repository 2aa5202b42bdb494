"""Where the voxels of a scan lie in the patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._scans.orientation import turn_to

LONGEST_AXIS_OF_NIFTI_1 = 32767
LEAST_TILT = 0.05  # degrees; less is the rounding of a header
_GRID_TOLERANCE = 1e-3  # mm; headers hold float32, and programs round them differently
_FARTHEST = 1e30  # mm, within float32
_MILLIMETRES = {1: 1e3, 2: 1.0, 3: 1e-3}  # by the low three bits of xyzt_units
_LPS = np.array([[-1], [-1], [1]])  # from RAS, and back


@dataclass(frozen=True)
class Grid:
    """Where a file's voxels lie. Whatever its format, a NIfTI header says so.

    Attributes:
        exact: The affine of a format that has more digits than that header.
    """

    path: Path
    header: Any
    exact: Array | None = None

    @classmethod
    def from_lps(cls, path: Path, shape: Sequence[int], axes: Array, origin: Array, is_oriented: bool = True) -> "Grid":
        """The columns of `axes` are the steps between voxels, in the millimetres of DICOM and ITK."""
        import nibabel

        affine = np.eye(4)
        affine[:3] = _LPS * np.column_stack([axes, origin])
        if not np.isfinite(affine).all() or np.abs(affine).max() > _FARTHEST or np.linalg.matrix_rank(axes) < 3:
            raise VoxcError(f"{path} does not give each axis a direction and a spacing; convert the scan again")
        kind: Any = nibabel.Nifti2Header if max(shape) > LONGEST_AXIS_OF_NIFTI_1 else nibabel.Nifti1Header
        header = kind()
        header.set_data_shape(shape)
        header.set_xyzt_units("mm")
        header.set_sform(affine, int(is_oriented))
        header.set_qform(affine, int(is_oriented and tilt(axes) < LEAST_TILT))  # a qform cannot hold a shear
        return cls(path, header, affine)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.header.get_data_shape(), 1, 1)[:3]

    @property
    def affine(self) -> Array:
        return np.asarray(self.header.get_best_affine()) if self.exact is None else self.exact

    @property
    def is_oriented(self) -> bool:
        return bool(self.header["sform_code"] or self.header["qform_code"])

    @property
    def has_two_orientations(self) -> bool:
        """Whether the qform and the sform disagree about which way the axes point."""
        if not (self.header["sform_code"] and self.header["qform_code"]):
            return False
        return turn_to("RAS", self.header.get_sform()) != turn_to("RAS", np.nan_to_num(self.header.get_qform()))

    @property
    def unit(self) -> float | None:
        """In millimetres, if the file says."""
        return _MILLIMETRES.get(int(self.header["xyzt_units"]) & 7)

    @property
    def spacing(self) -> Array:
        """In millimetres. It is pixdim, as for nnU-Net and MONAI, so one scan has the same bits in any format."""
        return np.asarray(self.header["pixdim"][1:4], np.float64) * (self.unit or 1)

    @property
    def has_two_spacings(self) -> bool:
        lengths = np.linalg.norm(self.affine[:3, :3], axis=0)
        return not np.allclose(lengths, self.header["pixdim"][1:4], rtol=1e-3, atol=0)

    @property
    def spaced_affine(self) -> Array:
        """In millimetres, with steps as long as `spacing`."""
        affine: Array = self.affine * np.array([[self.unit or 1]] * 3 + [[1]])
        lengths = np.linalg.norm(affine[:3, :3], axis=0)
        if not np.isfinite(affine).all() or not lengths.all():
            raise VoxcError(f"the affine of {self.path} does not give each axis a direction and a place; mend it")
        affine[:3, :3] *= self.spacing / lengths
        return affine

    def to_lps(self) -> tuple[Array, Array]:
        """The steps between voxels, and the origin."""
        if not self.is_oriented and self.exact is None:
            return np.diag(self.spacing), np.zeros(3)
        matrix = _LPS * self.affine[:3] * (self.unit or 1)
        return matrix[:, :3], matrix[:, 3]


def tilt(axes: Array) -> float:
    """By how many degrees two of the axes miss a right angle, at most."""
    directions = axes / np.linalg.norm(axes, axis=0)
    return float(np.degrees(np.arcsin(min(np.abs(directions.T @ directions - np.eye(3)).max(), 1))))


def as_channels(volumes: Sequence[tuple[Array, Grid]]) -> tuple[Array, Grid]:
    """The channels of all the volumes, in order."""
    arrays, grids = zip(*volumes)
    for grid in grids[1:]:
        if difference := grid_difference(grids[0], grid):
            raise VoxcError(
                f"the channels {grids[0].path} and {grid.path} are on different grids ({difference}); "
                "resample one onto the other"
            )
    if len(arrays) == 1:
        return arrays[0], grids[0]
    # Each channel stays in one piece, in its file's order.
    return np.concatenate([array.transpose(0, 3, 2, 1) for array in arrays]).transpose(0, 3, 2, 1), grids[0]


def grid_difference(first: Grid, second: Grid) -> str | None:
    if first.shape != second.shape:
        return f"{format_shape(first.shape)} and {format_shape(second.shape)} voxels"
    # Where only one file states its unit, the other's numbers are taken to be in the same.
    units = (first.unit, second.unit) if first.unit and second.unit and first.unit != second.unit else (1, 1)
    ours, theirs = first.affine[:3] * units[0], second.affine[:3] * units[1]
    if not np.allclose(ours, theirs, rtol=0, atol=_GRID_TOLERANCE, equal_nan=True):
        cause = " mm, and their xyzt_units differ" * (units != (1, 1))
        return f"their affines differ by {np.abs(ours - theirs).max():.3g}{cause}"
    return None
