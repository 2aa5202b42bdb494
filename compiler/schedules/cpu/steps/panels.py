"""Weights packed for a product: panels of filters, in the order in which it reads them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.kernel import Kernel
from ....te_ops.dots import pair
from ....te_ops.functions import like, narrow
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
    paired: bool = False  # each element is a word with the bfloat16s of two neighbouring input channels

    @property
    def dtype(self) -> str:
        return "uint32" if self.paired else super().dtype

    def schedule(self) -> Any:
        weights, axes, matrices = Array("weights", self.weights), dict(self.axes), dict(self.transform)
        axes["channel"] *= 1 + self.paired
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
            return tirx.if_then_else(index(place) >= repeats, value, like(value, 0))

        transform = Transform("taps", axes, matrices, given, load_once=True)
        wide, tasks = compute("packed", axes, transform.value), ["group", "part", "panel", "run"]

        def paired(at: Index) -> Expr:
            return pair(*(narrow(wide(at, channel=2 * at.channel + half), "bfloat16") for half in range(2)))

        packed = compute("pairs", self.axes, paired) if self.paired else wide
        nest = Nest([weights.stage, packed])
        nest.split(packed, "channel", "in_chunk", divisor(packed.axes["channel"], _CHUNK))
        inner = [*(tap for tap in TAPS if tap in axes), "vector"]
        if self.paired:
            nest.arrange(packed, [*tasks, "channel", *(axis for axis in VOXEL if axis in axes), "in_chunk", *inner])
            nest.compute_at(wide, packed, "channel")
            transform.schedule(nest, wide, tasks, together=["channel", *inner])
        else:
            # Each lane reads a row of its own, and the rows of several vectors would crowd each other out of the cache.
            together = ["in_chunk", *inner] if matrices else ["vector", "in_chunk", *inner[:-1]]
            transform.schedule(nest, packed, [*tasks, "channel"], together=together)
        nest.parallel(packed, tasks)
        return nest.function()


def panels(
    kernel: Kernel,
    columns: Columns,
    over: Axes,
    matrices: Mapping[str, Matrix] | None = None,
    line: int = 1,
    *,
    paired: bool = False,
) -> Panels:
    """`over` has the axes of the sum. There is one product for each point of the matrices."""
    group, part, panel, vector, lane = columns.axes.items()
    points = [(axis, len(matrices[axis])) for axis in VOXEL if matrices and axis in matrices]
    axes = dict([group, part, *points, panel, ("run", 1), *over.items(), vector, lane])
    axes["channel"] //= 1 + paired
    return Panels.of(kernel, axes, matrices, columns=columns, line=line, paired=paired)


def channel_in_line(line: Expr, lane: Expr, channels: int, lanes: int) -> Expr:
    """Where the lanes do not divide the channels, the last vector steps back, and goes first.

    The channels that it repeats then lead all the others, and a sum can start after them.
    """
    if channels % lanes == 0:
        return line * lanes + lane
    return tirx.Select(index(line) < 1, index(channels - lanes), index((line - 1) * lanes)) + lane
