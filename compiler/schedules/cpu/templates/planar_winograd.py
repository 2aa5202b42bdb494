"""Winograd along depth and height for narrow layers. The lanes and the plain taps stay along the width.

A task is one tile, a row long. Its depth is transformed first; then each of those planes goes through the height's
transform, the product and back while it is in the first cache.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.sizes import typical
from ....prices import NOMINAL, Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import Expr, Index, Stage, compute, reduce
from ...nest import CACHE_LINE
from ...template import ceil_div, element_bytes, even_part
from ..estimate import Estimate, fits_registers
from ..families import AlongWidth, Transforming
from ..steps.panels import Panels, panels
from ..steps.result import Result
from ..steps.tiling import Tiling, box_input, box_voxel, winograd_tilings, with_width_in_lanes
from ..steps.transform import algorithms, along, plane_refusal, plane_tiles
from .planar import Strips, column, exists, register_tiles, scalar_columns

_BAND = 8  # tiles along the height before a step in depth, so that both halos are still in cache


@dataclass(frozen=True)
class PlanarWinograd(Transforming, AlongWidth):
    name = "planar_winograd"
    computes = Convolution

    tile: tuple[int, ...]  # outputs of one task along D and H
    width: int  # and along W
    filters: int  # the register tile is `filters` output channels by `vectors` vectors along the width
    vectors: int

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        return "it has no stride along the width" if kernel.convolution.stride[2] > 1 else plane_refusal(kernel)

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        widths = sorted({even_part(kernel.convolution.out_volume[2], most) for most in (64, 96, 128, 192, 256, 512)})
        return {
            "tile": plane_tiles(kernel.convolution),
            "width": widths,
            "filters": range(1, 13),
            "vectors": range(1, 9),
        }

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.filters, self.vectors, target) and self.width <= kernel.convolution.out_volume[2]

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        space = cls.space(kernel, target)
        choices = itertools.product(space["tile"], space["width"], register_tiles(kernel, target))
        return cls.best((cls(tile, width, *registers) for tile, width, registers in choices), kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, boxes, columns = kernel.convolution, self._boxes(kernel), scalar_columns(kernel, self.filters)
        strips, (deep, high) = Strips.of(self.width, self.vectors, kernel, target), _points(boxes).values()
        tasks = convolution.batch * convolution.groups * math.prod(axis.count for axis in boxes)
        depth, products = (
            convolution.group_channels * convolution.kernel[2],
            deep * high * columns.panels * strips.count,
        )
        inputs = convolution.group_channels * ceil_div(boxes[2].span, strips.lanes)
        outputs = columns.panels * self.filters * strips.count * strips.vectors
        plane = high * (inputs + outputs) * target.vector_bytes
        held = deep * (boxes[1].span * inputs + self.tile[1] * outputs) * target.vector_bytes
        transforms = deep * high * Work(forward=4 * inputs, inverse=3 * outputs, starts=20 * convolution.group_channels)
        overflows = Work(past_l1=0.1 * (plane > target.l1_bytes), past_l2=max(0, held / target.l2_bytes - 0.7))
        spilled = transforms.at(NOMINAL) * overflows
        return Estimate(
            work=tasks * (products * strips.register_tile(self.filters, depth) + transforms + spilled),
            tasks=tasks,
            multiply_adds=tasks * products * self.filters * strips.vectors * depth,
            accumulators=self.filters * strips.vectors,
            inner_bytes=plane,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), scalar_columns(kernel, self.filters)
        boxes, strips = self._boxes(kernel), Strips.of(self.width, self.vectors, kernel, target)
        (of_depth, of_height), points = algorithms(boxes[:2]).values(), _points(boxes)
        channels, volume = convolution.group_channels, kernel.result.shape[2:]
        band = even_part(typical(boxes[1].count), _BAND)
        task = {"sample": convolution.batch, "group": convolution.groups, "band": ceil_div(boxes[1].count, band)}
        task |= {"box_d": boxes[0].count, "in_band": band, "box_w": boxes[2].count}
        weights = self.packed_format(kernel, target).placeholder()

        def padded(at: Index) -> Expr:
            voxel = box_input(boxes, _with_box(at, band), (at.d, at.h, at.line * strips.lanes + at.lane))
            return operands.read_padded((at.sample, at.group * channels + at.channel, *voxel), lanes_differ=True)

        def term(at: Index) -> Expr:
            w = boxes[2].local(strips.position(at), at.tap_w)
            return rows(at, line=w // strips.lanes, lane=w % strips.lanes) * weights(column(at))

        def locate(at: Index) -> tuple[Position, Expr]:
            voxel = box_voxel(boxes, _with_box(at, band), (at.d, at.h, strips.position(at)))
            landed = destination(kernel, voxel, columns.phase(column(at)))
            inside = exists(kernel, landed, volume) & (_with_box(at, band).box_h < boxes[1].count)
            return (at.sample, columns.channel(column(at)), *landed), inside

        row = {"channel": channels, "line": ceil_div(boxes[2].span, strips.lanes), "lane": strips.lanes}
        window = compute("window", {**task, "d": boxes[0].span, "h": boxes[1].span, **row}, padded)
        planes = compute("planes", {**window.axes, "d": points["d"]}, along("d", of_depth.inputs, window))
        rows = compute("rows", {**task, **points, **row}, along("h", of_height.inputs, planes))
        row = {"panel": columns.panels, "filter": self.filters, "strip": strips.count}
        row |= {"vector": strips.vectors, "lane": strips.lanes}
        total = reduce("total", {**task, **points, **row}, {"channel": channels, "tap_w": convolution.kernel[2]}, term)
        products = compute("products", total.axes, total)
        back = compute("back", {**total.axes, "h": self.tile[1]}, along("h", of_height.outputs, products))
        value = along("d", of_depth.outputs, back)
        result = Result(operands, {**back.axes, "d": self.tile[0]}, value, locate, may_spread=True)

        nest, outputs = result.nest(weights), ["panel", "filter", "strip", "vector"]
        nest.arrange(result.stage, [*outputs[:2], "h", *outputs[2:]], ["d"])
        nest.compute_at(back, result.stage, "box_w")
        nest.arrange(back, ["d", *outputs], ["h"])
        nest.compute_at(products, back, "d")
        nest.arrange(products, ["h", "panel", "strip"], ["filter", "vector"])
        nest.compute_at(total, products, "strip")
        nest.arrange(total, ["channel"], ["tap_w", "filter", "vector"])
        nest.zero_before(total, "channel")
        nest.compute_at(rows, back, "d")
        nest.arrange(rows, ["channel", "line"], ["h"])
        nest.compute_at(planes, result.stage, "box_w")
        nest.arrange(planes, ["channel", "h", "line"], ["d"])
        nest.compute_at(window, planes, "line")
        nest.arrange(window, unrolled=["d"])
        nest.parallel(result.stage, list(task))

        # While the product keeps the core busy, fetch what the next task reads and what this one writes.
        at = nest.variables(result.stage, list(task)) | nest.variables(back, ["d"])
        at = Index(at | nest.variables(products, ["h", "panel", "strip"]) | nest.variables(total, ["channel"]))
        offsets = range(0, strips.vectors * strips.lanes, CACHE_LINE // element_bytes(kernel))
        nest.prefetch(total, "channel", self._ahead(operands, result.stage, at, band, strips, offsets), into_l1=False)
        return result.function(nest)

    def _ahead(
        self, operands: Operands, result: Stage, at: Index, band: int, strips: Strips, offsets: range
    ) -> list[tuple[Stage, Expr]]:
        kernel, boxes = operands.kernel, self._boxes(operands.kernel)
        assert operands.source and kernel.result
        following = at.in_band * boxes[2].count + at.box_w + 1
        box_d, in_band = at.box_d + following // (band * boxes[2].count), following // boxes[2].count % band
        after = _with_box(at.but(box_d=box_d, in_band=in_band, box_w=following % boxes[2].count), band)
        w = at.strip * strips.vectors * strips.lanes
        read = (
            at.sample,
            at.group * kernel.convolution.group_channels + at.channel,
            *box_input(boxes, after, (at.d, at.h, w)),
        )
        voxel = box_voxel(boxes, _with_box(at, band), (at.d % self.tile[0], at.h % self.tile[1], w))
        written = (at.sample, at.group * kernel.convolution.group_filters + at.channel, *destination(kernel, voxel))
        return [(operands.source.stage, operands.source.view.offset(read) + own) for own in offsets] + [
            (result, kernel.result.offset(written) + own) for own in offsets
        ]

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        matrices = {axis: own.weights for axis, own in algorithms(self._boxes(kernel)[:2]).items()}
        over = {"channel": kernel.convolution.group_channels, "tap_w": kernel.convolution.kernel[2]}
        return panels(kernel, scalar_columns(kernel, self.filters), over, matrices)

    def _boxes(self, kernel: Kernel) -> list[Tiling]:
        return with_width_in_lanes(winograd_tilings(kernel, (*self.tile, self.width), transformed=2))


def _points(boxes: Sequence[Tiling]) -> dict[str, int]:
    return {axis: algorithm.points for axis, algorithm in algorithms(boxes[:2]).items()}


def _with_box(at: Index, band: int) -> Index:
    return at.but(box_h=at.band * band + at.in_band)
