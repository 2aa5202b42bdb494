"""A depthwise sum as dot products of bfloat16s. A lane has one channel, so a pair is made of two rows of taps.

An odd row is paired with itself, at half of its weights. A weight of 0 would make a NaN of an infinity.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.dots import zipped
from ....te_ops.functions import like, narrow
from ....te_ops.operands import Array
from ....te_ops.stages import TAPS, Axes, Expr, Index, Stage, at_most, choose, compute, extended, index, within
from ...nest import Nest
from ...packing import PackedFormat
from ...template import ceil_div
from ..estimate import FMAS_PER_CYCLE, cache_lines
from .result import Columns

_DOT_LATENCY = 6  # cycles
_VECTOR_UNITS = 3.5  # of four, as far as a core keeps them busy
_HALVES = (0xFFFF, 0xFFFF0000)  # the bits of each in a word


def pair_axes(convolution: Convolution) -> Axes:
    deep, high, wide = convolution.kernel
    return {"pair": ceil_div(deep * high, 2), "tap_w": wide}


def rows_of_pair(at: Index, deep: int, high: int) -> list[Index]:
    """With the "tap_d" and the "tap_h" of each, for a window of that depth and height."""
    rows = (at_most(2 * at.pair + half, deep * high - 1) for half in range(2))
    return [at.but(tap_d=row // high, tap_h=row % high) for row in rows]


def paired_strip(convolution: Convolution, rows: int, step: int, target: CpuTarget, *, straddles: bool = False) -> Work:
    """The sums of `rows` outputs whose inputs are `step` apart. A load that `straddles` cache lines counts twice."""
    pairs, taps = pair_axes(convolution).values()
    dots, inputs = 2 * rows * taps, min((rows - 1) * step + taps, rows * taps)
    loads, shuffles = 2 * (inputs * (1 + straddles) + taps), 4 * inputs
    cycles = max(max(dots, loads) / FMAS_PER_CYCLE, (dots + shuffles) / _VECTOR_UNITS, taps * _DOT_LATENCY)
    vectors = 2 * pairs * (inputs + taps)  # if they overflow the first cache, the next strip finds none of them
    missed = cache_lines(vectors, target) * (vectors * target.vector_bytes > target.l1_bytes)
    return Work(multiply_adds=pairs * cycles, loads=pairs * loads / 8, register_tiles=2 * rows, past_l1=2 * missed)


class PairedRows:
    """A table of where each pair reads, for one row of outputs. Finding that would take longer than a strip's sums.

    A row of the padding is read at the border instead, and a mask clears its half of each word.
    """

    def __init__(self, convolution: Convolution, axes: Axes, locate: Callable[[Index], Sequence[Expr]]) -> None:
        plane, names = convolution.volume[:2], list(axes)

        def entry(at: Index) -> Expr:
            at = Index(dict.fromkeys([*axes, "tap_w"], index(0))).but(**at)
            low, high = (locate(row)[:2] for row in rows_of_pair(at, *convolution.kernel[:2]))
            kept = (tirx.Select(within(row, plane), index(bits), index(0)) for row, bits in zip((low, high), _HALVES))
            nearest = [extended(index(place), size, "edge") for row in (low, high) for place, size in zip(row, plane)]
            return choose(at.entry, [*nearest, sum(kept)])

        outer = {axis: axes[axis] for axis in names[: names.index("h") + 1]}
        self._table = compute("rows", {**outer, "pair": pair_axes(convolution)["pair"], "entry": 5}, entry)

    def words(self, at: Index, load: Callable[[Expr, Expr], Expr]) -> Expr:
        """The pairs that `load` finds at a depth and a height."""
        *places, mask = (self._table(at, entry=number) for number in range(5))
        return zipped(load(*places[:2]), load(*places[2:])) & mask.astype("uint32")

    def schedule(self, nest: Nest, consumer: Stage) -> None:
        nest.compute_at(self._table, consumer, "h")
        nest.arrange(self._table, unrolled=["pair", "entry"], vector=None)


@dataclass(frozen=True)
class TapPairs(PackedFormat):
    columns: Columns
    window: tuple[int, ...]  # the taps along D, H and W

    @property
    def dtype(self) -> str:
        return "uint32"

    def schedule(self) -> Any:
        weights, (deep, high, _) = Array("weights", self.weights), self.window

        def half(at: Index) -> Expr:
            value = self.weight(weights, (self.columns.filter(at), 0, 0), self.columns.phase(at), at.on(TAPS))
            share = tirx.Select(index(2 * at.pair + 1) < deep * high, like(value, 1), like(value, 0.5))
            return narrow(value * share, "bfloat16")

        packed = compute("pairs", self.axes, lambda at: zipped(*map(half, rows_of_pair(at, deep, high))))
        nest = Nest([weights.stage, packed])
        nest.arrange(packed)
        nest.parallel(packed, ["group", "part", "panel"])
        return nest.function()


def tap_pairs(kernel: Kernel, columns: Columns) -> TapPairs:
    *outer, lane = columns.axes.items()
    axes = dict([*outer, *pair_axes(kernel.convolution).items(), lane])
    return TapPairs.of(kernel, axes, columns=columns, window=kernel.convolution.kernel)
