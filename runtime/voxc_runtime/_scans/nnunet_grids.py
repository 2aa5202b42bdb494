"""Where nnU-Net's resamplers put the voxels."""

import math
from collections.abc import Sequence

import numpy as np

from .._arrays import Array
from .grids import Regridding, Sampling, checked_shape, wanted_spacing
from .recipe import Recipe
from .recipe_parts import Resampling


def as_nnunet(shape: Sequence[int], affine: Array, recipe: Recipe) -> Regridding:
    """Both grids fill the same box."""
    is_nifti = (recipe.file_ending or ".nii").lower().startswith(".nii")
    spacing = [_stored_spacing(column, is_nifti) for column in affine[:3, :3].T]
    wanted = wanted_spacing(recipe, spacing)
    new_shape = checked_shape([old / new * size for old, new, size in zip(spacing, wanted, shape)], spacing, wanted)
    image = _box_to_box(shape, new_shape, recipe.image_resampling, (spacing, wanted))
    # nnU-Net v1 asks the scan first. It then holds the model's spacing against axes that it has already turned back.
    of_v1 = spacing, [wanted[axis] for axis in recipe.transpose]
    spacings = of_v1 if recipe.score_resampling.as_v1 else (wanted, spacing)
    scores = _box_to_box(new_shape, shape, recipe.score_resampling, spacings)
    step = np.diag([*np.divide(shape, new_shape), 1])
    step[:3, 3] = [places[0] for places in image.places]
    return Regridding(image, scores, affine @ step)


def _stored_spacing(column: Array, is_nifti: bool) -> float:
    """The number that nnU-Net would read from the kind of file that it was trained on.

    Its last bit decides whether 0.8 by 2.4 mm are thick slices, and an oblique affine or another format
    may have rounded that away. The shortest decimal nearby is then the scanner's number.
    """
    spacing = float(np.linalg.norm(column))
    if not (is_nifti and math.isclose(spacing, float(np.float32(spacing)), rel_tol=1e-12)):
        shorter = (float(f"{spacing:.{digits}g}") for digits in range(1, 18))
        spacing = next(each for each in shorter if math.isclose(each, spacing, rel_tol=2e-7))
    return float(np.float32(spacing)) if is_nifti else spacing


def _box_to_box(
    shape: Sequence[int], new_shape: Sequence[int], how: Resampling, spacings: Sequence[Sequence[float]]
) -> Sampling:
    if how.separate_z is None:
        spacings = [spacing for spacing in spacings if max(spacing) / min(spacing) > how.anisotropy]
    coarse = None
    if spacings and how.separate_z is not False and spacings[0].count(max(spacings[0])) == 1:
        coarse = int(np.argmax(spacings[0]))
    places = [old / new * (np.arange(new) + 0.5) - 0.5 for old, new in zip(shape, new_shape)]
    orders = [how.order_z if axis == coarse else how.order for axis in range(3)]
    if how.torch_modes and coarse is not None:
        for axis, (old, new) in enumerate(zip(shape, new_shape)):
            if (mode := how.torch_modes[axis == coarse]) != "linear":
                places[axis] = nearest_in_torch(old, new, mode)
    return Sampling(places, orders, coarse)


def nearest_in_torch(old: int, new: int, mode: str) -> Array:
    """PyTorch's float32 decides which of two slices is taken halfway between them."""
    scale, indices = np.float32(old) / np.float32(new), np.arange(new, dtype=np.float32)
    places: Array = np.floor(scale * (indices + np.float32(0.5) if mode == "nearest-exact" else indices))
    return places.astype(np.float64)
