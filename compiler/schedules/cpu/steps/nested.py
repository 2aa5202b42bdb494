"""Winograd convolution an axis at a time, on boxes of tiles that are one tile deep: the stages, and their work.

The depth is transformed first, then the height of one such plane, and then the width of one such row, whose products
are transformed back at once. So neighbouring tiles share the first two passes over their halos, each pass walks memory
in order, and what the product reads and writes stays in the first cache.
"""

import math
from collections.abc import Sequence

from ....ir.sizes import is_unknown
from ....prices import Work
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import VOXEL, Expr, Index, compute, within
from ...nest import Nest
from .prefetch import Loop, Rows
from .product import Product, ProductKnobs
from .result import Result
from .tiling import box_axes, box_input, box_limits, box_voxel, winograd_tilings
from .transform import along
from .winograd_tiles import Plan

_FILTERS = ["panel", "vector"]


class Box:
    """Its tiles are the plan's `rows` along the width by its `strips` along the height.

    The sizes are in vectors: what each pass writes, or on the way back reads.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, (deep, high, wide) = plan, plan.points.values()
        self.tile = tile = [axis.tile for axis in plan.tilings]
        self.tilings = winograd_tilings(plan.kernel, (tile[0], tile[1] * plan.strips, tile[2] * plan.rows))
        self.axes = {**box_axes(plan.kernel.convolution, self.tilings), "group": plan.columns.groups, "part": 1}
        self.count = math.prod(self.axes.values())

        self.planes = deep * self.tilings[1].span * self.tilings[2].span * plan.lines
        self.rows = deep * high * plan.strips * self.tilings[2].span * plan.lines
        self.tiles, self.products = (deep * high * wide * plan.block * n for n in (plan.lines, plan.column_vectors))
        self.rows_back = self.products * tile[2] / wide
        self.planes_back = self.rows_back * tile[1] / high
        self.weights = plan.weight_points * plan.depth * plan.column_vectors
        self.of_one_row = (self.tiles + self.products) / (deep * high)
        self.of_one_plane = (self.rows + self.rows_back) / deep + self.of_one_row

    @property
    def work(self) -> Work:
        d, h, w = (1.5 * algorithm.effort for algorithm in self.plan.algorithms.values())
        forward = (d + 1) * self.planes + h * self.rows + w * self.tiles
        inverse = w * self.products + h * self.rows_back + d * self.planes_back
        # Along an open width, the transforms skip the tiles that lie outside.
        is_skipped = is_unknown(self.plan.kernel.convolution.volume[2])
        inside = self.plan.tilings[2].count / (self.tilings[2].count * self.plan.rows) if is_skipped else 1
        return self.plan.product_work + inside * Work(forward=forward, inverse=inverse)


class NestedStages:
    """`summed` has the axes over which one partial sum of the statistics runs."""

    def __init__(self, box: Box, knobs: ProductKnobs, summed: Sequence[str]) -> None:
        plan, boxes, tile, task = box.plan, box.tilings, box.tile, box.axes
        kernel, columns, points = plan.kernel, plan.columns, plan.points
        self._box, self.operands = box, Operands(kernel)
        forward, inverse = (plan.matrices(kind, "dhw") for kind in ("inputs", "outputs"))

        def padded(at: Index) -> Expr:
            channel = at.group * plan.channels + plan.channel(at.line, at.lane)
            return self.operands.read_padded((at.sample, channel, *box_input(boxes, at, at.on(VOXEL))))

        def of_strip(at: Index) -> Expr:
            return self.planes(at, h=boxes[1].local(at.strip * tile[1], at.h))

        def of_tile(at: Index) -> Expr:
            return self._rows(at, w=boxes[2].local(at.row * tile[2], at.w))

        def transformed(at: Index) -> Expr:
            return self._tiles(plan.in_lines(at))

        def locate(at: Index) -> tuple[Position, Expr]:
            voxel = [at.d, at.strip * tile[1] + at.h, at.row * tile[2] + at.w]
            landed = destination(kernel, box_voxel(boxes, at, voxel), columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, kernel.finished_volume)

        channels = {"line": plan.lines, "lane": plan.in_lanes}
        axes = {**task, **{name: axis.span for name, axis in zip(VOXEL, boxes)}, **channels}
        self._window = compute("window", axes, padded)
        self.planes = compute("planes", {**axes, "d": points["d"]}, along("d", forward["d"], self._window))
        row = {**task, "d": points["d"], "h": points["h"]}
        axes = {**row, "strip": plan.strips, "w": boxes[2].span, **channels}
        self._rows = compute("rows", axes, along("h", forward["h"], of_strip))
        axes = {**row, "w": points["w"], "strip": plan.strips, "row": plan.rows, **channels}
        self._tiles = compute("tiles", axes, plan.stored(along("w", forward["w"], of_tile)))
        sums = plan.strips, plan.rows, plan.runs, plan.steps
        self.product = Product(knobs, plan.packed_format(), row, {"w": points["w"]}, *sums, transformed)

        filters = {"panel": columns.panels, "vector": columns.vectors, "lane": columns.lanes}
        outputs = {"row": plan.rows, "w": tile[2], **filters}
        axes = {**row, "strip": plan.strips, **outputs}
        self._rows_back = compute("rows_back", axes, along("w", inverse["w"], self.product))
        axes = {**task, "d": points["d"], "strip": plan.strips, "h": tile[1], **outputs}
        self.planes_back = compute("planes_back", axes, along("h", inverse["h"], self._rows_back))
        axes = {**task, "strip": plan.strips, "h": tile[1], "row": plan.rows, "w": tile[2], "d": tile[0], **filters}
        value = along("d", inverse["d"], self.planes_back)
        self.result = Result(self.operands, axes, value, locate, columns, summed, summed_at="h", may_spread=True)

    def nest(self) -> Nest:
        """With the last pass scheduled."""
        nest = self.result.nest(self.product.weights)
        nest.arrange(self.result.stage, _FILTERS, ["d"])
        self.result.sum_statistics(nest)
        nest.only_within(self.result.stage, "row", self._of_row)
        return nest

    def schedule_plane(self, nest: Nest, outer: Sequence[str], task: Index, ahead: Sequence[Rows] = ()) -> list[Loop]:
        """One point of the depth in each iteration of the loops `outer`. Returns the loops over its rows."""
        points, rows_back = self._box.plan.points, self._rows_back
        nest.arrange(self.planes_back, [*outer, "strip", "row", "w", *_FILTERS], ["h"])
        nest.compute_at(rows_back, self.planes_back, outer[-1])
        nest.arrange(rows_back, ["h", "strip", "row", *_FILTERS], ["w"])
        around: list[Loop] = [(self.planes_back, {"d": points["d"]}), (rows_back, {"h": points["h"]})]
        self.product.schedule(nest, rows_back, ahead, around=around, task=task)
        nest.compute_at(self._tiles, rows_back, "h")
        nest.arrange(self._tiles, ["strip", "row", "line"], ["w"])
        nest.compute_at(self._rows, self.planes_back, outer[-1])
        nest.arrange(self._rows, ["strip", "w", "line"], ["h"])
        for stage, axis in ((self._rows, "h"), (self._tiles, "w"), (rows_back, "h"), (self.planes_back, "d")):
            nest.pad(stage, axis)
        for stage in (self._rows, self._tiles, rows_back, self.planes_back):
            nest.only_within(stage, "strip", self.limits, task)
        for stage in (self._tiles, rows_back, self.planes_back):
            nest.only_within(stage, "row", self._of_row, task)
        nest.only_within(self._rows, "w", self._of_input, task)
        self.product.skip_strips(nest, self.limits, task)
        return around[1:]

    def schedule_first_pass(self, nest: Nest, task: Index | None = None) -> None:
        """`task` has the variables of the box, unless the pass has loops of its own over the boxes."""
        nest.arrange(self.planes, ["h", "w", "line"], ["d"])
        nest.compute_at(self._window, self.planes, "line")
        nest.arrange(self._window, unrolled=["d"])
        nest.pad(self.planes, "d")
        nest.only_within(self.planes, "w", self._of_input, task)

    def limits(self, at: Index) -> list[tuple[Expr, int]]:
        """Of a strip, where the height is open."""
        return box_limits(self._box.tilings, at, (0, at.strip * self._box.tile[1], 0))[1:2]

    def _of_row(self, at: Index) -> list[tuple[Expr, int]]:
        """Where the width is open. The product still takes every row, but no other row depends on those outside."""
        return box_limits(self._box.tilings, at, (0, 0, at.row * self._box.tile[2]))[2:]

    def _of_input(self, at: Index) -> list[tuple[Expr, int]]:
        """Those of the first row that reads this place along the width."""
        step = self._box.tilings[2].local(self._box.tile[2], 0)
        return self._of_row(at.but(row=(at.w + step - self._box.plan.tilings[2].span) // step))
