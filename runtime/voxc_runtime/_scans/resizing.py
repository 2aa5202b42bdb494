"""Where MONAI's `Resize` puts the voxels, on the way to the model and on the way back."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from .._errors import ArgumentError
from .grids import Taps
from .nnunet_grids import nearest_in_torch
from .recipe_parts import Resize
from .splines import Pass


def resizing(shape: Sequence[int], resize: Resize, score_order: int) -> tuple[list[Pass], list[Taps]]:
    """The passes over the scan, and each axis's taps into their result. Scores come back in the scan's own mode."""
    sizes = [(old, new if new > 0 else old) for old, new in zip(shape, resize.size)]
    passes = []
    for axis, (old, new) in enumerate(sizes):
        if old != new:
            indices, weights = _taps(old, new, resize)
            rows = np.tile(np.arange(new), len(indices))
            passes.append(Pass(axis, sparse.csr_matrix((weights.ravel(), (rows, indices.ravel())), (new, old)), None))
    back = [_taps(new, old, resize if score_order else Resize(resize.size, "nearest")) for old, new in sizes]
    if any(len(taps.indices) > 2 for taps in back):
        raise ArgumentError(
            f"the recipe enlarges this scan {resize.describe()}, and voxc does not bring scores back by areas; "
            "compile the model with a linear resize, or with nearest labels (nearest_interp, or mode under [scores])"
        )
    return passes, back


def _taps(old: int, new: int, resize: Resize) -> Taps:
    """Only the mean over an area may have more than two."""
    numbers = np.arange(new)
    if resize.mode == "area":
        starts, stops = numbers * old // new, -(-(numbers + 1) * old // new)
        indices = starts + np.arange(max((stops - starts).max(), 2))[:, np.newaxis]
        return Taps(np.minimum(indices, stops - 1), (indices < stops) / (stops - starts))
    if resize.mode != "linear":
        return Taps.at(nearest_in_torch(old, new, resize.mode), 0, old)
    places = numbers * (old - 1) / max(new - 1, 1) if resize.align_corners else old / new * (numbers + 0.5) - 0.5
    return Taps.at(places, 1, old)
