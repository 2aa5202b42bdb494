"""NIfTI files. Their arrays are (channels, X, Y, Z) here."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .grid import LONGEST_AXIS_OF_NIFTI_1, Grid, as_channels
from .nifti_header import QUATERNION, BadHeader, mend_geometry, parse_header, read_voxels
from .packing import packing
from .reading import unzipped_bytes

PAIR_SUFFIX = re.compile(r"\.(hdr|img)(\.gz)?$", re.IGNORECASE)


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
    return as_channels([_read(path) for path in paths])


def check_nifti_output(path: Path, shape: Sequence[int], grid: Grid | None) -> None:
    """`shape` ends in the three axes of a volume, after any channels, after any batch of one."""
    if len(shape) < 3 or math.prod(shape[:-4]) != 1 or 0 in shape:
        raise VoxcError(f"{path} can hold one volume, and the result is {format_shape(shape)}; write a .npy file")
    if grid and tuple(shape[-3:]) != grid.shape:
        raise VoxcError(
            f"the result for {path} has {format_shape(shape[-3:])} voxels, so the affine of {grid.path}, with "
            f"{format_shape(grid.shape)}, does not fit it; write a .npy file"
        )


def write_nifti(file: BinaryIO, path: Path, array: Array, grid: Grid | None, threads: int = 1) -> None:
    """With no grid, the file says that its orientation is unknown."""
    import nibabel

    check_nifti_output(path, array.shape, grid)
    channels = array.reshape(-1, *array.shape[-3:])
    data = channels[0] if len(channels) == 1 else np.moveaxis(channels, 0, -1)
    stored = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(data.dtype.name, data.dtype.name)
    is_long = max(data.shape) > LONGEST_AXIS_OF_NIFTI_1 or (grid and isinstance(grid.header, nibabel.Nifti2Header))
    kind: Any = nibabel.Nifti2Image if is_long else nibabel.Nifti1Image
    image = kind(data.astype(stored, copy=False), None, dtype=stored)
    if grid:  # the geometry alone: the scan's scaling, display range, intent and notes are not the result's
        for field in ("qform_code", "sform_code", "xyzt_units", *_AFFINE_FIELDS):
            image.header[field] = grid.header[field]
        image.header["pixdim"][:4] = grid.header["pixdim"][:4]
    if path.suffix.lower() == ".gz":
        with packing(file, image.dataobj.nbytes, threads) as packed:
            _write_in_order(packed, image)
    else:
        _write_in_order(file, image)


def _write_in_order(file: IO[bytes], image: Any) -> None:
    """nibabel's own writer seeks, which a stream that several threads pack cannot."""
    image.header["vox_offset"] = image.header.single_vox_offset
    image.header.set_slope_inter(1, 0)
    file.write(image.header.binaryblock + bytes(4))  # no extensions
    for plane in np.ndindex(image.shape[:1:-1]):
        file.write(image.dataobj.T[plane].tobytes())


_AFFINE_FIELDS = (
    *(f"{name}_{axis}" for name in ("srow", "qoffset") for axis in "xyz"),
    *QUATERNION,
)


def _read(path: Path) -> tuple[Array, Grid]:
    is_pair = not is_nifti(path)
    content = unzipped_bytes(half_of_pair(path, "hdr") if is_pair else path)
    try:
        header = parse_header(content)
        data = read_voxels(header, unzipped_bytes(half_of_pair(path, "img")) if is_pair else content, is_pair)
    except BadHeader as problem:
        raise VoxcError(f"{path} {problem}") from None
    return data, grid_of(path, header)


def grid_of(path: Path, header: Any) -> Grid:
    """It mends the header."""
    is_spaced = mend_geometry(header)
    numbers = np.where(is_spaced, header["pixdim"][1:4], np.nan)
    is_flat = bool(header["dim"][0] < 3)
    return Grid(path, "NIfTI", header, tuple(numbers.tolist()), tuple(is_spaced.tolist()), is_flat=is_flat)
