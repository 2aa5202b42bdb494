"""Cutting a sliding window's output into boxes, and the padded piece of input that one box reads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...te_ops.operands import Operands
from ...te_ops.operators import Window
from ...te_ops.stages import Axes, Expr, Index, at_most, compute
from .nest import Nest
from .template import ceil_div, even_part

BOXES = ("box_d", "box_h", "box_w")
VOXEL = ("d", "h", "w")
TAPS = ("tap_d", "tap_h", "tap_w")


@dataclass(frozen=True)
class Tiling:
    """One axis. Under dilation a tile takes outputs one dilation apart, so that they share their inputs."""

    tile: int
    size: int  # of the output
    taps: int
    stride: int
    dilation: int
    before: int
    # The lanes of a vector run along this axis: outputs are neighbours, and the last tile overlaps the one before.
    in_lanes: bool = False

    @property
    def spacing(self) -> int:
        """Between the outputs of a tile."""
        return self.dilation if self.stride == 1 and self.taps > 1 and not self.in_lanes else 1

    @property
    def gap(self) -> int:
        """Between the inputs that a tile reads."""
        if self.in_lanes:
            return 1
        return self.stride if self.taps == 1 else self.dilation if self.tile == 1 else self.spacing

    @property
    def count(self) -> int:
        whole, rest = divmod(self.size, self.tile * self.spacing)
        return whole * self.spacing + min(rest, self.spacing)

    @property
    def span(self) -> int:
        return int(self.local(self.tile - 1, self.taps - 1)) + 1

    def output(self, tile: Expr, at: Expr = 0) -> Expr:
        if self.in_lanes:
            return at_most(tile * self.tile, self.size - self.tile) + at
        # Tiles of one residue come one after another where they are all whole, since they share their halo.
        if self.size % (self.tile * self.spacing) == 0:
            run = self.count // self.spacing
            return (tile % run * self.tile + at) * self.spacing + tile // run
        return (tile // self.spacing * self.tile + at) * self.spacing + tile % self.spacing

    def input(self, tile: Expr, local: Expr) -> Expr:
        return self.output(tile) * self.stride - self.before + local * self.gap

    def local(self, at: Expr, tap: Expr) -> Expr:
        """Which of a tile's inputs its output `at` reads through `tap`."""
        return at * (self.spacing * self.stride // self.gap) + tap * (self.dilation // self.gap)


def tilings(window: Window, tile: Sequence[int], *, width_in_lanes: bool = False) -> list[Tiling]:
    axes = zip(tile, window.out_volume, window.kernel, window.stride, window.dilation, window.before)
    return [Tiling(*axis, in_lanes=width_in_lanes and number == 2) for number, axis in enumerate(axes)]


def box_sizes(window: Window, *limits: Sequence[int]) -> list[tuple[int, ...]]:
    """Boxes that cut each axis evenly, each no larger than one of that axis's limits."""
    axes = zip(tilings(window, (1, 1, 1)), limits)
    choices = [sorted({even_part(ceil_div(axis.size, axis.spacing), most) for most in own}) for axis, own in axes]
    return list(itertools.product(*choices))


def box_axes(window: Window, boxes: Sequence[Tiling]) -> dict[str, int]:
    return {"sample": window.batch, **{name: axis.count for name, axis in zip(BOXES, boxes)}}


def box_voxel(boxes: Sequence[Tiling], at: Index, voxel: Sequence[Expr]) -> list[Expr]:
    return [axis.output(box, own) for axis, box, own in zip(boxes, at.on(BOXES), voxel)]


def slab_voxels(boxes: Sequence[Tiling]) -> int:
    return math.prod(axis.span for axis in boxes)


class ChannelSlab:
    """The input of one box with channels innermost: padded, converted, and through the prologue.

    `channel` maps a point of `task` and `channels`, whose last axis is "lane", to a channel of the source.
    """

    def __init__(
        self, operands: Operands, boxes: Sequence[Tiling], task: Axes, channels: Axes, channel: Expr, fill: float = 0
    ) -> None:
        def padded(at: Index) -> Expr:
            voxel = [axis.input(box, own) for axis, box, own in zip(boxes, at.on(BOXES), at.on(VOXEL))]
            return operands.read_padded((at.sample, channel(at), *voxel), fill)

        self._boxes = boxes
        self.stage = compute("slab", {**task, **{name: a.span for name, a in zip(VOXEL, boxes)}, **channels}, padded)

    def __call__(self, at: Index, voxel: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        return self.stage(at, **{name: a.local(own, tap) for name, a, own, tap in zip(VOXEL, self._boxes, voxel, taps)})

    def schedule(self, nest: Nest) -> None:
        nest.arrange(self.stage)


class WidthSlab:
    """The same with the width innermost. Where lanes run along a strided width, its phases are stored apart."""

    def __init__(
        self,
        operands: Operands,
        boxes: Sequence[Tiling],
        task: Axes,
        channels: Axes,
        channel: Expr,
        lanes: int,
        fill: float = 0,
    ) -> None:
        width = boxes[2]
        self._boxes, self._phases = boxes, width.stride if width.in_lanes else 1
        self._lanes = lanes

        def padded(at: Index) -> Expr:
            local = (at.d, at.h, at.w * self._phases + at.phase)
            voxel = [axis.input(box, own) for axis, box, own in zip(boxes, at.on(BOXES), local)]
            return operands.read_padded((at.sample, channel(at), *voxel), fill, lanes_differ=True)

        self.width = ceil_div(ceil_div(width.span, self._phases), lanes) * lanes
        rows = {"d": boxes[0].span, "h": boxes[1].span, "phase": min(self._phases, width.span)}
        self.stage = compute("slab", {**task, **channels, **rows, "w": self.width}, padded)

    def __call__(self, at: Index, voxel: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        d, h, w = (axis.local(own, tap) for axis, own, tap in zip(self._boxes, voxel, taps))
        if self._phases == 1:
            return self.stage(at, d=d, h=h, phase=0, w=w)
        reach = taps[2] * self._boxes[2].dilation
        return self.stage(at, d=d, h=h, phase=reach % self._phases, w=voxel[2] + reach // self._phases)

    def schedule(self, nest: Nest) -> None:
        nest.split(self.stage, "w", "lane", self._lanes)
        nest.arrange(self.stage)
