"""The weight gradient as a direct sum: the choice of knobs for `steps/voxel_sum.py`, with no axis transformed."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import WeightGradient
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.stages import VOXEL
from ...template import ceil_div, divisor, element_bytes, even_part, lanes_of
from ..estimate import Estimate, EstimatedTemplate, fits_registers, most_scalars, register_tile, vector_counts
from ..steps.gradient import SPLITS
from ..steps.tiling import box_sizes
from ..steps.voxel_sum import Plan, VoxelSumKnobs, summed_over_voxels

_LONGEST_SUM = 512  # voxels in one accumulator
_USUAL_SUM = 128  # a default starts its search from a box of about so many
_SCATTER_CYCLES = 2  # for each weight that is stored alone


@dataclass(frozen=True)
class DirectGradient(EstimatedTemplate, VoxelSumKnobs):
    name = "direct_gradient"
    computes = WeightGradient

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        lines, rest = divmod(kernel.convolution.group_channels, lanes_of(kernel, target))
        return {
            "box": box_sizes(kernel.convolution, (1, 2, 4, 8), (1, 4, 8, 16), (16, 32, 64, 256)),
            "rows": range(1, 13),
            "vectors": range(1, 5),
            "panels": (1, 2, 4, 8),
            "splits": SPLITS,
            "pieces": (1,) if rest else sorted({divisor(lines, most) for most in (1, 2, 4, 8, 16)}),
            "exchanged": (False, True) if _is_symmetric(kernel) else (False,),
        }

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        fits = fits_registers(self.rows, self.vectors, target) and math.prod(self.box) <= _LONGEST_SUM
        if self.exchanged:
            return fits and self.pieces == 1 and _is_symmetric(kernel)
        return fits and kernel.convolution.group_channels % self.pieces == 0

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        return cls(cls.usual_box(kernel, target), 1, 1, 1, 1).improved(kernel, target)

    @classmethod
    def usual_box(cls, kernel: Kernel, target: CpuTarget) -> tuple[int, ...]:
        boxes: Sequence[tuple[int, ...]] = cls.space(kernel, target)["box"]
        return min(boxes, key=lambda box: (abs(math.prod(box) - _USUAL_SUM), -box[2]))

    def improved(self, kernel: Kernel, target: CpuTarget) -> Self:
        """The tasks for its box, then the box for those tasks, and again: all combinations would take seconds."""
        knobs, space = self, self.space(kernel, target)
        for _ in range(2):
            knobs = self.best(knobs._with_each_task(kernel, target), kernel, target)
            choices = itertools.product(space["box"], space["splits"])
            knobs = self.best((replace(knobs, box=box, splits=splits) for box, splits in choices), kernel, target)
        return knobs

    def _with_each_task(self, kernel: Kernel, target: CpuTarget) -> Iterator[Self]:
        space = self.space(kernel, target)
        for pieces, exchanged in itertools.product(space["pieces"], space["exchanged"]):
            cut = replace(self, pieces=pieces, exchanged=exchanged)
            plan = Plan(cut, kernel, target)
            for vectors in vector_counts(plan.columns.count):
                most_rows = min(most_scalars(vectors, target), 11)  # each may need a general register
                all_rows = {even_part(plan.depth, most_rows), divisor(plan.channels, most_rows)}
                all_panels = {even_part(ceil_div(plan.columns.count, vectors), most) for most in (1, 2, 4, 8)}
                for rows, panels, splits in itertools.product(all_rows, all_panels, (1, 4, 16, 32, 128)):
                    yield replace(cut, rows=rows, vectors=vectors, panels=panels, splits=splits)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, plan = kernel.convolution, Plan(self, kernel, target)
        walk, boxes = plan.walk, plan.walk.tilings
        tasks, points, voxels = (math.prod(axes.values()) for axes in (plan.task, plan.points, plan.voxels))
        tiles, accumulators = points * plan.strips * self.panels, self.rows * self.vectors
        ends = 2 * accumulators + 30 + voxels // self.box[2] * 6
        product = tiles * register_tile(self.rows, self.vectors, voxels, ends)

        panel = voxels * self.vectors * target.vector_bytes
        spans = {axis: box.span for axis, box in zip(VOXEL, boxes)}
        voxel_bytes = plan.channels * element_bytes(kernel)
        slab, gradient = math.prod((spans | plan.points).values()) * voxel_bytes, points * self.panels * panel
        # What is read in place is fetched too, but not stored.
        moved = math.prod(spans.values()) * voxel_bytes * (1 + plan.copies_source)
        moved += math.prod(plan.box) * self.panels * self.vectors * target.vector_bytes * (1 + plan.copies_gradient)
        totals = tiles * accumulators * target.vector_bytes
        held = slab + gradient + totals
        crowded = 0.2 * product.product * max(0, slab / target.l2_bytes - 0.4)
        runs = plan.box[0] * (1 if self.box[2] >= convolution.out_volume[2] else plan.box[1])
        passes = len(plan.points) and len(plan.points) + 2  # with the stores, which miss the first cache
        around = Work(
            forward=passes * slab / min(voxel_bytes, target.vector_bytes),
            inverse=passes * gradient / target.vector_bytes,
            awaited=0 if target.prefetch_hides_l3 else 200 * runs,  # each run of the gradient starts with a miss
            copies=moved / target.l3_bytes_per_cycle,
            starts=50 * boxes[0].span * boxes[1].span,
            past_l1=0.1 * product.product * (panel > target.l1_bytes / 2),
            past_l2=crowded + totals / target.l3_bytes_per_cycle * (held > target.l2_bytes / 2),
        )
        gathering = totals / target.memory_bytes_per_cycle * (walk.splits > 1)
        finishing = Work(inverse=passes * totals / target.vector_bytes, awaited=gathering)
        scattering = Work(copies=_SCATTER_CYCLES * math.prod(convolution.weight_shape) * self.exchanged)
        return Estimate(
            work=tasks * (walk.blocks * (product + around) + finishing) + scattering,
            tasks=tasks,
            multiply_adds=tasks * walk.blocks * tiles * accumulators * voxels,
            accumulators=accumulators,
            inner_bytes=panel,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        return summed_over_voxels(self, kernel, target)


def _is_symmetric(kernel: Kernel) -> bool:
    """Whether the source and the output's gradient can change places, as they can for a plain pointwise layer."""
    return kernel.convolution.is_pointwise and not kernel.prologue
