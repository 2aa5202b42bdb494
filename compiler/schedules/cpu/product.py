"""The matrix product inside the channel-vector templates: rows of voxels or tiles, by columns of filters."""

import math
from collections.abc import Callable, Sequence

from ...te_ops.stages import Axes, Expr, Index, Stage, compute, placeholder, ravel, reduce
from .nest import CACHE_LINE, Nest
from .prefetch import Rows, prefetch_rows
from .result import Columns
from .template import ceil_div, divisor, element_bytes

_UNROLL = 4  # steps of the reduction for each loop branch
_PREFETCH_BYTES = 4096  # at the least this far ahead: the latency of memory times one core's bandwidth, twice over


def packed_axes(columns: Columns, points: Axes, runs: Axes, steps: Axes) -> dict[str, int]:
    """Packed weights are in the order in which the product reads them."""
    group, part, panel, vector, lane = columns.axes.items()
    return dict([group, part, *points.items(), panel, *runs.items(), *steps.items(), vector, lane])


class Product:
    """One product for each of `points`. The reduction is over `runs`, each of them `steps` summed in registers.

    A run's weights stay in the first cache while every strip of rows goes by. Short runs round less, too.
    """

    def __init__(
        self,
        dtype: str,
        task: Axes,
        points: Axes,
        strips: int,
        rows: int,
        columns: Columns,
        runs: Axes,
        steps: Axes,
        left: Callable[[Index], Expr],
    ) -> None:
        self._task, self._runs, self._steps = task, runs, steps
        self._element_bytes = element_bytes(columns.kernel)
        self.weights = weights = placeholder("weights", packed_axes(columns, points, runs, steps), dtype)
        tile = {"strip": strips, "row": rows, "vector": columns.vectors, "lane": columns.lanes}
        axes = {**task, **points, "panel": columns.panels, **runs, **tile}
        self._partial = partial = reduce("partial", axes, steps, lambda at: left(at) * weights(at))
        stored = {**task, "strip": strips, "row": rows, "panel": columns.panels, **points}
        stored |= {"vector": columns.vectors, "lane": columns.lanes}
        self.axes = stored
        self._outer = {**points, "panel": columns.panels, **runs, "strip": strips}
        self._stored: Stage | None = None
        if math.prod(runs.values()) > 1:
            self._stored = reduce("product", stored, runs, partial)
            return
        self._outer = {axis: size for axis, size in self._outer.items() if axis not in runs}
        if points:
            self._stored = compute("product", stored, self._only_run)

    def __call__(self, at: Index) -> Expr:
        return self._stored(at) if self._stored else self._only_run(at)

    def _only_run(self, at: Index) -> Expr:
        return self._partial(at, **dict.fromkeys(self._runs, 0))

    def schedule(self, nest: Nest, consumer: Stage, ahead: Sequence[Rows] = (), *, strips_first: bool = False) -> None:
        """With one run and one point nothing is stored: the consumer takes each register tile as it is finished."""
        registers, holder, outer = ["row", "vector"], self._stored or consumer, self._outer
        if self._stored:
            nest.compute_at(self._stored, consumer, list(self._task)[-1])
        elif strips_first:
            outer = dict(reversed(outer.items()))
        nest.arrange(holder, list(outer), registers)
        nest.compute_at(self._partial, holder, list(outer)[-1])
        *_, (last, size) = self._steps.items()
        unroll = divisor(size, _UNROLL)
        nest.split(self._partial, last, "step", unroll)
        nest.arrange(self._partial, list(self._steps), ["step", *registers])
        nest.zero_before(self._partial, next(iter(self._steps)))

        inner = {**self._steps, last: size // unroll}
        if list(outer)[-1] == "strip":
            self._prefetch_weights(nest, nest.variables(consumer, ["group", "part"]), holder, inner)
        for rows in ahead:
            prefetch_rows(nest, rows, [(holder, outer)], (self._partial, inner))

    def _prefetch_weights(self, nest: Nest, task: Index, holder: Stage, inner: Axes) -> None:
        """Fetch a later run of weights a little in each iteration, so that memory is busy for all of the time."""
        axes, at = self.weights.axes, task | nest.variables(holder, list(self._outer))
        run = math.prod(self._steps.values()) * axes["vector"] * axes["lane"]
        during = {"strip": self._outer["strip"], **inner}
        now = ravel(at | nest.variables(self._partial, list(inner)), during)
        each, line = ceil_div(run, math.prod(during.values())), CACHE_LINE // self._element_bytes
        start = ravel(at, axes) + max(run, _PREFETCH_BYTES // self._element_bytes) + now * each
        nest.prefetch(self._partial, list(inner)[-1], [(self.weights, start + own) for own in range(0, each, line)])
