"""Cutting a sliding window's output into boxes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ir.kernel import Kernel
from ....ir.operators import Convolution, Window
from ....ir.sizes import is_open, is_unknown, smaller
from ....te_ops.stages import TAPS, Expr, Index, at_most
from ...template import ceil_div, even_part

BOXES = ("box_d", "box_h", "box_w")


@dataclass(frozen=True)
class Tiling:
    """One axis. Under dilation a tile takes outputs one dilation apart, so that they share their inputs."""

    tile: int
    size: int  # of the output
    taps: int
    stride: int
    dilation: int
    before: int
    in_lanes: bool = False  # the lanes of a vector run along this axis, so a tile's outputs are neighbours
    may_overlap: bool = False  # the last tile may step back over the one before, and then needs no guards
    level: bool = False  # Winograd's transforms must keep a constant
    edge: int | None = None  # the last input, if those past it repeat it
    present: range | None = None  # of the only tile's inputs, those that are not zeros of the padding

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
        if self.spacing == 1:
            return ceil_div(self.size, self.tile)
        whole, rest = divmod(self.size, self.tile * self.spacing)
        return whole * self.spacing + smaller(rest, self.spacing)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def span(self) -> int:
        return int(self.local(self.tile - 1, self.taps - 1)) + 1

    def output(self, tile: Expr, at: Expr = 0) -> Expr:
        if self.may_overlap and self.spacing == 1 and not is_open(self.size) and self.tile <= self.size:
            return at_most(tile * self.tile, self.size - self.tile) + at
        # Tiles of one residue come one after another where they are all whole, since they share their halo.
        if self.size % (self.tile * self.spacing) == 0 and not (self.spacing == 1 and is_open(self.size)):
            run = self.count // self.spacing
            return (tile % run * self.tile + at) * self.spacing + tile // run
        return (tile // self.spacing * self.tile + at) * self.spacing + tile % self.spacing

    def input(self, tile: Expr, local: Expr) -> Expr:
        at = self.output(tile) * self.stride - self.before + local * self.gap
        return at if self.edge is None else at_most(at, self.edge)

    def local(self, at: Expr, tap: Expr) -> Expr:
        """Which of a tile's inputs its output `at` reads through `tap`."""
        return at * (self.spacing * self.stride // self.gap) + tap * (self.dilation // self.gap)


def tilings(window: Window, tile: Sequence[int]) -> list[Tiling]:
    axes = zip(tile, window.out_volume, window.kernel, window.stride, window.dilation, window.before)
    return [Tiling(*axis) for axis in axes]


def transformed_tilings(convolution: Convolution, tile: Sequence[int]) -> list[Tiling]:
    """An axis as short as a clip's last layers have is mostly padding, which need not be multiplied."""
    axes = tilings(convolution, tile)
    for number, (axis, size) in enumerate(zip(axes, convolution.volume)):
        is_known = not any(map(is_unknown, (size, axis.size, axis.before)))
        is_whole = is_known and axis.size == axis.tile and axis.dilation == 1
        if is_whole and convolution.padding_mode == "zeros" and axis.taps > 1 and 0 <= axis.before < axis.taps:
            axes[number] = replace(axis, present=range(axis.before, min(axis.before + size, axis.span)))
    return axes


def winograd_tilings(kernel: Kernel, tile: Sequence[int], transformed: int = 3) -> list[Tiling]:
    """Of which the first axes are `transformed`."""
    axes = transformed_tilings(kernel.convolution, tile)
    if kernel.is_level:
        for number, (axis, edge) in enumerate(zip(axes[:transformed], kernel.convolution.edges)):
            axes[number] = replace(axis, level=True, edge=edge if axis.size % (axis.tile * axis.spacing) else None)
    return axes


def direct_boxes(kernel: Kernel, box: Sequence[int]) -> list[Tiling]:
    """A plain sum has the same bits in any box, so boxes may overlap unless the statistics would count it twice."""
    return [replace(axis, may_overlap=not kernel.norm) for axis in tilings(kernel.convolution, box)]


def with_width_in_lanes(boxes: Sequence[Tiling]) -> list[Tiling]:
    return [*boxes[:2], replace(boxes[2], in_lanes=True, may_overlap=True)]


def box_sizes(window: Window, *limits: Sequence[int], width_in_lanes: bool = False) -> list[tuple[int, ...]]:
    """Boxes that cut each axis evenly, each no larger than one of that axis's limits."""
    units = tilings(window, (1, 1, 1))
    axes = zip(with_width_in_lanes(units) if width_in_lanes else units, limits)
    choices = [sorted({even_part(ceil_div(axis.size, axis.spacing), most) for most in own}) for axis, own in axes]
    return list(itertools.product(*choices))


def box_axes(window: Window, boxes: Sequence[Tiling]) -> dict[str, int]:
    return {"sample": window.batch, **{name: axis.count for name, axis in zip(BOXES, boxes)}}


def box_voxel(boxes: Sequence[Tiling], at: Index, voxel: Sequence[Expr]) -> list[Expr]:
    return [axis.output(box, own) for axis, box, own in zip(boxes, at.on(BOXES), voxel)]


def box_limits(boxes: Sequence[Tiling], at: Index, voxel: Sequence[Expr]) -> list[tuple[Expr, int]]:
    return list(zip(box_voxel(boxes, at, voxel), (axis.size for axis in boxes)))


def box_input(boxes: Sequence[Tiling], at: Index, local: Sequence[Expr]) -> list[Expr]:
    return [axis.input(box, own) for axis, box, own in zip(boxes, at.on(BOXES), local)]


def sum_axes(convolution: Convolution) -> dict[str, int]:
    return {"channel": convolution.group_channels, **dict(zip(TAPS, convolution.kernel))}


def slab_voxels(boxes: Sequence[Tiling]) -> int:
    return math.prod(axis.span for axis in boxes)
