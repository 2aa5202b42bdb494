"""A warp's product of two panels, on tensor cores or by plain multiply-adds.

Both leave the sums as `[patch of 16 rows][tile of 8 columns][4]`, in the lanes where an MMA has them.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.kernel import item_bytes
from ....ir.layers import LayerKernel
from ....ir.precision import HALVES, SPLIT_BFLOAT16, Precision
from ....ir.view import View
from ....target import CudaTarget
from ....te_ops.stages import Expr
from ...template import divisor
from ..cost import WARP
from ..warps.atom import MMA, PRODUCTS, chained, in_parts
from ..warps.estimate import SCHEDULERS, warp_cycles
from ..warps.statements import Code, Memory, unravel
from ..warps.tensors import WORD_BYTES
from .family import arithmetic_of
from .lanes import shuffled
from .panels import Factor, arrive

_FLOAT64_SLOWDOWN = 2  # at the least


def tensor_precision_of(kernel: LayerKernel, factors: Sequence[View], target: CudaTarget) -> Precision | None:
    """How tensor cores would multiply the factors, if they can."""
    dtypes = {view.dtype for view in (*factors, kernel.result)}
    if not target.tensor_multiply_adds_per_cycle or "float64" in dtypes:
        return None
    return kernel.precision or (Precision(kernel.dtype) if dtypes in [{half} for half in HALVES] else SPLIT_BFLOAT16)


def multiplier_of(
    kernel: LayerKernel, precision: Precision | None, rows: int, columns: int, terms: int
) -> "Multiplier":
    """With no precision, it takes plain multiply-adds."""
    sizes = rows // MMA.rows, columns // MMA.columns, terms
    if precision:
        return _TensorCores(precision, *sizes)
    return _MultiplyAdds(Precision(dtype := arithmetic_of(kernel), dtype), *sizes)


class Share(NamedTuple):
    """Where a warp starts in a factor. Its rows or columns, and its terms, are counted in eights."""

    factor: Factor
    first: Expr = 0
    term: Expr = 0
    stage: Expr = 0


@dataclass(frozen=True)
class Multiplier(abc.ABC):
    precision: Precision
    patches: int
    tiles: int
    terms: int  # of one panel

    @property
    def sum_registers(self) -> int:
        return self.patches * self.tiles * 4 * item_bytes(self.precision.accumulator) // WORD_BYTES

    @property
    def is_wide(self) -> bool:
        """Whether it is as accurate as float32. A long sum is then made in pieces, each from zero."""
        return self.precision.parts > 1 or self.precision.operand not in HALVES

    @property
    def weighing_tiles(self) -> int:
        """Those that `weigh` sums at a time."""
        return self.tiles

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """A warp's terms and columns are a multiple of it."""

    @property
    @abc.abstractmethod
    def factor_registers(self) -> int: ...

    @abc.abstractmethod
    def cycles(self, gpu: CudaTarget, others: float, fetched_bytes: float) -> float:
        """A warp's share of its multiprocessor, for one panel and some other instructions."""

    @abc.abstractmethod
    def multiply(self, code: Code, lane: Expr, sums: Memory, left: Share, right: Share) -> None:
        """Adds the product of two panels."""

    @abc.abstractmethod
    def _weigher(self, code: Code, lane: Expr, weights: Memory, right: Share) -> Callable[[Memory, Expr], None]:
        """Gives a function that adds to some sums, from a tile of `right` on."""

    def zeros(self, code: Code, name: str, tiles: int = 0) -> Memory:
        sums = code.registers(name, [self.patches, tiles or self.tiles, 4], self.precision.accumulator)
        sums.clear()
        return sums

    def weigh(self, code: Code, lane: Expr, sums: Memory, fading: Memory, weights: Memory, right: Share) -> None:
        """`sums = fading * sums + weights @ right`. The weights are sums too, and `fading` is by row."""
        add, count = self._weigher(code, lane, weights, right), self.weighing_tiles
        with code.loop(self.tiles // count, "group") as group:
            partial = self.zeros(code, "partial", count) if self.is_wide else None
            if partial:
                add(partial, group * count)
            with code.loop(self.patches, "patch") as patch, code.loop(count, "tile") as tile:
                for number in range(4):
                    faded = sums[(at := (patch, group * count + tile, number))] * fading[2 * patch + number // 2]
                    sums[at] = faded + partial[patch, tile, number] if partial else faded
        if not self.is_wide:
            add(sums, 0)

    def whole_sum(
        self, code: Code, lane: Expr, left: Share, right: Share, rounds: int, fill: Callable[[Expr, Expr], None]
    ) -> Memory:
        """The sum over several pairs of panels. `fill` takes a stage and a round, and works a round ahead."""
        total = self.zeros(code, "total")
        fill(0, 0)
        with code.loop(rounds, "round", unrolled=False) as number:
            arrive(code, left.factor, right.factor)
            stage = code.named(number & 1, "stage")
            with code.when(number + 1 < rounds):
                fill(1 - stage, number + 1)
            with chained(code, total, self.is_wide and rounds > 1) as sums:
                self.multiply(code, lane, sums, left._replace(stage=stage), right._replace(stage=stage))
        return total


class _TensorCores(Multiplier):
    step = MMA.terms

    @property
    def weighing_tiles(self) -> int:
        return 2 * divisor(self.tiles // 2, 2) if self.is_wide else self.tiles

    @property
    def factor_registers(self) -> int:
        return 4 * self.precision.parts * (self.patches + 2) + 16 * self.patches * self._is_exact

    @property
    def _is_exact(self) -> bool:
        """Whether it has all of float32's bits. A tensor core truncates, so each step is then summed from zero."""
        return self.precision.parts > 2

    def cycles(self, gpu: CudaTarget, others: float, fetched_bytes: float) -> float:
        steps = self.terms // MMA.terms
        mmas = steps * self.patches * self.tiles * self.precision.products
        loads = steps * self.precision.parts * (self.patches + self.tiles // 2)
        return warp_cycles(gpu, mmas, loads, int(others), fetched_bytes)

    def multiply(self, code: Code, lane: Expr, sums: Memory, left: Share, right: Share) -> None:
        steps = self.terms // MMA.terms
        with code.loop(steps, unrolled=not self.is_wide) as step:
            rows = code.registers("left", [self.patches, self.precision.parts, 4], "uint32")
            with code.loop(self.patches, "patch") as patch:
                self._load(code, lane, left, patch, step, lambda part: rows.address(patch, part), is_left=True)
            self._step(code, lane, sums, rows.address, right, step)

    def _weigher(self, code: Code, lane: Expr, weights: Memory, right: Share) -> Callable[[Memory, Expr], None]:
        """Two neighbouring tiles of sums lie in the lanes just as a left factor does."""
        steps = weights.shape[1] // 2
        rows = code.registers("left", [steps, self.patches, self.precision.parts, 4], "uint32")
        with code.loop(steps) as step, code.loop(self.patches, "patch") as patch, code.loop(4, "word") as word:
            two = (weights[patch, 2 * step, 2 * word + odd] for odd in range(2))
            for part, bits in enumerate(in_parts(code, self.precision, *two)):
                rows[step, patch, part, word] = bits

        def add(sums: Memory, first: Expr) -> None:
            with code.loop(steps) as step:
                self._step(
                    code,
                    lane,
                    sums,
                    lambda *at: rows.address(step, *at),
                    right._replace(first=right.first + first),
                    step,
                )

        return add

    def _step(self, code: Code, lane: Expr, sums: Memory, left: Callable[..., Expr], right: Share, step: Expr) -> None:
        with code.loop(sums.shape[1] // 2, "pair") as pair:
            columns = code.registers("right", [self.precision.parts, 2, 2], "uint32")
            self._load(code, lane, right, pair, step, columns.address, is_left=False)
            partial = self.zeros(code, "partial", 2) if self._is_exact else None
            for left_part, right_part in PRODUCTS[self.precision.parts]:
                with code.loop(self.patches, "patch") as patch, code.loop(2, "tile") as tile:
                    to = partial.address(patch, tile) if partial else sums.address(patch, 2 * pair + tile)
                    factors = left(patch, left_part), columns.address(right_part, tile)
                    MMA.multiply(code, self.precision.operand, to, *factors)
            if partial:
                with code.loop(self.patches, "patch") as patch, code.loop(8, "sum") as at:
                    sums[patch, 2 * pair, at] += partial[patch, 0, at]

    def _load(
        self, code: Code, lane: Expr, share: Share, number: Expr, step: Expr, to: Callable[[int], Expr], is_left: bool
    ) -> None:
        """16 rows or columns by 16 terms, as four matrices of 8x8. A left factor's rows change first."""
        slow, fast, line = unravel(lane, [2, 2, 8])
        side, term = (fast, slow) if is_left else (slow, fast)
        side, term = share.first + 2 * number + side, share.term + 2 * step + term
        is_along = share.factor.panel.is_along_terms
        unit, eight = (term, side) if is_along else (side, term)
        for part in range(self.precision.parts):
            address = share.factor.address(share.stage, part, unit, 8 * eight + line)
            code.call("voxc_ldmatrix_x4" if is_along else "voxc_ldmatrix_x4_trans", to(part), address)


class _MultiplyAdds(Multiplier):
    step = MMA.columns

    @property
    def weighing_tiles(self) -> int:
        return divisor(self.tiles, 8 // self.patches)

    @property
    def factor_registers(self) -> int:
        return 8 * self.patches + 4 * min(self.tiles, 8)

    def cycles(self, gpu: CudaTarget, others: float, fetched_bytes: float) -> float:
        slowdown = _FLOAT64_SLOWDOWN if self.precision.operand == "float64" else 1
        adds = self.terms * self.patches * self.tiles * 4 * slowdown * SCHEDULERS * WARP / gpu.multiply_adds_per_cycle
        # Lanes share their addresses, so a load of four numbers takes half the time of a wide one.
        loads = self.terms * 2 * (self.patches + self.tiles) * slowdown // 8
        return warp_cycles(gpu, 0, loads, int(adds + others), fetched_bytes)

    def multiply(self, code: Code, lane: Expr, sums: Memory, left: Share, right: Share) -> None:
        row, _ = MMA.sums_of(lane)
        with code.loop(self.terms // 8, unrolled=False) as step, code.loop(8, "term") as term:
            rows = code.registers("left", [self.patches, 2], self.precision.operand)
            with code.loop(2 * self.patches, "row") as eight:
                rows[0, eight] = left.factor.number(left.stage, (left.first + eight, row), (left.term + step, term))
            self._step(code, lane, sums, rows, right, (right.term + step, term))

    def _weigher(self, code: Code, lane: Expr, weights: Memory, right: Share) -> Callable[[Memory, Expr], None]:
        """A row's weights lie in four lanes, which take turns to pass theirs to the other three."""

        def add(sums: Memory, first: Expr) -> None:
            with (
                code.loop(4, "holder", unrolled=False) as holder,
                code.loop(weights.shape[1], "tile") as tile,
                code.loop(2, "odd") as odd,
            ):
                rows = code.registers("left", [self.patches, 2], self.precision.operand)
                with code.loop(self.patches, "patch") as patch, code.loop(2, "lower") as lower:
                    held = weights[patch, tile, 2 * lower + odd]
                    rows[patch, lower] = shuffled(code, "voxc_shuffle", held, (lane & ~3) + holder)
                self._step(code, lane, sums, rows, right._replace(first=right.first + first), (tile, 2 * holder + odd))

        return add

    def _step(self, code: Code, lane: Expr, sums: Memory, rows: Memory, right: Share, term: Sequence[Expr]) -> None:
        _, pair = MMA.sums_of(lane)
        with code.loop(sums.shape[1], "tile") as tile, code.loop(2, "odd") as odd:
            column = code.value(right.factor.number(right.stage, (right.first + tile, 2 * pair + odd), term))
            with code.loop(self.patches, "patch") as patch, code.loop(2, "lower") as lower:
                sums[patch, tile, 2 * lower + odd] += rows[patch, lower] * column
