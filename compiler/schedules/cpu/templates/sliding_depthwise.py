"""Depthwise convolution that reads its channels-last source where it lies. A slab would cost as much as the sums.

A row of taps that falls in the padding is skipped, and only the columns at the ends of a strip are guarded.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel, arithmetic_dtype
from ....ir.sizes import typical
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, Expr, Index, within
from ...nest import CACHE_LINE
from ...template import ceil_div, element_bytes, even_part
from ..estimate import FMA_LATENCY, FMAS_PER_CYCLE, Estimate
from ..families import Sliding
from ..steps.prefetch import Rows, prefetch_rows
from ..steps.result import Result
from ..steps.sliding import SlidingSum, most_rows
from ..steps.tiling import box_axes, box_input, box_limits, box_sizes, box_voxel, direct_boxes, tilings

_WAY_BYTES = 4096  # of a first cache
_MOST_PREFETCHES = 8  # for a row of taps; under a stride, a strip reads four times what it writes


@dataclass(frozen=True)
class SlidingDepthwise(Sliding):
    """A box has D and H, and takes the whole width."""

    name = "sliding_depthwise"

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        convolution = kernel.convolution
        return None if convolution.group_channels == convolution.group_filters == 1 else "a group has several channels"

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        """Whatever is done to an element as it is read would be done again for each row of taps."""
        assert kernel.source
        is_plain = not kernel.prologue and kernel.dtype == arithmetic_dtype(kernel.dtype)
        is_plain &= kernel.convolution.padding_mode == "zeros"
        return super().suits(kernel, target) and kernel.source.is_channels_last and is_plain

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = [box[:2] for box in box_sizes(kernel.convolution, (1, 2, 4, 8, 16), (1, 2, 4, 8, 16), (1,))]
        return {"box": boxes, "rows": range(1, 15), "panels": (1, 2, 4, 8, 16, 32), "ahead": (True, False)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        convolution = kernel.convolution
        columns = cls.columns(kernel, target).count
        width = ceil_div(convolution.out_volume[2], tilings(convolution, (1, 1, 1))[2].spacing)
        rows = {even_part(width, most_rows(convolution.kernel[2], target) - fewer) for fewer in range(5)}
        parts = {even_part(columns, most) for most in (2, 4, 8, 16, 32)}
        choices = itertools.product(cls.space(kernel, target)["box"], sorted(rows), sorted(parts))
        return cls.best(itertools.starmap(cls, choices), kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, columns = kernel.convolution, self.columns(kernel, target, self.panels)
        deep, high, wide = direct_boxes(kernel, (*self.box, self.rows))
        tasks = convolution.batch * deep.count * high.count * columns.parts
        tiles, tap_rows = math.prod(self.box) * wide.count * self.panels, deep.taps * high.taps
        # Voxels that lie a large power of two apart share few sets of the first cache.
        apart = max(math.gcd(convolution.channels * element_bytes(kernel), _WAY_BYTES), CACHE_LINE)
        inputs = tap_rows * wide.span
        tile = Work(
            multiply_adds=tap_rows * wide.taps * max(self.rows / FMAS_PER_CYCLE, FMA_LATENCY),
            loads=(inputs + tap_rows * wide.taps) / 4,
            register_tiles=10,
            past_l1=inputs * min(3, max(0, math.log2(2 * inputs * apart / target.l1_bytes) * 0.8)),
        )
        # A part wastes what it leaves of a cache line, and the processor's own prefetcher loses its way.
        voxel = self.panels * target.vector_bytes + 2 * CACHE_LINE * (columns.parts > 1)
        plane = high.span * convolution.volume[2] * voxel
        held, cycles = deep.taps * plane, plane / target.l3_bytes_per_cycle
        around = Work(
            starts=200 + 20 * math.prod(self.box),
            past_l2=deep.tile * (deep.taps - 1) * cycles * min(1, max(0, 2 * held / target.l2_bytes - 1)),
            streamed=deep.tile * cycles,
            awaited=(deep.span - 0.7 * deep.tile) * cycles,
        )
        return Estimate(
            work=tasks * (tiles * tile + around),
            tasks=tasks,
            multiply_adds=tasks * tiles * self.rows * tap_rows * wide.taps,
            accumulators=self.rows,
            inner_bytes=inputs * apart,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self.columns(kernel, target, self.panels)
        boxes, volume = direct_boxes(kernel, (*self.box, self.rows)), kernel.result.shape[2:]
        source, (deep, high, wide) = operands.source, boxes
        assert source
        *place, strips = box_axes(convolution, boxes).items()
        group, part, *column, lane = columns.axes.items()
        task = dict([*place, group, part])
        weights = self.packed_format(kernel, target).placeholder()

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, (at.d, at.h, at.row)), columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        def read(at: Index) -> list[Expr]:
            voxel = (at.d, at.h, at.get("row", 0))
            taps = (at.tap_d, at.tap_h, at.get("tap_w", 0))
            return box_input(boxes, at, [axis.local(own, tap) for axis, own, tap in zip(boxes, voxel, taps)])

        def padded(at: Index) -> Expr:
            return operands.read_padded((at.sample, columns.filter(at), *read(at)))

        axes = dict([*task.items(), ("d", self.box[0]), ("h", self.box[1]), strips, *column, ("row", self.rows), lane])
        taps = dict(zip(TAPS, convolution.kernel))
        sliding = SlidingSum(axes, taps, wide, padded, lambda at: weights(at, run=0, channel=0))
        total = sliding.stage
        result = Result(operands, axes, total, locate, columns, summed=["d", "h", "box_w", "row"], summed_at="h")

        nest = result.nest(weights)
        sliding.schedule_into(nest, result, "vector")
        nest.parallel(result.stage, list(task))
        nest.only_within(result.stage, "h", lambda at: box_limits(boxes, at, (at.d, at.h, 0))[:2])
        at = Index(nest.variables(result.stage, list(axes)[:-2]) | nest.variables(total, TAPS[:2]))
        if convolution.padding_mode == "zeros":
            nest.only_if(total, "tap_h", within(read(at)[:2], convolution.volume[:2]))

        def next_input(row: Expr) -> Position:
            d, h, w = read(at.but(tap_d=deep.taps - 1, tap_h=high.taps - 1))
            return at.sample, columns.first_channel(at), d, h + (1 + row) * high.gap, w

        new = min(self.rows * wide.stride, wide.span)
        ahead = [
            Rows(source.stage, source.view, min(high.stride, high.taps), columns.in_part, new, next_input, wide.gap),
            result.rows(1, columns.in_part, self.rows, lambda _: at.but(h=at.h + 1, panel=0), wide.spacing),
        ]
        is_far = typical(source.view.span) * element_bytes(kernel) > target.l3_bytes // 2
        for rows in ahead if self.ahead and is_far else ():
            outer = [(result.stage, {"panel": self.panels})]
            prefetch_rows(nest, rows, outer, (total, sliding.rolled), _MOST_PREFETCHES)
        return result.function(nest)
