"""Batch and group normalisation, as `(x - mean) * factor + shift`, with the terms worked out in float64."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from ...ir.operators import Shape
from ..formulas import Expr, Input, Result, compute, index, reduction_axes

Term = Callable[..., Expr]


def _normalised(
    result: Result,
    x: Input,
    planes: Shape,
    statistics: tuple[Term, Term, Term],
    scale: Input,
    bias: Input,
    epsilon: float,
) -> Any:
    """`statistics` is a pivot, the mean's distance from it, and the variance, over `planes`: (C,) or (N, C)."""
    pivot, distance, variance = statistics

    def deviation(*at: Expr) -> Expr:
        return tirx.sqrt(variance(*at).astype("float64") + tirx.const(epsilon, "float64"))

    def factor(*at: Expr) -> Expr:
        return scale(at[-1]).astype("float64") / deviation(*at)

    def shift(*at: Expr) -> Expr:
        """It makes up for the rounding of the mean."""
        rounding = (means(*at).astype("float64") - pivot(*at).astype("float64")) - distance(*at)
        return rounding * factor(*at) + bias(at[-1]).astype("float64")

    dtype = "float64" if result.dtype == "int32" else result.arithmetic
    means = compute("mean", planes, lambda *at: (pivot(*at).astype("float64") + distance(*at)).astype(dtype))
    factors = compute("factor", planes, lambda *at: factor(*at).astype(dtype))
    shifts = compute("shift", planes, lambda *at: shift(*at).astype(dtype))

    def element(*at: Expr) -> Expr:
        plane = at[2 - len(planes) : 2]
        centred = x(*at).astype(dtype) - means(*plane)
        if result.dtype != "int32":
            return centred * factors(*plane) + shifts(*plane)
        # With a rounded reciprocal, a whole quotient could fall just short, and be truncated to one less.
        return centred / deviation(*plane) * scale(at[1]).astype(dtype) + bias(at[1]).astype(dtype)

    return result(element)


def batch_norm(
    result: Result, x: Input, mean: Input, variance: Input, scale: Input, bias: Input, epsilon: float
) -> Any:
    return _normalised(
        result, x, x.shape[1:2], (mean, lambda channel: tirx.const(0, "float64"), variance), scale, bias, epsilon
    )


def group_norm(result: Result, x: Input, scale: Input, bias: Input, groups: int, epsilon: float) -> Any:
    """Moments are summed about a pivot, so that a large mean costs no accuracy.

    Any voxel of the group will do for a narrow type. One with no digits to spare takes the mean, from a pass before.
    """
    planes, members, zero = x.shape[:2], x.shape[1] // groups, tirx.const(0, "float64")
    count = tirx.const(members * math.prod(x.shape[2:]), "float64")
    # Summed slice by slice, a volume is still in the cache for its second moment.
    sliced = len(x.shape) > 4
    slices = x.shape[2] if sliced else 1

    def moments(name: str, pivot: Term, powers: int) -> Term:
        voxel, (part, member) = reduction_axes(x.shape[2 + sliced :]), reduction_axes([slices, members])

        def partial(sample: Expr, depth: Expr, power: Expr, channel: Expr) -> Expr:
            distance = x(sample, channel, *[depth] * sliced, *voxel).astype("float64") - pivot(sample, channel)
            term = tirx.Select(power > 0, distance * distance, distance)
            return te.sum(term, voxel) if voxel else term

        def total(sample: Expr, group: Expr, power: Expr) -> Expr:
            return te.sum(partials(sample, part, power, group * members + member), [part, member])

        partials = compute(f"{name}_partials", (planes[0], slices, powers, planes[1]), partial)
        totals = compute(f"{name}_totals", (planes[0], groups, powers), total)
        return lambda sample, channel, power: totals(sample, channel // members, index(power)) / count

    if result.dtype in ("float64", "int32"):
        rough = moments("rough", lambda sample, channel: zero, 1)
        pivot = compute("pivot", planes, lambda *at: rough(*at, 0))
    else:
        corner = [index(0)] * len(x.shape[2:])
        pivot = compute("pivot", planes, lambda n, c: x(n, c // members * members, *corner).astype("float64"))
    moment = moments("moment", pivot, 2)

    def variance(*at: Expr) -> Expr:
        value = moment(*at, 1) - moment(*at, 0) * moment(*at, 0)
        return tirx.Select(value < zero, zero, value)

    return _normalised(result, x, planes, (pivot, lambda *at: moment(*at, 0), variance), scale, bias, epsilon)
