"""A schedule for any of TVM's functions: coarse tasks outside, a tile of vectors inside."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from ...codegen.formulas import Axis, Formula, find, is_product, points, step, substitute, uses
from ...ir.view import View
from ...target import CpuTarget
from ...te_ops.stages import Expr, index
from ..generic import on_views

Statement = Any
Place = dict[Expr, Expr]  # the value of each axis's variable

_TASK_POINTS = 1 << 14  # some microseconds of work, against a fraction of one to hand out a task
_MOST_TASKS = 2048
_ENOUGH_TASKS = 64  # with fewer tiles than this, a long reduction is shared out too
_ROWS = 4  # of a matrix product's tile: with 2 vectors each, enough independent sums to fill two FMA units
_FLOAT32_TERMS = 128  # even if every rounding errs the same way, a sum of so many stays within 4e-6


@dataclass(frozen=True)
class _Tile:
    """`width` points along the vector axis. A matrix product takes `_ROWS` of them, which share their loads."""

    vector: Axis | None
    width: int
    row: Axis | None = None

    def size(self, axis: Axis) -> int:
        return self.width if axis is self.vector else min(_ROWS, axis.extent) if axis is self.row else 1

    def count(self, axis: Axis) -> int:
        return math.ceil(axis.extent / self.size(axis))


def schedule_generic(function: Any, views: Sequence[View], target: CpuTarget) -> Any:
    return on_views(function, views, lambda formula: _lower(formula, target), _in_tasks)


def loop(extent: int | Expr, body: Callable[[Expr], Statement], kind: Any = tirx.ForKind.SERIAL) -> Statement:
    if isinstance(extent, int):
        if extent == 1:
            return body(index(0))
        extent = index(extent)
    variable = tirx.Var(kind.name.lower(), "int64")
    return tirx.For(variable, index(0), extent, kind, body(variable))


def _in_tasks(own: Statement) -> Statement:
    """A parallel loop's iterations are shared among a bounded number of tasks."""
    if own.kind != tirx.ForKind.PARALLEL or not isinstance(own.extent, tirx.IntImm):
        return own
    return _tasks([int(own.extent)], _TASK_POINTS, lambda at: substitute(own.body, {own.loop_var: own.min + at[0]}))


