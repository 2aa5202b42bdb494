"""The direct sum for each NaN in a kernel's result, which `codegen/alarms.py` runs where a transform has spread one.

It is quick to compile, and reads the weights as given: the lanes run along the width of a slab of one channel.
A total that is not wanted starts as a NaN, and the work stops once all of its totals are NaN.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ....codegen.alarms import MEND
from ....codegen.stages import AS_ALLOCATED
from ....ir.kernel import Kernel, item_bytes
from ....ir.operators import WeightGradient
from ....ir.sizes import typical
from ....te_ops.functions import let, like, unless_nan
from ....te_ops.operands import Position
from ....te_ops.stages import Expr, at_most, index, within
from ...columns import column_count, output_place
from ...direct_sum import Memory
from ...loops import TASK_POINTS, Statement, grid, loop, tasks, when
from ...nest import CACHE_LINE
from ...scratch import Scratch, using
from ...template import ceil_div, even_part
from .tiling import tilings

_ROWS = 4  # of a cache line each, in registers; with a load for each multiply-add, more would gain nothing
_COLUMNS = 64  # that share a slab; their totals fit the first cache
_GRADIENT_PART = (16, 8)  # filters and channels, which share the copying of each other's slabs

Indices = Sequence[Expr]
Locate = Callable[[Indices], tuple[Position, Expr]]


def with_mending(function: Any, kernel: Kernel) -> Any:
    memory = Memory(kernel, function)
    body = _weight_gradient(memory) if isinstance(kernel.operator, WeightGradient) else _convolution(memory)
    mend = tirx.PrimFunc(memory.buffers, body).with_attr(AS_ALLOCATED, True)
    return tirx.PrimFunc(memory.buffers, function.body, attrs=function.attrs).with_attr(MEND, mend)


def _convolution(memory: Memory) -> Statement:
    convolution, slab = memory.kernel.convolution, _Slab(memory, (2, _ROWS))
    (deep, high, wide), columns = slab.box, even_part(column_count(memory.kernel), _COLUMNS)
    totals = _Totals(memory, (columns, *slab.box), memory.dtype)
    partial, is_number = Scratch("partial", (high, wide), memory.dtype), Scratch("is_number", (wide,), memory.dtype)

    def task(at: Indices) -> Statement:
        sample, *box, group, part = at

        def locate(at: Indices) -> tuple[Position, Expr]:
            return output_place(memory.kernel, sample, group, part * columns + at[0], slab.output(box, at[1:]))

        def add_plane(channel: Expr, column: Expr, d: Expr) -> Statement:
            def add_tap(taps: Indices) -> Statement:
                weight = memory.weight(group, part * columns + column, channel, taps)
                return _rows(
                    high, lambda h: partial.fill([h], lambda w: slab((d, h, w), taps) * weight + partial(h, w))
                )

            def add_row(h: Expr) -> Statement:
                def noted(w: Expr) -> Expr:
                    return let(totals(column, d, h, w), lambda total: unless_nan(total, like(total, 1), is_number(w)))

                added = totals.fill([column, d, h], lambda w: totals(column, d, h, w) + partial(h, w))
                return tirx.stmt_seq(added, is_number.fill([], noted))

            return using(
                [partial], _rows(high, partial.cleared), grid(convolution.kernel, add_tap), _rows(high, add_row)
            )

        def add_channel(channel: Expr) -> Statement:
            return using(
                [slab, is_number],
                slab.copy(sample, group * convolution.group_channels + channel, box),
                is_number.cleared(),
                grid((columns, deep), lambda at: add_plane(channel, *at)),
                loop(wide, lambda w: when(is_number(w) > memory.constant(0), totals.go_on())),
            )

        return totals.summed(locate, [convolution.group_channels], lambda at: add_channel(*at))

    extents = [convolution.batch, *slab.counts, convolution.groups, ceil_div(column_count(memory.kernel), columns)]
    return tasks(extents, columns * math.prod(slab.box), task)


def _weight_gradient(memory: Memory) -> Statement:
    convolution, slab, gradient = memory.kernel.convolution, _Slab(memory, (4, 8)), memory.gradient
    sizes, taps, wide = (convolution.group_filters, convolution.group_channels), convolution.kernel, slab.box[2]
    filters, channels = map(even_part, sizes, _GRADIENT_PART)
    totals = _Totals(memory, (filters, channels, *taps), "float64")
    held, partial = Scratch("held", (filters, *slab.box), memory.dtype), Scratch("partial", (*taps, wide), memory.dtype)
    assert gradient

    def task(at: Indices) -> Statement:
        group, first_filter, first_channel = at[0], at[1] * filters, at[2] * channels

        def locate(at: Indices) -> tuple[Position, Expr]:
            filter_, channel = first_filter + at[0], first_channel + at[1]
            return (group * sizes[0] + filter_, channel, *at[2:]), within([filter_, channel], sizes)

        def add_box(at: Indices) -> Statement:
            sample, *box = at

            def exists(voxel: Indices) -> Expr:
                """A product with no output is left out, since the input may be infinite."""
                return within(slab.output(box, voxel), convolution.out_volume)

            def hold(at: Indices) -> Statement:
                *voxel, filter_ = at
                channel = group * sizes[0] + at_most(first_filter + filter_, sizes[0] - 1)
                value = tirx.if_then_else(
                    exists(voxel), gradient[(sample, channel, *slab.output(box, voxel))], memory.constant(0)
                )
                return held.store([filter_, *voxel], value)

            def add_pair(filter_: Expr, channel: Expr) -> Statement:
                def add_row(row: Indices) -> Statement:
                    def add_tap(tap: Indices) -> Statement:
                        return partial.fill(
                            tap, lambda w: slab((*row, w), tap) * held(filter_, *row, w) + partial(*tap, w)
                        )

                    return when(exists((*row, 0)), grid(taps, add_tap))

                def add_lane(at: Indices) -> Statement:
                    w, *tap = at
                    total = totals(filter_, channel, *tap) + partial(*tap, w).astype("float64")
                    return when(exists((0, 0, w)), totals.store([filter_, channel, *tap], total))

                clear = grid(taps, lambda tap: partial.cleared(*tap))
                return using([partial], clear, grid(slab.box[:2], add_row), grid((wide, *taps), add_lane))

            def add_channel(at: Expr) -> Statement:
                channel = group * sizes[1] + at_most(first_channel + at, sizes[1] - 1)
                pairs = loop(filters, lambda filter_: add_pair(filter_, at))
                return using([slab], slab.copy(sample, channel, box), pairs)

            ask = grid(totals.view.shape, lambda at: when(tirx.Not(tirx.isnan(totals(*at))), totals.go_on()))
            return using([held], grid((*slab.box, filters), hold), loop(channels, add_channel), ask)

        return totals.summed(locate, [convolution.batch, *slab.counts], add_box)

    return tasks([convolution.groups, *map(ceil_div, sizes, (filters, channels))], TASK_POINTS, task)


class _Slab(Scratch):
    """What a box of outputs reads of one channel. Each phase of the width's stride has a row of its own."""

    def __init__(self, memory: Memory, plane: Sequence[int]) -> None:
        convolution = memory.kernel.convolution
        deep, high, wide = typical(convolution.out_volume)
        width = min(CACHE_LINE // item_bytes(memory.dtype), max(1 << (wide - 1).bit_length(), 4))
        window = memory.kernel.pool.kernel if memory.kernel.pool else (1, 1, 1)
        box = (*map(even_part, (deep, high), plane), width)
        self.box = tuple(ceil_div(size, taps) * taps for size, taps in zip(box, window))
        self._memory, self._axes = memory, tilings(convolution, self.box)
        self.counts, self._step = [axis.count for axis in self._axes], self._axes[2].local(1, 0)
        *spans, row = (axis.span for axis in self._axes)
        super().__init__("slab", (*spans, self._step, ceil_div(row, self._step)), memory.dtype)

    def output(self, box: Indices, voxel: Indices) -> list[Expr]:
        return [axis.output(number, at) for axis, number, at in zip(self._axes, box, voxel)]

    def copy(self, sample: Expr, channel: Expr, box: Indices) -> Statement:
        def element(at: Indices) -> Statement:
            d, h, phase, w = at
            voxel = [axis.input(*place) for axis, *place in zip(self._axes, box, (d, h, w * self._step + phase))]
            return self.store(at, self._memory.read_padded((sample, channel, *voxel)))

        return grid(self.view.shape, element)

    def __call__(self, voxel: Indices, taps: Indices) -> Expr:
        d, h, w = (index(axis.local(at, tap)) for axis, at, tap in zip(self._axes, (*voxel[:2], 0), taps))
        return super().__call__(d, h, w % self._step, w // self._step + voxel[2])


class _Totals(Scratch):
    """A task's sums, each of which `locate` places in the result."""

    def __init__(self, memory: Memory, shape: Sequence[int], dtype: str) -> None:
        super().__init__("totals", shape, dtype)
        self._memory, self._is_unfinished = memory, Scratch("is_unfinished", (1,), "int32")

    def go_on(self, flag: int = 1) -> Statement:
        """A step says so if a total is still a number."""
        return self._is_unfinished.store([0], tirx.const(flag, "int32"))

    def summed(self, locate: Locate, steps: Sequence[int], add: Callable[[Indices], Statement]) -> Statement:
        memory, (first, *others) = self._memory, self.view.shape

        def where_wanted(statement: Callable[[Indices, Position], Statement]) -> Statement:
            def element(at: Indices) -> Statement:
                position, exists = locate(at := [at[-1], *at[:-1]])  # neighbours in a channels-last result
                return when(exists, when(tirx.isnan(memory.stored(position)), statement(at, position)))

            return grid((*others, first), element)

        def step(at: Indices) -> Statement:
            return when(self._is_unfinished(0) > 0, tirx.stmt_seq(self.go_on(0), add(at)))

        def replaced(at: Indices, position: Position) -> Statement:
            if not (pool := memory.kernel.pool):
                return memory.store(position, self(*at).astype(memory.dtype))
            column, *voxel = at
            is_first = tirx.all(*(tirx.EQ(index(place % taps), index(0)) for place, taps in zip(voxel, pool.kernel)))
            store = memory.store_window(position, lambda steps: self(column, *map(operator.add, voxel, steps)))
            return when(is_first, store)

        nan, zero = (tirx.const(number, self.view.dtype) for number in (math.nan, 0))
        return using(
            [self, self._is_unfinished],
            self.go_on(0),
            grid(self.view.shape[:-1], lambda row: self.fill(row, lambda _: nan)),
            where_wanted(lambda at, _: tirx.stmt_seq(self.store(at, zero), self.go_on())),
            when(
                self._is_unfinished(0) > 0,
                tirx.stmt_seq(
                    grid(steps, step),
                    where_wanted(replaced),
                ),
            ),
        )


def _rows(count: int, body: Callable[[Expr], Statement]) -> Statement:
    return loop(count, body, tirx.ForKind.UNROLLED)
