"""The input of one box, through a kernel's expansion and its prologue, for one panel of channels."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from ....ir.kernel import item_bytes
from ....ir.sizes import is_open
from ....te_ops.dots import dot, pair
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import VOXEL, Axes, Element, Expr, Index, Stage, at_most, compute, index, reduce, unbounded
from ...nest import CACHE_LINE, Nest
from ...template import ceil_div, divisor
from .prefetch import Rows, prefetch_rows
from .result import Columns
from .slabs import in_bfloat16
from .tiling import BOXES, Tiling, box_input

_UNROLLED = 4  # channels of the sum
_MOST_PREFETCHES = 8


class ExpandedSlab:
    """It holds no padding: at a border it moves inward, and at the end of an open axis it stops short.

    A register tile has `voxels`, which divide the last extent. With `dots` the expansion multiplies bfloat16s, and
    the slab holds their bits if it is `rounded`.
    """

    def __init__(
        self,
        operands: Operands,
        boxes: Sequence[Tiling],
        task: Axes,
        columns: Columns,
        extents: Sequence[int],
        voxels: int,
        *,
        dots: bool,
        rounded: bool,
    ) -> None:
        self._boxes, self._extents, self._voxels = boxes, extents, voxels
        source, given, lanes = operands.arrays["source"], operands.arrays["expansion"], {"lane": columns.lanes}
        _, channels, *self._volume = source.view.shape
        steps, voxel_axes = {"channel": channels >> dots}, dict(zip(VOXEL, extents))

        def position(at: Index) -> Position:
            axes = zip(self._origin(at), at.on(VOXEL), self._volume)
            return at.sample, at.channel, *(at_most(first + local, size - 1) for first, local, size in axes)

        def weight(at: Index) -> Expr:
            return given[at.channel, columns.filter(at), 0, 0, 0]

        def of_two_channels(element: Element) -> Element:
            return lambda at: pair(*(element(at.but(channel=2 * at.channel + half)) for half in range(2)))

        # A copy, since most vectors of the given weights would straddle two cache lines.
        axes = {axis: size for axis, size in task.items() if axis != "vector"} | steps | {"vector": columns.vectors}
        self._weights = compute("aligned", axes | lanes, of_two_channels(in_bfloat16(weight)) if dots else weight)
        self._inputs: Stage | None = None
        if dots and source.view.dtype != "bfloat16":
            axes = {axis: size for axis, size in task.items() if axis not in ("panel", "vector")} | voxel_axes
            self._inputs = compute("inputs", axes | {"channel": channels}, in_bfloat16(lambda at: source[position(at)]))

        def term(at: Index) -> Expr:
            if not dots:
                return source[position(at)] * self._weights(at)
            return dot(of_two_channels(self._inputs or (lambda at: source.load(position(at))))(at), self._weights(at))

        def prepared(at: Index) -> Expr:
            return operands.prepare(self._product(at), (at.sample, columns.filter(at), 0, 0, 0))

        axes = {**task, **voxel_axes, **lanes}
        self._product = reduce("product", axes, steps, term)
        self._stage = compute("slab", axes, in_bfloat16(prepared) if rounded else prepared)

    def __call__(self, at: Index, voxel: Sequence[Expr]) -> Expr:
        """At a voxel of the whole volume, which must lie inside it."""
        local = {name: place - unbounded(first) for name, place, first in zip(VOXEL, voxel, self._origin(at))}
        return self._stage(at, **local)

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
        if self._inputs:
            nest.compute_at(self._inputs, consumer, "part")
            nest.arrange(self._inputs, vector="channel")
        origin = self._origin(nest.variables(consumer, BOXES))
        for axis, first, step, size in zip(VOXEL, origin, (1, 1, self._voxels), self._volume):
            limit = first + nest.variables(slab, [axis])[axis] * step, size
            nest.only_within(slab, axis, lambda _, limit=limit: [limit])  # type: ignore[misc]
        deep, high, wide = self._extents
        panels = {axis: slab.axes[axis] for axis in ("part", "panel")}
        turns = [(consumer, panels), (slab, {"d": deep, "h": high, "w": wide // self._voxels})]
        for rows in ahead:
            # A run seldom starts where a cache line does, and one line that is missed costs as much as a tile.
            beyond = ceil_div(CACHE_LINE, rows.channels * item_bytes(rows.view.dtype)) + 1
            longer = replace(rows, voxels=rows.voxels + beyond)
            prefetch_rows(nest, longer, turns, (product, {"channel": channels // unrolled}), _MOST_PREFETCHES)

    def _origin(self, at: Index) -> list[Expr]:
        axes = zip(box_input(self._boxes, at, (0, 0, 0)), self._volume, self._extents)
        return [tirx.max(at_most(at, size - (1 if is_open(size) else extent)), index(0)) for at, size, extent in axes]
