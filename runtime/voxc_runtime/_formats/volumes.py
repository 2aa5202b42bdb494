"""Reads and writes a volume in whichever format its name has."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .dicom import read_series, series_files
from .dicom_files import is_dicom
from .grid import Grid, as_channels
from .itk import metaimage_data_files, read_itk, write_itk
from .mgh import read_mgh, write_mgh
from .nifti import PAIR_SUFFIX, check_nifti_output, half_of_pair, is_nifti, is_nifti_input, read_nifti, write_nifti
from .npy import read_arrays, write_npy
from .nrrd import nrrd_data_files, read_nrrd
from .pictures import read_picture, write_picture
from .tiff import read_tiff, spacing_file, write_tiff

# The format of each ending that is read. A pair is also read by its .img, and DICOM under any name.
_FORMATS = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr.gz", ".hdr"), "NIfTI"),
    **dict.fromkeys((".nrrd", ".nhdr"), "NRRD"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImage"),
    **dict.fromkeys((".mgz", ".mgh"), "MGH"),
    **dict.fromkeys((".tif", ".tiff"), "TIFF"),
    **dict.fromkeys((".png", ".bmp", ".jpg", ".jpeg"), "picture"),
    **dict.fromkeys((".npy", ".npz"), "array"),
    ".gipl": "GIPL",
}
# A result is one file, and loses nothing.
RESULT_ENDINGS = {ending: ending for ending in _FORMATS} | {
    **dict.fromkeys((".hdr.gz", ".hdr", ".gipl"), ".nii.gz"),
    **dict.fromkeys((".jpg", ".jpeg"), ".png"),
    **{".nhdr": ".nrrd", ".mhd": ".mha", ".npz": ".npy"},
}
OUTPUT_ENDINGS = tuple(dict.fromkeys(RESULT_ENDINGS.values()))


def ending_of(name: str) -> str:
    """The key of `RESULT_ENDINGS` that a name ends in, in any case, or ""."""
    return next((ending for ending in _FORMATS if name.lower().endswith(ending)), "")


def format_of(name: str) -> str | None:
    return _FORMATS.get(ending_of(name))


def is_picture(path: Path) -> bool:
    return format_of(path.name) in ("TIFF", "picture")


def is_output(path: Path) -> bool:
    return ending_of(path.name) in OUTPUT_ENDINGS


def files_of(path: Path) -> list[Path]:
    """Every file that reading a scan opens, as far as its header can be read."""
    try:
        if path.is_dir():
            return series_files(path)
        if PAIR_SUFFIX.search(path.name):
            return [half_of_pair(path, "hdr"), half_of_pair(path, "img")]
        match format_of(path.name):
            case "NRRD":
                return [path, *nrrd_data_files(path)]
            case "MetaImage":
                return [path, *metaimage_data_files(path)]
            case "TIFF":
                return [path, *filter(None, [spacing_file(path)])]
    except (OSError, VoxcError):
        pass
    return [path]


def read_volume(
    paths: Sequence[Path], name: str, warn: Callable[[str], None], channels: int | None = None, threads: int = 1
) -> tuple[Array, Grid | None]:
    """The channels of all the paths, in order. Arrays have no grid, and `name` chooses among those of a .npz file.

    `channels` is how many the model takes. It settles what a picture leaves open, such as whether its alpha is one.
    """
    formats = list(map(_format_to_read, paths))
    if "array" not in formats:
        in_each = channels // len(paths) if channels and channels % len(paths) == 0 else None
        return as_channels([_read_placed(path, kind, warn, in_each, threads) for path, kind in zip(paths, formats)])
    if set(formats) != {"array"}:
        raise VoxcError("an array has no grid to compare with a scan's; give all the channels in one format")
    arrays = [array for path in paths for _, array in read_arrays(path, name, [name])]
    if len(arrays) == 1:
        return arrays[0], None
    if len({array.shape[-3:] for array in arrays}) > 1 or any(not is_one_volume(array) for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise VoxcError(f"the channels have shapes {shapes}; give volumes of one size")
    return np.concatenate([array.reshape(-1, *array.shape[-3:]) for array in arrays]), None


def is_one_volume(array: Array) -> bool:
    return array.ndim in (3, 4) or (array.ndim == 5 and len(array) == 1)


def check_output(path: Path, shape: Sequence[int], grid: Grid | None) -> None:
    kind = format_of(path.name)
    if kind == "NIfTI":
        check_nifti_output(path, shape, grid)
    elif kind != "array" and not grid:
        raise VoxcError(f"{path} would say how the scan lies, and an array does not; write a .npy or NIfTI file")
    elif kind == "picture" and shape[-1] > 1:
        raise VoxcError(
            f"{path} can hold one slice, and the scan is {format_shape(shape[-3:])}; give a name that ends in "
            ".nii.gz or .tif"
        )


def write_volume(
    file: BinaryIO, path: Path, array: Array, grid: Grid | None, nrrd_fields: Mapping[str, str], threads: int = 1
) -> None:
    """Writes into an open file, in the format of the name that it will have."""
    check_output(path, array.shape, grid)
    kind, channels = format_of(path.name), array.reshape(-1, *array.shape[-3:])
    if is_nifti(path):
        write_nifti(file, path, array, grid, threads)
    elif kind == "array" or not grid:
        write_npy(file, array)
    elif kind == "MGH":
        write_mgh(file, path, channels, grid, threads)
    elif kind == "TIFF":
        write_tiff(file, channels, grid)
    elif kind == "picture":
        write_picture(file, path, channels)
    else:
        write_itk(file, path, channels, grid, nrrd_fields)


def _format_to_read(path: Path) -> str:
    if path.is_dir():
        return "DICOM"
    is_pair = is_nifti_input(path) and (half_of_pair(path, "hdr").exists() or not is_dicom(path))  # either ends in .img
    return format_of(path.name) or ("NIfTI" if is_pair else "DICOM" if is_dicom(path) else "array")


def _read_placed(
    path: Path, kind: str, warn: Callable[[str], None], channels: int | None, threads: int
) -> tuple[Array, Grid]:
    match kind:
        case "DICOM":
            return read_series(path, warn, threads)
        case "NIfTI":
            return read_nifti([path])
        case "NRRD":
            return read_nrrd(path)
        case "MGH":
            return read_mgh(path)
        case "TIFF":
            return read_tiff(path, channels)
        case "picture":
            return read_picture(path, channels)
    return read_itk(path, kind)
