"""The weight gradient by Winograd's algorithm, transposed: the sum over tiles is taken before the last transform."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import WeightGradient
from ....prices import Work
from ....target import CpuTarget
from ....te_ops import toom_cook
from ....te_ops.operands import Operands
from ....te_ops.stages import VOXEL, Expr, Index, compute
from ...template import ceil_div, element_bytes, even_part, lanes_of
from ..estimate import Estimate, fits_registers, most_scalars, register_tile, vector_counts
from ..families import Transforming
from ..steps.gradient import SPLITS, Accumulation, Gathered, Stretches, Walk, matrices
from ..steps.prefetch import Rows
from ..steps.result import Columns, channel_of, vector_of
from ..steps.tiling import box_input, transformed_tilings
from ..steps.transform import Transform, algorithms, tile_choices

_LONGEST_SUM = 64  # tiles in one accumulator; one sum over a whole scan would break the accuracy limit
_SHORTEST_SUM = 32  # in a default; with fewer, a kernel takes up to half as long again
_MOST_SHARED_BYTES = 64 << 20


@dataclass(frozen=True)
class WinogradGradient(Transforming):
    name = "winograd_gradient"
    computes = WeightGradient

    tile: tuple[int, ...]
    rows: int  # the register tile is `rows` input channels by `vectors` vectors of filters
    vectors: int
    block: int  # tiles that are summed in registers
    lines: int  # vectors of input channels in one task
    panels: int  # register tiles of filters in one task
    splits: int
    shared: bool  # transform both inputs in passes of their own, rather than again in each task that needs them

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {
            "tile": tile_choices(kernel.convolution),
            "rows": range(1, 15),
            "vectors": range(1, 5),
            "block": (8, 12, 16, 24, 32, 48, 64),
            "lines": (1, 2, 3, 4, 6, 8, 12, 16),
            "panels": (1, 2, 4, 8),
            "splits": SPLITS,
            "shared": (False, True),
        }

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        plan = _Plan(self, kernel, target)
        fits = fits_registers(self.rows, self.vectors, target) and self.rows <= plan.channels
        return fits and self.block <= _LONGEST_SUM and (not self.shared or plan.shared_bytes <= _MOST_SHARED_BYTES)

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        convolution, lanes = kernel.convolution, lanes_of(kernel, target)
        columns, all_lines = (ceil_div(size, lanes) for size in (convolution.group_filters, convolution.group_channels))

        def variants(tile: tuple[int, ...], sizes: Sequence[int]) -> list[Self]:
            tiles = Walk(convolution.batch, transformed_tilings(convolution, tile), 1).tiles
            found = []
            for vectors, most_lines, most_panels in itertools.product(vector_counts(columns), sizes, (1, 2, 4)):
                lines, panels = even_part(all_lines, most_lines), even_part(ceil_div(columns, vectors), most_panels)
                channels = lines * min(lanes, convolution.group_channels)
                rows = even_part(channels, min(most_scalars(vectors, target), 14))
                for most, splits, shared in itertools.product((32, 48, 64), (1, 4, 8, 16, 64, 128), (False, True)):
                    block = max(even_part(ceil_div(tiles, splits), most), min(tiles, _SHORTEST_SUM))
                    block += -block % 4 * (block > 8)  # its steps unroll by four, or by what divides it
                    found.append(cls(tile, rows, vectors, block, lines, panels, splits, shared))
            return found

        rough = [cls.best(variants(tile, (6,)), kernel, target) for tile in tile_choices(convolution)]
        return cls.best(variants(cls.best(rough, kernel, target).tile, (2, 3, 4, 6, 8, 12, 16)), kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        plan = _Plan(self, kernel, target)
        points, walk, columns = math.prod(plan.points.values()), plan.walk, self.panels * self.vectors
        tasks, size = math.prod(plan.task.values()), target.vector_bytes
        accumulators = self.rows * self.vectors
        one = register_tile(self.rows, self.vectors, self.block, 1.5 * accumulators + 10)
        product = points * self.panels * plan.strips * one

        passes = sum(own.effort for own, tile in zip(plan.algorithms.values(), self.tile) if tile > 1)
        inputs, gradients = (self.block * points * count for count in (self.lines, columns))
        transforms = [inputs * (1.5 * passes + 1), gradients * (passes + 1)]
        if self.shared:
            transforms = [transforms[0] / plan.task["part"], transforms[1] / plan.task["piece"]]
        # Scattered stores miss more, the further the block is past the second cache.
        crowding = 0.4 * math.log2(max(1, (inputs + gradients) * size / target.l2_bytes)) * (not self.shared)
        totals = points * self.panels * plan.strips * accumulators
        held = (inputs + gradients + totals) * size
        traffic = (inputs + gradients + totals) * size / target.l3_bytes_per_cycle * min(1, held / target.l2_bytes)
        traffic *= max(1, 4 * held / target.l3_bytes)
        missed = (crowding * sum(transforms) + traffic / 2) / (4 if target.prefetch_hides_l3 else 1)
        # Passes of their own wait for the last cache, with no product to do meanwhile.
        waited = sum(transforms) * (self.shared and target.prefetch_hides_l3)
        if not (self.shared or target.prefetch_hides_l3):  # each task fetches its voxels again, and waits for half
            fetched = self.block * math.prod(self.tile) * (self.lines * math.prod(kernel.convolution.stride) + columns)
            waited = fetched * size / target.memory_bytes_per_cycle / 2
        block = product + Work(forward=transforms[0], inverse=transforms[1], past_l2=missed, awaited=waited)
        gathering = plan.channels * columns * math.prod(kernel.convolution.kernel) * 12 * (walk.splits > 1)
        finishing = Work(inverse=totals * (passes + 0.5), awaited=totals * size / target.l3_bytes_per_cycle + gathering)
        # Nothing prefetches a task's first block, which matters unless it lies in a last cache that is quick.
        elements = math.prod(kernel.convolution.input_shape) + math.prod(kernel.convolution.output_shape)
        is_near = target.prefetch_hides_l3 and elements * element_bytes(kernel) <= target.l3_bytes / 2
        unfetched = Work(awaited=sum(transforms) * (not self.shared and not is_near))
        work = tasks * (unfetched + walk.blocks * block + finishing)
        if self.shared and plan.shared_bytes > target.l3_bytes / 2:
            work += Work(awaited=2 * plan.shared_bytes / target.memory_bytes_per_cycle)
        return Estimate(
            work=work,
            tasks=tasks,
            multiply_adds=tasks * walk.blocks * totals * self.block,
            accumulators=accumulators,
            inner_bytes=self.block * (self.lines + self.vectors) * size,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        convolution, operands, plan = kernel.convolution, Operands(kernel), _Plan(self, kernel, target)
        walk, columns, lanes = plan.walk, plan.columns, plan.in_lanes
        block = {"split": walk.splits, "block": walk.blocks, "group": columns.groups}
        vectors = {"vector": self.vectors, "lane": columns.lanes}

        def channel(at: Index, line: Expr, lane: Expr) -> Expr:
            return channel_of(at.piece * self.lines + line, lane, convolution.group_channels, lanes)

        def window(at: Index) -> Expr:
            at, own = walk.place(at), at.group * convolution.group_channels + channel(at, at.line, at.lane)
            return operands.read_padded((at.sample, own, *box_input(walk.tilings, at, at.on(VOXEL))))

        def row(at: Index) -> tuple[Expr, Expr]:
            """Its line and its lane. The last strip overlaps the one before it."""
            flat = channel_of(at.strip, at.row, plan.channels, self.rows)
            return flat // lanes, flat % lanes

        def term(at: Index) -> Expr:
            line, lane = row(at)
            return inputs(at, line=line, lane=lane) * gradients(at)

        def ahead(at: Index) -> list[Rows]:
            first = at.group * convolution.group_channels + channel(at, 0, 0)
            source = walk.source_rows(operands, at, first, min(plan.channels, convolution.group_channels))
            return [source, walk.gradient_rows(operands, at, columns.first_channel(at), columns.in_part)]

        def find(at: Index, lane: Expr, taps: Sequence[Expr]) -> Index:
            strip, row = vector_of(at.line * lanes + lane, plan.channels, self.rows)
            return at.but(strip=strip, row=row, **dict(zip(VOXEL, taps)))

        axes = {
            **block,
            "piece": plan.task["piece"],
            **plan.points,
            "tile": self.block,
            "line": self.lines,
            "lane": lanes,
        }
        of_inputs = Transform("input", axes, plan.matrices("inputs", "whd"), window, load_once=True)
        inputs = compute("inputs", axes, of_inputs.value)
        axes = {**block, "part": columns.parts, **plan.points, "panel": self.panels, "tile": self.block, **vectors}
        of_gradients = Transform(
            "gradient",
            axes,
            plan.matrices("outputs", "whd"),
            lambda at: walk.gradient(operands, at, columns.channel(at)),
            load_once=True,
        )
        gradients = compute("gradients", axes, of_gradients.value)
        outer, registers = {**plan.points, "panel": self.panels, "strip": plan.strips}, {"row": self.rows, **vectors}
        total = Accumulation(plan.task, walk.blocks, outer, registers, {"tile": self.block}, term)
        inner = {"panel": self.panels, "strip": plan.strips, "row": self.rows, "vector": self.vectors}
        inner |= {**dict(zip(VOXEL, convolution.kernel)), "lane": columns.lanes}
        inverse = Transform("taps", {**plan.task, **inner}, plan.matrices("weights", "dhw"), total.stage)
        share = compute("share", {**plan.task, **inner}, inverse.value)
        lines = {"panel": self.panels, "vector": self.vectors, "line": self.lines}
        stretches = Stretches(lines, lanes, lambda at, lane: (columns.channel(at), channel(at, at.line, lane)), find)
        gathered = Gathered(operands, plan.task, share, stretches, columns.widest)

        nest, at = gathered.nest()
        inverse.schedule(nest, share, ["panel", "strip", "row", "vector"])
        nest.compute_at(total.stage, share, "piece")
        total.schedule(nest, at, None if self.shared else ahead)
        for stage, transform, loops in (
            (inputs, of_inputs, ["tile", "line"]),
            (gradients, of_gradients, ["tile", "panel", "vector"]),
        ):
            if not self.shared:
                nest.compute_at(stage, total.stage, "block")
            transform.schedule(nest, stage, loops)
            if self.shared:
                nest.parallel(stage, list(stage.axes)[:4])
            nest.pad(stage, "w")
        nest.pad(total.stage, "w")
        return gathered.function(nest)


class _Plan:
    """The sizes that follow from the knobs."""

    def __init__(self, knobs: WinogradGradient, kernel: Kernel, target: CpuTarget) -> None:
        convolution, widest = kernel.convolution, lanes_of(kernel, target)
        self.walk = Walk(convolution.batch, transformed_tilings(convolution, knobs.tile), knobs.splits, knobs.block)
        self.algorithms = algorithms(self.walk.tilings)
        self.points = {axis: algorithm.points for axis, algorithm in self.algorithms.items()}
        groups, filters = convolution.groups, convolution.group_filters
        self.columns = Columns(kernel.phase_counts, groups, filters, widest, knobs.vectors, knobs.panels)
        self.in_lanes = min(widest, convolution.group_channels)
        self.channels = knobs.lines * self.in_lanes  # of a piece
        self.strips = ceil_div(self.channels, knobs.rows)
        pieces = ceil_div(convolution.group_channels, self.channels)
        self.task = {"split": self.walk.splits, "group": groups, "part": self.columns.parts, "piece": pieces}
        vectors = groups * (pieces * knobs.lines + self.columns.parts * knobs.panels * knobs.vectors)
        self.shared_bytes = self.walk.tiles * math.prod(self.points.values()) * vectors * target.vector_bytes

    def matrices(self, kind: str, order: str) -> dict[str, toom_cook.Matrix]:
        return matrices({axis: self.algorithms[axis] for axis in order}, kind)
