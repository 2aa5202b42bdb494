"""NIfTI files. Their arrays are (channels, X, Y, Z) here."""

import gzip
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxc_runtime import VoxcError

from .accuracy import Array
from .shapes import format_shape

_GRID_TOLERANCE = 1e-3  # mm; headers hold float32, and programs round them differently
_LONGEST_AXIS_OF_NIFTI_1 = 32767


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


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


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
    if not np.allclose(first.affine, second.affine, rtol=0, atol=_GRID_TOLERANCE, equal_nan=True):
        return f"their affines differ by {np.abs(first.affine - second.affine).max():.3g}"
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
    *(f"quatern_{part}" for part in "bcd"),
)


def _read(path: Path) -> tuple[Array, Grid]:
    import nibabel

    content = _content(path)
    kinds: list[Any] = [nibabel.Nifti1Image, nibabel.Nifti2Image]
    kind = next((kind for kind in kinds if kind.header_class.may_contain_header(content[:1024])), None)
    if kind is None:
        raise VoxcError(f"{path} is not a NIfTI file, or is cut short; copy it again, or convert the scan to NIfTI")
    try:
        image = kind.from_bytes(content)
        stored = image.dataobj
        if stored.offset + math.prod(stored.shape) * stored.dtype.itemsize > len(content):
            raise ValueError("it has fewer voxels than its header says")
        data = np.asarray(stored)  # with the header's slope and intercept applied
        grid = Grid(path, image.header)
        if sum(size > 1 for size in data.shape[3:]) > 1:
            raise VoxcError(f"{path} is {format_shape(data.shape)}; give a 3D file, or a 4D one with its channels last")
        return np.moveaxis(data.reshape(*grid.shape, -1, order="F"), -1, 0), grid
    except (VoxcError, MemoryError):
        raise
    except Exception as error:  # nibabel's errors have no common base
        raise VoxcError(f"{path} is damaged or incomplete ({error}); copy it again") from error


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
    try:
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (OSError, EOFError, zlib.error) as error:
        raise VoxcError(f"{path} is damaged or incomplete ({error}); copy it again") from error
