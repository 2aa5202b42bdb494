"""The last stage of a template: the epilogue, the store, and the statistics of what was stored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...target import Target
from ...te_ops.functions import widen
from ...te_ops.kernel import Kernel
from ...te_ops.normalization import NormTerms, moment, norm_terms
from ...te_ops.operands import Operands, Position
from ...te_ops.stages import Axes, Expr, Index, Stage, at_most, compute, index, reduce, unravel
from .nest import Nest
from .prefetch import Rows, box_after
from .template import ceil_div, lanes_of
from .tiling import Tiling

COLUMNS = ("group", "part", "panel", "vector", "lane")


def channel_of(vector: Expr, lane: Expr, channels: int, lanes: int) -> Expr:
    """The last vector overlaps the one before it, since a tail would make the whole loop scalar."""
    return at_most(vector * lanes, channels - lanes) + lane


def vector_of(channel: Expr, channels: int, lanes: int) -> tuple[Expr, Expr]:
    """The inverse of `channel_of`."""
    return channel // lanes, channel - channel_of(channel // lanes, 0, channels, lanes)


@dataclass(frozen=True)
class Columns:
    """The output channels of every phase, in vectors. A panel fills the registers, and a part is one task's share."""

    kernel: Kernel
    groups: int
    filters: int  # of one group
    widest: int  # lanes that the target has
    vectors: int = 1
    panels: int = 1

    @property
    def lanes(self) -> int:
        return min(self.widest, self.filters)

    @property
    def per_phase(self) -> int:
        return ceil_div(self.filters, self.lanes)

    @property
    def count(self) -> int:
        return self.per_phase * self.kernel.phase_count

    @property
    def parts(self) -> int:
        return ceil_div(self.count, self.panels * self.vectors)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(COLUMNS, (self.groups, self.parts, self.panels, self.vectors, self.lanes)))

    def phase(self, at: Index) -> list[Expr]:
        if self.kernel.phase_count == 1:
            return [0, 0, 0]
        return unravel(self._column(at) // self.per_phase, [axis.count for axis in self.kernel.phases])

    def filter(self, at: Index) -> Expr:
        """The output channel within its group."""
        vector = self._column(at) if self.kernel.phase_count == 1 else self._column(at) % self.per_phase
        return channel_of(vector, at.lane, self.filters, self.lanes)

    def channel(self, at: Index) -> Expr:
        return at.group * self.filters + self.filter(at)

    @property
    def in_part(self) -> int:
        """The channels of one part."""
        return min(self.panels * self.vectors * self.lanes, self.filters)

    def first_channel(self, at: Index) -> Expr:
        """Of the part."""
        return self.channel(at.but(panel=0, vector=0, lane=0))

    def find(self, channel: Expr, phase: Expr) -> dict[str, Expr]:
        vector, lane = vector_of(channel % self.filters, self.filters, self.lanes)
        column = unravel(phase * self.per_phase + vector, (self.parts, self.panels, self.vectors))
        return dict(zip(COLUMNS, (channel // self.filters, *column, lane)))

    def _column(self, at: Index) -> Expr:
        """Columns past the last one repeat it."""
        return at_most((at.part * self.panels + at.panel) * self.vectors + at.vector, self.count - 1)


def filter_vectors(kernel: Kernel, target: Target) -> int:
    """How many vectors the filters of one group take, in every phase."""
    return Columns(kernel, 1, kernel.operator.group_filters, lanes_of(kernel, target)).count


class Result:
    """`locate` gives the true position of a point in tile space, and whether it exists.

    Statistics need `columns`, and `summed`: the axes that run over the voxels of one task.
    """

    def __init__(
        self,
        operands: Operands,
        axes: Axes,
        value: Callable[[Index], Expr],
        locate: Callable[[Index], tuple[Position, Expr]],
        columns: Columns | None = None,
        summed: Sequence[str] = (),
    ) -> None:
        self._operands, self._locate = operands, locate
        self.stage = compute("result", axes, lambda at: operands.finish(value(at), locate(at)[0]))
        self._norm: NormTerms | None = None
        if operands.kernel.norm:
            assert columns
            tasks = {axis: size for axis, size in axes.items() if axis not in (*summed, "lane")}
            kept, over = {**tasks, "moment": 2, "lane": axes["lane"]}, {axis: axes[axis] for axis in summed}
            self._sums = sums = reduce(
                "sums", kept, over, lambda at: moment(at, widen(self.stage(at), operands.kernel.dtype))
            )
            parts = {axis: size for axis, size in tasks.items() if axis not in ("sample", *COLUMNS)}
            parts["phase"] = math.prod(axis.count for axis in operands.kernel.phases)
            self._norm = norm_terms(operands.kernel, parts, lambda at: sums(at, **columns.find(at.channel, at.phase)))

    def nest(self, weights: Stage | None = None) -> Nest:
        inputs = self._operands.parameters(weights)
        if self._norm:
            return Nest([*inputs, *self._norm.parameters, self.stage, *self._norm.terms])
        return Nest([*inputs, self.stage])

    def rows(self, count: int, channels: int, voxels: int, first: Callable[[Expr], Index], gap: int = 1) -> Rows:
        """Rows of the true result, to prefetch. `first` gives the start of one in tile space; other axes are 0."""
        assert self._operands.kernel.result
        origin = Index(dict.fromkeys(self.stage.axes, index(0)))

        def start(row: Expr) -> Position:
            return self._locate(origin.but(**first(row)))[0]

        return Rows(self.stage, self._operands.kernel.result, count, channels, voxels, start, gap)

    def next_box(self, boxes: Sequence[Tiling], at: Index, channels: int) -> Rows:
        """What the box after `at` will write, for a result whose axes "d" and "h" run over a box."""
        (deep, high, wide), after = boxes, box_after(self._operands, boxes, at)

        def first(row: Expr) -> Index:
            return after.but(d=row // high.tile, h=row % high.tile)

        return self.rows(deep.tile * high.tile, channels, wide.tile, first, wide.spacing)

    def sum_statistics_at(self, nest: Nest, axis: str) -> None:
        """Read back what one iteration over `axis` stored, while it is in the first cache."""
        if self._norm:
            nest.consume_at(self._sums, self.stage, axis)
            nest.arrange(self._sums, unrolled=["moment"])
            schedule_norm_terms(nest, self._norm)

    def function(self, nest: Nest) -> Any:
        assert self._operands.kernel.result
        return nest.scattered(self.stage, self._operands.kernel.result, self._locate)


def schedule_norm_terms(nest: Nest, norm: NormTerms) -> None:
    """Partial sums are added in a fixed order, so the bits do not depend on the threads."""
    nest.arrange(norm.totals, ["sample", *norm.totals.reduced, "channel"], ["moment"], vector=None)
    nest.parallel(norm.totals, ["sample"])
