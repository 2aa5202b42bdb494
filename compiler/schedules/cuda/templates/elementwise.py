"""Kernels that memory bounds: an epilogue alone, pooling, and a norm's statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from ....ir.kernel import Copy, Kernel, Moments
from ....ir.operators import Pooling
from ....ir.sizes import may_exceed, typical
from ....ir.view import View
from ....target import CudaTarget
from ....te_ops.norm.statistics import first_value, norm_terms
from ....te_ops.norm.terms import moment, real
from ....te_ops.operands import Operands, Position
from ....te_ops.pooling import window as pooling
from ....te_ops.stages import ALWAYS, TAPS, Expr, Index, at_most, compute, reduce
from ...layouts import as_the_source
from ...template import Template, ceil_div, even_part
from ..cost import WARP
from ..steps.grid import Grid, Output, Tree, coordinates

_POSITION = ("sample", "channel", "d", "h", "w")
_UNROLLED_TAPS = 27
_SPREAD = 1024  # elements between those of one thread


def _memory_order(view: View) -> list[int]:
    return [0, 2, 3, 4, 1] if view.is_channels_last else [0, 1, 2, 3, 4]


@dataclass(frozen=True)
class Map(Template[CudaTarget]):
    """Neighbouring threads write neighbouring elements."""

    name = "elementwise"
    computes = Copy

    elements: int  # of a thread, whose loads are then in flight together

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {"elements": (1, 2, 4, 8)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls(8 if _transposes(kernel) else 4)

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        assert kernel.result
        operands, order = Operands(kernel), _memory_order(kernel.result)
        sizes = list(kernel.result.shape)
        if _transposes(kernel):  # a thread's elements are then one sector of the source
            along = 4 if kernel.result.is_channels_last else 1
            sizes[along] = ceil_div(sizes[along], self.elements)
            axes = {**{_POSITION[axis]: sizes[axis] for axis in order}, "element": self.elements}
        else:
            lanes = _SPREAD if may_exceed(math.prod(sizes), _SPREAD) else typical(math.prod(sizes))
            axes = {"part": ceil_div(math.prod(sizes), self.elements * lanes), "item": lanes, "element": self.elements}

        def locate(at: Index, clamped: bool = False) -> tuple[Position, Expr]:
            assert kernel.result
            if _transposes(kernel):
                position, size = at.on(_POSITION), kernel.result.shape[along]
                own = position[along] * self.elements + at.element
                position[along] = at_most(own, size - 1) if clamped else own
                return position, own < size
            own, size = (at.part * self.elements + at.element) * lanes + at.item, math.prod(sizes)
            indices = coordinates(at_most(own, size - 1) if clamped else own, [sizes[axis] for axis in order])
            return [indices[order.index(axis)] for axis in range(5)], own < size

        # Every load comes before the first store, and none is behind a condition.
        values = compute("values", axes, lambda at: operands.read(locate(at, clamped=True)[0]))
        output, threads = Output(operands, axes, values, locate), list(axes)[:-1]
        grid = output.grid()
        output.launch(grid, threads, ["element"])
        grid.in_registers(values, output.stage, threads[-1], unrolled=["element"])
        return output.function(grid)


def _transposes(kernel: Kernel) -> bool:
    assert kernel.result
    return (kernel.source or kernel.result).is_channels_last != kernel.result.is_channels_last


@dataclass(frozen=True)
class Pool(Template[CudaTarget]):
    """A thread for each output, in the order of the source's memory."""

    name = "pool"
    computes = Pooling
    layouts = staticmethod(as_the_source)

    threads: int  # of a block

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {"threads": (64, 128, 256, 512)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls(256)

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        assert kernel.source
        window, operands = kernel.pooling, Operands(kernel)
        axes = {_POSITION[axis]: window.output_shape[axis] for axis in _memory_order(kernel.source)}

        def tap(at: Index) -> Expr:
            return pooling.tap(operands, at.on(_POSITION), at.on(TAPS), lanes_differ=False)

        total = reduce("total", axes, dict(zip(TAPS, window.kernel)), tap, pooling.reducer(window))
        output = Output(
            operands,
            axes,
            lambda at: pooling.value(operands, total(at), at.on(_POSITION)),
            lambda at: (at.on(_POSITION), ALWAYS),
        )
        grid = output.grid()
        output.launch(grid)
        loops = ((), TAPS) if math.prod(window.kernel) <= _UNROLLED_TAPS else (TAPS, ())
        grid.in_registers(total, output.stage, list(axes)[-1], *loops)
        return output.function(grid, self.threads)


@dataclass(frozen=True)
class Statistics(Template[CudaTarget]):
    """Threads sum shares of the voxels in float64, and later launches add those in a fixed order."""

    name = "statistics"
    computes = Moments
    gathers_statistics = True

    voxels: int  # of a thread

    @classmethod
    def objection(cls, kernel: Kernel, target: CudaTarget) -> str | None:
        assert kernel.source
        return None if kernel.source.shape[2:4] == (1, 1) else "it only reads a tensor whose voxels are one row"

    @classmethod
    def space(cls, kernel: Kernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        return {"voxels": (8, 16, 32, 64, 128, 256)}

    @classmethod
    def default(cls, kernel: Kernel, target: CudaTarget) -> Self:
        return cls(64)

    def schedule(self, kernel: Kernel, target: CudaTarget) -> Any:
        assert kernel.source
        operands, (batch, channels, _, _, voxels) = Operands(kernel), kernel.source.shape
        lanes = 1 if kernel.source.is_channels_last else min(WARP, typical(voxels))
        steps = even_part(ceil_div(typical(voxels), lanes), self.voxels)
        threads = {"share": ceil_div(voxels, steps * lanes), "sample": batch, "channel": channels, "lane": lanes}

        pivot = first_value(operands)

        def term(at: Index) -> Expr:
            voxel = (at.share * steps + at.step) * lanes + at.lane
            distance = operands.read((at.sample, at.channel, 0, 0, voxel)).astype("float64") - pivot(at)
            return moment(at, tirx.if_then_else(voxel < voxels, distance, real(0)))

        sums = reduce("sums", {**threads, "moment": 2}, {"step": steps}, term)
        shares = compute("shares", sums.axes, sums)
        tree = Tree(
            {"sample": batch, "channel": channels, "moment": 2},
            threads["share"] * lanes,
            lambda at, part: shares(at, share=part // lanes, lane=part % lanes),
        )
        totals, terms = norm_terms(operands, {"term": tree.count}, lambda at: tree.rest(at, at.term), pivot)

        grid = Grid(operands.parameters(**terms))
        grid.launch(shares, list(threads), ["moment"])
        grid.in_registers(sums, shares, "lane", ["step"], ["moment"])
        tree.schedule(grid)
        for stage in (totals, *terms.values()):
            grid.parallel(stage, list(stage.axes))
        grid.zero_before(totals, "term")
        return grid.function()
