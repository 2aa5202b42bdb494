"""Winograd convolution in one pass, for large volumes.

A task takes a block of tiles through transform, product and inverse transform while the block is in cache, so no
transformed volume reaches memory. Each block reads all of the weights.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Position
from ....te_ops.stages import VOXEL, Expr, Index, unravel
from ...template import ceil_div, element_bytes, even_part
from ..estimate import Estimate, fits_registers, vector_counts
from ..families import Transforming
from ..steps.panels import Panels
from ..steps.prefetch import Rows
from ..steps.product import PRODUCT_SPACE, Product, ProductKnobs, prefetched_bytes_per_cycle
from ..steps.result import filter_vectors
from ..steps.transform import tiles_for
from ..steps.winograd_tiles import Plan, Stages, even_block, tile_grid


@dataclass(frozen=True)
class Winograd(Transforming, ProductKnobs):
    name = "winograd"
    computes = Convolution
    gathers_statistics = True
    pools = True

    tile: tuple[int, ...]  # outputs of one tile along D, H and W
    rows: int  # the register tile is `rows` tiles by `vectors` vectors of filters
    vectors: int
    strips: int  # register tiles in a block, which share one reading of the weights
    panels: int  # register tiles of filters whose products are held at once

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {
            "tile": tiles_for(kernel),
            "rows": range(1, 15),
            "vectors": range(1, 5),
            "strips": (1, 2, 3, 4, 6, 8, 12, 16),
            "panels": (1, 2, 3, 4, 8),
            **PRODUCT_SPACE,
        }

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.rows, self.vectors, target)

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        columns = filter_vectors(kernel, target)

        def variants(tile: tuple[int, ...], strip_limits: Sequence[int], panel_limits: Sequence[int]) -> list[Self]:
            found = []
            for vectors, strips, panels in itertools.product(vector_counts(columns), strip_limits, panel_limits):
                rows, strips = even_block(math.prod(tile_grid(kernel, tile)), strips, vectors, target)
                found.append(cls(tile, rows, vectors, strips, even_part(ceil_div(columns, vectors), panels)))
            return found

        rough = [cls.best(variants(tile, (1, 3, 8), (1, 4)), kernel, target) for tile in tiles_for(kernel)]
        candidates: list[Self] = []
        for knobs in sorted(rough, key=lambda knobs: knobs.cycles(kernel, target))[:4]:
            candidates += variants(knobs.tile, (1, 2, 3, 4, 6, 8), (1, 2, 4))
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        plan, size = self._plan(kernel, target), element_bytes(kernel)
        columns, points = plan.columns, math.prod(plan.points.values())
        blocks = math.prod(plan.blocks.values()) * columns.groups

        weights = plan.weight_points * plan.depth * plan.column_vectors * target.vector_bytes
        tiles = points * plan.block * plan.depth * size
        products = points * plan.block * self.panels * self.vectors * target.vector_bytes
        held = tiles + products + weights / columns.parts
        missed = min(1, max(0, 2 * held / target.l2_bytes - 1))
        scratch = missed * ((1 + columns.parts) * tiles + columns.parts * products)
        near = prefetched_bytes_per_cycle(weights, target)
        first = weights * columns.groups / target.memory_bytes_per_cycle
        streaming = first + (blocks - columns.groups) * weights / near * (held + weights > target.l2_bytes)
        waited = scratch / 4 if target.prefetch_hides_l3 else scratch
        block = plan.product_work + plan.transform_work + Work(past_l2=waited / target.l3_bytes_per_cycle)
        return Estimate(
            work=blocks * block + Work(streamed=streaming, awaited=0 if kernel.constant_weights else 2.5 * first),
            tasks=blocks,
            multiply_adds=blocks * points * plan.column_vectors * plan.block * plan.depth,
            accumulators=self.rows * self.vectors,
            inner_bytes=plan.block * plan.depth * size + plan.steps["channel"] * self.vectors * target.vector_bytes,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        plan = self._plan(kernel, target)
        block = {**plan.blocks, "group": plan.columns.groups}
        stages = Stages(plan, self, {**block, **plan.points}, Product, summed=["strip", "row", *VOXEL])
        result, tiles = stages.result, stages.tiles

        nest = result.nest(stages.product.weights)
        stages.inverse.schedule(nest, result.stage, ["strip", "row", "panel", "vector"])
        result.sum_statistics(nest)
        ahead = _rows_ahead(plan, stages, nest.variables(result.stage, list(stages.task)))
        stages.product.schedule(nest, result.stage, ahead)
        nest.compute_at(tiles, result.stage, "group")
        stages.forward.schedule(nest, tiles, ["tile", "line"])
        nest.parallel(result.stage, list(block))
        nest.pad(tiles, "w")
        stages.skip_the_excess(nest, nest.variables(result.stage, list(block)))
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return self._plan(kernel, target).packed_format()

    def _plan(self, kernel: Kernel, target: CpuTarget) -> Plan:
        return Plan(kernel, target, self.tile, self.rows, self.vectors, self.strips, self.panels)


def _rows_ahead(plan: Plan, stages: Stages[Product], task: Index) -> list[Rows]:
    """What this part will write, and its share of the input of the next block."""
    source, (deep, high, wide) = stages.operands.source, plan.tilings
    assert source
    share = ceil_div(plan.block, plan.columns.parts)
    new = min(wide.tile * wide.stride, wide.span)  # the rest is the halo of the tile before

    def written(row: Expr) -> Index:
        strip, row, d, h = unravel(row, (plan.strips, plan.rows, deep.tile, high.tile))
        return task.but(strip=strip, row=row, d=d, h=h)

    def read(row: Expr) -> Position:
        tile, d, h = unravel(row, (share, deep.span, high.span))
        sample, *tiles = plan.place(task.but(block=task.block + 1), task.part * share + tile)
        voxel = [axis.input(own, local) for axis, own, local in zip(plan.tilings, tiles, (d, h, wide.span - new))]
        return sample, task.group * plan.channels, *voxel

    return [
        stages.result.rows(plan.block * deep.tile * high.tile, plan.columns.in_part, wide.tile, written, wide.spacing),
        Rows(source.stage, source.view, share * deep.span * high.span, plan.channels, new, read, wide.gap),
    ]
