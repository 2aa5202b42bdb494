"""Where MONAI's `Spacing` puts the voxels.

Its rounding is part of its result. Where a new voxel falls on an old one, a weight of 1e-15 on the neighbour makes a
zero nonzero, and so changes a mask or a crop. Halfway between two, it picks the nearest. So this file keeps MONAI's
order of operations, and none of its expressions may be simplified.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .grids import Regridding, Sampling, checked_shape, wanted_spacing
from .recipe import Recipe

_SAME_MM = 1e-3  # MONAI leaves an axis alone whose spacing is this near
_MOST_SHEAR = 0.1  # voxels across the whole scan; the rounding in a file's header gives less
_HEADER_ROUNDING = 1e-5  # of an oblique spacing, which a file has as a vector of rounded numbers


def as_monai(shape: Sequence[int], affine: Array, recipe: Recipe) -> Regridding:
    """Both grids start at the same voxel."""
    spacing, origin = _spacing_and_origin(affine)
    asked = wanted_spacing(recipe, spacing)
    wanted = np.where(np.abs(spacing - asked) <= _SAME_MM, spacing, asked)
    new_spacing = spacing * (1 / spacing) * wanted
    first = origin * (1 / new_spacing)
    last = spacing * (1 / new_spacing) * np.subtract(shape, 1) + first
    new_shape = checked_shape(last - first + 1, spacing, wanted)
    _check_right_angles(shape, affine, wanted)
    steps = new_spacing * (1 / spacing)
    if tuple(shape) == new_shape and np.abs(steps - 1).max() <= _SAME_MM:
        unmoved = Sampling([np.arange(size, dtype=np.float64) for size in shape], [1] * 3)
        return Regridding(unmoved, unmoved, affine)
    there = list(map(_places, shape, new_shape, steps))
    back = list(map(_places, new_shape, shape, spacing * (1 / (spacing * steps))))
    if not recipe.score_resampling.order:
        back = list(map(np.round, back))
    elif not recipe.crop or recipe.steps.index("crop") < recipe.steps.index("spacing"):
        # A weight that is only rounding costs a pass over the scores, and counts only beside the zeros around a crop.
        back = [np.round(places, 9) for places in back]
    if not recipe.image_resampling.order:
        there = list(map(np.round, there))
    image = Sampling(there, [recipe.image_resampling.order] * 3)
    return Regridding(image, Sampling(back, [recipe.score_resampling.order] * 3), affine @ np.diag([*steps, 1]))


def _spacing_and_origin(affine: Array) -> tuple[Array, Array]:
    """Both are along the scan's axes.

    For an oblique scan MONAI's choices hang on the last bits of the affine, which each format rounds in its own way.
    Such a scan is taken for a straight one at the origin, with the spacing that its scanner meant.
    """
    axes = affine[:3, :3]
    spacing = np.linalg.norm(axes, axis=0)
    if np.count_nonzero(axes) == 3:
        return spacing, affine[:3, 3] @ np.sign(axes)
    return np.array(list(map(_as_meant, spacing)), np.float32).astype(np.float64), np.zeros(3)


def _as_meant(spacing: float) -> float:
    """A scanner's spacing is a short decimal, or a field of view divided by a power of two."""
    near = (round(spacing * parts) / parts for parts in (1000, 1024))
    return next((each for each in near if math.isclose(each, spacing, rel_tol=_HEADER_ROUNDING)), spacing)


def _check_right_angles(shape: Sequence[int], affine: Array, wanted: Array) -> None:
    upright = np.linalg.qr(affine[:3, :3], mode="r")
    if (np.abs(np.triu(upright, 1)) @ np.subtract(shape, 1) / wanted).max() > _MOST_SHEAR:
        raise ArgumentError(
            "the scan's axes are not at right angles, as from a tilted gantry, and a recipe resamples only along them; "
            "resample the scan to a straight grid first"
        )


def _places(old: int, new: int, step: float) -> Array:
    """`step * arange(new)`, by way of the coordinates from -1 to 1 that PyTorch's `grid_sample` takes."""
    scale, inverse = 2 / old * step, 1 / (2 / new)
    shift = scale * ((1 - 1 / new) * inverse) + (1 / old - 1)
    places: Array = ((_linspace(new) * (new - 1) / new * (scale * inverse) + shift + 1) * old - 1) / 2
    return places


def _linspace(count: int) -> Array:
    """From -1 to 1. PyTorch counts from the nearer end, and rounds each product and its sum only once."""
    step = Fraction(2 / max(count - 1, 1))
    return np.array([float(step * i - 1 if i < count // 2 else 1 - step * (count - 1 - i)) for i in range(count)])
