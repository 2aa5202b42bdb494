"""Reads and writes a volume in whichever format its name has."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .._files import whole_file
from .dicom import is_slice, read_series
from .grid import Grid, as_channels
from .itk import is_itk, is_itk_input, read_itk, write_itk
from .nifti import check_nifti_output, is_nifti, is_nifti_input, read_nifti, write_nifti
from .npy import read_arrays, write_npy


def read_volume(paths: Sequence[Path], name: str, warn: Callable[[str], None]) -> tuple[Array, Grid | None]:
    """The channels of all the paths, in order. Arrays have no grid, and `name` chooses among those of a .npz file."""
    placed = [path.is_dir() or is_nifti_input(path) or is_itk_input(path) for path in paths]
    if all(placed):
        return as_channels([_read_placed(path, warn) for path in paths])
    for path, has_grid in zip(paths, placed):
        if not has_grid and path.suffix.lower() not in (".npy", ".npz") and is_slice(path):
            raise VoxcError(f"{path} is one DICOM file; give the folder that holds its series")
    if any(placed):
        raise VoxcError("an array has no grid to compare with a scan's; give all the channels in one format")
    arrays = [array for path in paths for _, array in read_arrays(path, name, [name])]
    if len(arrays) == 1:
        return arrays[0], None
    if len({array.shape[-3:] for array in arrays}) > 1 or any(not _is_one_volume(array) for array in arrays):
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise VoxcError(f"the channels have shapes {shapes}; give volumes of one size")
    return np.concatenate([array.reshape(-1, *array.shape[-3:]) for array in arrays]), None


def is_output(path: Path) -> bool:
    return is_nifti(path) or is_itk(path) or path.suffix.lower() == ".npy"


def check_output(path: Path, shape: Sequence[int], grid: Grid | None) -> None:
    if is_nifti(path):
        check_nifti_output(path, shape, grid)
    elif is_itk(path) and not grid:
        raise VoxcError(f"{path} would say how the scan lies, and an array does not; write a .npy or NIfTI file")


def write_volume(path: Path, array: Array, grid: Grid | None, nrrd_fields: Mapping[str, str]) -> None:
    check_output(path, array.shape, grid)
    with whole_file(path) as file:
        if is_nifti(path):
            write_nifti(file, path, array, grid)
        elif is_itk(path) and grid:
            write_itk(file, path, array, grid, nrrd_fields)
        else:
            write_npy(file, array)


def _read_placed(path: Path, warn: Callable[[str], None]) -> tuple[Array, Grid]:
    if path.is_dir():
        return read_series(path, warn)
    return read_itk(path) if is_itk_input(path) else read_nifti([path])


def _is_one_volume(array: Array) -> bool:
    return array.ndim in (3, 4) or (array.ndim == 5 and len(array) == 1)
