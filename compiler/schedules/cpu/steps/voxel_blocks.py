"""Sums over each channel's voxels, in vectors along whichever axis is contiguous."""

from collections.abc import Sequence

from tvm import tirx

from ....ir.kernel import Kernel, arithmetic_dtype, item_bytes
from ....ir.sizes import typical
from ....ir.view import View
from ....te_ops.functions import let
from ....te_ops.operands import Array, Operands
from ....te_ops.stages import Element, Expr, Index, Stage, reduce, unravel
from ...nest import CACHE_LINE, Nest
from ...template import ceil_div, element_bytes, even_part, lanes_along
from .result import channel_of, element_of, vector_of


def voxels_in(size: int, kernel: Kernel) -> int:
    """How many of a block take that many bytes."""
    assert kernel.source
    together = kernel.source.shape[1] if kernel.source.is_channels_last else 1
    return max(size // (together * element_bytes(kernel)), 64)


class VoxelBlocks:
    """A task is a block of voxels: of all channels where they are last, and otherwise of one.

    Blocks depend on the shape alone and are added in order, so the bits do not depend on the threads.
    """

    def __init__(self, view: View, voxels: int) -> None:
        batch, self._channels, _, _, self._voxels = view.shape
        self._across = view.is_channels_last
        # A whole cache line at a time, whose sums in float64 are enough registers to hide an addition's latency.
        line = CACHE_LINE // item_bytes(arithmetic_dtype(view.dtype))
        self._lanes = lanes_along(self._channels if self._across else self._voxels, line)
        self._wide = 1 if self._across else self._lanes  # voxels in a step
        self._columns = ceil_div(self._voxels, self._wide)
        self._steps = even_part(typical(self._columns), voxels // self._wide)
        blocks = {"block": ceil_div(self._columns, self._steps)}
        lines = {"line": ceil_div(self._channels, self._lanes) if self._across else self._channels}
        outer = {"sample": batch, **(blocks | lines if self._across else lines | blocks)}
        self.axes = {**outer, "step": self._steps, "lane": self._lanes}
        self.task = list(outer)[: 2 if self._across else 3]
        self._sums: tuple[Stage, Stage] | None = None

    def position(self, at: Index) -> Index:
        """Steps past the end repeat the last one."""
        if self._across:
            channel, lane = channel_of(at.line, at.lane, self._channels, self._lanes), 0
        else:
            channel, lane = at.line, at.lane
        return at.but(channel=channel, voxel=element_of(self._column(at), lane, self._voxels, self._wide))

    def exists(self, at: Index) -> Expr:
        return self._column(at) < self._columns

    def over_voxels(self, term: Element) -> Stage:
        def once(at: Index) -> Expr:
            position = self.position(at)
            if self.axes["block"] * self._steps * self._wide == self._voxels:
                return term(position)
            voxel = channel_of(self._column(at), 0 if self._across else at.lane, self._voxels, self._wide)
            is_new = voxel >= self._column(at) * self._wide
            # Loaded outside the select: inside it, the simplifier would drop the clamp that keeps the load in bounds.
            return let(term(position), lambda value: tirx.Select(is_new, value, tirx.const(0, "float64")))

        def part(at: Index) -> Expr:
            line, lane = vector_of(at.channel, self._channels, self._lanes) if self._across else (at.channel, at.lane)
            return sums(at, line=line, lane=lane)

        outer = {axis: size for axis, size in self.axes.items() if axis not in ("step", "lane")}
        sums = reduce("sums", {**outer, "moment": 2, "lane": self._lanes}, {"step": self._steps}, once)
        parts = {axis: self.axes[axis] for axis in (("block",) if self._across else ("block", "lane"))}
        totals = reduce("of_channels", {"sample": outer["sample"], "channel": self._channels, "moment": 2}, parts, part)
        self._sums = sums, totals
        return totals

    def schedule_sums(self, nest: Nest, operands: Operands) -> None:
        if not self._sums:
            return
        sums, totals = self._sums
        nest.arrange(sums, ["step"], ["moment"])
        nest.parallel(sums, self.task)
        nest.zero_before(sums, "step")
        if self._across and self.axes["line"] > 1:
            self._prefetch(nest, sums, [array for array in (operands.source, operands.gradient) if array])
        order = ["block", "channel"] if self._across else ["channel", "block", "lane"]
        nest.arrange(totals, order, ["moment"], vector=None)
        nest.parallel(totals, ["sample"])

    def _prefetch(self, nest: Nest, sums: Stage, arrays: Sequence[Array]) -> None:
        """The next block, in order. A pass over one line skips through its block, and would wait at every voxel."""
        at = nest.variables(sums, ["sample", "block", "line", "step"])
        step, line = unravel(at.line * self._steps + at.step, (self._steps, self.axes["line"]))
        ahead = at.sample, line * self._lanes, 0, 0, (at.block + 1) * self._steps + step
        nest.prefetch(sums, "step", [(array.stage, array.view.offset(ahead)) for array in arrays], into_l1=False)

    def _column(self, at: Index) -> Expr:
        return at.block * self._steps + at.step
