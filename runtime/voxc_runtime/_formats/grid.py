"""Where the voxels of a scan lie in the patient."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._scans.orientation import turn_to
from .dicom_series import Series

LONGEST_AXIS_OF_NIFTI_1 = 32767
LEAST_TILT = 0.05  # degrees; less is the rounding of a header
LPS = np.array([[-1], [-1], [1]])  # from RAS, and back
# How far two channels may lie apart, in their smallest voxels. A rounded spacing adds up towards the far corner.
_MOST_SHIFT, _MOST_DRIFT = 0.05, 0.25
_SCANNER, _ALIGNED = 1, 2  # NIfTI's codes for a form
_FARTHEST = 1e30  # mm, within float32
_MILLIMETRES = {1: 1e3, 2: 1.0, 3: 1e-3}  # by the low three bits of xyzt_units


@dataclass(frozen=True)
class Grid:
    """Where a file's voxels lie. Whatever its format, a NIfTI header says so.

    Attributes:
        format: The file's, as "NIfTI" or "DICOM".
        numbers: The spacing as the file writes it, in whatever unit, or NaN where it has none.
        is_spaced: Whether the length of each axis's step is known. If not, the header has a stand-in.
        doubt: Why it is not, where the file does give numbers. It completes a sentence that starts with the path.
        exact: The affine of a format that has more digits than that header.
        has_patient: False for a place in some other space than a patient's.
        is_flat: Whether the file has only two axes.
        is_respaced: Whether the spacing is the user's, and not the file's.
        modalities: What the files say that each channel is, as "CT", or "".
        series: The DICOM series that it was read from, to which a DICOM result refers.
    """

    path: Path
    format: str
    header: Any
    numbers: tuple[float, ...]
    is_spaced: tuple[bool, ...] = (True, True, True)
    doubt: str | None = None
    exact: Array | None = None
    has_patient: bool = True
    is_flat: bool = False
    is_respaced: bool = False
    modalities: tuple[str, ...] = ()
    series: Series | None = None

    @classmethod
    def from_lps(
        cls, path: Path, format: str, shape: Sequence[int], axes: Array, origin: Array, has_patient: bool = True
    ) -> "Grid":
        """The columns of `axes` are the steps between voxels, in the millimetres of DICOM and ITK."""
        import nibabel

        affine = np.eye(4)
        affine[:3] = LPS * np.column_stack([axes, origin])
        if not np.isfinite(affine).all() or np.abs(affine).max() > _FARTHEST or np.linalg.matrix_rank(axes) < 3:
            raise VoxcError(f"{path} does not give each axis a direction and a spacing; convert the scan again")
        kind: Any = nibabel.Nifti2Header if max(shape) > LONGEST_AXIS_OF_NIFTI_1 else nibabel.Nifti1Header
        header = kind()
        header.set_data_shape(shape)
        header.set_xyzt_units("mm")
        # ITK puts a file with no forms at the origin, along its axes. Any other place must be written down.
        is_elsewhere = origin.any() or not np.array_equal(np.sign(axes), np.eye(3))
        code = _SCANNER if has_patient else _ALIGNED * bool(is_elsewhere)
        header.set_sform(affine, code)
        header.set_qform(affine, code * (tilt(axes) < LEAST_TILT))  # a qform cannot hold a shear
        numbers = tuple(np.linalg.norm(axes, axis=0).tolist())
        return cls(path, format, header, numbers, exact=affine, has_patient=has_patient)

    @classmethod
    def unplaced(cls, path: Path, format: str, shape: Sequence[int], spacing: npt.ArrayLike = ()) -> "Grid":
        """The grid of a file that does not say how it lies. Its spacing may be short, or have NaN."""
        steps = np.nan_to_num(np.append(spacing, [1, 1, 1])[:3], nan=1)
        return cls.from_lps(path, format, shape, np.diag(steps), np.zeros(3), has_patient=False)

    def stating(
        self, numbers: npt.ArrayLike, is_spaced: Sequence[bool] | None = None, doubt: str | None = None
    ) -> "Grid":
        """This grid, of a file that has these numbers for the spacing of its two or three axes."""
        given = np.asarray(numbers, float)
        known = np.isfinite(given).tolist() if is_spaced is None else is_spaced
        padded, is_flat = (*given.tolist(), np.nan, np.nan)[:3], len(given) < 3
        return dataclasses.replace(
            self, numbers=padded, is_spaced=(*known, False, False)[:3], doubt=doubt, is_flat=is_flat
        )

    def respaced(self, numbers: Sequence[float], unit: float) -> "Grid":
        """This grid with other steps along its first two axes, or along all three, from the same first voxel."""
        (axes, origin), count = self.to_lps(), len(numbers)
        spacing = [*np.multiply(numbers, unit), *self.spacing[count:]]
        axes = axes / np.linalg.norm(axes, axis=0) * spacing
        return dataclasses.replace(
            Grid.from_lps(self.path, self.format, self.shape, axes, origin, self.is_oriented),
            numbers=(*numbers, np.nan)[:3],
            is_spaced=(True,) * count + self.is_spaced[count:],
            is_flat=self.is_flat,
            is_respaced=True,
            modalities=self.modalities,
            series=self.series,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.header.get_data_shape(), 1, 1)[:3]

    @property
    def affine(self) -> Array:
        return np.asarray(self.header.get_best_affine()) if self.exact is None else self.exact

    @property
    def is_oriented(self) -> bool:
        return self.has_patient and bool(self.header["sform_code"] or self.header["qform_code"])

    @property
    def is_registered(self) -> bool:
        """Whether the qform is the scanner's and the sform leads to another space, such as an atlas's."""
        return bool(self.header["qform_code"] == _SCANNER and self.header["sform_code"] > _SCANNER)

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
        pixdim = self.header["pixdim"][1:4]
        if self.unit not in (None, 1):  # by way of the decimals that were meant, since 0.0008 m is 0.79999998 mm
            pixdim = np.array([float(str(each)) * self.unit for each in pixdim], pixdim.dtype)
        return np.asarray(pixdim, np.float64)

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

    @property
    def voxel_millilitres(self) -> float:
        return abs(float(np.linalg.det(self.spaced_affine[:3, :3]))) / 1000

    def to_lps(self) -> tuple[Array, Array]:
        """The steps between voxels, and the origin."""
        if not self.is_oriented and self.exact is None:
            return np.diag(self.spacing), np.zeros(3)
        matrix = LPS * self.affine[:3] * (self.unit or 1)
        return matrix[:, :3], matrix[:, 3]


def completed(steps: Array) -> Array:
    """Three axes from the columns of a file's one, two or three. Those that it lacks are 1 long, at right angles."""
    if steps.shape[1] == 1:
        steps = np.column_stack([steps, np.eye(3)[np.abs(steps).argmin()]])
    if steps.shape[1] == 2:
        normal = np.cross(*steps.T)
        normal = normal * np.sign(normal[np.abs(normal).argmax()]) / (np.linalg.norm(normal) or 1)
        steps = np.column_stack([steps, normal])
    return steps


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
    voxels = np.concatenate([array.transpose(0, 3, 2, 1) for array in arrays]).transpose(0, 3, 2, 1)
    modalities = tuple(each for array, grid in volumes for each in grid.modalities or [""] * len(array))
    return voxels, dataclasses.replace(grids[0], modalities=modalities)


def grid_difference(first: Grid, second: Grid) -> str | None:
    if first.shape != second.shape:
        return f"{format_shape(first.shape)} and {format_shape(second.shape)} voxels"
    # Where only one file states its unit, the other's numbers are taken to be in the same.
    units = (first.unit, second.unit) if first.unit and second.unit and first.unit != second.unit else (1, 1)
    ours, theirs = first.affine[:3] * units[0], second.affine[:3] * units[1]
    apart, voxel = np.nan_to_num(ours) - np.nan_to_num(theirs), first.spacing.min() / (first.unit or 1) * units[0]
    corners = np.transpose(list(itertools.product(*((0, size - 1) for size in first.shape), [1])))
    distances = np.linalg.norm(apart @ corners, axis=0) / voxel
    if distances[0] > _MOST_SHIFT or distances.max() > _MOST_DRIFT:
        cause = " mm, and their xyzt_units differ" * (units != (1, 1))
        return f"their affines differ by {np.abs(ours - theirs).max():.3g}{cause}"
    return None
