"""Where nnU-Net and MONAI put the voxels of a resampled scan, on the way to the model and on the way back."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .recipe import Recipe, Resampling

_MOST_VOXELS = 1 << 32
_SAME_MM = 1e-3  # MONAI leaves an axis alone whose spacing is this near
_MOST_SHEAR = 0.1  # voxels across the whole scan; the rounding in a file's header gives less


class Taps(NamedTuple):
    """For each voxel of one axis, the two neighbours on another grid that it is a weighted sum of. Both are (2, n)."""

    indices: Array
    weights: Array

    @classmethod
    def at(cls, places: Array, order: int, length: int) -> "Taps":
        """Beyond the ends, the edge repeats."""
        places = np.clip(places if order else np.floor(places + 0.5), 0, length - 1)
        low = np.floor(places)
        return cls(np.stack([low, np.ceil(places)]).astype(np.intp), np.stack([1 - (places - low), places - low]))


class Sampling(NamedTuple):
    """For each axis, the places of the new voxels among the old, and the order of the spline."""

    places: Sequence[Array]
    orders: Sequence[int]
    coarse_axis: int | None = None  # it is resampled apart from the plane, and last


class Regridding(NamedTuple):
    image: Sampling
    scores: Sampling
    affine: Array  # of the new grid


def regridding(shape: Sequence[int], affine: Array, recipe: Recipe) -> Regridding:
    return (_as_nnunet if recipe.convention == "nnunet" else _as_monai)(shape, affine, recipe)


def _as_nnunet(shape: Sequence[int], affine: Array, recipe: Recipe) -> Regridding:
    """Both grids fill the same box."""
    is_nifti = (recipe.file_ending or ".nii").lower().startswith(".nii")
    spacing = [_stored_spacing(column, is_nifti) for column in affine[:3, :3].T]
    wanted = _three(recipe, spacing)
    new_shape = _checked_shape([old / new * size for old, new, size in zip(spacing, wanted, shape)], spacing, wanted)
    image = _box_to_box(shape, new_shape, recipe.image_resampling, (spacing, wanted))
    scores = _box_to_box(new_shape, shape, recipe.score_resampling, (wanted, spacing))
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
    return Sampling(places, [how.order_z if axis == coarse else how.order for axis in range(3)], coarse)


def _as_monai(shape: Sequence[int], affine: Array, recipe: Recipe) -> Regridding:
    """Both grids start at the same voxel. Halves are common among the sizes, so this rounds where MONAI rounds."""
    axes = affine[:3, :3]
    spacing = np.linalg.norm(axes, axis=0)
    wanted = np.array(
        [old if abs(old - new) <= _SAME_MM else new for old, new in zip(spacing, _three(recipe, spacing))]
    )
    new_affine = np.eye(4)
    new_affine[:3, :3] = axes @ np.linalg.inv(np.linalg.cholesky(axes.T @ axes).T) @ np.diag(wanted)
    to_new = np.linalg.solve(new_affine, affine)
    corners = (to_new @ np.transpose(list(itertools.product(*((0, size - 1) for size in shape), [1.0]))))[:3]
    new_shape = _checked_shape(np.ptp(corners, axis=1) + 1, spacing, wanted)
    if (np.abs(np.triu(to_new[:3, :3], 1)) @ np.subtract(shape, 1)).max() > _MOST_SHEAR:
        raise ArgumentError(
            "the scan's axes are not at right angles, as from a tilted gantry, and a recipe resamples only along them; "
            "resample the scan to a straight grid first"
        )
    steps, first = wanted / spacing, np.zeros(3)
    if (corners[:, :1] - corners).max() > 1e-8:  # no corner is first on every axis, so the middles are aligned
        first = (shape - steps * new_shape) / 2
    if tuple(shape) == new_shape and max(*np.abs(steps - 1), *np.abs(first)) <= _SAME_MM:
        steps, first = np.ones(3), np.zeros(3)
    new_affine[:, 3] = affine @ [*first, 1]
    there = [start + step * np.arange(size) for start, step, size in zip(first, steps, new_shape)]
    back = [(np.arange(size) - start) / step for start, step, size in zip(first, steps, shape)]
    image, scores = (
        # A weight that is only rounding would carry a label, or the foreground, one voxel further.
        Sampling([np.round(each, 9 if how.order else 0) for each in places], [how.order] * 3)
        for places, how in ((there, recipe.image_resampling), (back, recipe.score_resampling))
    )
    return Regridding(image, scores, new_affine)


def _three(recipe: Recipe, spacing: Sequence[float] | Array) -> list[float]:
    return [*spacing[: 3 - len(recipe.spacing or ())], *(recipe.spacing or ())]


def _checked_shape(
    sizes: Sequence[float] | Array, spacing: Sequence[float] | Array, wanted: Sequence[float] | Array
) -> tuple[int, ...]:
    shape = np.round(sizes)
    if not (shape.min() >= 1 and shape.max() <= 1 << 16 and shape.prod() <= _MOST_VOXELS):
        old, new, voxels = (" x ".join(f"{value:g}" for value in values) for values in (spacing, wanted, shape))
        raise ArgumentError(
            f"resampled from {old} mm to the model's {new} mm, the scan would have {voxels} voxels; "
            "check that the spacing in its header is right, and in millimetres"
        )
    return tuple(map(int, shape))
