"""Direct convolution with channels in the lanes: a matrix product whose rows are the voxels of a box."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Kernel, arithmetic_dtype
from ....ir.operators import Convolution
from ....ir.sizes import bounds, is_open, typical
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, Expr, Index, at_most, index, unravel, usually, within
from ...template import ceil_div, divisor, element_bytes, even_part, lanes_of
from ..estimate import Estimate, EstimatedTemplate, fits_registers, most_scalars, register_tile, vector_counts
from ..steps.panels import Panels, panels
from ..steps.prefetch import box_after, by_channel, next_box
from ..steps.product import PRODUCT_SPACE, Product, ProductKnobs, takes_pairs
from ..steps.result import Columns, Result, filter_vectors
from ..steps.slabs import ScalarSlab
from ..steps.tiling import box_axes, box_limits, box_sizes, box_voxel, direct_boxes, slab_voxels

_MOST_VECTORS = 7
_RUN_STEPS = 256  # the weights of one run, two vectors wide, then fill about half of the first cache


@dataclass(frozen=True)
class Direct(EstimatedTemplate, ProductKnobs):
    name = "direct"
    computes = Convolution
    gathers_statistics = True

    box: tuple[int, ...]  # outputs of one task along D, H and W
    rows: int  # the register tile is `rows` voxels by `vectors` vectors of filters
    vectors: int
    panels: int  # register tiles of filters in one task

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.convolution, (1, 2, 4, 8), (1, 2, 4, 8, 16), (12, 24, 48, 96, 192))
        registers = {"rows": range(1, 15), "vectors": range(1, _MOST_VECTORS + 1)}
        return {"box": boxes, **registers, "panels": (1, 2, 3, 4, 8, 16), **PRODUCT_SPACE}

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.rows, self.vectors, target)

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        columns = filter_vectors(kernel, target)
        # No narrower tile divides 5 or 7 vectors. A short sum takes them all, and its weights stay in the first cache.
        steps = math.prod(kernel.convolution.weight_shape[1:]) >> takes_pairs(kernel, target)
        takes_all = columns in (5, _MOST_VECTORS) and steps * columns * target.vector_bytes <= 0.75 * target.l1_bytes
        widths, candidates = [*vector_counts(columns), *[columns] * takes_all], []
        for box, vectors in itertools.product(cls.space(kernel, target)["box"], widths):
            # Each row may need a general register for its address.
            most_rows = min(most_scalars(vectors, target), 12)
            rows = {even_part(math.prod(box), most_rows), divisor(box[2], most_rows)}
            panels = {even_part(ceil_div(columns, vectors), most) for most in (1, 2, 4, 8, 16)}
            candidates += [cls(box, count, vectors, own) for count, own in itertools.product(rows, panels)]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, columns = kernel.convolution, self._columns(kernel, target)
        paired = takes_pairs(kernel, target)
        boxes, (runs, steps) = direct_boxes(kernel, self.box), reduction(convolution, paired=paired)
        tasks = math.prod(box_axes(convolution, boxes).values()) * columns.groups * columns.parts
        strips, depth = ceil_div(math.prod(self.box), self.rows), math.prod((*runs.values(), *steps.values())) >> paired
        addressing = 0 if self.box[2] % self.rows == 0 else 3 * self.rows
        ends = math.prod(runs.values()) * (self.rows * self.vectors + addressing + 10) + 2 * self.rows * self.vectors
        product = strips * self.panels * register_tile(self.rows, self.vectors, depth, ends)

        weights = depth * self.panels * self.vectors * target.vector_bytes
        all_weights = weights * columns.groups * columns.parts
        slab = slab_voxels(boxes) * convolution.group_channels * element_bytes(kernel) >> paired
        products = strips * self.rows * self.panels * self.vectors * target.vector_bytes
        near = target.l3_bytes_per_cycle if all_weights < target.l3_bytes / 2 else target.memory_bytes_per_cycle
        streaming = weights / near * (all_weights + slab > target.l2_bytes / 2)
        packing = 0 if kernel.constant_weights else 2.5 * all_weights / target.memory_bytes_per_cycle
        read_again = products * bool(math.prod(runs.values()) > 1 or kernel.norm)
        around = Work(
            copies=slab / target.l3_bytes_per_cycle,
            starts=50 * boxes[0].span * boxes[1].span + 1000,
            past_l1=read_again / 32 * (products > target.l1_bytes / 2) * math.prod(runs.values()) ** 0.5,
            past_l2=0.2 * product.product * max(0, (slab + products) / target.l2_bytes - 0.4),
            streamed=streaming,
        )
        return Estimate(
            work=tasks * (product + around) + Work(awaited=packing),
            tasks=tasks,
            multiply_adds=tasks * strips * self.rows * self.panels * self.vectors * depth,
            accumulators=self.rows * self.vectors,
            inner_bytes=weights / self.panels / math.prod(runs.values()),
            task_bytes=slab + products,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source and kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self._columns(kernel, target)
        paired = takes_pairs(kernel, target)
        boxes, (runs, steps) = direct_boxes(kernel, self.box), reduction(convolution, paired=paired)
        channels, voxels, volume = convolution.group_channels, math.prod(self.box), kernel.result.shape[2:]
        strips, widest = ceil_div(voxels, self.rows), lanes_of(kernel, target)
        place = {**box_axes(convolution, boxes), "group": convolution.groups}
        task = {**place, "part": columns.parts}

        def voxel(at: Index) -> list[Expr]:
            """Within the box. Rows past its end repeat its last voxel."""
            return unravel(at_most(at.strip * self.rows + at.row, voxels - 1), self.box)

        def limits(at: Index) -> list[tuple[Expr, int]]:
            """Of a strip's first voxel. One that goes on into the next row may come back inside."""
            outermost = next((axis for axis, size in enumerate(self.box) if size > 1), 2)
            return box_limits(boxes, at, voxel(at.but(row=0)))[: outermost + 1 if self.box[2] % self.rows else 3]

        slab = (
            None if self._reads_in_place(kernel, paired) else ScalarSlab(operands, boxes, place, widest, rounded=paired)
        )

        def output(at: Index) -> list[Expr]:
            if slab or not is_open(width := boxes[2].size):
                return box_voxel(boxes, at, voxel(at))
            # The last strip steps back, since an address for each row would make LLVM spill.
            d, h, w = box_voxel(boxes, at, voxel(at.but(row=0)))
            w = at_most(w, width - self.rows) + at.row
            return [d, h, usually(self.rows, width, w, tirx.max(index(w), index(0)))]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, output(at), columns.phase(at))
            inside = tirx.all(index(at.strip * self.rows + at.row) < voxels, within(landed, volume))
            return (at.sample, columns.channel(at), *landed), inside

        def left(at: Index) -> Expr:
            channel = at.run * steps["channel"] + at.channel
            if slab:
                return slab(at, channel, voxel(at), at.on(TAPS))
            clamped = [at_most(own, axis.size - 1) for axis, own in zip(boxes, output(at))]
            clamped[2] = output(at)[2] if is_open(boxes[2].size) else clamped[2]
            source = [own * a.stride + tap * a.dilation - a.before for a, own, tap in zip(boxes, clamped, at.on(TAPS))]
            position = (at.sample, at.group * channels + channel, *source)
            return operands.arrays["source"].load(position) if paired else operands.read(position)

        product = Product(self, self.packed_format(kernel, target), task, {}, strips, self.rows, runs, steps, left)
        result = Result(operands, product.axes, product, locate, columns, summed=["strip", "row"])

        nest = result.nest(product.weights)
        if math.prod(runs.values()) > 1:
            nest.arrange(result.stage, unrolled=["vector"])
        at = nest.variables(result.stage, list(task))
        after = box_after(operands, boxes, at) if columns.parts == 1 else at.but(part=at.part + 1)

        def written(row: Expr) -> Index:
            return after.but(strip=row * self.box[2] // self.rows, row=row * self.box[2] % self.rows)

        ahead = [by_channel(next_box(operands, boxes, at))]
        if kernel.phase_count == 1:
            ahead += [result.rows(self.box[0] * self.box[1], columns.in_part, self.box[2], written, boxes[2].spacing)]
        weights = math.prod(product.weights.axes.values()) // (columns.groups * columns.parts) * element_bytes(kernel)
        # Where all of a task's weights fit in the first cache, go through the voxels once, in order.
        product.schedule(nest, result.stage, ahead, strips_first=weights <= target.l1_bytes // 2)
        result.sum_statistics(nest)
        if slab:
            slab.schedule(nest, result.stage, "part")
            slab.skip_the_excess(nest, boxes, at, self.rows)
        product.skip_strips(nest, limits, at)
        nest.only_within(result.stage, "strip", limits)
        nest.parallel(result.stage, list(task))
        return result.function(nest)

    def _reads_in_place(self, kernel: Kernel, paired: bool) -> bool:
        assert kernel.source
        window = kernel.convolution
        is_padded = any(bounds(size)[1] > 0 for size in window.before + window.after)
        is_converted = kernel.source.dtype != ("bfloat16" if paired else arithmetic_dtype(kernel.dtype))
        if kernel.prologue or is_padded or is_converted or not kernel.source.is_channels_last:
            return False
        width, is_even = window.out_volume[2], self.box[2] % self.rows == 0 and window.dilation[2] == 1
        return not is_open(window.out_volume) or is_even and not kernel.norm and typical(width) >= 2 * self.rows

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        paired = takes_pairs(kernel, target)
        runs, steps = reduction(kernel.convolution, paired=paired)
        return panels(kernel, self._columns(kernel, target), runs | steps, paired=paired)

    def _columns(self, kernel: Kernel, target: CpuTarget) -> Columns:
        convolution, widest = kernel.convolution, lanes_of(kernel, target)
        return Columns(
            kernel.phase_counts, convolution.groups, convolution.group_filters, widest, self.vectors, self.panels
        )


def reduction(
    convolution: Convolution, taps: Sequence[str] = TAPS, *, paired: bool = False
) -> tuple[dict[str, int], dict[str, int]]:
    """The axes of the sum over the channels and these taps: those outside the registers, and those inside."""
    channels = convolution.group_channels >> paired
    in_run = divisor(channels, _RUN_STEPS)
    if in_run < _RUN_STEPS // 8:  # no useful divisor
        in_run = channels
    runs = {"run": channels // in_run}
    steps = {**{tap: convolution.kernel[TAPS.index(tap)] for tap in taps}, "channel": in_run}
    for tap in taps:
        if math.prod(steps.values()) > _RUN_STEPS:
            runs[tap] = steps.pop(tap)
    if channels < 3 and "tap_w" in steps:
        # Unrolled taps along the width would share their broadcasts between rows, and keep too many registers busy.
        steps = {"tap_w": steps["tap_w"], "channel": channels, **steps}
    return runs, {**steps, "channel": in_run << paired}
