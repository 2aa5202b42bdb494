"""A schedule for any of TVM's functions: coarse tasks outside, a tile of vectors inside."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from ...codegen.formulas import Axis, Formula, find, is_product, points, step, substitute, uses
from ...ir.sizes import Size, Undecided, typical
from ...ir.view import View
from ...target import CpuTarget
from ...te_ops.open_sizes import size_of
from ...te_ops.stages import Expr, index
from ..generic import on_views
from ..loops import (
    FLOAT32_TERMS,
    TASK_POINTS,
    Statement,
    grid,
    lanes,
    loop,
    narrower,
    open_vector,
    pieces,
    registers,
    tasks,
)

Place = dict[Expr, Expr]  # the value of each axis's variable

_ENOUGH_TASKS = 64  # with fewer tiles than this, a long reduction is shared out too
_ROWS = 4  # of a matrix product's tile: with 2 vectors each, enough independent sums to fill two FMA units


@dataclass(frozen=True)
class _Tile:
    """`width` points along the vector axis. A matrix product takes `_ROWS` of them, which share their loads."""

    vector: Axis | None
    width: int
    row: Axis | None = None

    def size(self, axis: Axis) -> int:
        return self.width if axis is self.vector else _fitted(_ROWS, axis) if axis is self.row else 1

    def count(self, axis: Axis) -> int:
        return pieces(axis.extent, self.size(axis))


def _fitted(most: int, axis: Axis) -> int:
    if not isinstance(axis.extent, Size):
        return min(most, axis.extent)
    return most if most <= max(typical(axis.extent), _ROWS) else _fitted(most // 2, axis)


def schedule_generic(function: Any, views: Sequence[View], target: CpuTarget) -> Any:
    return on_views(function, views, lambda formula: _lower(formula, target), _in_tasks)


def _in_tasks(own: Statement) -> Statement:
    """A parallel loop's iterations are shared among a bounded number of tasks."""
    if own.kind != tirx.ForKind.PARALLEL:
        return own
    try:
        extent = size_of(own.extent)
    except Undecided:
        return own
    return tasks([extent], TASK_POINTS, lambda at: substitute(own.body, {own.loop_var: own.min + at[0]}))


def _lower(formula: Formula, target: CpuTarget) -> list[Statement]:
    """Top-level statements. The axes of the formula are in memory order, the outermost first."""
    tile = _choose_tile(formula, target)
    tiles = typical(math.prod(map(tile.count, formula.spatial)))
    if not formula.reduced or tiles >= _ENOUGH_TASKS:
        return [_nest(formula, tile)]
    parts = min(typical(points(formula.spatial + formula.reduced)) / (tiles * TASK_POINTS), 4 * _ENOUGH_TASKS)
    longest = max(formula.reduced, key=lambda axis: typical(axis.extent))
    if parts < 2 and not isinstance(longest.extent, Size):
        return [_nest(formula, tile)]
    return _in_parts(formula, longest, int(parts) or parts, tile, target)


def _choose_tile(formula: Formula, target: CpuTarget) -> _Tile:
    loads = find(formula.value, tvm.ir.TensorLoad)
    most, terms = target.vector_bytes // 4, typical(points(formula.reduced))

    def cost(axis: Axis) -> float:
        """Instructions for each point. An access that is not contiguous takes one for each lane."""
        share = 1 / min(typical(axis.extent), most)
        reads = sum(share if step(load.indices[0], axis) in (0, 1) else 1 for load in loads)
        if axis in formula.reduced:
            write = 1 + math.log2(min(typical(axis.extent), most))
        else:
            write = share if step(formula.indices[0], axis) == 1 else 1.5
        return reads + share + write / terms

    vector = min(reversed(formula.spatial + formula.reduced), key=cost, default=None)
    if vector is None or not formula.reduced:
        return _Tile(vector, _fitted(most, vector) if vector else 1)
    if not is_product(formula):
        several = vector in formula.spatial or typical(vector.extent) >= 16 * most  # they hide an addition's latency
        return _Tile(vector, _fitted(most * (2 if several else 1), vector))
    shared = [load for load in loads if uses(load, vector)]
    rows = [axis for axis in formula.spatial if axis is not vector and not all(uses(load, axis) for load in shared)]
    vectors = 1 if vector in formula.reduced else target.registers // 2 // _ROWS if rows else 4
    return _Tile(vector, _fitted(most * vectors, vector), rows[-1] if rows else None)


