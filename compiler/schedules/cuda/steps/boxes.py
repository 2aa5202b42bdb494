"""A thread's box of outputs, whose windows overlap, so that one load from the input serves several of them."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from ....ir.operators import Convolution
from ....ir.view import View
from ....te_ops.operands import Operands
from ....te_ops.stages import TAPS, Axes, Expr, Index, Stage, compute
from ...template import ceil_div
from ..cost import WARP
from .windows import read_padded

BOXES = ("box_d", "box_h", "box_w")
OUTPUTS = ("d", "h", "w")
_LINE_ELEMENTS = 32


def box_choices(convolution: Convolution) -> list[tuple[int, ...]]:
    sizes = [[count for count in (1, 2, 4, 8) if count < 2 * size] for size in convolution.out_volume]
    return [box for box in itertools.product(*sizes) if math.prod(box) <= 16 and 1 in box]


@dataclass(frozen=True)
class _Axis:
    outputs: int
    size: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def spacing(self) -> int:
        """Outputs a dilation apart read the same inputs."""
        return self.dilation if self.stride == 1 and self.outputs > 1 else 1

    @property
    def boxes(self) -> int:
        return ceil_div(self.size, self.spacing * self.outputs) * self.spacing

    @property
    def unit(self) -> int:
        """Between the inputs that a box reads."""
        return math.gcd(self.spacing * self.stride, self.dilation) if self.outputs > 1 else self.dilation

    def output(self, box: Expr, own: Expr) -> Expr:
        return (box // self.spacing * self.outputs + own) * self.spacing + box % self.spacing

    def slot(self, own: Expr, tap: Expr) -> Expr:
        return own * (self.spacing * self.stride // self.unit) + tap * (self.dilation // self.unit)


class Box:
    """Along an axis with several outputs, the taps are unrolled, and all that they read is held in registers."""

    def __init__(self, convolution: Convolution, outputs: tuple[int, ...]) -> None:
        facts = (convolution.out_volume, convolution.kernel, convolution.stride, convolution.dilation)
        self._axes = [_Axis(*axis) for axis in zip(outputs, *facts, convolution.before)]
        self.boxes = dict(zip(BOXES, (axis.boxes for axis in self._axes)))
        self.outputs = dict(zip(OUTPUTS, outputs))
        self.rolled = {tap: axis.taps for tap, axis in zip(TAPS, self._axes) if axis.outputs == 1}
        self.unrolled = {tap: axis.taps for tap, axis in zip(TAPS, self._axes) if axis.outputs > 1}
        self._slots = {tap: axis.slot(axis.outputs - 1, axis.taps - 1) + 1 for tap, axis in zip(TAPS, self._axes)}

    @property
    def window_size(self) -> int:
        return math.prod(self._slots[tap] for tap in self.unrolled)

    def voxel(self, at: Index) -> list[Expr]:
        """Of the output. It may be past the end."""
        return [axis.output(box, own) for axis, box, own in zip(self._axes, at.on(BOXES), at.on(OUTPUTS))]

    def window(self, operands: Operands, axes: Axes, place: Callable[[Index], Index] = lambda at: at) -> Stage:
        """The inputs of a box, on the axes of the taps. `place` gives the sample, group, channel and box."""

        def read(at: Index) -> Expr:
            at = place(at)
            channel = at.group * operands.kernel.convolution.group_channels + at.channel
            axes = zip(self._axes, at.on(BOXES), at.on(TAPS))
            voxel = [axis.output(box, 0) * axis.stride + slot * axis.unit - axis.before for axis, box, slot in axes]
            return read_padded(operands, (at.sample, channel, *voxel))

        return compute("window", {**axes, **self._slots}, read)

    def input(self, window: Stage, at: Index) -> Expr:
        slots = (axis.slot(own, tap) for axis, own, tap in zip(self._axes, at.on(OUTPUTS), at.on(TAPS)))
        return window(at, **dict(zip(TAPS, slots)))

    def lines(self, view: View, channel_threads: int, distinct: int, channel_step: int) -> float:
        """The cache lines that a warp's load touches, each of which takes a cycle.

        The first `channel_threads` neighbours share a box, and read `distinct` channels, `channel_step` apart.
        """
        boxes = max(WARP / channel_threads, 1)
        channels = max(distinct * min(WARP / channel_threads, 1), 1)
        last = self._axes[2]
        box_step = view.strides[4] * last.stride * last.outputs
        inner, outer = sorted([(box_step, boxes), (channel_step * view.strides[1], channels)])
        run = min(inner[1], 1 + (inner[1] - 1) * inner[0] / _LINE_ELEMENTS)
        return min(run * outer[1], run + (outer[1] - 1) * outer[0] / _LINE_ELEMENTS)