def _lower(formula: Formula, target: CpuTarget) -> list[Statement]:
    """Top-level statements. The axes of the formula are in memory order, the outermost first."""
    tile = _choose_tile(formula, target)
    tiles = math.prod(map(tile.count, formula.spatial))
    parts = min(points(formula.spatial + formula.reduced) // (tiles * _TASK_POINTS), 4 * _ENOUGH_TASKS)
    if not formula.reduced or tiles >= _ENOUGH_TASKS or parts < 2:
        return [_nest(formula, tile)]
    partial, pieces = _in_parts(formula, parts, tile)
    return [tirx.AllocBuffer(partial), *(_nest(piece, _choose_tile(piece, target)) for piece in pieces)]


def _choose_tile(formula: Formula, target: CpuTarget) -> _Tile:
    loads = find(formula.value, tvm.ir.TensorLoad)
    lanes, terms = target.vector_bytes // 4, points(formula.reduced)

    def cost(axis: Axis) -> float:
        """Instructions for each point. An access that is not contiguous takes one for each lane."""
        share = 1 / min(axis.extent, lanes)
        reads = sum(share if step(load.indices[0], axis) in (0, 1) else 1 for load in loads)
        if axis in formula.reduced:
            write = 1 + math.log2(min(axis.extent, lanes))
        else:
            write = share if step(formula.indices[0], axis) == 1 else 1.5
        return reads + share + write / terms

    vector = min(reversed(formula.spatial + formula.reduced), key=cost, default=None)
    if vector is None or not formula.reduced:
        return _Tile(vector, min(lanes, vector.extent) if vector else 1)
    if not is_product(formula):
        several = vector in formula.spatial or vector.extent >= 16 * lanes  # they hide the latency of an addition
        return _Tile(vector, min(lanes * (2 if several else 1), vector.extent))
    shared = [load for load in loads if uses(load, vector)]
    rows = [axis for axis in formula.spatial if axis is not vector and not all(uses(load, axis) for load in shared)]
    vectors = 1 if vector in formula.reduced else target.registers // 2 // _ROWS if rows else 4
    return _Tile(vector, min(lanes * vectors, vector.extent), rows[-1] if rows else None)


def _total_dtype(formula: Formula) -> str:
    dtype = str(formula.value.ty.dtype)
    return "float64" if formula.reducer is tirx.Add and dtype.startswith("float") else dtype


def _in_parts(formula: Formula, parts: int, tile: _Tile) -> tuple[Any, list[Formula]]:
    """Reduces each part of the longest axis into a buffer, and then that buffer."""
    axis = max(formula.reduced, key=lambda axis: axis.extent)
    length = min(math.ceil(tile.count(axis) / parts) * tile.size(axis), axis.extent)
    whole, rest = divmod(axis.extent, length)
    size, offset = points(formula.spatial), index(0)
    for spatial in sorted(formula.spatial, key=lambda spatial: spatial is tile.vector):
        offset = offset * spatial.extent + spatial.variable
    partial = tirx.decl_buffer((index((whole + bool(rest)) * size),), _total_dtype(formula), "partial")

    def piece(first: int, count: int, terms: int) -> Formula:
        part, term = Axis.new("part", count), Axis.new("term", terms)
        return replace(
            formula,
            target=partial,
            indices=((part.variable + first) * size + offset,),
            value=substitute(formula.value, {axis.variable: (part.variable + first) * length + term.variable}),
            spatial=(part, *formula.spatial),
            reduced=tuple(term if other is axis else other for other in formula.reduced),
        )

    part = Axis.new("part", whole + bool(rest))
    total = replace(formula, value=partial[part.variable * size + offset], reduced=(part,))
    return partial, [piece(0, whole, length), *([piece(whole, 1, rest)] if rest else []), total]


def _nest(formula: Formula, tile: _Tile) -> Statement:
    # Rows go innermost, so that the panel which they share stays in cache.
    axes = sorted(formula.spatial, key=lambda axis: axis is tile.row)
    work = math.prod(map(tile.size, axes)) * points(formula.reduced)

    def each_tile(numbers: Sequence[Expr], sizes: dict[Axis, int]) -> Statement:
        """A last, shorter tile has code of its own, with shorter vectors."""
        if len(sizes) == len(axes):
            place = {axis.variable: number * tile.size(axis) for axis, number in zip(axes, numbers)}
            return (_reduce if formula.reduced else _assign)(formula, tile, place, sizes)
        axis = axes[len(sizes)]
        whole, rest = divmod(axis.extent, tile.size(axis))
        full = each_tile(numbers, sizes | {axis: tile.size(axis)})
        if not rest:
            return full
        return tirx.IfThenElse(numbers[len(sizes)] < whole, full, each_tile(numbers, sizes | {axis: rest}))

    return _tasks([tile.count(axis) for axis in axes], work, lambda numbers: each_tile(numbers, {}))


def _tasks(extents: list[int], work: int, body: Callable[[Sequence[Expr]], Statement]) -> Statement:
    """Loops over a grid. A task takes the inner axes whole, and a stretch of the axis outside them."""
    wanted = max(_TASK_POINTS // work, math.ceil(math.prod(extents) / _MOST_TASKS), 1)
    if math.prod(extents) <= wanted:
        return _grid(extents, body)
    split = max(number for number in range(len(extents)) if math.prod(extents[number:]) > wanted)
    outer, length, inner = extents[:split], extents[split], extents[split + 1 :]
    stretches = math.ceil(length / math.ceil(wanted / math.prod(inner)))
    stretch = math.ceil(length / stretches)
    stretches = math.ceil(length / stretch)

    def task(number: Expr) -> Statement:
        counts = [*outer, stretches]
        *place, part = (number // math.prod(counts[n + 1 :]) % count for n, count in enumerate(counts))
        first = part * stretch
        steps = tirx.min(index(stretch), length - first) if length % stretch else stretch
        return loop(steps, lambda at: _grid(inner, lambda rest: body([*place, first + at, *rest])))

    return loop(math.prod(outer) * stretches, task, tirx.ForKind.PARALLEL)


def _grid(extents: Sequence[int], body: Callable[[Sequence[Expr]], Statement]) -> Statement:
    if not extents:
        return body([])
    return loop(extents[0], lambda first: _grid(extents[1:], lambda rest: body([first, *rest])))


def _moved(place: Place, axis: Axis | None, distance: int | Expr) -> Place:
    return place | {axis.variable: place[axis.variable] + distance} if axis else place


def _lanes(width: int, body: Callable[[Expr], Statement]) -> Statement:
    return loop(width, body, tirx.ForKind.VECTORIZED)


def _store(formula: Formula, place: Place, value: Expr) -> Statement:
    dtype = str(formula.target.dtype)
    if dtype == "float16" and str(value.ty.dtype) == "float64":  # x86 has no instruction for that
        value = value.astype("float32")
    return tirx.BufferStore(formula.target, value.astype(dtype), [substitute(formula.indices[0], place)])


def _assign(formula: Formula, tile: _Tile, place: Place, sizes: dict[Axis, int]) -> Statement:
    def lane(number: Expr) -> Statement:
        at = _moved(place, tile.vector, number)
        return _store(formula, at, substitute(formula.value, at))

    return _lanes(sizes[tile.vector] if tile.vector else 1, lane)


def _reduce(formula: Formula, tile: _Tile, place: Place, sizes: dict[Axis, int]) -> Statement:
    """Accumulates a tile in registers. A float sum is kept in float64, and a product's is moved there in batches."""
    vector, reducer = tile.vector, formula.reducer
    assert vector and reducer
    width, rows = sizes.get(vector, tile.width), sizes[tile.row] if tile.row else 1
    dtype = str(formula.value.ty.dtype)
    totals = [_registers(width, _total_dtype(formula)) for _ in range(rows)]
    batched = dtype == "float32" and is_product(formula)

    def cleared(buffer: Any) -> Statement:
        identity = formula.identity.astype(str(buffer.dtype))
        return tirx.stmt_seq(
            tirx.AllocBuffer(buffer), _lanes(width, lambda lane: tirx.BufferStore(buffer, identity, [lane]))
        )

    def update(buffer: Any, count: int, term: Callable[[Expr], Expr]) -> Statement:
        def lane(number: Expr) -> Statement:
            return tirx.BufferStore(buffer, reducer(buffer[number], term(number).astype(str(buffer.dtype))), [number])

        return _lanes(count, lane)

    def accumulate(sums: list[Any], at: Place, count: int) -> Statement:
        def row(number: int) -> Statement:
            start = _moved(at, tile.row, number)
            return update(sums[number], count, lambda lane: substitute(formula.value, _moved(start, vector, lane)))

        return tirx.stmt_seq(*map(row, range(rows)))

    *outer, inner = sorted(formula.reduced, key=lambda axis: axis is vector)
    stride = tile.size(inner)

    def batch(at: Place, first: Expr, length: int) -> Statement:
        sums = [_registers(width, dtype) for _ in totals] if batched else totals

        def term(number: int | Expr, count: int = width) -> Statement:
            return accumulate(sums, at | {inner.variable: first + number * stride}, count)

        whole, rest = divmod(length, stride)
        terms = ([loop(whole, term)] if whole else []) + ([term(whole, rest)] if rest else [])
        if not batched:
            return tirx.stmt_seq(*terms)
        flushes = (update(total, width, part.__getitem__) for total, part in zip(totals, sums))
        return tirx.stmt_seq(*map(cleared, sums), *terms, *flushes)

    def along_inner(values: Sequence[Expr]) -> Statement:
        at = place | {axis.variable: value for axis, value in zip(outer, values)}
        length = min(inner.extent, _FLOAT32_TERMS * stride) if batched else inner.extent
        whole, rest = divmod(inner.extent, length)
        last = [batch(at, index(whole * length), rest)] if rest else []
        return tirx.stmt_seq(loop(whole, lambda number: batch(at, number * length, length)), *last)

    def fold(total: Any, count: int) -> list[Statement]:
        """Leaves the reduction of all lanes in the first."""
        half = count // 2
        return (
            [update(total, half, lambda lane: total[lane + (count - half)]), *fold(total, count - half)] if half else []
        )

    def write(row: int) -> Statement:
        at, total = _moved(place, tile.row, row), totals[row]
        if vector is inner:
            return tirx.stmt_seq(*fold(total, width), _store(formula, at, total[index(0)]))
        return _lanes(width, lambda lane: _store(formula, _moved(at, vector, lane), total[lane]))

    terms = _grid([axis.extent for axis in outer], along_inner)
    return tirx.stmt_seq(*map(cleared, totals), terms, *map(write, range(rows)))


def _registers(width: int, dtype: str) -> Any:
    return tirx.decl_buffer((index(width),), dtype, "total", scope="local")
