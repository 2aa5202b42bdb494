"""The weight gradient of a depthwise or grouped convolution: each lane is a filter, and each register a tap."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import WeightGradient
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands
from ....te_ops.stages import TAPS, VOXEL, Expr, Index, compute
from ...template import divisor, lanes_of
from ..estimate import FMA_LATENCY, Estimate, cache_lines
from ..families import LaneWise
from ..steps.gradient import SPLITS, Accumulation, Gathered, Stretches, Walk
from ..steps.result import Columns
from ..steps.tiling import box_sizes, slab_voxels, tilings
from .depthwise import lane_slab

_LONGEST_SUM = 512  # voxels in one accumulator


@dataclass(frozen=True)
class DepthwiseGradient(LaneWise):
    name = "depthwise_gradient"
    computes = WeightGradient

    box: tuple[int, ...]  # voxels that are summed in registers, along D, H and W
    splits: int

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {"box": box_sizes(kernel.convolution, (1, 2, 4, 8), (1, 4, 8, 16), (8, 16, 32, 64)), "splits": SPLITS}

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return math.prod(self.box) <= _LONGEST_SUM

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        return cls.best(itertools.starmap(cls, itertools.product(*cls.space(kernel, target).values())), kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, boxes = kernel.convolution, tilings(kernel.convolution, self.box)
        walk, voxels = Walk(convolution.batch, boxes, self.splits), math.prod(self.box)
        tasks = walk.splits * Columns(kernel.phase_counts, 1, convolution.filters, lanes_of(kernel, target)).parts
        taps, held = math.prod(convolution.weight_shape[1:]), math.prod(_register_taps(kernel, target))
        slab = slab_voxels(boxes) * convolution.group_channels
        ends = 2 * held + 6 * self.box[0] * self.box[1]
        block = taps / held * Work(voxels * max(held * 0.6, FMA_LATENCY), register_tiles=ends)
        overflows = slab * target.vector_bytes > 0.75 * target.l1_bytes
        block += Work(copies=6 * cache_lines(slab + voxels, target), past_l1=0.2 * block.product * overflows)
        return Estimate(
            work=tasks * (walk.blocks * block + Work(starts=20 * taps)),
            tasks=tasks,
            multiply_adds=tasks * walk.blocks * taps * voxels,
            accumulators=held,
            inner_bytes=slab * target.vector_bytes,
            task_bytes=(slab + voxels + taps) * target.vector_bytes,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        convolution, operands = kernel.convolution, Operands(kernel)
        columns = Columns(kernel.phase_counts, 1, convolution.filters, lanes_of(kernel, target))
        boxes, (high, wide) = tilings(convolution, self.box), _register_taps(kernel, target)
        walk = Walk(convolution.batch, boxes, self.splits)
        task, lane = {"split": walk.splits, "part": columns.parts}, {"lane": columns.lanes}
        block, voxels = {**task, "block": walk.blocks}, dict(zip(VOXEL, self.box))

        def filter_(at: Index) -> Expr:
            return columns.filter(at.but(panel=0, vector=0))

        def taps(at: Index) -> list[Expr]:
            return [at.tap_d, at.tap_h * high + at.row, at.tap_w * wide + at.column]

        def find(at: Index, channel: Expr, taps: Sequence[Expr]) -> Index:
            d, h, w = taps
            return at.but(channel=channel, tap_d=d, tap_h=h // high, tap_w=w // wide, row=h % high, column=w % wide)

        slab = lane_slab(operands, boxes, block, columns.lanes, filter_, walk.place)
        gradient = compute(
            "output_gradient",
            {**block, **voxels, **lane},
            lambda at: walk.gradient(operands, at, filter_(at)),
        )
        steps = (size // held for size, held in zip(convolution.kernel, (1, high, wide)))
        outer = {"channel": convolution.group_channels, **dict(zip(TAPS, steps))}
        registers = {"row": high, "column": wide, **lane}
        total = Accumulation(
            task, walk.blocks, outer, registers, voxels, lambda at: slab(at, at.on(VOXEL), taps(at)) * gradient(at)
        )
        stretches = Stretches({}, convolution.group_channels, lambda at, channel: (filter_(at), channel), find)
        gathered = Gathered(operands, task, total.stage, stretches, columns.widest)

        nest, at = gathered.nest()
        total.schedule(nest, at, unroll=1)
        for stage in (gradient, slab.stage):
            nest.compute_at(stage, total.stage, "block")
        nest.arrange(gradient)
        slab.schedule(nest)
        return gathered.function(nest)


def _register_taps(kernel: Kernel, target: CpuTarget) -> tuple[int, int]:
    """How many taps along H and W accumulate at once. Two registers are left for the operands."""
    _, high, wide = kernel.convolution.kernel
    wide = divisor(wide, target.registers - 2)
    return divisor(high, (target.registers - 2) // wide), wide
