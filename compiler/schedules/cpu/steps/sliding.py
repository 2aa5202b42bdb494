"""The sum of a lane-wise convolution over its taps, for a strip of neighbours along the width."""

import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from ....ir.operators import Convolution
from ....target import CpuTarget
from ....te_ops.dots import dot, unzipped
from ....te_ops.functions import like
from ....te_ops.stages import TAPS, Axes, Element, Expr, Index, Stage, compute, extended, index, reduce, within
from ...nest import Nest
from .result import Result
from .tap_pairs import PairedRows, pair_axes
from .tiling import Tiling

_MOST_UNROLLED = 7  # taps along the width


def most_rows(taps: int, target: CpuTarget, paired: bool = False) -> int:
    """Beside a row of weights and an input, or the temporaries of an epilogue."""
    held = taps if taps <= _MOST_UNROLLED else 1
    if paired:  # a vector is two registers, and each column at a border has a mask
        return min(max(target.registers - 3 * held - 3, 2) // 2, 10)
    return min(target.registers - max(held + 1, 6), 14)


class SlidingSum:
    """A row of weights stays in registers, and each input is loaded once, for all the neighbours that read it.

    The sum therefore runs over the inputs' columns. In any other order LLVM spills the inputs that it reuses.
    Where it is `over` pairs of rows, the source and the weights give pairs.
    """

    def __init__(self, axes: Axes, over: Axes, wide: Tiling, source: Element, weight: Element) -> None:
        step, taps = wide.local(1, 0), over["tap_w"]
        self._unrolled = ["tap_w"] if taps <= _MOST_UNROLLED else []
        self.rolled = {axis: size for axis, size in over.items() if axis not in self._unrolled}

        multiply = dot if "pair" in over else operator.mul

        def by_column(at: Index) -> Expr:
            tap = at.tap_w - at.row * step
            product = multiply(source(at.but(row=0)), weight(at.but(tap_w=tap)))
            return tirx.if_then_else(within([tap], [taps]), product, like(product, -0.0))  # LLVM drops a sum of -0.0

        if self._unrolled and step < taps and wide.local(0, 1) == 1:
            self.stage = reduce("total", axes, {**over, "tap_w": wide.local(axes["row"] - 1, taps - 1) + 1}, by_column)
        else:
            self.stage = reduce("total", axes, over, lambda at: multiply(source(at), weight(at)))
        # A stage of its own, since the loop of an epilogue may have to be scalar.
        self.value = compute("ordered", axes, lambda at: unzipped(self.stage(at))) if "pair" in over else self.stage

    def schedule_into(self, nest: Nest, result: Result, axis: str) -> None:
        """One strip in each iteration of the result's `axis`, which then stores it from the registers."""
        nest.arrange(result.stage, unrolled=["row"])
        result.sum_statistics(nest)
        if self.value is not self.stage:
            nest.compute_at(self.value, result.stage, axis)
            nest.arrange(self.value, unrolled=["row"])
        nest.compute_at(self.stage, result.stage, axis)
        self.schedule(nest)

    def schedule(self, nest: Nest) -> None:
        nest.arrange(self.stage, list(self.rolled), [*self._unrolled, "row"])
        nest.zero_before(self.stage, next(iter(self.rolled)))


class UnpaddedSum(SlidingSum):
    """Over an input that holds no padding. `locate` gives the voxel that a tap reads, and `load` what is there.

    A row of taps that falls in the padding is skipped, or masked if it is half of a pair. For pairs, `load` is asked
    only for voxels of the volume, and gives the bits of a bfloat16.
    """

    def __init__(
        self,
        convolution: Convolution,
        axes: Axes,
        wide: Tiling,
        locate: Callable[[Index], Sequence[Expr]],
        load: Callable[[Index, Sequence[Expr]], Expr],
        weights: Stage,
        paired: bool,
    ) -> None:
        self._volume, self._locate = convolution.volume, locate
        self._is_zeros = convolution.padding_mode == "zeros"
        self._rows = rows = PairedRows(convolution, axes, locate) if paired else None

        def pairs(at: Index) -> Expr:
            assert rows
            w = locate(at.but(tap_d=0, tap_h=0))[2]
            words = rows.words(at, lambda d, h: load(at, (d, h, extended(index(w), self._volume[2], "edge"))))
            return words & tirx.Select(within([w], self._volume[2:]), like(words, 0xFFFFFFFF), like(words, 0))

        def padded(at: Index) -> Expr:
            value = load(at, voxel := locate(at))
            return tirx.if_then_else(within(voxel, self._volume), value, like(value, 0)) if self._is_zeros else value

        if paired:
            super().__init__(axes, pair_axes(convolution), wide, pairs, weights)
        else:
            taps = dict(zip(TAPS, convolution.kernel))
            super().__init__(axes, taps, wide, padded, lambda at: weights(at, run=0, channel=0))

    def skip_padding(self, nest: Nest, consumer: Stage, outer: Index) -> None:
        if self._rows:
            self._rows.schedule(nest, consumer)
        elif self._is_zeros:
            at = outer.but(row=0, tap_w=0, **nest.variables(self.stage, TAPS[:2]))
            nest.only_if(self.stage, "tap_h", within(self._locate(at)[:2], self._volume[:2]))