def _total_dtype(formula: Formula) -> str:
    dtype = str(formula.value.ty.dtype)
    return "float64" if formula.reducer is tirx.Add and dtype.startswith("float") else dtype


def _in_parts(formula: Formula, axis: Axis, parts: float, tile: _Tile, target: CpuTarget) -> list[Statement]:
    """Reduces each part of an axis into a buffer, and then that buffer. The parts of an open axis have one length."""
    length = math.ceil(typical(tile.count(axis)) / parts) * tile.size(axis)
    length = length if isinstance(axis.extent, Size) else min(length, axis.extent)
    size, offset = index(points(formula.spatial)), index(0)
    for spatial in sorted(formula.spatial, key=lambda spatial: spatial is tile.vector):
        offset = offset * index(spatial.extent) + spatial.variable
    each = Axis.new("part", pieces(axis.extent, length))
    partial = tirx.decl_buffer((index(points([each, *formula.spatial])),), _total_dtype(formula), "partial")

    def piece(first: int, part: Axis, term: Axis) -> Formula:
        return replace(
            formula,
            target=partial,
            indices=((part.variable + first) * size + offset,),
            value=substitute(formula.value, {axis.variable: (part.variable + first) * length + term.variable}),
            spatial=(part, *formula.spatial),
            reduced=tuple(term if other is axis else other for other in formula.reduced),
        )

    def chosen(own: Formula) -> Statement:
        return _nest(own, _choose_tile(own, target))

    if isinstance(axis.extent, Size):
        stop = tirx.min(index(length), index(axis.extent) - each.variable * length)
        term = replace(Axis.new("term", length), stop=stop)
        nests = [_nest(piece(0, each, term), replace(tile, vector=term) if tile.vector is axis else tile)]
    else:
        whole, rest = divmod(axis.extent, length)
        cuts = [(0, whole, length), *([(whole, 1, rest)] if rest else [])]
        nests = [chosen(piece(at, Axis.new("part", count), Axis.new("term", terms))) for at, count, terms in cuts]
    total = replace(formula, value=partial[each.variable * size + offset], reduced=(each,))
    return [tirx.AllocBuffer(partial), *nests, chosen(total)]


def _nest(formula: Formula, tile: _Tile) -> Statement:
    # Rows go innermost, so that the panel which they share stays in cache.
    axes = sorted(formula.spatial, key=lambda axis: axis is tile.row)
    work = math.prod(map(tile.size, axes)) * points(formula.reduced)

    def each_tile(numbers: Sequence[Expr], place: Place, sizes: dict[Axis, int]) -> Statement:
        """A last, shorter tile has code of its own, with shorter vectors."""
        if len(sizes) == len(axes):
            return (_reduce if formula.reduced else _assign)(formula, tile, place, sizes)
        axis, number = axes[len(sizes)], numbers[len(sizes)]

        def from_(first: Expr, size: int) -> Statement:
            return each_tile(numbers, place | {axis.variable: first}, sizes | {axis: size})

        if isinstance(axis.extent, Size) and axis is tile.vector:
            return open_vector(axis.extent, tile.width, number, from_)
        first, (whole, rest) = number * tile.size(axis), divmod(axis.extent, tile.size(axis))
        if isinstance(axis.extent, Size) or not rest:
            return from_(first, tile.size(axis))
        return tirx.IfThenElse(number < whole, from_(first, tile.size(axis)), from_(first, rest))

    return tasks([tile.count(axis) for axis in axes], work, lambda numbers: each_tile(numbers, {}, {}))


def _moved(place: Place, axis: Axis | None, distance: int | Expr) -> Place:
    return place | {axis.variable: place[axis.variable] + distance} if axis else place


def _in_row(place: Place, row: Axis | None, number: int) -> Place:
    """Past the end of an open axis, the last row is computed again."""
    if not row or not isinstance(row.extent, Size):
        return _moved(place, row, number)
    return place | {row.variable: tirx.min(place[row.variable] + number, index(row.extent - 1))}


