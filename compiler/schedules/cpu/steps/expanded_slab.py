"""The input of one box, through a kernel's expansion and its prologue, for one panel of channels."""

from collections.abc import Sequence

from tvm import tirx

from ....ir.sizes import is_open
from ....te_ops.operands import Operands
from ....te_ops.stages import VOXEL, Axes, Expr, Index, Stage, at_most, compute, index, reduce, unbounded, within
from ...nest import Nest
from ...template import divisor
from .prefetch import Rows, prefetch_rows
from .result import Columns
from .tiling import BOXES, Tiling, box_input

_UNROLLED = 4  # channels of the sum
_MOST_PREFETCHES = 8


class ExpandedSlab:
    """It holds no padding: at a border it moves inward, and at the end of an open axis it stops short.

    A register tile has `voxels`, which divide the last extent.
    """

    def __init__(
        self,
        operands: Operands,
        boxes: Sequence[Tiling],
        task: Axes,
        columns: Columns,
        extents: Sequence[int],
        voxels: int,
    ) -> None:
        self._operands, self._boxes, self._extents, self._voxels = operands, boxes, extents, voxels
        source, given, lanes = operands.arrays["source"], operands.arrays["expansion"], {"lane": columns.lanes}
        channels, self._volume = {"channel": source.view.shape[1]}, source.view.shape[2:]
        # A copy, since most vectors of the given weights would straddle two cache lines.
        axes = {axis: size for axis, size in task.items() if axis != "vector"} | channels | {"vector": columns.vectors}
        self._weights = compute("aligned", axes | lanes, lambda at: given[at.channel, columns.filter(at), 0, 0, 0])

        def term(at: Index) -> Expr:
            axes = zip(self._origin(at), at.on(VOXEL), self._volume)
            voxel = (at_most(first + own, size - 1) for first, own, size in axes)
            return source[(at.sample, at.channel, *voxel)] * self._weights(at)

        def prepared(at: Index) -> Expr:
            return operands.prepare(self._product(at), (at.sample, columns.filter(at), 0, 0, 0))

        axes = {**task, **dict(zip(VOXEL, extents)), **lanes}
        self._product = reduce("product", axes, channels, term)
        self._stage = compute("slab", axes, prepared)

    def __call__(self, at: Index, voxel: Sequence[Expr]) -> Expr:
        """At a voxel of the whole volume, or 0 outside it."""
        local = {name: own - unbounded(first) for name, own, first in zip(VOXEL, voxel, self._origin(at))}
        return tirx.if_then_else(within(voxel, self._volume), self._stage(at, **local), self._operands.constant(0))

    def schedule(self, nest: Nest, consumer: Stage, ahead: Sequence[Rows]) -> None:
        """The rows `ahead` are prefetched during the products of all the parts of a box."""
        slab, product, channels = self._stage, self._product, self._product.reduced["channel"]
        nest.compute_at(slab, consumer, "panel")
        nest.split(slab, "w", "row", self._voxels)
        nest.arrange(slab, unrolled=["row", "vector"])
        nest.compute_at(product, slab, "w")
        nest.split(product, "channel", "step", unrolled := divisor(channels, _UNROLLED))
        nest.arrange(product, ["channel"], ["step", "w", "vector"])
        nest.zero_before(product, "channel")
        nest.compute_at(self._weights, consumer, "panel")
        nest.arrange(self._weights, unrolled=["vector"])
        origin = self._origin(nest.variables(consumer, BOXES))
        for axis, first, step, size in zip(VOXEL, origin, (1, 1, self._voxels), self._volume):
            limit = first + nest.variables(slab, [axis])[axis] * step, size
            nest.only_within(slab, axis, lambda _, limit=limit: [limit])  # type: ignore[misc]
        deep, high, wide = self._extents
        panels = {axis: slab.axes[axis] for axis in ("part", "panel")}
        turns = [(consumer, panels), (slab, {"d": deep, "h": high, "w": wide // self._voxels})]
        for rows in ahead:
            prefetch_rows(nest, rows, turns, (product, {"channel": channels // unrolled}), _MOST_PREFETCHES)

    def _origin(self, at: Index) -> list[Expr]:
        axes = zip(box_input(self._boxes, at, (0, 0, 0)), self._volume, self._extents)
        return [tirx.max(own if is_open(size) else at_most(own, size - extent), index(0)) for own, size, extent in axes]
