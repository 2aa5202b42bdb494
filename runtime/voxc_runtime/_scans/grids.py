"""Where the voxels of a resampled scan lie, on the way to the model and on the way back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .recipe import Recipe

_MOST_VOXELS = 1 << 32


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


def wanted_spacing(recipe: Recipe, spacing: Sequence[float] | Array) -> list[float]:
    return [*spacing[: 3 - len(recipe.spacing or ())], *(recipe.spacing or ())]


def checked_shape(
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
