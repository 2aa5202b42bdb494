"""Instance and group normalisation's statistics, summed in float64: in float32 a large mean swamps the variance."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...ir.kernel import Kernel
from ..functions import arithmetic_dtype, let, storage_dtype, widen
from ..stages import Axes, Expr, Index, Stage, choose, compute, placeholder, reduce


def moment(at: Index, value: Expr) -> Expr:
    """The value on the axis "moment" 0, and its square on 1."""
    return let(value.astype("float64"), lambda wide: choose(at.moment, [wide, wide * wide]))


@dataclass(frozen=True)
class NormTerms:
    """The norm is `(x - mean) * factor + shift`. Subtracting first keeps it accurate where the mean is large."""

    parameters: list[Stage]  # scale, bias
    totals: Stage
    terms: list[Stage]  # mean, factor, shift


def norm_terms(
    kernel: Kernel, parts: Axes, partial_sum: Callable[[Index], Expr], pivot: Callable[[Index], Expr] | None = None
) -> NormTerms:
    """`partial_sum` gives one part of a "moment" of a "channel" of a "sample", less any `pivot`."""
    view = kernel.result or kernel.source
    assert view and kernel.norm
    dtype, epsilon = arithmetic_dtype(view.dtype), tirx.const(kernel.norm.epsilon, "float64")
    axes, zero = {"sample": view.shape[0], "channel": view.shape[1]}, tirx.const(0, "float64")
    members = view.shape[1] // (kernel.norm.groups or view.shape[1])
    voxels = tirx.const(members * math.prod(view.shape[2:]), "float64")
    stored = storage_dtype(view.dtype)
    scale, bias = (placeholder(name, {"channel": view.shape[1]}, stored) for name in ("scale", "bias"))

    def of_member(at: Index) -> Expr:
        return partial_sum(at.but(channel=at.channel * members + at.member) if members > 1 else at)

    # The axis "channel" of the totals runs over the groups.
    groups, over = view.shape[1] // members, {**parts, "member": members} if members > 1 else parts
    totals = reduce("totals", {**axes, "channel": groups, "moment": 2}, over, of_member)

    def average(at: Index, moment: int) -> Expr:
        return totals(at, channel=at.channel // members, moment=moment) / voxels

    def mean(at: Index) -> Expr:
        return average(at, 0) + pivot(at) if pivot else average(at, 0)

    def factor(at: Index) -> Expr:
        variance = average(at, 1) - average(at, 0) * average(at, 0)
        return widen(scale(at), view.dtype).astype("float64") / tirx.sqrt(
            tirx.Select(variance < zero, zero, variance) + epsilon
        )

    means = compute("mean", axes, lambda at: mean(at).astype(dtype))

    def shift(at: Index) -> Expr:
        rounding = means(at).astype("float64") - mean(at)
        return (rounding * factor(at) + widen(bias(at), view.dtype).astype("float64")).astype(dtype)

    terms = [means, compute("factor", axes, lambda at: factor(at).astype(dtype)), compute("shift", axes, shift)]
    return NormTerms([scale, bias], totals, terms)


def part_moment(at: Index, value: Expr, pivot: Expr) -> Expr:
    """For a part with a pivot of its own: the distance from it, that squared, 1, and the pivot."""
    distance = (value - pivot).astype("float64")
    return choose(at.moment, [distance, distance * distance, tirx.const(1, "float64"), pivot.astype("float64")])


def merged_terms(kernel: Kernel, parts: Axes, part_sum: Callable[[Index], Expr]) -> NormTerms:
    """From the sums of `part_moment`, each moved to the pivot of the group's first part."""
    assert kernel.result and kernel.norm
    members = kernel.result.shape[1] // (kernel.norm.groups or kernel.result.shape[1])

    def own_pivot(at: Index) -> Expr:
        return part_sum(at.but(moment=3)) / tirx.max(part_sum(at.but(moment=2)), tirx.const(1, "float64"))

    def first_pivot(at: Index) -> Expr:
        return own_pivot(at.but(**dict.fromkeys(parts, 0)))

    # Stored for groups: TVM divides by zero where it proves that a group's first channel is always in lane 0.
    firsts = compute("pivots", dict(zip(("sample", "channel"), kernel.result.shape)), first_pivot)

    def pivot(at: Index) -> Expr:
        return firsts(at, channel=at.channel // members * members) if members > 1 else first_pivot(at)

    def moved(at: Index) -> Expr:
        first, second, count = (part_sum(at.but(moment=number)) for number in range(3))
        step = own_pivot(at) - pivot(at)
        return choose(at.moment, [first + count * step, second + (first + first + count * step) * step])

    return norm_terms(kernel, parts, moved, pivot)
