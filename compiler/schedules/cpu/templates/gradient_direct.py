"""The weight gradient as a matrix product: rows are taps and input channels, columns filters, summed over voxels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import WeightGradient
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import VOXEL, Expr, Index, at_most, compute, index, unravel
from ...template import ceil_div, divisor, element_bytes, even_part, lanes_of
from ..estimate import Estimate, EstimatedTemplate, fits_registers, most_scalars, register_tile, vector_counts
from ..steps.gradient import SPLITS, Accumulation, Gathered, Walk
from ..steps.prefetch import Rows
from ..steps.result import Columns
from ..steps.slabs import ScalarSlab
from ..steps.tiling import box_sizes, slab_voxels, tilings

_LONGEST_SUM = 512  # voxels in one accumulator


@dataclass(frozen=True)
class DirectGradient(EstimatedTemplate):
    name = "direct_gradient"
    computes = WeightGradient

    box: tuple[int, ...]  # voxels that are summed in registers, along D, H and W
    rows: int  # the register tile is `rows` taps or channels by `vectors` vectors of filters
    vectors: int
    panels: int  # register tiles of filters in one task
    splits: int

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.convolution, (1, 2, 4, 8), (1, 4, 8, 16), (16, 32, 64, 256))
        return {"box": boxes, "rows": range(1, 13), "vectors": range(1, 5), "panels": (1, 2, 4, 8), "splits": SPLITS}

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.rows, self.vectors, target) and math.prod(self.box) <= _LONGEST_SUM

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        convolution = kernel.convolution
        columns = Columns(kernel.phase_counts, 1, convolution.group_filters, lanes_of(kernel, target)).count
        candidates = []
        for box, vectors in itertools.product(cls.space(kernel, target)["box"], vector_counts(columns)):
            most_rows = min(most_scalars(vectors, target), 10)  # each may need a general register
            rows = {even_part(_depth(kernel), most_rows), divisor(convolution.group_channels, most_rows)}
            panels = {even_part(ceil_div(columns, vectors), most) for most in (1, 2, 4, 8)}
            candidates += [
                cls(box, r, vectors, p, s) for r, p, s in itertools.product(rows, panels, (1, 4, 16, 32, 128))
            ]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, columns = kernel.convolution, self._columns(kernel, target)
        boxes, voxels = tilings(convolution, self.box), math.prod(self.box)
        walk = Walk(convolution.batch, boxes, self.splits)
        tasks, strips = walk.splits * columns.groups * columns.parts, ceil_div(_depth(kernel), self.rows)
        ends = 2 * self.rows * self.vectors + 30 + self.box[0] * self.box[1] * 6
        product = strips * self.panels * register_tile(self.rows, self.vectors, voxels, ends)

        panel = voxels * self.vectors * target.vector_bytes
        slab = slab_voxels(boxes) * convolution.group_channels * element_bytes(kernel)
        totals = strips * self.rows * self.panels * self.vectors * target.vector_bytes
        held = slab + self.panels * panel + totals
        crowded = 0.2 * product.product * max(0, slab / target.l2_bytes - 0.4)
        runs = self.box[0] * (1 if self.box[2] >= convolution.out_volume[2] else self.box[1])
        around = Work(
            awaited=0 if target.prefetch_hides_l3 else 200 * runs,  # each run of the gradient starts with a miss
            copies=(slab + self.panels * panel) / target.l3_bytes_per_cycle * 2,
            starts=50 * boxes[0].span * boxes[1].span,
            past_l1=0.1 * product.product * (panel > target.l1_bytes / 2),
            past_l2=crowded + totals / target.l3_bytes_per_cycle * (held > target.l2_bytes / 2),
        )
        gathering = totals / target.memory_bytes_per_cycle * (walk.splits > 1)
        return Estimate(
            work=tasks * (walk.blocks * (product + around) + Work(awaited=gathering)),
            tasks=tasks,
            multiply_adds=tasks * walk.blocks * strips * self.rows * self.panels * self.vectors * voxels,
            accumulators=self.rows * self.vectors,
            inner_bytes=panel,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        convolution, operands, columns = kernel.convolution, Operands(kernel), self._columns(kernel, target)
        boxes, depth = tilings(convolution, self.box), _depth(kernel)
        walk = Walk(convolution.batch, boxes, self.splits)
        task = {"split": walk.splits, "group": columns.groups, "part": columns.parts}
        block, voxels = {**task, "block": walk.blocks}, dict(zip(VOXEL, self.box))
        vectors = {"vector": self.vectors, "lane": columns.lanes}

        def row(at: Index) -> list[Expr]:
            """Its taps and its channel. Rows past the last one repeat it."""
            flat = at_most(at.strip * self.rows + at.row, depth - 1)
            return unravel(flat, (*convolution.kernel, convolution.group_channels))

        def term(at: Index) -> Expr:
            *taps, channel = row(at)
            return slab(at, channel, at.on(VOXEL), taps) * gradient(at)

        def ahead(at: Index) -> list[Rows]:
            source = walk.source_rows(operands, at, at.group * convolution.group_channels, convolution.group_channels)
            return [source, walk.gradient_rows(operands, at, columns.first_channel(at), columns.in_part)]

        def locate(at: Index) -> tuple[Position, Expr]:
            *taps, channel = row(at)
            return (columns.channel(at), channel, *taps), index(at.strip * self.rows + at.row) < depth

        slab = ScalarSlab(operands, boxes, block, lanes_of(kernel, target), walk.place)
        gradient = compute(
            "output_gradient",
            {**block, "panel": self.panels, **voxels, **vectors},
            lambda at: walk.gradient(operands, at, columns.channel(at), at.on(VOXEL)),
        )
        outer, registers = {"panel": self.panels, "strip": ceil_div(depth, self.rows)}, {"row": self.rows, **vectors}
        total = Accumulation(task, walk.blocks, outer, registers, voxels, term)
        gathered = Gathered(operands, task, {**outer, **registers}, total.stage, locate)

        nest = gathered.nest()
        nest.arrange(gathered.share)
        total.schedule(nest, gathered.share, ahead)
        nest.compute_at(gradient, total.stage, "block")
        nest.arrange(gradient, [*VOXEL, "panel"], ["vector"])
        slab.schedule(nest, total.stage, "block")
        return gathered.function(nest)

    def _columns(self, kernel: Kernel, target: CpuTarget) -> Columns:
        convolution, widest = kernel.convolution, lanes_of(kernel, target)
        return Columns(
            kernel.phase_counts, convolution.groups, convolution.group_filters, widest, self.vectors, self.panels
        )


def _depth(kernel: Kernel) -> int:
    return math.prod(kernel.convolution.weight_shape[1:])
