"""The measure of error, and its limits."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays import Array

_CHUNK = 1 << 16  # elements; a float64 copy of a whole scan's scores would take 400 MB

OPERATOR_LIMIT = 2e-5  # for one float32 operator
_NETWORK_LIMITS = {"float64": 1e-12, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
# With a precision, every layer rounds its factors and its result. bfloat16 has three bits fewer.
_PRECISION_LIMITS = {"float16": 1e-2, "bfloat16": 8e-2}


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


def network_limit(dtype: npt.DTypeLike, precision: str | None = None) -> float:
    """For an output of that dtype, from a module that may compute in a 16-bit precision."""
    limit = _NETWORK_LIMITS.get(np.dtype(dtype).name, 0.0)
    return max(limit, _PRECISION_LIMITS[precision]) if limit and precision else limit
