"""Winograd convolution in three passes, for layers whose transformed weights are about as large as their volume.

The input is transformed, each point has one large matrix product, and the products are transformed back. The volumes
between go through memory, but the weights are read only once, and even a single tile has work for every thread.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.sizes import is_unknown, typical
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.stages import VOXEL
from ...template import ceil_div, divisor, element_bytes, even_part
from ..estimate import ENOUGH_TASKS, Estimate, fits_registers, vector_counts
from ..families import Transforming
from ..steps.panels import Panels
from ..steps.product import PRODUCT_SPACE, ProductKnobs, ProductPass
from ..steps.result import filter_vectors
from ..steps.transform import tiles_for
from ..steps.winograd_tiles import Plan, Stages, even_block, tile_grid

_MOST_CACHES = 4  # a larger volume gains nothing from passes of its own, and would need several times its memory
_OPEN_STRIPS = 8  # a small typical size asks for fewer only because it has no more


@dataclass(frozen=True)
class StagedWinograd(Transforming, ProductKnobs):
    name = "staged_winograd"
    computes = Convolution
    gathers_statistics = True
    pools = True

    tile: tuple[int, ...]  # outputs of one tile along D, H and W
    rows: int  # the register tile is `rows` tiles by `vectors` vectors of filters
    vectors: int
    strips: int  # register tiles in one task of the product, at the most

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        convolution = kernel.convolution
        elements = math.prod(convolution.input_shape) + math.prod(convolution.output_shape) * kernel.phase_count
        return super().suits(kernel, target) and elements * element_bytes(kernel) <= _MOST_CACHES * target.l3_bytes

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        strips = (1, 2, 4, 8, 16, 32, 64)
        return {
            "tile": tiles_for(kernel),
            "rows": range(1, 15),
            "vectors": range(1, 5),
            "strips": strips,
            **PRODUCT_SPACE,
        }

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        needed = ceil_div(math.prod(tile_grid(kernel, self.tile)), self.rows)
        return fits_registers(self.rows, self.vectors, target) and self.strips < 2 * needed  # more change nothing

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        choices = itertools.product(tiles_for(kernel), vector_counts(filter_vectors(kernel, target)))
        candidates, all_strips = [], cls.space(kernel, target)["strips"]
        fitting = _fitting_tiles(kernel, target)
        for tile, vectors in choices:
            rows, _ = even_block(math.prod(tile_grid(kernel, tile)), 64, vectors, target)
            sizes = [cls(tile, rows, vectors, strips) for strips in all_strips if strips <= max(fitting // rows, 4)]
            candidates += [knobs for knobs in sizes if knobs.is_legal(kernel, target)][-1:]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        plan, size = self._plan(kernel, target), element_bytes(kernel)
        groups, points = plan.columns.groups, math.prod(plan.points.values())
        blocks = math.prod(plan.blocks.values()) * groups

        weights = plan.depth * plan.column_vectors * target.vector_bytes  # of one point
        tiles, products = plan.block * plan.depth * size, plan.block * plan.column_vectors * target.vector_bytes
        volumes = blocks * points * (tiles + products)
        first = groups * plan.weight_points * weights / target.memory_bytes_per_cycle
        again = (blocks - groups) * points * weights / target.l3_bytes_per_cycle * (weights > target.l2_bytes / 2)
        again += groups * (points - plan.weight_points) * weights / target.l3_bytes_per_cycle
        transforms = blocks * plan.transform_work
        # They wait for the last cache, with no product to do meanwhile.
        awaited = 3 * (transforms.forward + transforms.inverse)
        # Weights that are transformed on each call also enlarge the arena, so a near tie goes to the smaller tile.
        awaited += 0 if kernel.constant_weights else 3.5 * first
        memory = Work(streamed=first + again + volumes / target.l3_bytes_per_cycle, awaited=awaited)
        return Estimate(
            work=blocks * plan.product_work + transforms + memory,
            tasks=blocks * points * plan.columns.parts,
            multiply_adds=blocks * points * plan.column_vectors * plan.block * plan.depth,
            accumulators=self.rows * self.vectors,
            inner_bytes=(plan.block + plan.steps["channel"]) * self.vectors * target.vector_bytes,
            task_bytes=2 * tiles + weights,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        plan = self._plan(kernel, target)
        matrices = {"group": plan.columns.groups, **plan.points, **plan.blocks}
        stages = Stages(plan, self, matrices, ProductPass, summed=VOXEL)
        result, tiles = stages.result, stages.tiles

        nest = result.nest(stages.product.weights)
        stages.inverse.schedule(nest, result.stage, ["strip", "row", "panel", "vector"])
        result.sum_statistics(nest)
        # A few tiles would leave threads idle. Many keep their channels together, which neighbour in memory.
        is_few = typical(plan.tiles * plan.blocks["sample"]) * plan.columns.groups < ENOUGH_TASKS
        nest.parallel(result.stage, [*stages.task, "strip", "row", *["panel"] * is_few])
        stages.product.schedule_pass(nest, tiles)
        stages.forward.schedule(nest, tiles, ["tile", "line"])
        nest.parallel(tiles, ["group", *plan.blocks, "tile", *["line"] * is_few])
        nest.pad(tiles, "w")
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return self._plan(kernel, target).packed_format()

    def _plan(self, kernel: Kernel, target: CpuTarget) -> Plan:
        needed = ceil_div(math.prod(tile_grid(kernel, self.tile)), self.rows)
        # Nothing in a task's scratch depends on its strips, so they may be open, and no workspace is rounded up.
        may_grow = any(map(is_unknown, (needed, *kernel.convolution.volume)))
        most = max(self.strips, _OPEN_STRIPS, _fitting_tiles(kernel, target) // self.rows) if may_grow else self.strips
        strips = even_part(needed, most)
        panels = ceil_div(filter_vectors(kernel, target), self.vectors)
        whole = Plan(kernel, target, self.tile, self.rows, self.vectors, strips, panels)
        # Where the points are too few to keep every thread busy, the filters are shared out too.
        tasks = typical(math.prod([*whole.blocks.values(), *whole.points.values()])) * whole.columns.groups
        panels = divisor(panels, panels // ceil_div(ENOUGH_TASKS, tasks))
        return Plan(kernel, target, self.tile, self.rows, self.vectors, strips, panels)


def _fitting_tiles(kernel: Kernel, target: CpuTarget) -> int:
    """A task's tiles take a quarter of the second cache, and those of the next task another."""
    return target.l2_bytes // (4 * kernel.convolution.group_channels * element_bytes(kernel))
