"""Loops written out as statements: over a grid, in tasks and in vectors. An extent may be an open size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ..ir.sizes import Size, is_open, typical
from ..te_ops.stages import Expr, index

Statement = Any
Body = Callable[[Expr], Statement]

TASK_POINTS = 1 << 14  # some microseconds of work, against a fraction of one to hand out a task
FLOAT32_TERMS = 128  # even if every rounding errs the same way, a sum of so many stays within 4e-6
_MOST_TASKS = 2048


def pieces(extent: int, length: int) -> int:
    return (extent + length - 1) // length


def loop(extent: int | Expr, body: Body, kind: Any = tirx.ForKind.SERIAL) -> Statement:
    if isinstance(extent, int) and extent == 1:
        return body(index(0))
    variable = tirx.Var(kind.name.lower(), "int64")
    return tirx.For(variable, index(0), index(extent), kind, body(variable))


def lanes(width: int, body: Body) -> Statement:
    return loop(width, body, tirx.ForKind.VECTORIZED)


def grid(
    extents: Sequence[int | Expr], body: Callable[[Sequence[Expr]], Statement], kind: Any = tirx.ForKind.SERIAL
) -> Statement:
    if not extents:
        return body([])
    return loop(extents[0], lambda first: grid(extents[1:], lambda rest: body([first, *rest]), kind), kind)


def unrolled(extents: Sequence[int], body: Callable[[Sequence[Expr]], Statement]) -> Statement:
    return grid(extents, body, tirx.ForKind.UNROLLED)


def when(condition: Expr, statement: Statement) -> Statement:
    return tirx.IfThenElse(condition, statement, None)


def registers(width: int, dtype: str) -> Any:
    return tirx.decl_buffer((index(width),), dtype, "total", scope="local")


def narrower(width: int) -> list[int]:
    """The widths of vector that an open axis has code for."""
    return [width, *([width // 4] if width >= 8 else []), *([1] if width > 1 else [])]


def open_vector(extent: int, width: int, number: Expr, body: Callable[[Expr, int], Statement]) -> Statement:
    """One of the vectors along an open axis. The last steps back, and an axis shorter than one takes narrower ones."""

    def from_(widths: Sequence[int]) -> Statement:
        own, *others = widths

        def vector(at: Expr) -> Statement:
            return body(tirx.min(at * own, index(extent - own)) if others else at, own)

        whole = vector(number) if own == width else loop((index(extent) + (own - 1)) // own, vector)
        return tirx.IfThenElse(index(extent) >= own, whole, from_(others)) if others else whole

    return from_(narrower(width))


def tasks(extents: Sequence[int], work: int, body: Callable[[Sequence[Expr]], Statement]) -> Statement:
    """Loops over a grid. A task takes the inner axes whole, and a stretch of the axis outside them."""
    usual = typical(tuple(extents))
    wanted = max(TASK_POINTS // typical(work), math.ceil(math.prod(usual) / _MOST_TASKS), 1)
    if math.prod(usual) > wanted:
        split = max(number for number in range(len(usual)) if math.prod(usual[number:]) > wanted)
        outer, whole = extents[:split], extents[:0]
    elif is_open(tuple(extents)):  # one task is enough today, but its longest open axis may grow
        split = max(range(len(usual)), key=lambda number: (isinstance(extents[number], Size), usual[number]))
        outer, whole = extents[:0], extents[:split]
    else:
        return grid(extents, body)
    length, inner = extents[split], extents[split + 1 :]
    stretch = math.ceil(wanted / typical(math.prod([*whole, *inner])))
    if stretch < usual[split]:
        stretch = math.ceil(usual[split] / math.ceil(usual[split] / stretch))
    counts = [*outer, pieces(length, stretch)]

    def task(number: Expr) -> Statement:
        *place, part = (number // index(math.prod(counts[n + 1 :])) % index(own) for n, own in enumerate(counts))
        first = part * stretch
        steps = tirx.min(index(stretch), index(length) - first) if length % stretch != 0 else stretch

        def along(before: Sequence[Expr]) -> Statement:
            return loop(steps, lambda at: grid(inner, lambda rest: body([*place, *before, first + at, *rest])))

        return grid(whole, along)

    return loop(math.prod(counts), task, tirx.ForKind.PARALLEL)
