"""The last stage of a template: the epilogue, the store, and the statistics of what was stored."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.kernel import Kernel, item_bytes
from ....ir.sizes import is_open, typical
from ....ir.view import View
from ....target import CpuTarget
from ....te_ops.functions import storage_dtype, widen
from ....te_ops.norm.statistics import COUNT, PIVOT, merged_terms, part_moment
from ....te_ops.norm.terms import real, wide
from ....te_ops.operands import Operands, Position, pooled
from ....te_ops.stages import (
    ALWAYS,
    VOXEL,
    Axes,
    Element,
    Expr,
    Index,
    Stage,
    at_most,
    compute,
    index,
    placeholder,
    ravel,
    reduce,
    unravel,
    usually,
    watched,
)
from ...nest import CACHE_LINE, Nest
from ...template import ceil_div, lanes_of
from .mending import with_mending
from .prefetch import Rows, box_after
from .tiling import Tiling

MOST_TRANSPOSED_LANES = 16  # a square that is transposed in registers has the square of this
COLUMNS = ("group", "part", "panel", "vector", "lane")
_STREAMED_BYTES = 24 << 20  # little of a larger result would still be in the last cache when it is read


def channel_of(vector: Expr, lane: Expr, channels: int, lanes: int) -> Expr:
    """The last vector overlaps the one before it, since a tail would make the whole loop scalar."""
    return at_most(vector * lanes, channels - lanes) + lane


def element_of(vector: Expr, lane: Expr, size: int, lanes: int) -> Expr:
    """Likewise along an axis that may be open. If it is shorter than a vector, the first lanes repeat its start."""
    stepped = channel_of(vector, lane, size, lanes)
    return usually(lanes, size, stepped, tirx.max(index(stepped), index(0)))


def vector_of(channel: Expr, channels: int, lanes: int) -> tuple[Expr, Expr]:
    """The inverse of `channel_of`."""
    return channel // lanes, channel - channel_of(channel // lanes, 0, channels, lanes)


@dataclass(frozen=True)
class Columns:
    """The output channels of every phase, in vectors. A panel fills the registers, and a part is one task's share."""

    phases: tuple[int, ...]  # how many, along each axis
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
        return self.per_phase * math.prod(self.phases)

    @property
    def parts(self) -> int:
        return ceil_div(self.count, self.panels * self.vectors)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(COLUMNS, (self.groups, self.parts, self.panels, self.vectors, self.lanes)))

    def phase(self, at: Index) -> list[Expr]:
        if max(self.phases) == 1:
            return [0, 0, 0]
        return unravel(self._column(at) // self.per_phase, self.phases)

    def filter(self, at: Index) -> Expr:
        """The output channel within its group."""
        vector = self._column(at) if max(self.phases) == 1 else self._column(at) % self.per_phase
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

    def number(self, at: Index) -> Expr:
        return (at.part * self.panels + at.panel) * self.vectors + at.vector

    def _column(self, at: Index) -> Expr:
        """Columns past the last one repeat it."""
        return at_most(self.number(at), self.count - 1)


def streamed_bytes(result: View) -> int:
    """All of them, if it is large enough to be stored past the caches."""
    size = typical(math.prod(result.shape)) * item_bytes(result.dtype)
    return size if size >= _STREAMED_BYTES else 0


def filter_vectors(kernel: Kernel, target: CpuTarget) -> int:
    """How many vectors the filters of one group take, in every phase."""
    return Columns(kernel.phase_counts, 1, kernel.convolution.group_filters, lanes_of(kernel, target)).count


class Result:
    """`locate` gives the true position of a point in tile space, and whether it exists.

    Statistics need `columns`, `summed`: the axes that run over the voxels of one task, and the loop to sum in.
    If `may_spread`, a NaN or an infinity can reach values that the plain formula keeps finite, and those are mended.
    A pooling needs `voxel_axes`: those that run along D, H and W, each over whole windows.
    """

    def __init__(
        self,
        operands: Operands,
        axes: Axes,
        value: Element,
        locate: Callable[[Index], tuple[Position, Expr]],
        columns: Columns | None = None,
        summed: Sequence[str] = (),
        summed_at: str = "part",
        *,
        may_spread: bool = False,
        voxel_axes: Sequence[str] = VOXEL,
    ) -> None:
        pool = operands.kernel.pool
        window = dict(zip(voxel_axes, pool.kernel)) if pool else {}

        def in_window(at: Index, steps: Sequence[int] = (0, 0, 0)) -> Index:
            moved = zip(window.items(), steps)
            return at.but(**{axis: at[axis] * taps + step for (axis, taps), step in moved if taps > 1})

        def total(at: Index) -> Expr:
            return watched(value(at)) if may_spread else value(at)

        def finished(at: Index) -> Expr:
            if not pool:
                return operands.finish(total(at), locate(at)[0])
            return operands.finish_window(lambda steps: total(in_window(at, steps)), locate(in_window(at))[0])

        def stored_at(at: Index) -> tuple[Position, Expr]:
            position, exists = locate(in_window(at))
            return pooled(operands.kernel, position), exists

        self._operands, self._locate, self._may_spread = operands, stored_at, may_spread
        self.stage = compute("result", {axis: size // window.get(axis, 1) for axis, size in axes.items()}, finished)
        self._summed, self._summed_at, self._groups = summed, summed_at, columns.groups if columns else 1
        self._terms: dict[str, Stage] = {}
        self._twin: Stage | None = None
        if operands.kernel.norm:
            assert columns
            self._chunks, self._totals, self._terms = self._gather(columns, summed, summed_at)

    def _gather(
        self, columns: Columns, summed: Sequence[str], summed_at: str
    ) -> tuple[Stage | None, Stage, dict[str, Stage]]:
        """A task cannot see what the others store, so each part is summed about its own first voxel."""
        kernel, axes, names = self._operands.kernel, self.stage.axes, list(self.stage.axes)
        self._twin = twin = placeholder("stored", axes, storage_dtype(kernel.dtype))
        inner = {axis: axes[axis] for axis in summed if names.index(axis) > names.index(summed_at)}
        outer = {axis: axes[axis] for axis in summed if axis not in inner}

        def kept(without: Collection[str]) -> Axes:
            own = {axis: size for axis, size in axes.items() if axis not in (*without, "lane")}
            return {**own, "moment": PIVOT + 1, "lane": axes["lane"]}

        def pivot(at: Index) -> Expr:
            return widen(twin(at, **dict.fromkeys(summed, 0)), kernel.dtype)

        def term(at: Index) -> Expr:
            own = part_moment(at, widen(self.stage(at), kernel.dtype), pivot(at))
            # LLVM drops a sum of -0.0, so counting only the voxels that are missing costs a whole tile nothing.
            own = tirx.Select(at.moment < COUNT, own, real(-0.0))
            missing = tirx.Select(tirx.EQ(at.moment, index(COUNT)), real(-1), real(-0.0))
            return tirx.if_then_else(self._locate(at)[1], own, missing)

        def of_run(at: Index) -> Expr:
            is_first = tirx.all(ALWAYS, *(tirx.EQ(at[axis], index(0)) for axis in outer))
            whole = tirx.Select(at.moment < COUNT, real(-0.0), wide(index(math.prod(inner.values()))))
            return tirx.Select(at.moment < PIVOT, run(at) + whole, tirx.Select(is_first, wide(pivot(at)), real(0)))

        run, parts = reduce("run", kept(inner), inner, term), kept(summed)
        sums = reduce("sums", parts, outer, of_run) if outer else compute("sums", parts, of_run)
        self._sums = run, sums
        parts = {axis: size for axis, size in parts.items() if axis not in ("sample", "moment", *COLUMNS)}
        parts["phase"] = kernel.phase_count
        return merged_terms(self._operands, parts, lambda at: sums(at, **columns.find(at.channel, at.phase)))

    def nest(self, weights: Stage | None = None) -> Nest:
        parameters = self._operands.parameters(weights=weights, result=self.stage, **self._terms)
        return Nest([*parameters, self._twin] if self._twin else parameters)

    def rows(self, count: int, channels: int, voxels: int, first: Callable[[Expr], Index], gap: int = 1) -> Rows:
        """Rows of the true result, to prefetch. `first` gives the start of one in tile space; other axes are 0."""
        assert self._operands.kernel.result
        origin = Index(dict.fromkeys(self.stage.axes, index(0)))

        def start(row: Expr) -> Position:
            return self._locate(origin.but(**first(row)))[0]

        count = 0 if self._operands.kernel.pool else count  # its stores are too few to wait for
        return Rows(self.stage, self._operands.kernel.result, count, channels, voxels, start, gap)

    def next_box(self, boxes: Sequence[Tiling], at: Index, channels: int) -> Rows:
        """What the box after `at` will write, for a result whose axes "d" and "h" run over a box."""
        (deep, high, wide), after = boxes, box_after(self._operands, boxes, at)

        def first(row: Expr) -> Index:
            return after.but(d=row // high.tile, h=row % high.tile)

        return self.rows(deep.tile * high.tile, channels, wide.tile, first, wide.spacing)

    def sum_statistics(self, nest: Nest) -> None:
        """Read back what one iteration stored, while it is in the first cache, and sum it in registers."""
        if self._terms:
            run, sums = self._sums
            nest.consume_at(run, self.stage, self._summed_at)
            nest.consume_at(sums, self.stage, self._summed_at)
            nest.arrange(sums, unrolled=["moment"])
            # Two vectors at once hide the latency of each other's sums.
            names = list(self.stage.axes)
            is_within = "vector" in names[names.index(self._summed_at) + 1 :] and run.axes["vector"] % 2 == 0
            if is_within:
                nest.split(run, "vector", "in_pair", 2)
            nest.arrange(run, list(run.reduced), [*["in_pair"] * is_within, "moment"])
            nest.zero_before(run, next(iter(run.reduced)))
            # Partial sums are added in a fixed order, so the bits do not depend on the threads.
            nest.arrange(self._totals, ["sample", *self._totals.reduced, "group"], ["moment"], vector=None)
            nest.parallel(self._totals, ["sample"])
            if self._chunks:
                # LLVM would gather a vector's channels one by one.
                lanes = self.stage.axes["lane"]
                is_whole = self._chunks.axes["channel"] // self._groups % lanes == 0
                nest.split(self._chunks, "channel", "lane", lanes if is_whole else 1)
                nest.arrange(self._chunks, ["in_chunk", "channel"], ["moment"])
                nest.parallel(self._chunks, ["sample", "chunk"])

    def _copy(self) -> tuple[Element, int] | None:
        """For a large result whose stores fill whole cache lines: where a task keeps what its statistics read.

        That is one run of their sum, and beside it the first, which has the pivots.
        """
        view, axes, names = self._operands.kernel.result, self.stage.axes, list(self.stage.axes)
        assert view
        size = item_bytes(view.dtype)
        together = axes.get("lane", axes.get("c", 1)) * (1 if self._summed_at == "vector" else axes.get("vector", 1))
        runs = [together, view.shape[1] // self._groups, view.strides[4]]
        if (
            not streamed_bytes(view)
            or not view.is_channels_last
            or any(count * size % CACHE_LINE != 0 for count in runs)
        ):
            return None
        if not self._terms:
            return (lambda _: 0), 1
        outer = [axis for axis in self._summed if names.index(axis) <= names.index(self._summed_at)]
        kept = {axis: axes[axis] for axis in names[min(map(names.index, self._summed)) :] if axis not in outer}
        if is_open(count := math.prod(kept.values())):
            return None

        def place(at: Index) -> Expr:
            return at_most(sum(at.on(outer)), 1) * count + ravel(at, kept)

        return place, count * (2 if outer else 1)

    def function(self, nest: Nest) -> Any:
        kernel = self._operands.kernel
        assert kernel.result
        function = nest.scattered(self.stage, kernel.result, self._locate, self._twin, self._copy())
        return with_mending(function, kernel) if self._may_spread else function
