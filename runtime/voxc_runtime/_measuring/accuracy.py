"""The measure of error."""

import math
from typing import Any

import numpy as np

from .._arrays import Array

_CHUNK = 1 << 16  # elements; a float64 copy of a whole scan's scores would take 400 MB


def relative_error(result: Array, reference: Array) -> float:
    """max|result - reference| / max|reference|. It is infinite unless shapes, NaNs and infinities all match."""
    if result.shape != reference.shape:
        return math.inf
    worst = scale = 0.0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for ours, theirs in np.nditer([result, reference], flags, buffersize=_CHUNK):
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not finite.all():
            if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
                return math.inf
            ours, theirs = ours[finite], theirs[finite]
        exact = theirs.astype(np.float64)
        worst = max(worst, np.abs(ours.astype(np.float64) - exact).max(initial=0.0))
        scale = max(scale, np.abs(exact).max(initial=0.0))
        if not worst and (ours != theirs).any():
            worst = 1.0  # integers that are too large for float64 to tell apart
    if not scale:
        return math.inf if worst else 0.0
    return float(worst / scale)
