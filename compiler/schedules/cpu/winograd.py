"""Winograd convolution with channels in the lanes.

A task takes a block of tiles through transform, product and inverse transform while the block is in cache, so no
transformed volume reaches memory.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ...target import Target
from ...te_ops import toom_cook
from ...te_ops.kernel import Kernel
from ...te_ops.operands import Array, Operands, Position, destination, weight
from ...te_ops.operators import Convolution
from ...te_ops.stages import Expr, Index, at_most, compute, index, unravel, within
from .nest import Nest
from .prefetch import Rows
from .product import Product, packed_axes
from .result import Columns, Result, channel_of
from .template import (
    Estimate,
    EstimatedTemplate,
    ceil_div,
    element_bytes,
    even_part,
    fits_registers,
    lanes_of,
    most_scalars,
    outer_product_cycles,
    vector_counts,
)
from .tiling import VOXEL, tilings
from .transform import Transform, algorithms, tile_choices, winograd_refusal

_RUN_CHANNELS = 64  # summed in one accumulator; more breaks the accuracy limit on inputs with a large mean


@dataclass(frozen=True)
class Winograd(EstimatedTemplate):
    name = "winograd"

    tile: tuple[int, ...]  # outputs of one tile along D, H and W
    rows: int  # the register tile is `rows` tiles by `vectors` vectors of filters
    vectors: int
    strips: int  # register tiles in a block, which share one reading of the weights
    panels: int  # register tiles of filters whose products are held at once
    shared: bool  # transform the input in a pass of its own, so that threads can divide the filters too

    @classmethod
    def refusal(cls, kernel: Kernel, target: Target) -> str | None:
        return winograd_refusal(kernel) if isinstance(kernel.operator, Convolution) else "it is for convolutions"

    @classmethod
    def space(cls, kernel: Kernel, target: Target) -> dict[str, Sequence[Any]]:
        return {
            "tile": tile_choices(kernel.operator),
            "rows": range(1, 15),
            "vectors": range(1, 5),
            "strips": (1, 2, 3, 4, 6, 8, 12, 16),
            "panels": (1, 2, 3, 4, 8),
            "shared": (False, True),
        }

    def is_legal(self, kernel: Kernel, target: Target) -> bool:
        return fits_registers(self.rows, self.vectors, target)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        columns = Columns(kernel, 1, kernel.operator.group_filters, lanes_of(kernel, target)).count

        def variants(tile: tuple[int, ...], strip_limits: Sequence[int], panel_limits: Sequence[int]) -> list[Self]:
            tiles, found = _Plan(cls(tile, 1, 1, 1, 1, False), kernel, target).tiles, []
            for vectors, most_strips in itertools.product(vector_counts(columns), strip_limits):
                most_rows = min(most_scalars(vectors, target), 14)
                block = even_part(tiles, most_strips * most_rows)
                rows = even_part(block, most_rows)
                for most_panels, shared in itertools.product(panel_limits, (False, True)):
                    panels = even_part(ceil_div(columns, vectors), most_panels)
                    found.append(cls(tile, rows, vectors, ceil_div(block, rows), panels, shared))
            return found

        rough = [cls.best(variants(tile, (3, 8), (2,)), kernel, target) for tile in tile_choices(kernel.operator)]
        tiles = [knobs.tile for knobs in sorted(rough, key=lambda knobs: knobs.cycles(kernel, target))[:4]]
        candidates: list[Self] = []
        for tile in tiles:
            candidates += variants(tile, (1, 2, 3, 4, 6, 8), (1, 2, 4))
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: Target) -> Estimate:
        return _Plan(self, kernel, target).estimate(target)

    def schedule(self, kernel: Kernel, target: Target) -> Any:
        plan, operands = _Plan(self, kernel, target), Operands(kernel)
        columns, lanes = plan.columns, plan.in_lanes
        block = {"sample": plan.samples, "block": plan.blocks, "group": columns.groups}
        task = {**block, "part": columns.parts}

        def window(at: Index) -> Expr:
            sample, *tiles = plan.place(at, at.tile)
            voxel = [axis.input(tile, own) for axis, tile, own in zip(plan.tilings, tiles, at.on(VOXEL))]
            return operands.read_padded((sample, at.group * plan.channels + plan.channel(at.line, at.lane), *voxel))

        def transformed(at: Index) -> Expr:
            line = at.run * plan.run_lines + at.channel // lanes
            return tiles(at, tile=at.strip * self.rows + at.row, line=line, lane=at.channel % lanes)

        def locate(at: Index) -> tuple[Position, Expr]:
            tile = at.strip * self.rows + at.row
            sample, *tiles = plan.place(at, tile)
            own = [axis.output(tile, point) for axis, tile, point in zip(plan.tilings, tiles, at.on(VOXEL))]
            voxel = destination(kernel, own, columns.phase(at))
            assert kernel.result
            inside = tirx.all(index(at.block * plan.block + tile) < plan.tiles, within(voxel, kernel.result.shape[2:]))
            return (sample, columns.channel(at), *voxel), inside

        axes = {**block, **plan.points, "tile": plan.block, "line": plan.lines, "lane": lanes}
        forward = Transform("input", axes, plan.matrices("inputs", "whd"), window, load_once=True)
        tiles = compute("tiles", axes, forward.value)
        product = Product(
            operands.dtype, task, plan.points, self.strips, self.rows, columns, plan.runs, plan.steps, transformed
        )
        axes = {**task, "strip": self.strips, "row": self.rows, "panel": self.panels, "vector": self.vectors}
        axes |= {**dict(zip(VOXEL, self.tile)), "lane": columns.lanes}
        inverse = Transform("output", axes, plan.matrices("outputs", "dhw"), product)
        result = Result(operands, axes, inverse.value, locate, columns, summed=["strip", "row", *VOXEL])

        nest = result.nest(product.weights)
        inverse.schedule(nest, result.stage, ["strip", "row", "panel", "vector"])
        result.sum_statistics_at(nest, "vector")
        product.schedule(
            nest, result.stage, plan.rows_ahead(nest.variables(result.stage, list(task)), operands, result)
        )
        if not self.shared:
            nest.compute_at(tiles, result.stage, "group")
        forward.schedule(nest, tiles, ["tile", "line"])
        if self.shared:
            nest.parallel(tiles, [*block, "tile"])
        nest.parallel(result.stage, list(task if self.shared else block))
        nest.pad(tiles, "w")
        return result.function(nest)

    def packing(self, kernel: Kernel, target: Target) -> Any:
        assert kernel.weights
        plan, weights = _Plan(self, kernel, target), Array("weights", kernel.weights)
        columns, lanes = plan.columns, plan.in_lanes

        def taps(at: Index) -> Expr:
            line = at.run * plan.run_lines + at.channel // lanes
            channel = plan.channel(line, at.channel % lanes)
            value = weight(weights, kernel, (at.group, columns.filter(at), channel), columns.phase(at), at.on(VOXEL))
            # A channel that an overlapping vector repeats must count once.
            return tirx.if_then_else(channel >= line * lanes, value, Operands(kernel).constant(0))

        axes = packed_axes(columns, plan.points, plan.runs, plan.steps)
        transform = Transform("taps", axes, plan.matrices("weights", "whd"), taps, load_once=True)
        packed = compute("packed", axes, transform.value)
        nest = Nest([weights.stage, packed])
        transform.schedule(nest, packed, ["group", "part", "panel", "run", "channel", "vector"])
        nest.parallel(packed, ["group", "part", "panel", "run"])
        return nest.function()


class _Plan:
    """The sizes that follow from the knobs."""

    def __init__(self, knobs: Winograd, kernel: Kernel, target: Target) -> None:
        convolution, widest = kernel.operator, lanes_of(kernel, target)
        self.knobs, self.kernel = knobs, kernel
        self.tilings = tilings(convolution, knobs.tile)
        self.algorithms = algorithms(self.tilings)
        self.points = {axis: algorithm.points for axis, algorithm in self.algorithms.items()}
        self.columns = Columns(
            kernel, convolution.groups, convolution.group_filters, widest, knobs.vectors, knobs.panels
        )

        # A block may straddle samples, unless it keeps the statistics of one.
        self.samples = convolution.batch if kernel.norm else 1
        self.grid = [convolution.batch // self.samples, *(axis.count for axis in self.tilings)]
        self.tiles = math.prod(self.grid)
        self.block = knobs.strips * knobs.rows
        self.blocks = ceil_div(self.tiles, self.block)

        # A line is one vector of input channels.
        self.channels = convolution.group_channels
        self.in_lanes = min(widest, self.channels)
        needed = ceil_div(self.channels, self.in_lanes)
        self.run_lines = even_part(needed, _RUN_CHANNELS // self.in_lanes)
        self.runs = {"run": ceil_div(needed, self.run_lines)}
        self.steps = {"channel": self.run_lines * self.in_lanes}
        self.lines = self.runs["run"] * self.run_lines

    def matrices(self, kind: str, order: str) -> dict[str, toom_cook.Matrix]:
        return {axis: getattr(self.algorithms[axis], kind) for axis in order}

    def channel(self, line: Expr, lane: Expr) -> Expr:
        return channel_of(line, lane, self.channels, self.in_lanes)

    def place(self, at: Index, tile: Expr) -> list[Expr]:
        """The sample, and the tile's number along each axis. Tiles past the last one repeat it."""
        sample, *tiles = unravel(at_most(at.block * self.block + tile, self.tiles - 1), self.grid)
        return [at.sample + sample, *tiles]

    def rows_ahead(self, task: Index, operands: Operands, result: Result) -> list[Rows]:
        """What this task will write and, unless a pass of its own reads it, the input of the next block."""
        assert operands.source
        knobs, columns, (deep, high, wide) = self.knobs, self.columns, self.tilings

        def written(row: Expr) -> Index:
            strip, row, d, h = unravel(row, (knobs.strips, knobs.rows, deep.tile, high.tile))
            return task.but(strip=strip, row=row, d=d, h=h)

        def read(row: Expr) -> Position:
            share = ceil_div(self.block, columns.parts)
            tile, d, h = unravel(row, (share, deep.span, high.span))
            sample, *tiles = self.place(task.but(block=task.block + 1), task.part * share + tile)
            local = (d, h, wide.span - new)
            return (
                sample,
                task.group * self.channels,
                *(a.input(t, own) for a, t, own in zip(self.tilings, tiles, local)),
            )

        rows = [result.rows(self.block * deep.tile * high.tile, columns.in_part, wide.tile, written, wide.spacing)]
        if not knobs.shared:
            new = min(wide.tile * wide.stride, wide.span)  # the rest is the halo of the tile before
            count = ceil_div(self.block, columns.parts) * deep.span * high.span
            rows.append(Rows(operands.source.stage, operands.source.view, count, self.channels, new, read, wide.gap))
        return rows

    def estimate(self, target: Target) -> Estimate:
        knobs, columns, size = self.knobs, self.columns, element_bytes(self.kernel)
        points, depth = math.prod(self.points.values()), self.lines * self.in_lanes
        panels = columns.parts * columns.panels
        blocks = self.samples * self.blocks * columns.groups
        vector_bytes = target.vector_bytes

        register_tile = outer_product_cycles(knobs.rows, knobs.vectors) * depth
        register_tile += self.runs["run"] * (knobs.rows * knobs.vectors + 10)
        product = points * panels * knobs.strips * register_tile
        passes = sum(tile > 1 for tile in knobs.tile)
        transforms = self.block * points * (self.lines * (1.5 * passes + 1) + panels * knobs.vectors * (passes + 0.5))

        weights = points * depth * panels * knobs.vectors * vector_bytes
        tiles = points * self.block * depth * size
        products = points * self.block * knobs.panels * knobs.vectors * vector_bytes
        if max(self.kernel.operator.stride) > 1:
            # Little of a window is then the halo of the tile before, and its many points crowd the second cache.
            transforms *= 1.5 * (1 + math.log2(max(1, tiles / (2 * target.l2_bytes))) * (not knobs.shared))
        held = tiles + products + weights / columns.parts
        missed = min(1, max(0, 2 * held / target.l2_bytes - 1))
        scratch = missed * ((1 + columns.parts) * tiles + columns.parts * products) + knobs.shared * 2 * tiles
        if knobs.shared and blocks * tiles > target.l3_bytes / 2:
            scratch += 6 * tiles
        near = target.l3_bytes_per_cycle if weights < target.l3_bytes / 2 else target.memory_bytes_per_cycle
        first = weights * columns.groups / target.memory_bytes_per_cycle
        streaming = first + (blocks - columns.groups) * weights / near * (held + weights > target.l2_bytes)
        total = math.hypot(blocks * product, streaming) + blocks * (
            transforms + scratch / target.l3_bytes_per_cycle / 2
        )
        return Estimate(
            work=total + (0 if self.kernel.constant_weights else 2.5 * first),
            tasks=blocks * (columns.parts if knobs.shared else 1),
            multiply_adds=blocks * points * panels * knobs.vectors * self.block * depth,
            accumulators=knobs.rows * knobs.vectors,
            inner_bytes=self.block * depth * size + self.steps["channel"] * knobs.vectors * vector_bytes,
            task_bytes=held,
        )
