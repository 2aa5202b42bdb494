"""Direct convolution with channels in the lanes: a matrix product whose rows are the voxels of a box."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ...target import Target
from ...te_ops.kernel import Kernel
from ...te_ops.operands import Array, Operands, Position, destination, weight
from ...te_ops.operators import Convolution
from ...te_ops.stages import Expr, Index, at_most, compute, index, ravel, unravel, within
from .nest import Nest
from .product import Product, packed_axes
from .result import Columns, Result
from .template import (
    Template,
    ceil_div,
    divisor,
    element_bytes,
    even_part,
    fits_registers,
    lanes_of,
    outer_product_cycles,
)
from .tiling import TAPS, ChannelSlab, WidthSlab, box_axes, box_sizes, box_voxel, slab_voxels, tilings

_RUN_STEPS = 256  # the weights of one run, two vectors wide, then fill about half of the first cache
_LONGEST_VECTOR = 512


@dataclass(frozen=True)
class Direct(Template):
    name = "direct"

    box: tuple[int, ...]  # outputs of one task along D, H and W
    rows: int  # the register tile is `rows` voxels by `vectors` vectors of filters
    vectors: int
    panels: int  # register tiles of filters in one task

    @classmethod
    def refusal(cls, kernel: Kernel, target: Target) -> str | None:
        return None if isinstance(kernel.operator, Convolution) else "it is for convolutions"

    @classmethod
    def space(cls, kernel: Kernel, target: Target) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.operator, (1, 2, 4, 8), (1, 2, 4, 8, 16), (12, 24, 48, 96, 192))
        return {"box": boxes, "rows": range(1, 15), "vectors": range(1, 5), "panels": (1, 2, 3, 4, 8, 16)}

    def is_legal(self, kernel: Kernel, target: Target) -> bool:
        return fits_registers(self.rows, self.vectors, target)

    @classmethod
    def default(cls, kernel: Kernel, target: Target) -> Self:
        columns = Columns(kernel, 1, kernel.operator.group_filters, lanes_of(kernel, target)).count
        candidates = []
        for box, vectors in itertools.product(cls.space(kernel, target)["box"], range(1, min(columns, 4) + 1)):
            # Each row may need a general register for its address.
            most_rows = min((target.registers - 1) // vectors - 1, 12)
            rows = {even_part(math.prod(box), most_rows), divisor(box[2], most_rows)}
            panels = {even_part(ceil_div(columns, vectors), most) for most in (1, 2, 4, 8, 16)}
            candidates += [cls(box, count, vectors, own) for count, own in itertools.product(rows, panels)]
        return min(candidates, key=lambda knobs: knobs.cycles(kernel, target))

    def cycles(self, kernel: Kernel, target: Target) -> float:
        """An estimate for one core, good enough to rank knobs and templates."""
        convolution, columns = kernel.operator, self._columns(kernel, target)
        boxes, (runs, steps) = tilings(convolution, self.box), _reduction(convolution)
        tasks = math.prod(box_axes(convolution, boxes).values()) * columns.groups * columns.parts
        strips, depth = ceil_div(math.prod(self.box), self.rows), math.prod((*runs.values(), *steps.values()))
        addressing = 0 if self.box[2] % self.rows == 0 else 3 * self.rows
        register_tile = outer_product_cycles(self.rows, self.vectors) * depth
        register_tile += math.prod(runs.values()) * (self.rows * self.vectors + addressing + 10)
        product = strips * self.panels * (register_tile + 2 * self.rows * self.vectors)

        weights = depth * self.panels * self.vectors * target.vector_bytes
        all_weights = weights * columns.groups * columns.parts
        slab = slab_voxels(boxes) * convolution.group_channels * element_bytes(kernel)
        products = strips * self.rows * self.panels * self.vectors * target.vector_bytes
        near = target.l3_bytes_per_cycle if all_weights < target.l3_bytes / 2 else target.memory_bytes_per_cycle
        streaming = weights / near * (all_weights + slab > target.l2_bytes / 2)
        copying = slab / target.l3_bytes_per_cycle + 50 * boxes[0].span * boxes[1].span + 200
        spilled = 0.2 * product * max(0, (slab + products) / target.l2_bytes - 0.4)
        spilled += products / 32 * (products > target.l1_bytes / 2) * math.prod(runs.values()) ** 0.5
        return tasks * (math.hypot(product, streaming) + copying + spilled) * (1 + 2 / tasks)

    def schedule(self, kernel: Kernel, target: Target) -> Any:
        assert kernel.source and kernel.result
        convolution, operands, columns = kernel.operator, Operands(kernel), self._columns(kernel, target)
        boxes, (runs, steps) = tilings(convolution, self.box), _reduction(convolution)
        channels, voxels, volume = convolution.group_channels, math.prod(self.box), kernel.result.shape[2:]
        strips, widest = ceil_div(voxels, self.rows), lanes_of(kernel, target)
        place = {**box_axes(convolution, boxes), "group": convolution.groups}
        task = {**place, "part": columns.parts}

        def voxel(at: Index) -> list[Expr]:
            """Within the box. Rows past its end repeat its last voxel."""
            return unravel(at_most(at.strip * self.rows + at.row, voxels - 1), self.box)

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, voxel(at)), columns.phase(at))
            inside = tirx.all(index(at.strip * self.rows + at.row) < voxels, within(landed, volume))
            return (at.sample, columns.channel(at), *landed), inside

        slab: ChannelSlab | WidthSlab | None = None
        if kernel.source.is_channels_last:
            # Channels that the lanes do not divide are one long vector, which LLVM cuts up.
            lanes = divisor(channels, _LONGEST_VECTOR) if channels % widest else widest
            lines = {"line": channels // lanes, "lane": lanes}
            if _needs_slab(kernel):
                slab = ChannelSlab(operands, boxes, place, lines, lambda at: at.group * channels + ravel(at, lines))
        else:
            slab = WidthSlab(
                operands, boxes, place, {"channel": channels}, lambda at: at.group * channels + at.channel, widest
            )

        def left(at: Index) -> Expr:
            channel = at.run * steps["channel"] + at.channel
            if isinstance(slab, WidthSlab):
                return slab(at.but(channel=channel), voxel(at), at.on(TAPS))
            if slab:
                return slab(at.but(line=channel // lanes, lane=channel % lanes), voxel(at), at.on(TAPS))
            output = [at_most(own, axis.size - 1) for axis, own in zip(boxes, box_voxel(boxes, at, voxel(at)))]
            source = [own * a.stride + tap * a.dilation - a.before for a, own, tap in zip(boxes, output, at.on(TAPS))]
            return operands.read((at.sample, at.group * channels + channel, *source))

        product = Product(operands.dtype, task, {}, strips, self.rows, columns, runs, steps, left)
        result = Result(operands, product.stage.axes, product.stage, locate, columns, summed=["strip", "row"])

        nest = result.nest(product.weights)
        nest.arrange(result.stage, unrolled=["vector"])
        result.sum_statistics_at(nest, "part")
        product.schedule(nest, result.stage)
        if slab:
            nest.compute_at(slab.stage, result.stage, "part")
            slab.schedule(nest)
        nest.parallel(result.stage, list(task))
        return result.function(nest)

    def packing(self, kernel: Kernel, target: Target) -> Any:
        assert kernel.weights
        columns, weights = self._columns(kernel, target), Array("weights", kernel.weights)
        runs, steps = _reduction(kernel.operator)

        def moved(at: Index) -> Expr:
            filter_ = (at.group, columns.filter(at), at.run * steps["channel"] + at.channel)
            return weight(weights, kernel, filter_, columns.phase(at), at.on(TAPS))

        packed = compute("packed", packed_axes(columns, {}, runs, steps), moved)
        nest = Nest([weights.stage, packed])
        nest.arrange(packed, ["run", "channel", *TAPS, "vector"])
        nest.parallel(packed, ["group", "part", "panel", "run"])
        return nest.function()

    def _columns(self, kernel: Kernel, target: Target) -> Columns:
        convolution, widest = kernel.operator, lanes_of(kernel, target)
        return Columns(kernel, convolution.groups, convolution.group_filters, widest, self.vectors, self.panels)


def _reduction(convolution: Convolution) -> tuple[dict[str, int], dict[str, int]]:
    """The axes of the reduction outside the registers, and those inside."""
    channels = convolution.group_channels
    in_run = divisor(channels, _RUN_STEPS)
    if in_run < _RUN_STEPS // 8:  # no useful divisor
        in_run = channels
    runs, steps = {"run": channels // in_run}, {**dict(zip(TAPS, convolution.kernel)), "channel": in_run}
    for tap in TAPS:
        if math.prod(steps.values()) > _RUN_STEPS:
            runs[tap] = steps.pop(tap)
    return runs, steps


def _needs_slab(kernel: Kernel) -> bool:
    window = kernel.operator
    return bool(kernel.prologue) or max(window.before + window.after) > 0 or kernel.dtype.endswith("float16")
