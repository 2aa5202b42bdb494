"""Normalisation for training: one pass that sums and one that maps, in vectors along whichever axis is contiguous."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Norm, NormGradients
from ....ir.view import View
from ....target import CpuTarget
from ....te_ops.functions import let
from ....te_ops.norm import training
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import Element, Expr, Index, Stage, compute, reduce
from ...nest import CACHE_LINE, Nest
from ...template import Template, ceil_div, even_part
from ..steps.result import channel_of, vector_of


@dataclass(frozen=True)
class Normalization(Template[CpuTarget]):
    name = "normalization"
    computes = Norm | NormGradients

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        return cls()

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source and isinstance(kernel.operator, Norm | NormGradients)
        operands, tiles = Operands(kernel), _Tiles(kernel.source, target)
        if isinstance(kernel.operator, Norm):
            element, small = training.forward(kernel.operator, operands, tiles.over_voxels)
        else:
            element, small = training.backward(kernel.operator, operands, tiles.over_voxels)
        result = compute("result", tiles.axes, lambda at: element(tiles.position(at)))
        nest = Nest(operands.parameters(result=result, **small))
        tiles.schedule_sums(nest)
        if not kernel.result:
            return nest.function()

        def locate(at: Index) -> tuple[Position, Expr]:
            own = tiles.position(at)
            return (own.sample, own.channel, 0, 0, own.voxel), tiles.exists(at)

        nest.arrange(result, ["step", "line"] if kernel.source.is_channels_last else ["step"])
        nest.parallel(result, tiles.task)
        return nest.scattered(result, kernel.result, locate)


class _Tiles:
    """A task is a block of voxels: of all channels where they are last, and otherwise of one.

    Blocks depend on the shape alone and are added in order, so the bits do not depend on the threads.
    """

    def __init__(self, view: View, target: CpuTarget) -> None:
        batch, self._channels, _, _, self._voxels = view.shape
        self._across = view.is_channels_last
        itemsize = np.dtype(view.dtype).itemsize
        # A whole cache line at a time, whose sums in float64 are enough registers to hide an addition's latency.
        self._lanes = min(CACHE_LINE // itemsize, self._channels if self._across else self._voxels)
        self._wide = 1 if self._across else self._lanes  # voxels in a step
        self._columns = ceil_div(self._voxels, self._wide)
        # Each line of channels walks the block again, so both tensors' blocks must stay in the second cache.
        step_bytes = itemsize * (self._channels if self._across else self._lanes)
        self._steps = even_part(self._columns, max(target.l2_bytes // (8 * step_bytes), 32))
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
        return at.but(channel=channel, voxel=channel_of(self._column(at), lane, self._voxels, self._wide))

    def exists(self, at: Index) -> Expr:
        return self._column(at) < self._columns

    def over_voxels(self, term: Element) -> Stage:
        def once(at: Index) -> Expr:
            position = self.position(at)
            if self.axes["block"] * self._steps * self._wide == self._voxels:
                return term(position)
            is_new = position.voxel >= self._column(at) * self._wide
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

    def schedule_sums(self, nest: Nest) -> None:
        if not self._sums:
            return
        sums, totals = self._sums
        nest.arrange(sums, ["step"], ["moment"])
        nest.parallel(sums, self.task)
        nest.zero_before(sums, "step")
        order = ["block", "channel"] if self._across else ["channel", "block", "lane"]
        nest.arrange(totals, order, ["moment"], vector=None)
        nest.parallel(totals, ["sample"])

    def _column(self, at: Index) -> Expr:
        return at.block * self._steps + at.step
