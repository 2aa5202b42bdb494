"""What the weight-gradient templates share.

The sum over the voxels is cut into splits, which threads take, and those into blocks, which are summed in registers.
The cuts follow from the shapes alone, so the bits do not depend on the threads, and no sum is long enough to drift.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.sizes import is_open, typical
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import ALWAYS, VOXEL, Axes, Element, Expr, Index, Stage, at_most, compute, index, reduce, unravel
from ....te_ops.toom_cook import Algorithm, Matrix
from ...nest import Nest
from ...template import ceil_div, divisor, even_part
from .prefetch import Rows, prefetch_rows
from .result import MOST_TRANSPOSED_LANES, Result, channel_of
from .tiling import BOXES, Tiling, box_input, box_voxel

SPLITS = (1, 2, 4, 8, 16, 32, 64, 128)
_BURST = 12  # prefetches at once, which a core's miss buffers hold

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

    def output(self, at: Index, voxel: Sequence[Expr]) -> list[Expr]:
        """Where a voxel of a tile lies in the output, perhaps past its end."""
        return box_voxel(self.tilings, self.place(at), voxel)

    def exists(self, at: Index, voxel: Sequence[Expr]) -> Expr:
        """Whether there is such a tile, and such a voxel of it."""
        axes = zip(self.output(at, voxel), self.tilings)
        return tirx.all(self._number(at) < self.tiles, *(index(to) < axis.size for to, axis in axes))

    def gradient(self, operands: Operands, at: Index, channel: Expr) -> Expr:
        """The output's gradient at a voxel of a tile, and 0 where that does not exist."""
        value = self.unguarded_gradient(operands, at, channel)
        return tirx.if_then_else(self.exists(at, at.on(VOXEL)), value, operands.constant(0))

    def unguarded_gradient(self, operands: Operands, at: Index, channel: Expr) -> Expr:
        assert operands.gradient
        return operands.gradient[(self.place(at).sample, channel, *self.output(at, at.on(VOXEL)))]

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


def matrices(algorithms: Mapping[str, Algorithm], kind: str) -> dict[str, Matrix]:
    """Along each axis. The "inputs" are the forward pass's, and the "outputs" and the "weights" their transposes."""
    forward = {axis: getattr(algorithm, kind) for axis, algorithm in algorithms.items()}
    return forward if kind == "inputs" else {axis: tuple(zip(*matrix)) for axis, matrix in forward.items()}


class Accumulation:
    """For each point of `task`, `outer` and `registers`: the sum over blocks of the sum over `steps` of `term`."""

    def __init__(self, task: Axes, blocks: int, outer: Axes, registers: Axes, steps: Axes, term: Element) -> None:
        self._outer, self._registers, self._steps = outer, registers, steps
        self._partial = reduce("partial", {**task, "block": blocks, **outer, **registers}, steps, term)
        self.stage = reduce("total", {**task, **outer, **registers}, {"block": blocks}, self._partial)

    def schedule(self, nest: Nest, task: Index, ahead: Ahead | None = None, unroll: int = 4) -> None:
        """`task` has the variables of the task's loops."""
        unrolled = list(self._registers)[:-1]
        nest.arrange(self.stage, ["block", *self._outer], unrolled)
        nest.compute_at(self._partial, self.stage, list(self._outer)[-1])
        *_, (last, size) = self._steps.items()
        unroll = divisor(size, unroll)
        nest.split(self._partial, last, "step", unroll)
        nest.arrange(self._partial, list(self._steps), ["step", *unrolled])
        nest.zero_before(self._partial, next(iter(self._steps)))
        at = Index(task | nest.variables(self.stage, ["block"]))
        steps, outer = list({**self._steps, last: size // unroll}.items()), [(self.stage, self._outer)]
        for rows in ahead(at.but(block=at.block + 1)) if ahead else ():
            # In the outermost loop that will do, since each works out an address among the multiply-adds.
            bursts = ((self._partial, dict(steps[:depth])) for depth in range(1, len(steps)))
            if not any(prefetch_rows(nest, rows, outer, loops, _BURST) for loops in bursts):
                prefetch_rows(nest, rows, outer, (self._partial, dict(steps)))

    def only_if(self, nest: Nest, task: Index, axis: str, condition: Element) -> None:
        """Skip the other steps along `axis`. `condition` sees the block, and the steps as far in as that one."""
        steps = list(self._steps)[: list(self._steps).index(axis) + 1]
        at = Index(task | nest.variables(self.stage, ["block"]) | nest.variables(self._partial, steps))
        nest.only_if(self._partial, axis, condition(at))


@dataclass(frozen=True)
class Stretches:
    """A task's weights as the result stores them: each stretch has every tap of some neighbouring input channels."""

    axes: Axes  # which run over the stretches of a task
    channels: int  # in each
    place: Callable[[Index, Expr], Sequence[Expr]]  # of one of them, and a lane: its filter and channel in the result
    find: Callable[[Index, Expr, Sequence[Expr]], Index]  # the point of the share with one of its channels and taps


class Gathered:
    """The weights' gradient, from the `share` of each split.

    A share has filters in its lanes, and the result has them outermost, so squares of it are transposed in registers.
    """

    def __init__(self, operands: Operands, task: Axes, share: Stage, stretches: Stretches, widest: int) -> None:
        shape = (stretches.channels, *operands.kernel.convolution.kernel)
        length = math.prod(shape)
        wide = min(length, widest, MOST_TRANSPOSED_LANES)
        self._task, self._share, self._is_split = task, share, task["split"] > 1
        self._outer = {axis: size for axis, size in task.items() if axis != "split"}
        self._squares = {**self._outer, **stretches.axes, "square": ceil_div(length, wide)}
        axes = {**self._squares, "lane": share.axes["lane"], "element": wide}

        def weight(at: Index) -> list[Expr]:
            return unravel(channel_of(at.square, at.element, length, wide), shape)

        def of_split(at: Index) -> Expr:
            channel, *taps = weight(at)
            return share(stretches.find(at, channel, taps), split=at.get("split", 0))

        def locate(at: Index) -> tuple[Position, Expr]:
            channel, *taps = weight(at)
            return (*stretches.place(at, channel), *taps), ALWAYS

        summed = {**self._squares, "element": wide, "lane": axes["lane"]}
        self._sums = reduce("sums", summed, {"split": task["split"]}, of_split) if self._is_split else None
        self._square = compute("square", axes, self._sums or of_split)
        # Even a direct sum multiplies inputs by the zeros that fill a ragged box, and those may be infinite.
        self._result = Result(operands, axes, self._square, locate, may_spread="float" in operands.dtype)

    def nest(self) -> tuple[Nest, Index]:
        """With the share in its tasks, and the variables of those."""
        nest, result = self._result.nest(), self._result.stage
        nest.arrange(result, unrolled=["lane"], vector="element")
        nest.compute_at(self._square, result, "square")
        nest.arrange(self._square, unrolled=["element"])
        if self._sums:
            nest.compute_at(self._sums, result, "square")
            nest.arrange(self._sums, ["split"], ["element"])
            nest.zero_before(self._sums, "split")
            return nest, nest.variables(self._share, list(self._task))
        outer = list(self._outer)
        nest.compute_at(self._share, result, outer[-1])
        return nest, nest.variables(result, outer).but(split=index(0))

    def function(self, nest: Nest) -> Any:
        if self._is_split:
            nest.parallel(self._share, list(self._task))
        nest.parallel(self._result.stage, list(self._squares if self._is_split else self._outer))
        return self._result.function(nest)
