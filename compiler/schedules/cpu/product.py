"""The matrix product inside the channel-vector templates: rows of voxels or tiles, by columns of filters."""

import math
from collections.abc import Callable, Sequence

from ...te_ops.stages import Axes, Expr, Index, Stage, compute, placeholder, ravel, reduce
from .nest import CACHE_LINE, Nest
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
        self._task, self._points, self._runs, self._steps = task, points, runs, steps
        self._element_bytes = element_bytes(columns.kernel)
        self.weights = weights = placeholder("weights", packed_axes(columns, points, runs, steps), dtype)
        tile = {"strip": strips, "row": rows, "vector": columns.vectors, "lane": columns.lanes}
        axes = {**task, **points, "panel": columns.panels, **runs, **tile}
        self._partial = partial = reduce("partial", axes, steps, lambda at: left(at) * weights(at))
        stored = {**task, "strip": strips, "row": rows, "panel": columns.panels, **points}
        stored |= {"vector": columns.vectors, "lane": columns.lanes}
        if math.prod(runs.values()) == 1:
            self.stage = compute("product", stored, lambda at: partial(at, **dict.fromkeys(runs, 0)))
        else:
            self.stage = reduce("product", stored, runs, partial)

    def schedule(self, nest: Nest, consumer: Stage) -> None:
        registers = ["row", "vector"]
        nest.compute_at(self.stage, consumer, list(self._task)[-1])
        nest.arrange(self.stage, [*self._points, "panel", *self.stage.reduced, "strip"], registers)
        nest.compute_at(self._partial, self.stage, "strip")
        *_, (last, size) = self._steps.items()
        unroll = divisor(size, _UNROLL)
        nest.split(self._partial, last, "step", unroll)
        nest.arrange(self._partial, list(self._steps), ["step", *registers])
        nest.zero_before(self._partial, next(iter(self._steps)))
        self._prefetch_weights(nest, consumer, {**self._steps, last: size // unroll})

    def _prefetch_weights(self, nest: Nest, consumer: Stage, iterations: Axes) -> None:
        """Fetch a later run of weights a little in each iteration, so that memory is busy for all of the time."""
        axes = self.weights.axes
        run = math.prod(self._steps.values()) * axes["vector"] * axes["lane"]
        outer: Sequence[str] = [*self._points, "panel", *self.stage.reduced, "strip"]
        at = {**nest.variables(consumer, ["group", "part"]), **nest.variables(self.stage, outer)}
        during = {"strip": self.stage.axes["strip"], **iterations}
        now = ravel({**at, **nest.variables(self._partial, list(iterations))}, during)
        each, line = ceil_div(run, math.prod(during.values())), CACHE_LINE // self._element_bytes
        start = ravel(at, axes) + max(run, _PREFETCH_BYTES // self._element_bytes) + now * each
        lines = [(self.weights, start + offset) for offset in range(0, each, line)]
        nest.prefetch(self._partial, list(iterations)[-1], lines)
