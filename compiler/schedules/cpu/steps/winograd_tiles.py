"""Winograd convolution along all three axes, with channels in the lanes: the sizes, the stages and the weights.

Its two templates differ in where the stages are computed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....prices import Work
from ....target import CpuTarget
from ....te_ops import toom_cook
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import VOXEL, Axes, Element, Expr, Index, at_most, compute, index, unravel, within
from ...nest import Nest
from ...template import ceil_div, divisor, even_part, lanes_of
from ..estimate import most_scalars, register_tile
from .panels import Panels, channel_in_line, panels
from .product import Product, ProductKnobs, takes_pairs
from .result import Columns, Result
from .slabs import in_bfloat16
from .tiling import tilings, winograd_tilings
from .transform import Transform, algorithms, is_gentle, weight_matrices

_Product = TypeVar("_Product", bound=Product)

_RUN_CHANNELS = 64  # summed in one accumulator; more breaks the accuracy limit on inputs with a large mean
_LEAST_BLOCK = 4  # tiles; with fewer the product waits for its weights, whichever cache they are in


def tile_grid(kernel: Kernel, tile: Sequence[int]) -> list[int]:
    """The samples and the tiles that blocks are cut from. A block that keeps statistics stays in one sample."""
    return [1 if kernel.norm else kernel.convolution.batch, *_tile_counts(kernel.convolution, tuple(tile))]


@functools.lru_cache(maxsize=256)  # a default asks for each tile's dozens of times
def _tile_counts(convolution: Convolution, tile: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis.count for axis in tilings(convolution, tile))


def even_block(tiles: int, most_strips: int, vectors: int, target: CpuTarget) -> tuple[int, int]:
    """The rows and the strips that waste the fewest tiles."""
    most_rows = min(most_scalars(vectors, target), 14)
    block = even_part(tiles, max(most_strips * most_rows, _LEAST_BLOCK))
    rows = even_part(block, most_rows)
    return rows, ceil_div(block, rows)


@functools.cache
def _runs(channels: int, places: int) -> tuple[int, int]:
    """How many, and how long: they cover the channels within the places that hold them. Steps unroll by four."""
    lengths = [own for own in range(1, _RUN_CHANNELS + 1) if ceil_div(channels, own) * own <= places]
    length = min(lengths, key=lambda own: ceil_div(channels, own) * (own + 4 + own / divisor(own, 4) / 4))
    return ceil_div(channels, length), length


class Plan:
    """The sizes that follow from the knobs."""

    def __init__(
        self, kernel: Kernel, target: CpuTarget, tile: Sequence[int], rows: int, vectors: int, strips: int, panels: int
    ) -> None:
        convolution, widest = kernel.convolution, lanes_of(kernel, target)
        self.kernel, self.rows, self.strips = kernel, rows, strips
        self.tilings = winograd_tilings(kernel, tile)
        self.algorithms = algorithms(self.tilings)
        self.points = {axis: algorithm.points for axis, algorithm in self.algorithms.items()}
        self._of_weights = weight_matrices(self.algorithms, "whd")
        self.weight_points = math.prod(map(len, self._of_weights.values()))
        self.passes = sum(own.effort for own, size in zip(self.algorithms.values(), tile) if size > 1)
        self.columns = Columns(
            kernel.phase_counts, convolution.groups, convolution.group_filters, widest, vectors, panels
        )

        self.grid = tile_grid(kernel, tile)
        self.tiles, self.block = math.prod(self.grid), strips * rows
        self.blocks = {"sample": convolution.batch // self.grid[0], "block": ceil_div(self.tiles, self.block)}

        # A line is one vector of input channels.
        self.channels = convolution.group_channels
        self.in_lanes = min(widest, self.channels)
        self.lines = ceil_div(self.channels, self.in_lanes)
        self.paired = takes_pairs(kernel, target) and is_gentle(self.algorithms.values())
        runs, length = _runs(self.channels >> self.paired, self.lines * self.in_lanes >> self.paired)
        self.runs, self.steps = {"run": runs}, {"channel": length << self.paired}
        self.depth = runs * length  # steps of the sum, and words of a tile at one point

    def stored(self, element: Element) -> Element:
        """A transformed input, as the product reads it."""
        return in_bfloat16(element) if self.paired else element

    def matrices(self, kind: str, order: str) -> dict[str, toom_cook.Matrix]:
        return {axis: getattr(self.algorithms[axis], kind) for axis in order}

    def channel(self, line: Expr, lane: Expr) -> Expr:
        return channel_in_line(line, lane, self.channels, self.in_lanes)

    def in_lines(self, at: Index) -> Index:
        """With the line and the lane that hold a step of a run."""
        place = self.lines * self.in_lanes - (self.depth << self.paired) + at.run * self.steps["channel"] + at.channel
        return at.but(line=place // self.in_lanes, lane=place % self.in_lanes)

    def place(self, at: Index, tile: Expr) -> list[Expr]:
        """The sample, and the tile's number along each axis. Tiles past the last one repeat it."""
        sample, *tiles = unravel(at_most(at.block * self.block + tile, self.tiles - 1), self.grid)
        return [at.sample + sample, *tiles]

    @property
    def column_vectors(self) -> int:
        """Of one group, the wasted ones included."""
        return self.columns.parts * self.columns.panels * self.columns.vectors

    @property
    def product_work(self) -> Work:
        """For one block."""
        vectors = self.columns.vectors
        one = register_tile(self.rows, vectors, self.depth, self.runs["run"] * (self.rows * vectors + 10))
        return math.prod(self.points.values()) * self.column_vectors // vectors * self.strips * one

    @property
    def transform_work(self) -> Work:
        """For one block, both ways."""
        forward, inverse = (
            self.lines * (1.5 * self.passes + 1 + 2 * self.paired),
            self.column_vectors * (self.passes + 0.5),
        )
        return self.block * math.prod(self.points.values()) * Work(forward=forward, inverse=inverse)

    def packed_format(self) -> Panels:
        return panels(
            self.kernel, self.columns, self.runs | self.steps, self._of_weights, self.in_lanes, paired=self.paired
        )