def _store(formula: Formula, place: Place, value: Expr) -> Statement:
    dtype = str(formula.target.dtype)
    if dtype == "float16" and str(value.ty.dtype) == "float64":  # x86 has no instruction for that
        value = value.astype("float32")
    return tirx.BufferStore(formula.target, value.astype(dtype), [substitute(formula.indices[0], place)])


def _assign(formula: Formula, tile: _Tile, place: Place, sizes: dict[Axis, int]) -> Statement:
    def lane(number: Expr) -> Statement:
        at = _moved(place, tile.vector, number)
        return _store(formula, at, substitute(formula.value, at))

    return lanes(sizes[tile.vector] if tile.vector else 1, lane)


def _reduce(formula: Formula, tile: _Tile, place: Place, sizes: dict[Axis, int]) -> Statement:
    """Accumulates a tile in registers. A float sum is kept in float64, and a product's is moved there in batches."""
    vector, reducer = tile.vector, formula.reducer
    assert vector and reducer
    width, rows = sizes.get(vector, tile.width), sizes[tile.row] if tile.row else 1
    dtype = str(formula.value.ty.dtype)
    totals = [registers(width, _total_dtype(formula)) for _ in range(rows)]
    batched = dtype == "float32" and is_product(formula)

    def cleared(buffer: Any) -> Statement:
        identity = formula.identity.astype(str(buffer.dtype))
        return tirx.stmt_seq(
            tirx.AllocBuffer(buffer), lanes(width, lambda lane: tirx.BufferStore(buffer, identity, [lane]))
        )

    def update(buffer: Any, count: int, term: Callable[[Expr], Expr]) -> Statement:
        def lane(number: Expr) -> Statement:
            return tirx.BufferStore(buffer, reducer(buffer[number], term(number).astype(str(buffer.dtype))), [number])

        return lanes(count, lane)

    def accumulate(sums: list[Any], at: Place, count: int) -> Statement:
        def row(number: int) -> Statement:
            start = _in_row(at, tile.row, number)
            return update(sums[number], count, lambda lane: substitute(formula.value, _moved(start, vector, lane)))

        return tirx.stmt_seq(*map(row, range(rows)))

    *outer, inner = sorted(formula.reduced, key=lambda axis: axis is vector)
    stride = tile.size(inner)

    def extent(axis: Axis) -> int | Expr:
        if axis.stop is not None:
            return substitute(axis.stop, place)
        return index(axis.extent) if isinstance(axis.extent, Size) else axis.extent

    def batch(at: Place, first: Expr, length: int | Expr) -> Statement:
        sums = [registers(width, dtype) for _ in totals] if batched else totals

        def run(start: Expr, steps: int | Expr, size: int) -> Statement:
            count = size if vector is inner else width
            return loop(steps, lambda number: accumulate(sums, at | {inner.variable: start + number * size}, count))

        if isinstance(length, int):
            whole, rest = divmod(length, stride)
            terms = ([run(first, whole, stride)] if whole else []) + (
                [run(first + whole * stride, 1, rest)] if rest else []
            )
        else:
            terms = [run(first, length // stride, stride)]
            for wider, size in itertools.pairwise(narrower(stride)):
                terms.append(run(first + length // wider * wider, length % wider // size, size))
        if not batched:
            return tirx.stmt_seq(*terms)
        flushes = (update(total, width, part.__getitem__) for total, part in zip(totals, sums))
        return tirx.stmt_seq(*map(cleared, sums), *terms, *flushes)

    def along_inner(values: Sequence[Expr]) -> Statement:
        at = place | {axis.variable: value for axis, value in zip(outer, values)}
        terms, most = extent(inner), FLOAT32_TERMS * stride
        if not batched:
            return batch(at, index(0), terms)
        if not isinstance(terms, int):
            return loop(
                (terms + (most - 1)) // most, lambda n: batch(at, n * most, tirx.min(terms - n * most, index(most)))
            )
        length = min(terms, most)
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
        at, total = _in_row(place, tile.row, row), totals[row]
        if vector is inner:
            return tirx.stmt_seq(*fold(total, width), _store(formula, at, total[index(0)]))
        return lanes(width, lambda lane: _store(formula, _moved(at, vector, lane), total[lane]))

    terms = grid([extent(axis) for axis in outer], along_inner)
    return tirx.stmt_seq(*map(cleared, totals), terms, *map(write, range(rows)))
