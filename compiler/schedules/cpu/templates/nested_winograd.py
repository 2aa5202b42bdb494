"""Winograd convolution an axis at a time, for large volumes with few channels, where the transforms cost most.

A task takes a box of tiles through all of its passes, and reads all of the weights.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.stages import Expr, Index
from ...template import ceil_div, even_part
from ..estimate import Estimate, fits_registers, most_scalars, vector_counts
from ..families import Transforming
from ..steps.nested import Box, NestedStages
from ..steps.panels import Panels
from ..steps.prefetch import next_box
from ..steps.product import PRODUCT_SPACE, ProductKnobs, prefetched_bytes_per_cycle
from ..steps.result import filter_vectors
from ..steps.tiling import tilings
from ..steps.transform import tiles_for, winograd_refusal
from ..steps.winograd_tiles import Plan


@dataclass(frozen=True)
class NestedWinograd(Transforming, ProductKnobs):
    name = "nested_winograd"
    computes = Convolution
    gathers_statistics = True
    pools = True

    tile: tuple[int, ...]  # outputs of one tile along D, H and W
    rows: int  # the register tile is `rows` tiles along the width by `vectors` vectors of filters
    vectors: int
    strips: int  # register tiles along the height of a box, which share one reading of the weights

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        return winograd_refusal(kernel) or (None if _tiles(kernel) else "it transforms along all three axes")

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        registers = {"rows": range(1, 15), "vectors": range(1, 5)}
        return {"tile": _tiles(kernel), **registers, "strips": range(1, 9), **PRODUCT_SPACE}

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.rows, self.vectors, target)

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        candidates = []
        for tile, vectors in itertools.product(_tiles(kernel), vector_counts(filter_vectors(kernel, target))):
            _, high, wide = (axis.count for axis in tilings(kernel.convolution, tile))
            most_rows = min(most_scalars(vectors, target), 14)
            # Shorter rows keep a box's planes in the second cache, and read the weights more often from the third.
            shorter = [min(most_rows, rows) for rows in (8, 6) if target.prefetch_hides_l3]
            shapes = itertools.product([most_rows, *shorter], (1, 2, 3, 4, 6, 8))
            candidates += [cls(tile, even_part(wide, rows), vectors, even_part(high, most)) for rows, most in shapes]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        box, size = self._box(kernel, target), target.vector_bytes
        tasks, groups, weights = box.count, box.plan.columns.groups, box.weights * size
        planes = (box.planes + box.planes_back) * size
        own = planes + box.of_one_plane * size
        # The weights go through the second cache too, and push out the planes.
        shares = (min(1, max(0, 2 * held / target.l2_bytes - 1)) for held in (own + weights, own, own / 2, own / 4))
        missed = sum(shares) * planes * 0.7
        first = weights * groups / target.memory_bytes_per_cycle
        near = prefetched_bytes_per_cycle(weights, target)
        streaming = first + (tasks - groups) * weights / near * (own + weights > target.l2_bytes)
        waited = missed / 4 if target.prefetch_hides_l3 else missed
        around = Work(starts=1000, past_l2=waited / target.l3_bytes_per_cycle)
        once = Work(streamed=streaming, awaited=0 if kernel.constant_weights else 2.5 * first)
        return Estimate(
            work=tasks * (box.work + around) + once,
            tasks=tasks,
            multiply_adds=tasks * box.products * box.plan.depth,
            accumulators=self.rows * self.vectors,
            inner_bytes=box.of_one_row * size,
            task_bytes=own,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        box = self._box(kernel, target)
        stages, task = NestedStages(box, self, summed=["strip", "h", "row", "w", "d"]), list(box.axes)
        result, (deep, high, wide) = stages.result, box.tilings

        nest = stages.nest()
        at = nest.variables(result.stage, task)

        def written(row: Expr) -> Index:
            h = row // self.tile[0]
            return at.but(d=row % self.tile[0], strip=h // self.tile[1], h=h % self.tile[1])

        ahead = [next_box(stages.operands, box.tilings, at)]
        ahead += [result.rows(deep.tile * high.tile, box.plan.columns.filters, wide.tile, written, wide.spacing)]
        nest.compute_at(stages.planes_back, result.stage, "part")
        stages.schedule_plane(nest, ["d"], at, ahead)
        nest.compute_at(stages.planes, result.stage, "part")
        stages.schedule_first_pass(nest, at)
        nest.only_within(result.stage, "strip", stages.limits)
        nest.parallel(result.stage, task)
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return self._box(kernel, target).plan.packed_format()

    def _box(self, kernel: Kernel, target: CpuTarget) -> Box:
        panels = ceil_div(filter_vectors(kernel, target), self.vectors)
        return Box(Plan(kernel, target, self.tile, self.rows, self.vectors, self.strips, panels))


def _tiles(kernel: Kernel) -> list[tuple[int, ...]]:
    return [tile for tile in tiles_for(kernel) if min(tile) > 1]
