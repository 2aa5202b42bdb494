"""How a launch shares a layer's outputs among its blocks, warps and lanes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import WARP
from .atom import MMA
from .statements import Code, Condition, all_of, below, unravel


@dataclass(frozen=True)
class Tiling:
    """A *patch* is the 16 voxels that are the rows of one MMA. A warp has a line of patches, and a block a *box*.

    A group's *columns* are its filters, for one phase after another. They are dealt out so that each lane ends with
    runs of neighbouring ones, and stores 16 bytes at once.
    """

    batch: int
    groups: int
    columns: int
    volume: tuple[int, ...]
    width: int  # of a patch
    along: int  # the axis of a warp's line
    patches: int  # in that line
    warps: tuple[int, ...]  # of a box, along each axis
    warp_columns: int
    column_warps: int  # of a block, for each place in the box
    run: int  # columns

    @property
    def patch(self) -> tuple[int, int, int]:
        return 1, MMA.rows // self.width, self.width

    @functools.cached_property
    def line(self) -> tuple[int, ...]:
        return tuple(size * (self.patches if axis == self.along else 1) for axis, size in enumerate(self.patch))

    @property
    def patch_starts(self) -> range:
        """Along the line."""
        return range(0, self.line[self.along], self.patch[self.along])

    @functools.cached_property
    def box(self) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip(self.line, self.warps))

    @functools.cached_property
    def boxes(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.volume, self.box))

    @property
    def block_columns(self) -> int:
        return self.warp_columns * self.column_warps

    @property
    def column_blocks(self) -> int:
        return ceil_div(self.columns, self.block_columns)

    @property
    def blocks(self) -> int:
        return self.batch * math.prod(self.boxes) * self.groups * self.column_blocks

    @property
    def threads(self) -> int:
        return WARP * math.prod(self.warps) * self.column_warps

    @property
    def lane_rows(self) -> int:
        return 2 * self.patches

    @property
    def lane_columns(self) -> int:
        return self.warp_columns // 4

    def seat(self, code: Code, block: Expr, thread: Expr) -> "Seat":
        """Neighbouring blocks share a box, so that it comes from memory once."""
        sizes = [self.batch, math.prod(self.boxes), self.groups, self.column_blocks]
        sample, box, group, column_block = map(code.named, unravel(block, sizes), ("sample", "box", "group", "columns"))
        column_warp, warp, lane = map(code.named, unravel(thread, [self.column_warps, math.prod(self.warps), WARP]))
        origin = [code.named(at * size, "origin") for at, size in zip(unravel(box, self.boxes), self.box)]
        in_box = [code.named(at * size) for at, size in zip(unravel(warp, self.warps), self.line)]
        tile = code.named(column_block * self.column_warps + column_warp, "tile")
        return Seat(self, thread, sample, box, group, column_block, origin, warp, column_warp, tile, in_box, lane)


def dealt_column(run: int, pair: Expr, number: Expr) -> Expr:
    """Among a warp's columns, one of those of the lanes that hold that pair of each MMA's columns."""
    which_run, within = unravel(number, [0, run])
    return (4 * which_run + pair) * run + within


@dataclass(frozen=True)
class Seat:
    """What one thread has of a tiling."""

    tiling: Tiling
    thread: Expr
    sample: Expr
    box: Expr
    group: Expr
    column_block: Expr
    origin: Sequence[Expr]  # of the box
    warp: Expr  # among the box's
    column_warp: Expr
    tile: Expr  # of columns: the warp's, among the group's
    in_box: Sequence[Expr]  # where the warp's line starts
    lane: Expr

    def row_in_box(self, row: Expr) -> list[Expr]:
        """Where a row of the warp's first patch lies."""
        return [start + at for start, at in zip(self.in_box, [0, *unravel(row, self.tiling.patch[1:])])]

    def row_step(self, row: Expr) -> list[Expr]:
        """From the lane's first row to another."""
        tiling, (patch, lower) = self.tiling, unravel(row, [self.tiling.patches, 2])
        steps = [lower * step for step in (0, *divmod(MMA.rows // 2, tiling.width))]
        steps[tiling.along] += patch * tiling.patch[tiling.along]
        return steps

    def first_voxel(self) -> list[Expr]:
        return [start + at for start, at in zip(self.origin, self.row_in_box(MMA.sums_of(self.lane)[0]))]

    def has_voxel(self, voxel: Sequence[Expr]) -> Condition:
        axes = zip(voxel, self.tiling.volume, self.tiling.box)
        return all_of(*(size % box == 0 or below(at, size) for at, size, box in axes))

    def column_in_warp(self, number: Expr) -> Expr:
        """Of one of the lane's columns."""
        return dealt_column(self.tiling.run, MMA.sums_of(self.lane)[1], number)

    def column(self, number: Expr) -> Expr:
        return self.tile * self.tiling.warp_columns + self.column_in_warp(number)

    def has_column(self, column: Expr) -> Condition:
        return self.tiling.columns % self.tiling.block_columns == 0 or below(column, self.tiling.columns)
