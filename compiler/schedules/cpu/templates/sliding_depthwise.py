"""Depthwise convolution that reads its channels-last source where it lies. A slab would cost as much as the sums.

A row of taps that falls in the padding is skipped, and only the columns at the ends of a strip are guarded.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel, item_bytes
from ....ir.sizes import typical
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, Expr, Index, within
from ...nest import CACHE_LINE
from ...template import ceil_div, element_bytes, even_part, lanes_of
from ..estimate import FMA_LATENCY, FMAS_PER_CYCLE, Estimate
from ..families import Sliding
from ..steps.prefetch import Rows, prefetch_rows
from ..steps.result import Result
from ..steps.sliding import UnpaddedSum, most_rows
from ..steps.tap_pairs import paired_strip
from ..steps.tiling import box_axes, box_input, box_limits, box_sizes, box_voxel, direct_boxes, tilings

_WAY_BYTES = 4096  # of a first cache
_WIDENING_CYCLES = 0.3  # for each input of 16 bits, whose two shuffles share a unit with the sums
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
        is_plain = not kernel.prologue and kernel.source.dtype != "float16"
        is_plain &= kernel.convolution.padding_mode == "zeros"
        return super().suits(kernel, target) and kernel.source.is_channels_last and is_plain

    @classmethod
    def pairings(cls, kernel: Kernel, target: CpuTarget) -> tuple[bool, ...]:
        assert kernel.source
        is_as_stored = not kernel.prologue and kernel.convolution.padding_mode == "zeros"
        return super().pairings(kernel, target) if is_as_stored and kernel.source.dtype == "bfloat16" else (False,)

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = [box[:2] for box in box_sizes(kernel.convolution, (1, 2, 4, 8, 16), (1, 2, 4, 8, 16), (1,))]
        knobs = {"box": boxes, "rows": range(1, 15), "panels": (1, 2, 4, 8, 16, 32), "ahead": (True, False)}
        return knobs | {"paired": cls.pairings(kernel, target)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        convolution = kernel.convolution
        width = ceil_div(convolution.out_volume[2], tilings(convolution, (1, 1, 1))[2].spacing)
        candidates = []
        for paired in cls.pairings(kernel, target):
            rows = {even_part(width, most_rows(convolution.kernel[2], target, paired) - fewer) for fewer in range(5)}
            parts = {even_part(cls.vector_count(kernel, target, paired), most) for most in (2, 4, 8, 16, 32)}
            choices = itertools.product(cls.space(kernel, target)["box"], sorted(rows), sorted(parts))
            candidates += [cls(*knobs, paired=paired) for knobs in choices]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        assert kernel.source
        convolution, columns = kernel.convolution, self.columns(kernel, target)
        deep, high, wide = direct_boxes(kernel, (*self.box, self.rows))
        tasks = convolution.batch * deep.count * high.count * columns.parts
        tiles, tap_rows = math.prod(self.box) * wide.count * self.panels, deep.taps * high.taps
        # Voxels that lie a large power of two apart share few sets of the first cache.
        stored = item_bytes(kernel.source.dtype)
        apart = max(math.gcd(convolution.channels * stored, _WAY_BYTES), CACHE_LINE)
        inputs = tap_rows * wide.span
        if self.paired:
            straddles = convolution.channels * stored % CACHE_LINE > 0
            tile = paired_strip(convolution, self.rows, wide.local(1, 0), target, straddles=straddles)
        else:
            sums = tap_rows * wide.taps * max(self.rows / FMAS_PER_CYCLE, FMA_LATENCY)
            widening = _WIDENING_CYCLES * inputs * (stored < element_bytes(kernel))
            tile = Work(multiply_adds=sums + widening, loads=(inputs + tap_rows * wide.taps) / 4)
        misses = min(3, max(0, math.log2(2 * inputs * apart / target.l1_bytes) * 0.8))
        # A stride doubles the inputs, but a wide kernel has the sums to hide their misses.
        hidden = tile.multiply_adds * max(0, wide.taps - 3) / 2 * (wide.stride > 1)
        tile += Work(register_tiles=10, past_l1=max(0, inputs * misses - hidden))
        # A part wastes what it leaves of a cache line, and the processor's own prefetcher loses its way.
        voxel = self.panels * self.registers * lanes_of(kernel, target) * stored + 2 * CACHE_LINE * (columns.parts > 1)
        plane = high.span * convolution.volume[2] * voxel
        held, cycles = deep.taps * plane, plane / target.l3_bytes_per_cycle
        around = Work(
            starts=200 + 20 * math.prod(self.box),
            past_l2=deep.tile * (deep.taps - 1) * cycles * min(1, max(0, 2 * held / target.l2_bytes - 1)),
            streamed=deep.tile * cycles,
            awaited=(deep.span - 0.7 * deep.tile) * cycles,
        )
        return Estimate(
            work=tasks * (tiles * tile + around) + self.surplus(kernel, target),
            tasks=tasks,
            multiply_adds=tasks * tiles * self.rows * self.multiplications(convolution),
            accumulators=self.rows * self.registers,
            inner_bytes=inputs * apart,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self.columns(kernel, target)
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
            voxel, taps = (at.d, at.h, at.row), at.on(TAPS)
            return box_input(boxes, at, [axis.local(own, tap) for axis, own, tap in zip(boxes, voxel, taps)])

        def load(at: Index, voxel: Sequence[Expr]) -> Expr:
            position = at.sample, columns.filter(at), *voxel
            if convolution.padding_mode != "zeros":
                return operands.read_padded(position)
            return source.load(position) if self.paired else operands.read(position)

        axes = dict([*task.items(), ("d", self.box[0]), ("h", self.box[1]), strips, *column, ("row", self.rows), lane])
        sliding = UnpaddedSum(convolution, axes, wide, read, load, weights, self.paired)
        total = sliding.stage
        result = Result(
            operands, axes, sliding.value, locate, columns, summed=["d", "h", "box_w", "row"], summed_at="h"
        )

        nest = result.nest(weights)
        sliding.schedule_into(nest, result, "vector")
        nest.parallel(result.stage, list(task))
        nest.only_within(result.stage, "h", lambda at: box_limits(boxes, at, (at.d, at.h, 0))[:2])
        at = nest.variables(result.stage, list(axes)[:-2])
        sliding.skip_padding(nest, result.stage, at)

        def next_input(row: Expr) -> Position:
            d, h, w = read(at.but(row=0, tap_d=deep.taps - 1, tap_h=high.taps - 1, tap_w=0))
            return at.sample, columns.first_channel(at), d, h + (1 + row) * high.gap, w

        new = min(self.rows * wide.stride, wide.span)
        ahead = [
            Rows(source.stage, source.view, min(high.stride, high.taps), columns.in_part, new, next_input, wide.gap),
            result.rows(1, columns.in_part, self.rows, lambda _: at.but(h=at.h + 1, panel=0), wide.spacing),
        ]
        is_far = typical(source.view.span) * item_bytes(source.view.dtype) > target.l3_bytes // 2
        for rows in ahead if self.ahead and is_far else ():
            outer = [(result.stage, {"panel": self.panels})]
            prefetch_rows(nest, rows, outer, (total, sliding.rolled), _MOST_PREFETCHES)
        return result.function(nest)
