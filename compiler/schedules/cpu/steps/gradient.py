"""What the weight-gradient templates share.

The sum over the voxels is cut into splits, which threads take, and those into blocks, which are summed in registers.
The cuts follow from the shapes alone, so the bits do not depend on the threads, and no sum is long enough to drift.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.sizes import is_open, typical
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import Axes, Element, Expr, Index, Stage, at_most, compute, index, reduce, unravel
from ...nest import Nest
from ...template import ceil_div, divisor, even_part
from .prefetch import Rows, prefetch_rows
from .result import Result
from .tiling import BOXES, Tiling, box_input, box_voxel

SPLITS = (1, 2, 4, 8, 16, 32, 64, 128)

Ahead = Callable[[Index], Sequence[Rows]]  # what a block reads, to be prefetched during the block before


@dataclass(frozen=True)
class Walk:
    """The tiles of every sample, dealt out to splits, `together` in a block."""

    batch: int
    tilings: Sequence[Tiling]
    most_splits: int
    together: int = 1

    @property
    def grid(self) -> list[int]:
        return [self.batch, *(axis.count for axis in self.tilings)]

    @property
    def tiles(self) -> int:
        return functools.reduce(operator.mul, self.grid)

    @property
    def blocks(self) -> int:
        """In one split."""
        count = ceil_div(self.tiles, self.together)
        return ceil_div(count, self.splits) if is_open(count) else even_part(count, ceil_div(count, self.most_splits))

    @property
    def splits(self) -> int:
        if is_open(self.tiles):
            return typical(self).splits
        return ceil_div(self.tiles, self.together * self.blocks)

    def place(self, at: Index) -> Index:
        """`at`, with its sample and its box. Tiles past the last one repeat it."""
        # In a branch that is never taken, TVM may find an open count to be 0, and then refuses to divide by it.
        grid = [tirx.max(index(count), index(1)) if is_open(count) else count for count in self.grid]
        sample, *boxes = unravel(at_most(self._number(at), self.tiles - 1), grid)
        return at.but(sample=sample, **dict(zip(BOXES, boxes)))

    def gradient(self, operands: Operands, at: Index, channel: Expr, voxel: Sequence[Expr]) -> Expr:
        """The output's gradient at a voxel of a tile, and 0 where there is no such voxel or tile."""
        assert operands.gradient
        at = self.place(at)
        output = [axis.output(box, own) for axis, box, own in zip(self.tilings, at.on(BOXES), voxel)]
        inside = tirx.all(self._number(at) < self.tiles, *(index(o) < a.size for o, a in zip(output, self.tilings)))
        return tirx.if_then_else(inside, operands.gradient[(at.sample, channel, *output)], operands.constant(0))

    def source_rows(self, operands: Operands, at: Index, first: Expr, channels: int) -> Rows:
        """What the tiles of a block read of these channels, less each one's halo along the width."""
        assert operands.source
        deep, high, wide = self.tilings
        new = min(wide.tile * wide.stride, wide.span)

        def start(row: Expr) -> Position:
            tile, d, h = unravel(row, (self.together, deep.span, high.span))
            own = self.place(at.but(tile=tile))
            return own.sample, first, *box_input(self.tilings, own, (d, h, wide.span - new))

        count = self.together * deep.span * high.span
        return Rows(operands.source.stage, operands.source.view, count, channels, new, start, wide.gap)

    def gradient_rows(self, operands: Operands, at: Index, first: Expr, channels: int) -> Rows:
        assert operands.gradient
        deep, high, wide = self.tilings

        def start(row: Expr) -> Position:
            tile, d, h = unravel(row, (self.together, deep.tile, high.tile))
            own = self.place(at.but(tile=tile))
            return own.sample, first, *box_voxel(self.tilings, own, (d, h, 0))

        count = self.together * deep.tile * high.tile
        return Rows(operands.gradient.stage, operands.gradient.view, count, channels, wide.tile, start, wide.spacing)

    def _number(self, at: Index) -> Expr:
        return (at.split * self.blocks + at.block) * self.together + at.get("tile", 0)


class Accumulation:
    """For each point of `task`, `outer` and `registers`: the sum over blocks of the sum over `steps` of `term`."""

    def __init__(self, task: Axes, blocks: int, outer: Axes, registers: Axes, steps: Axes, term: Element) -> None:
        self._task, self._outer, self._registers, self._steps = task, outer, registers, steps
        self._partial = reduce("partial", {**task, "block": blocks, **outer, **registers}, steps, term)
        self.stage = reduce("total", {**task, **outer, **registers}, {"block": blocks}, self._partial)

    def schedule(self, nest: Nest, consumer: Stage, ahead: Ahead | None = None, unroll: int = 4) -> None:
        unrolled = list(self._registers)[:-1]
        nest.compute_at(self.stage, consumer, list(self._task)[-1])
        nest.arrange(self.stage, ["block", *self._outer], unrolled)
        nest.compute_at(self._partial, self.stage, list(self._outer)[-1])
        *_, (last, size) = self._steps.items()
        unroll = divisor(size, unroll)
        nest.split(self._partial, last, "step", unroll)
        nest.arrange(self._partial, list(self._steps), ["step", *unrolled])
        nest.zero_before(self._partial, next(iter(self._steps)))
        at = Index(nest.variables(consumer, list(self._task)) | nest.variables(self.stage, ["block"]))
        for rows in ahead(at.but(block=at.block + 1)) if ahead else ():
            prefetch_rows(
                nest, rows, [(self.stage, self._outer)], (self._partial, {**self._steps, last: size // unroll})
            )


class Gathered:
    """The weights' gradient, from each split's `value`. `share` is the stage that a task ends in."""

    def __init__(
        self,
        operands: Operands,
        task: Axes,
        inner: Axes,
        value: Element,
        locate: Callable[[Index], tuple[Position, Expr]],
    ) -> None:
        self._task, self._inner, axes = task, inner, {**task, **inner}
        # Even a direct sum multiplies inputs by the zeros that fill a ragged box, and those may be infinite.
        result = functools.partial(Result, operands, locate=locate, may_spread="float" in operands.dtype)
        if task["split"] == 1:
            self._result = result(axes, value)
            self.share = self._result.stage
            return
        self.share = compute("share", axes, value)

        def total(at: Index) -> Expr:
            return functools.reduce(operator.add, (self.share(at, split=split) for split in range(task["split"])))

        self._result = result({**axes, "split": 1}, total)

    def nest(self) -> Nest:
        return self._result.nest()

    def function(self, nest: Nest) -> Any:
        nest.parallel(self.share, list(self._task))
        if self.share is not self._result.stage:
            nest.arrange(self._result.stage)
            nest.parallel(self._result.stage, [*self._task, next(iter(self._inner))])
        return self._result.function(nest)
