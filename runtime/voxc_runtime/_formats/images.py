"""Scans that a program holds in memory. Their arrays are (channels, X, Y, Z) here."""

import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array, as_array, format_shape
from .._errors import ArgumentError, VoxcError
from .grid import LPS, Grid, completed
from .itk import image_contents
from .mgh import mgh_grid
from .nifti import grid_of
from .reading import damaged

_NAME = Path("the image")  # for messages


def is_pair(scan: object) -> bool:
    """Whether it is (array, affine), and not two channels."""
    if not isinstance(scan, tuple | list) or len(scan) != 2:
        return False
    return all(hasattr(each, "__array__") or isinstance(each, tuple | list) for each in scan) and not is_pair(scan[0])


def read_image(image: Any, channels: int) -> tuple[Array, Grid]:
    """As (channels, X, Y, Z). `channels` is how many the model takes, which tells where an array has them."""
    import nibabel

    if is_pair(image):
        voxels, grid = _read_pair(image[0], image[1], channels)
    elif isinstance(image, nibabel.spatialimages.SpatialImage):
        voxels, grid = _read_nibabel(image)
    elif "SimpleITK" in sys.modules and isinstance(image, sys.modules["SimpleITK"].Image):
        voxels, grid = _read_itk(image)
    else:
        raise ArgumentError(
            f"expected a path, an image of nibabel or SimpleITK, or (array, affine), not a {type(image).__name__}"
        )
    voxels = voxels.view()
    voxels.flags.writeable = False  # they are the caller's
    return voxels, grid


def _read_pair(array: object, affine: object, channels: int) -> tuple[Array, Grid]:
    voxels, matrix = as_array(array, "the image"), as_array(affine, "the affine")
    if matrix.shape != (4, 4) or not np.array_equal(matrix[3], [0, 0, 0, 1]):
        raise ArgumentError("the affine must be a 4x4 matrix whose last row is 0, 0, 0, 1, as nibabel gives it")
    if voxels.ndim not in (3, 4) or not voxels.size:
        raise ArgumentError(f"the array has shape {voxels.shape}; give (X, Y, Z), or (channels, X, Y, Z)")
    if voxels.ndim == 4 and voxels.shape[-1] == channels:
        if len(voxels) == channels:
            raise ArgumentError(
                f"the channels of an array of shape {voxels.shape} may be its first axis or its last; give a list "
                "with an (array, affine) for each"
            )
        voxels = np.moveaxis(voxels, -1, 0)
    voxels = voxels.reshape(-1, *voxels.shape[-3:])
    lps = LPS * matrix[:3]
    return voxels, Grid.from_lps(_NAME, "NIfTI", voxels.shape[1:], lps[:, :3], lps[:, 3])


def _read_nibabel(image: Any) -> tuple[Array, Grid]:
    import nibabel

    if not isinstance(image, nibabel.Nifti1Pair | nibabel.MGHImage):
        raise ArgumentError(f"a {type(image).__name__} may not say how it lies; give (array, affine), or a NIfTI image")
    try:
        voxels = np.asarray(image.dataobj)
    except (OSError, EOFError, zlib.error) as error:  # nibabel reads a file only now
        raise damaged(Path(image.get_filename() or _NAME), "NIfTI or MGH", error) from None
    if voxels.dtype.names:
        voxels = np.stack([voxels[colour] for colour in voxels.dtype.names], axis=-1)
    if sum(size > 1 for size in voxels.shape[3:]) > 1 or not voxels.size:
        raise VoxcError(f"the image is {format_shape(voxels.shape)}; give a 3D one, or a 4D one with its channels last")
    voxels = np.moveaxis(voxels.reshape(*(*image.shape, 1, 1)[:3], -1), -1, 0)
    if isinstance(image, nibabel.MGHImage):
        return voxels, mgh_grid(_NAME, image)
    # A new image has a copy of the header, with any change that was made to the affine.
    return voxels, grid_of(_NAME, type(image)(image.dataobj, image.affine, image.header).header)


def _read_itk(image: Any) -> tuple[Array, Grid]:
    voxels, steps, origin = image_contents(_NAME, image)
    # ITK notes the first of these in an image that it reads from one file, and the second in one from a DICOM file.
    is_as_stored = image.HasMetaDataKey("ITK_original_spacing") and not image.HasMetaDataKey("0028|0010")
    format, is_flat = "NIfTI" if is_as_stored else "SimpleITK", image.GetDimension() < 3
    grid = Grid.from_lps(_NAME, format, voxels.shape[1:], completed(steps), origin, has_patient=not is_flat)
    return voxels, grid.stating(image.GetSpacing()[:3])
