"""The sum of a lane-wise convolution over its taps, for a strip of neighbours along the width."""

from tvm import tirx

from ....target import CpuTarget
from ....te_ops.functions import like
from ....te_ops.stages import Axes, Element, Expr, Index, reduce, within
from ...nest import Nest
from .result import Result
from .tiling import Tiling

_MOST_UNROLLED = 7  # taps along the width


def most_rows(taps: int, target: CpuTarget) -> int:
    """Beside a row of weights and an input, or the temporaries of an epilogue."""
    return min(target.registers - max(taps + 1 if taps <= _MOST_UNROLLED else 0, 6), 14)


class SlidingSum:
    """A row of weights stays in registers, and each input is loaded once, for all the neighbours that read it.

    The sum therefore runs over the inputs' columns. In any other order LLVM spills the inputs that it reuses.
    """

    def __init__(self, axes: Axes, over: Axes, wide: Tiling, source: Element, weight: Element) -> None:
        step, taps = wide.local(1, 0), over["tap_w"]
        self._unrolled = ["tap_w"] if taps <= _MOST_UNROLLED else []
        self.rolled = {axis: size for axis, size in over.items() if axis not in self._unrolled}

        def by_column(at: Index) -> Expr:
            tap, value = at.tap_w - at.row * step, source(at.but(row=0))
            # LLVM drops a sum of -0.0.
            return tirx.if_then_else(within([tap], [taps]), value * weight(at.but(tap_w=tap)), like(value, -0.0))

        if self._unrolled and step < taps and wide.local(0, 1) == 1:
            self.stage = reduce("total", axes, {**over, "tap_w": wide.local(axes["row"] - 1, taps - 1) + 1}, by_column)
        else:
            self.stage = reduce("total", axes, over, lambda at: source(at) * weight(at))

    def schedule_into(self, nest: Nest, result: Result, axis: str) -> None:
        """One strip in each iteration of the result's `axis`, which then stores it from the registers."""
        nest.arrange(result.stage, unrolled=["row"])
        result.sum_statistics(nest)
        nest.compute_at(self.stage, result.stage, axis)
        self.schedule(nest)

    def schedule(self, nest: Nest) -> None:
        nest.arrange(self.stage, list(self.rolled), [*self._unrolled, "row"])
        nest.zero_before(self.stage, next(iter(self.rolled)))