class Stages(Generic[_Product]):
    """The transformed tiles are stored by `matrices`: the axes of the blocks, the group and the points, in any order.

    `kind` is the product's class, and `summed` the axes over which one partial sum of the statistics runs.
    """

    def __init__(
        self, plan: Plan, knobs: ProductKnobs, matrices: Axes, kind: type[_Product], summed: Sequence[str]
    ) -> None:
        kernel, columns, lanes = plan.kernel, plan.columns, plan.in_lanes
        self.operands = operands = Operands(kernel)
        self.task = task = {**plan.blocks, "group": columns.groups, "part": columns.parts}

        def window(at: Index) -> Expr:
            sample, *tiles = plan.place(at, at.tile)
            voxel = [axis.input(tile, own) for axis, tile, own in zip(plan.tilings, tiles, at.on(VOXEL))]
            return operands.read_padded((sample, at.group * plan.channels + plan.channel(at.line, at.lane), *voxel))

        def transformed(at: Index) -> Expr:
            return self.tiles(plan.in_lines(at), tile=at.strip * plan.rows + at.row)

        def locate(at: Index) -> tuple[Position, Expr]:
            tile = at.strip * plan.rows + at.row
            sample, *tiles = plan.place(at, tile)
            own = [axis.output(tile, point) for axis, tile, point in zip(plan.tilings, tiles, at.on(VOXEL))]
            voxel = destination(kernel, own, columns.phase(at))
            inside = tirx.all(index(at.block * plan.block + tile) < plan.tiles, within(voxel, kernel.finished_volume))
            return (sample, columns.channel(at), *voxel), inside

        axes = {**matrices, "tile": plan.block, "line": plan.lines, "lane": lanes}
        self.forward = Transform("input", axes, plan.matrices("inputs", "whd"), window, load_once=True)
        self.tiles = compute("tiles", axes, plan.stored(self.forward.value))
        self.product = kind(
            knobs, plan.packed_format(), task, plan.points, plan.strips, plan.rows, plan.runs, plan.steps, transformed
        )
        axes = {**task, "strip": plan.strips, "row": plan.rows, "panel": columns.panels, "vector": columns.vectors}
        axes |= {**{name: axis.tile for name, axis in zip(VOXEL, plan.tilings)}, "lane": columns.lanes}
        self.inverse = Transform("output", axes, plan.matrices("outputs", "dhw"), self.product)
        self.result = Result(operands, axes, self.inverse.value, locate, columns, summed, "vector", may_spread=True)
        self._plan = plan

    def skip_the_excess(self, nest: Nest, task: Index) -> None:
        """The strips of the last block that hold no tile."""
        plan = self._plan

        def limits(at: Index) -> list[tuple[Expr, int]]:
            strip = at.strip if "strip" in at else at.tile // plan.rows
            return [(at.block * plan.block + strip * plan.rows, plan.tiles)]

        nest.only_within(self.tiles, "tile", limits, task)
        self.product.skip_strips(nest, limits, task)
        nest.only_within(self.result.stage, "strip", limits)
