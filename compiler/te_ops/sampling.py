"""Reading a tensor at coordinates that come from the data."""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from ..ir.formulas import GridSample
from ..ir.sizes import larger, smaller
from .formulas import Input, Result, formula
from .functions import dtype_of, let, like
from .stages import Expr, Index, Stage, compute, index

_FAR = 1 << 30  # past the end of any axis, and within an int32


def position(operator: GridSample, coordinate: Expr, size: int) -> Expr:
    """In elements, from a coordinate between -1 and 1."""

    def number(whole: int) -> Expr:
        return index(whole).astype(dtype_of(coordinate))

    def clipped(x: Expr) -> Expr:
        return let(x, lambda x: tirx.Select(x < like(x, 0), like(x, 0), tirx.Select(x > last, last, x)))

    def reflected(x: Expr) -> Expr:
        margin = like(x, 0 if operator.align_corners else 0.5)
        span = number(larger(size - 1, 1) if operator.align_corners else size)
        rest = let(tirx.abs(x + margin), lambda far: far - tirx.floor(far / (span + span)) * (span + span))
        return let(rest, lambda rest: tirx.Select(rest > span, span + span - rest, rest)) - margin

    half, last = like(coordinate, 0.5), number(size - 1)
    x = let(
        coordinate + like(half, 1),
        lambda moved: moved * (half * last) if operator.align_corners else moved * (half * number(size)) - half,
    )
    if operator.padding != "zeros":
        x = clipped(let(x, reflected) if operator.padding == "reflection" else x)
    return let(x, tirx.nearbyint) if operator.is_nearest else x


def first_tap(operator: GridSample, position: Expr, size: int) -> Expr:
    """Of those along one axis, as an int32. All of them lie inside, even for a position that does not, or is NaN."""
    last = index(smaller(larger(size - operator.taps, 0), _FAR)).astype("int32")
    positive = tirx.Select(position > like(position, 0), position, like(position, 0))
    near = let(positive, lambda x: tirx.Select(x < like(x, _FAR), x, like(x, _FAR)))
    return tirx.min(near.astype("int32"), last)


def linear_shares(distance: Expr, size: int) -> list[tuple[Expr, Expr]]:
    """For each tap along an axis, whether PyTorch leaves it unread, so that it passes on no NaN, and its weight."""
    zero, one, two = (like(distance, number) for number in range(3))
    first = tirx.Or(distance < -one, distance >= one), one - tirx.abs(distance)
    second = (
        tirx.any(distance < zero, distance >= two, index(size) < 2),
        tirx.Select(distance > one, two - distance, distance),
    )
    return [first] if size == 1 else [first, second]


def blended(
    operator: GridSample, volume: Sequence[int], distances: Sequence[Expr], tap: Callable[[Sequence[int]], Expr]
) -> Expr:
    """`distances` are from the first tap of each axis. `tap` reads one, given as a step of 0 or 1 along each."""

    def along(steps: Sequence[int]) -> Expr:
        if len(steps) == len(volume):
            return tap(steps)
        distance, size = distances[len(steps)], volume[len(steps)]
        zero = like(distance, 0)
        if operator.is_nearest:
            return tirx.Select(tirx.EQ(distance, zero), along([*steps, 0]), zero)
        shares = enumerate(linear_shares(distance, size))
        return functools.reduce(
            tirx.Add, (tirx.Select(is_far, zero, along([*steps, step]) * weight) for step, (is_far, weight) in shares)
        )

    return along([])


@formula.register
def grid_sample(operator: GridSample, result: Result, x: Input, grid: Input) -> Stage:
    volume, points = x.volume, {"sample": result.shape[0], "point": result.shape[2]}
    result, grid = result.named("sample", "channel", "point"), grid.named("sample", "point", "coordinate")

    def located(number: int, size: int) -> tuple[Stage, Stage]:
        place = compute(f"place{number}", points, lambda at: position(operator, grid(at, coordinate=number), size))
        return place, compute(f"first{number}", points, lambda at: first_tap(operator, place(at), size))

    axes = [located(len(volume) - 1 - number, size) for number, size in enumerate(volume.values())]

    def element(at: Index) -> Expr:
        def tap(steps: Sequence[int]) -> Expr:
            voxel = (first(at).astype("int64") + step for (_, first), step in zip(axes, steps))
            return x(at, **dict(zip(volume, voxel)))

        distances = [place(at) - first(at).astype(result.arithmetic) for place, first in axes]
        return blended(operator, list(volume.values()), distances, tap)

    return result(element)
