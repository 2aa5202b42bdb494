"""The terms of a kernel's norm, from the partial sums that its template made."""

import math

from tvm import tirx

from ...ir.sizes import typical
from ..operands import Operands
from ..stages import Axes, Element, Expr, Index, Stage, choose, reduce, unravel
from .terms import Moments, Sets, real, wide

COUNT, PIVOT = 2, 3  # the "moments" that hold a part's voxels and its pivot, after its two sums
_CHUNK = 32  # parts


def sets_of(operands: Operands) -> Sets:
    kernel = operands.kernel
    assert kernel.norm and (view := kernel.result or kernel.source)
    return Sets(kernel.norm, view.shape)


def first_value(operands: Operands) -> Element:
    """Of a channel's set, as a pivot. About it, even float64 data with a large mean keep their variance."""
    return lambda at: wide(operands.read((at.sample, sets_of(operands).of(at).channel, 0, 0, 0)))


def norm_terms(operands: Operands, parts: Axes, partial_sum: Element, pivot: Element) -> tuple[Stage, dict[str, Stage]]:
    """The totals, and the terms. `partial_sum` gives one part of a "moment" of a "channel" of a "sample"."""
    sets, scale, bias = sets_of(operands), operands.by_channel("scale"), operands.by_channel("bias")
    totals = sets.totals(parts, partial_sum)
    return totals, sets.terms(Moments.about(pivot, sets.average(totals)), scale, bias, operands.dtype)


def part_moment(at: Index, value: Expr, pivot: Expr) -> Expr:
    """For a part with a pivot of its own: the distance from it, and that squared."""
    distance = wide(value - pivot)
    return choose(at.moment, [distance, distance * distance])


def merged_terms(operands: Operands, parts: Axes, part_sum: Element) -> tuple[Stage | None, Stage, dict[str, Stage]]:
    """From the sums of `part_moment`, each moved to the pivot of the set's first part.

    Many parts are first added in chunks, which threads can share. Gives those, the totals and the terms.
    """
    sets = sets_of(operands)

    def own_pivot(at: Index) -> Expr:
        return part_sum(at.but(moment=PIVOT))

    def first_pivot(at: Index) -> Expr:
        return own_pivot(at.but(**dict.fromkeys(parts, 0)))

    # Stored for groups: TVM divides by zero where it proves that a group's first channel is always in lane 0.
    firsts = sets.stored("pivots", first_pivot)

    def pivot(at: Index) -> Expr:
        return firsts(sets.of(at)) if sets.members > 1 else first_pivot(at)

    def moved(at: Index) -> Expr:
        first, second, count = (part_sum(at.but(moment=number)) for number in range(3))
        step = own_pivot(at) - pivot(at)
        return choose(at.moment, [first + count * step, second + (first + first + count * step) * step])

    count = math.prod(parts.values())
    if typical(count) <= 2 * _CHUNK:
        return None, *norm_terms(operands, parts, moved, pivot)

    def of_chunk(at: Index) -> Expr:
        number = at.chunk * _CHUNK + at.in_chunk
        own = at.but(**dict(zip(parts, unravel(number, list(parts.values())))))
        return tirx.if_then_else(number < count, moved(own), real(0))

    chunk = {"chunk": (count + _CHUNK - 1) // _CHUNK}
    axes = {"sample": sets.by_channel["sample"], **chunk, "moment": 2, "channel": sets.by_channel["channel"]}
    chunks = reduce("chunks", axes, {"in_chunk": _CHUNK}, of_chunk)
    return chunks, *norm_terms(operands, chunk, chunks, pivot)
