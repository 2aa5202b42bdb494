"""The measure of error, and its limits."""

from typing import Any

import numpy as np
import numpy.typing as npt

from voxc_runtime._measuring.accuracy import relative_error as relative_error

Array = npt.NDArray[Any]

OPERATOR_LIMIT = 2e-5  # for one float32 operator
_NETWORK_LIMITS = {"float64": 1e-12, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}


def network_limit(dtype: npt.DTypeLike) -> float:
    return _NETWORK_LIMITS.get(np.dtype(dtype).name, 0.0)
