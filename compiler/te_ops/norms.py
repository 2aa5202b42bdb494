"""Batch and group normalisation, as `(x - mean) * factor + shift`, with the terms worked out in float64."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from .formulas import Expr, Input, Result, compute, reduction_axes
from .operators import Shape

Term = Callable[..., Expr]


def _normalised(
    result: Result, x: Input, planes: Shape, mean: Term, variance: Term, scale: Input, bias: Input, epsilon: float
) -> Any:
    """`planes` is (C,) or (N, C): what the statistics depend on. Integers are computed in float64, and truncated."""
    dtype = "float64" if result.dtype == "int32" else result.arithmetic

    def factor(*at: Expr) -> Expr:
        deviation = tirx.sqrt(variance(*at).astype("float64") + tirx.const(epsilon, "float64"))
        return scale(at[-1]).astype("float64") / deviation

    def shift(*at: Expr) -> Expr:
        """It makes up for the rounding of the mean."""
        rounding = means(*at).astype("float64") - mean(*at).astype("float64")
        return rounding * factor(*at) + bias(at[-1]).astype("float64")

    means = compute("mean", planes, lambda *at: mean(*at).astype(dtype))
    factors = compute("factor", planes, lambda *at: factor(*at).astype(dtype))
    shifts = compute("shift", planes, lambda *at: shift(*at).astype(dtype))

    def element(*at: Expr) -> Expr:
        plane = at[2 - len(planes) : 2]
        centred = x(*at).astype(dtype) - means(*plane)
        if result.dtype != "int32":
            return centred * factors(*plane) + shifts(*plane)
        # With a rounded reciprocal, a whole quotient could fall just short, and be truncated to one less.
        deviation = tirx.sqrt(variance(*plane).astype(dtype) + tirx.const(epsilon, dtype))
        return centred / deviation * scale(at[1]).astype(dtype) + bias(at[1]).astype(dtype)

    return result(element)


def batch_norm(
    result: Result, x: Input, mean: Input, variance: Input, scale: Input, bias: Input, epsilon: float
) -> Any:
    return _normalised(result, x, x.shape[1:2], mean, variance, scale, bias, epsilon)


def group_norm(result: Result, x: Input, scale: Input, bias: Input, groups: int, epsilon: float) -> Any:
    """The variance is summed about the mean, in a pass of its own, so that a large mean costs no accuracy."""
    (samples, channels), members = x.shape[:2], x.shape[1] // groups
    count = tirx.const(members * math.prod(x.shape[2:]), "float64")

    def average(name: str, value: Term) -> Any:
        """Over each channel's group. Channels are summed apart first, which suits both layouts."""
        voxel, (member,) = reduction_axes(x.shape[2:]), reduction_axes([members])
        sums = value
        if voxel:
            sums = compute(f"{name}_sums", (samples, channels), lambda n, c: te.sum(value(n, c, *voxel), voxel))
        totals = compute(
            f"{name}_totals", (samples, groups), lambda n, g: te.sum(sums(n, g * members + member), member)
        )
        return compute(name, (samples, channels), lambda n, c: totals[n, c // members] / count)

    def square(*at: Expr) -> Expr:
        distance = x(*at).astype("float64") - mean(*at[:2])
        return distance * distance

    mean = average("average", lambda *at: x(*at).astype("float64"))
    return _normalised(result, x, (samples, channels), mean, average("variance", square), scale, bias, epsilon)
