"""A pointwise layer from channels-last to planar, as a network's head is. Its result is transposed while in cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ....ir.kernel import Kernel, item_bytes
from ....ir.operators import Convolution
from ....ir.view import WIDTH
from ....prices import Work
from ....target import CpuTarget, Device
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import Expr, Index, at_most, compute, opaque, within
from ...layouts import Layouts, is_wide
from ...nest import CACHE_LINE, Nest
from ...template import ceil_div, lanes_of
from ..estimate import Estimate
from ..steps.prefetch import next_box
from ..steps.product import Product, takes_pairs
from ..steps.result import channel_of, streamed_bytes
from ..steps.slabs import ScalarSlab
from ..steps.tiling import box_axes, box_limits, box_voxel, direct_boxes
from .direct import Direct, reduction

_WIDTHS = (240, 480, 960, 1920)  # whole cache lines, and whole register tiles of most heights
_RUN_CYCLES = 300  # until the processor's own prefetcher follows the run of another channel


@dataclass(frozen=True)
class TurningPointwise(Direct):
    """A box is part of one row, and long, so that each channel gets a long run of stores."""

    name = "turning_pointwise"
    gathers_statistics = False

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        return None if _is_pointwise(kernel) else "it is not a plain pointwise layer"

    @classmethod
    def suits(cls, kernel: Kernel, target: Device) -> bool:
        """Where a copy would find the tensor in no cache."""
        assert kernel.source and kernel.result and isinstance(target, CpuTarget)
        source, result = kernel.source, kernel.result
        turns = source.is_channels_last and result.strides[4] == 1 and is_wide(result, target)
        is_far = result.span * item_bytes(result.dtype) > target.l3_bytes // 2
        return turns and is_far and math.prod(result.shape[2:]) >= _WIDTHS[0]

    @staticmethod
    def layouts(kernel: Kernel, target: Device) -> Layouts:
        return {"result": WIDTH} if _is_pointwise(kernel) and TurningPointwise.suits(kernel, target) else None

    @classmethod
    def precedence(cls, kernel: Kernel, target: CpuTarget) -> int:
        return 1

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        widths = {min(width, kernel.convolution.volume[2]) for width in _WIDTHS}
        return super().space(kernel, target) | {"box": [(1, 1, width) for width in sorted(widths)]}

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        plain = super().estimate(kernel, target)
        if target.streams_stores and _streams(kernel):
            return plain
        runs = plain.tasks * self._columns(kernel, target).in_part
        return replace(plain, work=plain.work + Work(awaited=_RUN_CYCLES * runs))

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self._columns(kernel, target)
        boxes, paired, voxels = direct_boxes(kernel, self.box), takes_pairs(kernel, target), self.box[2]
        (runs, steps), place = reduction(convolution, paired=paired), {**box_axes(convolution, boxes), "group": 1}
        task, wide = {**place, "part": columns.parts}, min(lanes_of(kernel, target), voxels)
        slab = ScalarSlab(operands, boxes, place, lanes_of(kernel, target), rounded=paired)

        def left(at: Index) -> Expr:
            voxel = at_most(at.strip * self.rows + at.row, voxels - 1)
            return slab(at, at.run * steps["channel"] + at.channel, (0, 0, voxel), (0, 0, 0))

        def in_box(at: Index) -> Expr:
            return channel_of(at.column, at.w, voxels, wide)

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = box_voxel(boxes, at, (0, 0, in_box(at)))
            return (at.sample, columns.channel(at), *landed), within(landed, convolution.volume)

        def summed(at: Index) -> Expr:
            return product(at.but(whole=0, strip=in_box(at) // self.rows, row=in_box(at) % self.rows))

        def finished(value: Expr, at: Index) -> Expr:
            sample, channel, *landed = locate(at)[0]
            return operands.finish(value, (sample, channel, *map(at_most, landed, last)))

        last = [size - 1 for size in convolution.volume]
        strips, points = ceil_div(voxels, self.rows), {"whole": 1}  # a product with points is stored
        product = Product(self, self.packed_format(kernel, target), task, points, strips, self.rows, runs, steps, left)
        line = {"panel": columns.panels, "vector": columns.vectors}
        axes = {**task, **line, "lane": columns.lanes, "column": ceil_div(voxels, wide), "w": wide}
        # The epilogue goes on the side of the transposition where its operands are vectors.
        ends_planar = any(view.strides[4] == 1 for view in kernel.epilogue.operands)
        tile_axes = {axis: axes[axis] for axis in (*task, *line, "column", "lane", "w")}
        tile = compute("tile", tile_axes, summed if ends_planar else lambda at: finished(summed(at), at))
        turned = compute("turned", axes, tile)
        result = compute(
            "result", axes, lambda at: operands.finish(turned(at), locate(at)[0]) if ends_planar else turned(at)
        )

        nest = Nest(operands.parameters(weights=product.weights, result=result))
        nest.arrange(result, vector="w")
        nest.compute_at(turned, result, "vector")
        nest.pad(turned, "lane")
        nest.arrange(turned, ["column"], ["lane"], "w")
        nest.compute_at(tile, turned, "column")
        nest.arrange(tile, unrolled=["w"])
        at = nest.variables(result, list(task))
        product.schedule(nest, result, [next_box(operands, boxes, at)])
        slab.schedule(nest, result, "part")
        slab.skip_the_excess(nest, boxes, at, self.rows)
        product.skip_strips(nest, lambda at: box_limits(boxes, at, (0, 0, at.strip * self.rows)), at)
        for stage in (turned, result):
            nest.only_within(stage, "column", lambda at: box_limits(boxes, at, (0, 0, in_box(at.but(w=0)))), at)
        at = nest.variables(result, ["part", *line, "lane"])  # the channels that a vector repeats are stored once
        nest.only_if(result, "lane", opaque(columns.filter(at) >= columns.number(at) * columns.lanes))
        nest.parallel(result, list(task))
        return nest.scattered(result, kernel.result, locate, copy=((lambda _: 0), 1) if _streams(kernel) else None)


def _streams(kernel: Kernel) -> bool:
    """Whether its result may be stored past the caches, which needs channels that start where cache lines do."""
    assert kernel.result
    return bool(streamed_bytes(kernel.result)) and kernel.result.strides[1] * item_bytes(kernel.dtype) % CACHE_LINE == 0


def _is_pointwise(kernel: Kernel) -> bool:
    layer = kernel.operator
    return type(layer) is Convolution and layer.is_pointwise and kernel.phases == Kernel.phases
