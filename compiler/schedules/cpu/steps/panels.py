"""Weights packed for a product: panels of filters, in the order in which it reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.kernel import Kernel
from ....te_ops.operands import Array
from ....te_ops.stages import TAPS, VOXEL, Axes, Expr, Index, compute, index, unravel
from ....te_ops.toom_cook import Matrix
from ...nest import Nest
from ...packing import PackedFormat
from ...template import divisor
from .result import Columns
from .transform import Transform

_CHUNK = 8  # input channels that are transformed together; one at a time, each point would get a piece of a cache line


@dataclass(frozen=True)
class Panels(PackedFormat):
    columns: Columns
    line: int  # the input channels come in vectors of so many, as `channel_in_line` orders them

    def schedule(self) -> Any:
        weights, axes, matrices = Array("weights", self.weights), self.axes, dict(self.transform)
        groups, filters, channels, *_ = self.weights.shape
        repeats = -channels % self.line
        unread = repeats + channels - axes["run"] * axes["channel"]

        def given(at: Index) -> Expr:
            place = unread + at.run * axes["channel"] + at.channel
            channel = channel_in_line(place // self.line, place % self.line, channels, self.line)
            filter_ = [at.group, self.columns.filter(at)]
            if self.columns.groups != groups:  # its lanes run across the groups
                filter_ = unravel(filter_[1], (groups, filters))
            taps = [at[axis if axis in matrices else tap] for axis, tap in zip(VOXEL, TAPS)]
            value = self.weight(weights, (*filter_, channel), self.columns.phase(at), taps)
            return tirx.if_then_else(index(place) >= repeats, value, tirx.const(0, self.dtype))

        transform = Transform("taps", axes, matrices, given, load_once=True)
        packed, tasks = compute("packed", axes, transform.value), ["group", "part", "panel", "run"]
        nest = Nest([weights.stage, packed])
        nest.split(packed, "channel", "in_chunk", divisor(axes["channel"], _CHUNK))
        inner = ["in_chunk", *(tap for tap in TAPS if tap in axes), "vector"]
        transform.schedule(nest, packed, [*tasks, "channel"], together=inner)
        nest.parallel(packed, tasks)
        return nest.function()


def panels(
    kernel: Kernel, columns: Columns, over: Axes, matrices: Mapping[str, Matrix] | None = None, line: int = 1
) -> Panels:
    """`over` has the axes of the sum. There is one product for each point of the matrices."""
    group, part, panel, vector, lane = columns.axes.items()
    points = [(axis, len(matrices[axis])) for axis in VOXEL if matrices and axis in matrices]
    axes = dict([group, part, *points, panel, ("run", 1), *over.items(), vector, lane])
    return Panels.of(kernel, axes, matrices, columns=columns, line=line)


def channel_in_line(line: Expr, lane: Expr, channels: int, lanes: int) -> Expr:
    """Where the lanes do not divide the channels, the last vector steps back, and goes first.

    The channels that it repeats then lead all the others, and a sum can start after them.
    """
    if channels % lanes == 0:
        return line * lanes + lane
    return tirx.Select(index(line) < 1, index(channels - lanes), index((line - 1) * lanes)) + lane
