"""Winograd convolution an axis at a time, with the depth in passes of its own: for many channels in a middling volume.

A task takes one point of the depth, so it reads a sixth of the weights, and a few boxes are many tasks. The volumes
that go through memory are 1.5 times the tensors, where those of `staged_winograd` are 3.4 times.
"""

from dataclasses import dataclass
from typing import Any

from ....ir.kernel import Kernel
from ....ir.sizes import typical
from ....prices import Work
from ....target import CpuTarget
from ...template import Template
from ..estimate import Estimate
from ..size_range import for_nearby_sizes
from ..steps.nested import NestedStages
from ..steps.prefetch import box_after
from .nested_winograd import NestedWinograd
from .staged_winograd import StagedWinograd

_AWAITED = 9  # cycles for a vector that goes to the last cache and back, in a few long streams


@dataclass(frozen=True)
class LayeredWinograd(NestedWinograd):
    name = "layered_winograd"

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        """Each task reads its weights from the last cache."""
        return target.prefetch_hides_l3 and kernel.constant_weights and StagedWinograd.suits(kernel, target)

    def for_open_sizes(self, kernel: Kernel, target: CpuTarget) -> Template:
        """Its few long rows may be half empty at another width, where `staged_winograd` wastes nothing."""
        return for_nearby_sizes([self, StagedWinograd.default(typical(kernel), target)], kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        box, size = self._box(kernel, target), target.vector_bytes
        deep, groups, weights = box.plan.points["d"], box.plan.columns.groups, box.weights * size
        held, volumes = box.of_one_plane * size, box.planes + box.planes_back
        near = target.l3_bytes_per_cycle if weights / deep < target.l3_bytes else target.memory_bytes_per_cycle
        streaming = groups * weights / target.memory_bytes_per_cycle + (box.count - groups) * weights / near
        missed = min(1, max(0, 2 * held / target.l2_bytes - 1)) * deep * held / target.l3_bytes_per_cycle
        around = Work(starts=1000 * deep, past_l2=missed / 4, awaited=_AWAITED * volumes)
        return Estimate(
            work=box.count * (box.work + around) + Work(streamed=streaming),
            tasks=box.count * deep,
            multiply_adds=box.count * box.products * box.plan.depth,
            accumulators=self.rows * self.vectors,
            inner_bytes=box.of_one_row * size,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        box = self._box(kernel, target)
        stages, task = NestedStages(box, self, summed=["row", "w", "d"]), ["d", *box.axes]

        nest = stages.nest()
        at = nest.variables(stages.planes_back, task)
        rows = stages.schedule_plane(nest, task, at)
        stages.schedule_first_pass(nest)
        stages.product.prefetch_stage(nest, stages.planes, box_after(stages.operands, box.tilings, at), "d", rows)
        nest.parallel(stages.planes, [*box.axes, "h"])
        nest.parallel(stages.planes_back, task)
        nest.parallel(stages.result.stage, [*box.axes, "strip", "h"])
        return stages.result.function(nest)
