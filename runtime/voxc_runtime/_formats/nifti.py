"""NIfTI files. Their arrays are (channels, X, Y, Z) here."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._scans.orientation import turn_to
from .nifti_header import QUATERNION, BadHeader, mend_geometry, parse_header, read_voxels

_GRID_TOLERANCE = 1e-3  # mm; headers hold float32, and programs round them differently
_LONGEST_AXIS_OF_NIFTI_1 = 32767
_MILLIMETRES = {1: 1e3, 2: 1.0, 3: 1e-3}  # by the low three bits of xyzt_units
PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Grid:
    """Where a file's voxels lie."""

    path: Path
    header: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.header.get_data_shape(), 1, 1)[:3]

    @property
    def affine(self) -> Array:
        return np.asarray(self.header.get_best_affine())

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


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def is_nifti_input(path: Path) -> bool:
    """A pair of .hdr and .img is read, by either name, but never written."""
    return is_nifti(path) or bool(PAIR_SUFFIX.search(path.name))


def half_of_pair(path: Path, suffix: str) -> Path:
    """The "hdr" or the "img" that goes with a half of a pair. Either may be compressed."""
    stem = PAIR_SUFFIX.sub("", path.name)
    spellings = (str.upper, str.lower) if path.suffix.isupper() else (str.lower, str.upper)
    names = [stem + spell(f".{suffix}{packed}") for spell in spellings for packed in ("", ".gz")]
    halves = [path] if path.name.lower() in map(str.lower, names) else [path.with_name(name) for name in names]
    return next(filter(Path.exists, halves), halves[0])


def read_nifti(paths: Sequence[Path]) -> tuple[Array, Grid]:
    """The channels of all the files, in order."""
    arrays, grids = zip(*map(_read, paths))
    for grid in grids[1:]:
        if difference := grid_difference(grids[0], grid):
            raise VoxcError(
                f"the channels {grids[0].path} and {grid.path} are on different grids ({difference}); "
                "resample one onto the other"
            )
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0], grids[0]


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


def check_nifti_output(path: Path, shape: Sequence[int], grid: Grid | None) -> None:
    """`shape` ends in the three axes of a volume, after any channels, after any batch of one."""
    if len(shape) < 3 or math.prod(shape[:-4]) != 1 or 0 in shape:
        raise VoxcError(f"{path} can hold one volume, and the result is {format_shape(shape)}; write a .npy file")
    if grid and tuple(shape[-3:]) != grid.shape:
        raise VoxcError(
            f"the result for {path} has {format_shape(shape[-3:])} voxels, so the affine of {grid.path}, with "
            f"{format_shape(grid.shape)}, does not fit it; write a .npy file"
        )


def write_nifti(file: BinaryIO, path: Path, array: Array, grid: Grid | None) -> None:
    """With no grid, the file says that its orientation is unknown."""
    import nibabel

    check_nifti_output(path, array.shape, grid)
    channels = array.reshape(-1, *array.shape[-3:])
    data = channels[0] if len(channels) == 1 else np.moveaxis(channels, 0, -1)
    stored = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(data.dtype.name, data.dtype.name)
    is_long = max(data.shape) > _LONGEST_AXIS_OF_NIFTI_1 or (grid and isinstance(grid.header, nibabel.Nifti2Header))
    kind: Any = nibabel.Nifti2Image if is_long else nibabel.Nifti1Image
    image = kind(data.astype(stored, copy=False), None, dtype=stored)
    if grid:  # the geometry alone: the scan's scaling, display range, intent and notes are not the result's
        for field in ("qform_code", "sform_code", "xyzt_units", *_AFFINE_FIELDS):
            image.header[field] = grid.header[field]
        image.header["pixdim"][:4] = grid.header["pixdim"][:4]
    if path.suffix.lower() == ".gz":
        with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
            image.to_stream(packed)
    else:
        image.to_stream(file)


_AFFINE_FIELDS = (
    *(f"{name}_{axis}" for name in ("srow", "qoffset") for axis in "xyz"),
    *QUATERNION,
)


def _read(path: Path) -> tuple[Array, Grid]:
    is_pair = not is_nifti(path)
    content = _content(half_of_pair(path, "hdr") if is_pair else path)
    try:
        header = parse_header(content)
        data = read_voxels(header, _content(half_of_pair(path, "img")) if is_pair else content, is_pair)
    except BadHeader as problem:
        raise VoxcError(f"{path} {problem}") from None
    mend_geometry(header)
    return data, Grid(path, header)


def _content(path: Path) -> bytes:
    """nibabel would stop at the last voxel, before gzip has checked its checksum."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror}; check the path of the input") from error
    if not content:
        raise VoxcError(f"{path} is empty; copy it again")
    if content.startswith(b"version https://git-lfs"):
        raise VoxcError(f"{path} is a Git LFS pointer, not the scan itself; fetch that with `git lfs pull`")
    # A plain .img starts with a voxel, which may be any number.
    is_packed = content.startswith(b"\x1f\x8b") and path.suffix.lower() != ".img"
    try:
        return gzip.decompress(content) if is_packed else content
    except (OSError, EOFError, zlib.error) as error:
        raise VoxcError(f"{path} is damaged or incomplete ({error}); copy it again") from error
