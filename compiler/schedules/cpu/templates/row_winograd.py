"""Winograd along depth and height, with filters in the lanes. The taps along the width stay in the sum.

That keeps the sums long where the channels are few, and the transforms cheap where the kernel is large or strided.
A task transforms one tile, a row long, and takes it through the product and back in pieces that fit the first cache.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.sizes import typical
from ....prices import Work
from ....target import CpuTarget
from ....te_ops import toom_cook
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, VOXEL, Expr, Index, within
from ...template import ceil_div, element_bytes, even_part, lanes_of
from ..estimate import Estimate, EstimatedTemplate, fits_registers, most_scalars, register_tile, vector_counts
from ..families import AlongWidth
from ..steps.panels import Panels, panels
from ..steps.prefetch import by_channel, next_box
from ..steps.product import PRODUCT_SPACE, Product, ProductKnobs, prefetched_bytes_per_cycle, takes_pairs
from ..steps.result import Columns, Result, filter_vectors, streamed_bytes
from ..steps.slabs import ScalarSlab
from ..steps.tiling import box_axes, box_limits, box_voxel, tilings, winograd_tilings
from ..steps.transform import Transform, algorithms, is_gentle, is_stem, plane_refusal, tiles_for, weight_matrices
from .direct import reduction

_SCATTER_CYCLES = 4  # for each element of a planar result
_BURSTS = 0.15  # of a stem's streamed stores are waited for, where the direct sum spreads them between its sums


@dataclass(frozen=True)
class RowWinograd(EstimatedTemplate, ProductKnobs):
    name = "row_winograd"
    computes = Convolution
    is_direct = False
    gathers_statistics = True
    pools = True

    tile: tuple[int, ...]  # outputs of one task along D and H
    rows: int  # the register tile is `rows` voxels along the width by `vectors` vectors of filters
    vectors: int
    strips: int  # register tiles in a piece, which share one reading of the weights
    pieces: int  # in one task, at the most

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        fits = _tiles(kernel) and _window(kernel) <= most_scalars(2, target)
        return plane_refusal(kernel) or (
            None if fits or not kernel.pool else "no tile holds whole windows of its pooling"
        )

    @classmethod
    def precedence(cls, kernel: Kernel, target: CpuTarget) -> int:
        """It vies with the planar templates, since its estimate counts the scatter."""
        fills_vectors = kernel.convolution.group_filters >= lanes_of(kernel, target)
        return AlongWidth.precedence(kernel, target) * (fills_vectors and AlongWidth.suits(kernel, target))

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {
            "tile": _tiles(kernel),
            "rows": range(1, 15),
            "vectors": range(1, 5),
            "strips": (1, 2, 3, 4, 6, 8),
            "pieces": (1, 2, 4, 8, 16, 32),
            **PRODUCT_SPACE,
        }

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        needed = ceil_div(kernel.convolution.out_volume[2], self.strips * self.rows)
        fits = fits_registers(self.rows, self.vectors, target) and self.rows % _window(kernel) == 0
        return fits and self.pieces < 2 * needed  # more change nothing

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        columns = filter_vectors(kernel, target)
        space, width = cls.space(kernel, target), kernel.convolution.out_volume[2]
        candidates = []
        for vectors, strips in itertools.product(vector_counts(columns), (1, 2, 4)):
            # A stem's short sums are unrolled whole, and need registers for the inputs that neighbours share.
            most_rows = min(most_scalars(vectors, target), target.registers // 4 if is_stem(kernel.convolution) else 14)
            piece = even_part(width, strips * most_rows)
            rows = even_part(ceil_div(piece, _window(kernel)), most_rows // _window(kernel)) * _window(kernel)
            choices = itertools.product(space["tile"], space["pieces"])
            candidates += [cls(tile, rows, vectors, ceil_div(piece, rows), pieces) for tile, pieces in choices]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        plan, convolution, size = _Plan(self, kernel, target), kernel.convolution, element_bytes(kernel)
        tasks = math.prod(box_axes(convolution, plan.boxes).values()) * convolution.groups
        points, passes, runs = math.prod(plan.points.values()), len(plan.points), math.prod(plan.runs.values())
        depth, accumulators = runs * math.prod(plan.steps.values()) >> plan.paired, self.rows * self.vectors
        tiles = plan.columns.parts * plan.pieces * self.strips * points
        ends = runs * (accumulators + 10 * (not is_stem(convolution)))
        product = tiles * register_tile(self.rows, self.vectors, depth, ends, overlapped=is_stem(convolution))
        spans = {axis: box.span for axis, box in zip(VOXEL, plan.boxes)}
        slab = math.prod({**spans, **plan.points}.values()) * convolution.group_channels * size
        ragged = 2 if convolution.group_channels % lanes_of(kernel, target) else 1  # its vectors are cut up
        outputs = tiles // points * math.prod(self.tile) * accumulators * plan.columns.lanes

        weights = (
            plan.columns.parts
            * math.prod(map(len, plan.of_weights.values()))
            * depth
            * self.vectors
            * target.vector_bytes
        )
        products = points * self.strips * accumulators * target.vector_bytes
        held = slab + products + weights / plan.columns.parts
        near = prefetched_bytes_per_cycle(weights, target)
        readings = plan.pieces if held > 0.75 * target.l2_bytes else slab + weights > target.l2_bytes / 2
        around = Work(
            forward=ragged * slab / target.vector_bytes * (2 * passes + 3 + 2 * plan.paired),
            inverse=tiles * accumulators * (0.5 * passes + 1.5),
            copies=_SCATTER_CYCLES * outputs * bool(kernel.result and not kernel.result.is_channels_last),
            starts=1000,
            past_l1=tiles * accumulators * ((products > target.l1_bytes / 2) + 2 * (1 - 1 / self.strips)),
            past_l2=0.1 * product.product * max(0, held / target.l2_bytes - 0.6),
            streamed=readings * weights / near,
        )
        packing = 0 if kernel.constant_weights else 2.5 * weights * convolution.groups / target.memory_bytes_per_cycle
        streamed = streamed_bytes(kernel.views["result"]) * target.streams_stores
        draining = _BURSTS * streamed / target.memory_bytes_per_cycle * is_stem(convolution)
        return Estimate(
            work=tasks * (product + around) + Work(awaited=packing + draining),
            tasks=tasks,
            multiply_adds=tasks * tiles * accumulators * depth,
            accumulators=accumulators,
            inner_bytes=products,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        plan, operands, volume = _Plan(self, kernel, target), Operands(kernel), kernel.finished_volume
        boxes, columns = plan.boxes, plan.columns
        task = {**box_axes(kernel.convolution, boxes), "group": columns.groups}
        piece = {**task, "part": columns.parts, "piece": plan.pieces}

        def along_row(at: Index) -> Expr:
            return (at.piece * self.strips + at.strip) * self.rows + at.row

        def transformed(at: Index) -> Expr:
            return slab(at, plan.channel(at), (0, 0, along_row(at)), plan.taps(at))

        def locate(at: Index) -> tuple[Position, Expr]:
            voxel = box_voxel(boxes, at, (at.get("d", 0), at.get("h", 0), along_row(at)))
            landed = destination(kernel, voxel, columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        forward = plan.matrices("inputs", "hd")
        slab = ScalarSlab(operands, boxes, task, lanes_of(kernel, target), matrices=forward, rounded=plan.paired)
        packed = self.packed_format(kernel, target)
        product = Product(self, packed, piece, plan.points, self.strips, self.rows, plan.runs, plan.steps, transformed)
        axes = {**product.axes, **{axis: tile for axis, tile in zip(VOXEL, self.tile) if axis in plan.points}}
        inverse = Transform("output", axes, plan.matrices("outputs", "dh"), product)
        summed = ["piece", "strip", "row", *plan.points]
        result = Result(
            operands, axes, inverse.value, locate, columns, summed, may_spread=True, voxel_axes=("d", "h", "row")
        )

        nest = result.nest(product.weights)
        inverse.schedule(nest, result.stage, ["strip", "row", "panel", "vector"])
        result.sum_statistics(nest)
        at = nest.variables(result.stage, list(task))
        ahead = [by_channel(next_box(operands, boxes, at)), result.next_box(boxes, at, columns.filters)]
        product.schedule(
            nest, result.stage, ahead, around=[(result.stage, {"part": columns.parts, "piece": plan.pieces})]
        )
        slab.schedule(nest, result.stage, "group")
        nest.parallel(result.stage, list(task))

        def limits(at: Index) -> list[tuple[Expr, int]]:
            return box_limits(boxes, at, (0, 0, along_row(at.but(row=0))))[2:]

        product.skip_strips(nest, limits, nest.variables(result.stage, list(piece)))
        nest.only_within(result.stage, "strip", limits)
        slab.skip_the_excess(nest, boxes, at, self.rows)
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        plan = _Plan(self, kernel, target)
        return panels(kernel, plan.columns, plan.runs | plan.steps, plan.of_weights, paired=plan.paired)


def _tiles(kernel: Kernel) -> list[tuple[int, ...]]:
    return [tile for tile in tiles_for(kernel, 2) if max(tile) <= 2 or not is_stem(kernel.convolution)]


def _window(kernel: Kernel) -> int:
    """That of its pooling along the width."""
    return kernel.pool.kernel[2] if kernel.pool else 1


class _Plan:
    """The sizes that follow from the knobs. An axis whose tile is 1 keeps its taps in the sum, as the width does."""

    def __init__(self, knobs: RowWinograd, kernel: Kernel, target: CpuTarget) -> None:
        convolution, piece = kernel.convolution, knobs.strips * knobs.rows
        self.pieces = even_part(tilings(typical(convolution), (*knobs.tile, piece))[2].count, knobs.pieces)
        self.boxes = winograd_tilings(kernel, (*knobs.tile, self.pieces * piece), transformed=2)
        self._algorithms = {axis: own for axis, own in algorithms(self.boxes[:2]).items() if len(own.outputs) > 1}
        self.points = {axis: algorithm.points for axis, algorithm in self._algorithms.items()}
        self.of_weights = weight_matrices(self._algorithms, "hd")
        self._taps = [axis if axis in self.points else tap for axis, tap in zip(VOXEL, TAPS)]
        self.paired = takes_pairs(kernel, target) and is_gentle(self._algorithms.values())
        summed = [tap for tap in self._taps if tap in TAPS]
        self.runs, self.steps = reduction(convolution, summed, paired=self.paired)
        widest = lanes_of(kernel, target)
        self.columns = Columns(
            kernel.phase_counts, convolution.groups, convolution.group_filters, widest, knobs.vectors
        )

    def matrices(self, kind: str, order: str) -> dict[str, toom_cook.Matrix]:
        return {axis: getattr(self._algorithms[axis], kind) for axis in order if axis in self.points}

    def channel(self, at: Index) -> Expr:
        return at.run * self.steps["channel"] + at.channel

    def taps(self, at: Index) -> list[Expr]:
        return at.on(self._taps)
