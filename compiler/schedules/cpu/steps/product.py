"""The matrix product inside the channel-vector templates: rows of voxels or tiles, by columns of filters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....ir.kernel import Kernel, item_bytes
from ....ir.sizes import is_open, typical
from ....target import CpuTarget
from ....te_ops.dots import dot, may_round_factors, pair
from ....te_ops.stages import VOXEL, Axes, Element, Expr, Index, Stage, at_most, compute, ravel, reduce
from ...nest import CACHE_LINE, Limits, Nest
from ...template import ceil_div, divisor
from .panels import Panels
from .prefetch import Loop, Rows, prefetch_rows


@dataclass(frozen=True, kw_only=True)
class ProductKnobs:
    """What no estimate sees, so only a tuner changes them."""

    unroll: int = 4  # steps of the reduction for each loop branch, at the most
    # Bytes of weights ahead, or 0 for none. The default is the latency of memory times a core's bandwidth, twice over.
    prefetch: int = 4096
    ahead: bool = True  # prefetch the inputs and the results of the next task
    swapped: bool = False  # the loops over the strips and over the panels


PRODUCT_SPACE: dict[str, Sequence[Any]] = {
    "unroll": (1, 2, 4, 8, 16),
    "prefetch": (0, 1024, 4096, 16384),
    "ahead": (True, False),
    "swapped": (False, True),
}


def has_dots(kernel: Kernel, target: CpuTarget) -> bool:
    return bool(target.bfloat16_dot) and may_round_factors(kernel)


def takes_pairs(kernel: Kernel, target: CpuTarget) -> bool:
    """Whether its product may be dot products of bfloat16s, each over two neighbouring channels."""
    assert kernel.source
    are_pairs = kernel.source.is_channels_last and kernel.convolution.group_channels % 2 == 0
    return has_dots(kernel, target) and are_pairs


def prefetched_bytes_per_cycle(weights: float, target: CpuTarget) -> float:
    """How fast a product reads that many bytes of weights again."""
    if weights >= target.l3_bytes / 2:
        return target.memory_bytes_per_cycle
    return target.l3_bytes_per_cycle * (3 if target.prefetch_hides_l3 else 2)


class Product:
    """One product for each of `points`. The reduction is over `runs`, each of them `steps` summed in registers.

    A run's weights stay in the first cache while every strip of rows goes by. Short runs round less, too.
    Where the weights are paired, `left` gives the bits of a bfloat16, and a step takes two channels.
    """

    def __init__(
        self,
        knobs: ProductKnobs,
        packed: Panels,
        task: Axes,
        points: Axes,
        strips: int,
        rows: int,
        runs: Axes,
        steps: Axes,
        left: Element,
    ) -> None:
        def term(at: Index) -> Expr:
            right = weights(self._at_weights(at))
            if not packed.paired:
                return left(at) * right
            return dot(pair(*(left(at.but(channel=2 * at.channel + half)) for half in range(2))), right)

        steps = {**steps, "channel": steps["channel"] // (1 + packed.paired)}
        self._strips = strips
        self._knobs, self._task, self._points, self._runs, self._steps = knobs, task, points, runs, steps
        columns, self._element_bytes = packed.columns, item_bytes(packed.dtype)
        self.weights = weights = packed.placeholder()
        tile = {"strip": strips, "row": rows, "vector": columns.vectors, "lane": columns.lanes}
        axes = {**task, **points, "panel": columns.panels, **runs, **tile}
        self._partial = partial = reduce("partial", axes, steps, term)
        self.axes = stored = {axis: axes[axis] for axis in (*self._storage_order(), "vector", "lane")}
        self._outer = {**points, "panel": columns.panels, **runs, "strip": strips}
        self._stored: Stage | None = None
        self._loops: list[Loop] = []  # around its multiply-adds, once it is scheduled
        if math.prod(runs.values()) > 1:
            self._stored = reduce("product", stored, runs, partial)
            return
        self._outer = {axis: size for axis, size in self._outer.items() if axis not in runs}
        if points:
            self._stored = compute("product", stored, self._only_run)

    def __call__(self, at: Index) -> Expr:
        return self._stored(at) if self._stored else self._only_run(at)

    def _at_weights(self, at: Mapping[str, Expr]) -> Index:
        """The last points of an axis may share their weights: see `weight_matrices`."""
        shared = {axis: self.weights.axes[axis] - 1 for axis in VOXEL if axis in self.weights.axes}
        return Index(at, **{axis: at_most(at[axis], last) for axis, last in shared.items() if axis in at})

    def _only_run(self, at: Index) -> Expr:
        return self._partial(at, **dict.fromkeys(self._runs, 0))

    def schedule(
        self,
        nest: Nest,
        consumer: Stage,
        ahead: Sequence[Rows] = (),
        *,
        around: Sequence[Loop] = (),
        task: Index | None = None,
        strips_first: bool = False,
    ) -> None:
        """With one run and one point nothing is stored: the consumer takes each register tile as it is finished.

        The rows `ahead` are prefetched during one product, or during all those of the loops `around` it. `task` has
        the group and the part, if those are not the consumer's own loops.
        """
        holder, outer = self._stored or consumer, self._ordered(strips_first and not self._stored)
        if self._stored:
            nest.compute_at(self._stored, consumer, list(self._task)[-1])
        inner = self._accumulate_in_registers(nest, holder, outer)
        self._loops = [(holder, outer), (self._partial, inner)]
        if list(outer)[-1] == "strip":
            at = task or nest.variables(consumer, ["group", "part"])
            for stage, loops in around:
                at = at.but(**nest.variables(stage, list(loops)))
            self._prefetch_weights(nest, at, holder, inner)
        for rows in ahead if self._knobs.ahead else ():
            prefetch_rows(nest, rows, [*around, (holder, outer)], (self._partial, inner))

    def prefetch_stage(
        self, nest: Nest, stage: Stage, at: Index, last: str, around: Sequence[Loop] = (), onward: int = 0
    ) -> None:
        """Fetch the block that an earlier pass stored at a point of its axes as far as `last`, or one `onward`."""
        loops, (_, inner) = [*around, *self._loops], self._loops[-1]
        during = {axis: size for _, extents in loops for axis, size in extents.items()}
        now = ravel({a: v for owner, extents in loops for a, v in nest.variables(owner, list(extents)).items()}, during)
        count = math.prod(list(stage.axes.values())[list(stage.axes).index(last) + 1 :])
        each, line = ceil_div(count, math.prod(during.values())), CACHE_LINE // item_bytes(str(stage.tensor.dtype))
        elements = [
            onward * count + now * each + offset for offset in range(0, typical(each), line) if self._knobs.ahead
        ]
        nest.prefetch_past(self._partial, list(inner)[-1], stage, at, elements)

    def skip_strips(self, nest: Nest, limits: Limits, task: Index) -> None:
        """Of what is stored. The consumer skips its own."""
        if self._stored:
            nest.only_within(self._stored, "strip", limits, task)

    def _ordered(self, strips_first: bool = False) -> Axes:
        """The loops around a register tile. With the strips first, their rows stay in cache and the weights go by."""
        if strips_first == self._knobs.swapped:
            return self._outer
        return {**self._points, "strip": self._outer["strip"], **self._outer}

    def _storage_order(self) -> list[str]:
        """What one tile's inverse transform reads is together."""
        return [*self._task, "strip", "row", "panel", *self._points]

    def _accumulate_in_registers(self, nest: Nest, holder: Stage, outer: Axes) -> Axes:
        """One register tile in each iteration of `outer`. Returns the loops that stay around its multiply-adds."""
        registers = ["row", "vector"]
        nest.arrange(holder, list(outer), registers)
        nest.compute_at(self._partial, holder, list(outer)[-1])
        *_, (last, size) = self._steps.items()
        unroll = divisor(size, self._knobs.unroll)
        nest.split(self._partial, last, "step", unroll)
        nest.arrange(self._partial, list(self._steps), ["step", *registers])
        nest.zero_before(self._partial, next(iter(self._steps)))
        return {**self._steps, last: size // unroll}

    def _prefetch_weights(self, nest: Nest, task: Index, holder: Stage, inner: Axes) -> None:
        """Fetch a later run of weights a little in each iteration, so that memory is busy for all of the time."""
        if not self._knobs.prefetch:
            return
        axes, at = self.weights.axes, task | nest.variables(holder, list(self._outer))
        run = math.prod(self._steps.values()) * axes["vector"] * axes["lane"]
        during = {"strip": self._outer["strip"], **inner}
        now = ravel(at | nest.variables(self._partial, list(inner)), during)
        each, line = ceil_div(run, math.prod(during.values())), CACHE_LINE // self._element_bytes
        start = ravel(self._at_weights(at), axes) + max(run, self._knobs.prefetch // self._element_bytes) + now * each
        # With open strips a smaller call must ask for more at a time, and it is the one that waits for the weights.
        most = (
            ceil_div(run, ceil_div(typical(during["strip"]), 3) * math.prod(inner.values())) if is_open(each) else each
        )
        nest.prefetch(self._partial, list(inner)[-1], [(self.weights, start + own) for own in range(0, most, line)])


class ProductPass(Product):
    """A pass of its own, with a task for each point of each block. Tasks in a row then share their weights."""

    def schedule_pass(self, nest: Nest, left: Stage) -> None:
        """`left` stores the tasks' matrices in their order, so each task prefetches what follows its own."""
        assert self._stored
        stored, tasks = self._stored, self._tasks()
        outer = {axis: size for axis, size in self._ordered().items() if axis not in tasks}
        inner = self._accumulate_in_registers(nest, stored, {axis: stored.axes[axis] for axis in tasks} | outer)
        self._prefetch_weights(nest, nest.variables(stored, ["group", "part"]), stored, inner)

        self._loops = [(stored, outer), (self._partial, inner)]
        self.prefetch_stage(nest, left, nest.variables(stored, tasks), "block", onward=1)
        nest.parallel(stored, tasks)
        nest.pad(stored, list(self._points)[-1])

    def _storage_order(self) -> list[str]:
        """An open count of strips goes outside the points, whose offsets are then constants to the inverse."""
        if is_open(self._strips):
            return [*self._task, "strip", "panel", *self._points, "row"]
        return [*self._tasks(), "panel", "strip", "row"]

    def _tasks(self) -> list[str]:
        return list(dict.fromkeys(["group", "part", *self._points, *self._task]))
