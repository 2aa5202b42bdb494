"""A convolution's sum on tensor cores: rounds that fill a slab, and steps that multiply out of it."""

import functools
import math
from dataclasses import dataclass, replace

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.precision import Precision
from ....ir.sizes import is_open
from ....te_ops.stages import Expr
from ...template import ceil_div
from .atom import LONGEST_CHAIN, MMA, PRODUCTS, chained
from .filling import Box, Filling, rounds
from .slab import UNIT_WORDS, Reach, Slab
from .statements import Code, Memory, any_of, pick
from .tensors import Arguments
from .terms import Terms
from .tiling import Seat, Tiling

_MANY_SUMS = 128  # of a thread: half of its registers
_MOST_UNROLLED = 1800  # MMAs of a round; more would not stay in the instruction cache


@dataclass(frozen=True)
class Product:
    kernel: Kernel
    precision: Precision
    tiling: Tiling
    terms: Terms
    stages: int  # slabs; with two, the next is filled while one is multiplied
    most_splits: int

    @functools.cached_property
    def slab(self) -> Slab:
        layer = self.kernel.convolution
        reaches = tuple(map(Reach, self.tiling.box, self.terms.piece, layer.stride, layer.dilation))
        return Slab(reaches, self.terms.chunk, self.precision.parts, self.tiling.width)

    @property
    def rounds(self) -> int:
        """Of one split."""
        return ceil_div(self.terms.rounds, self.most_splits)

    @property
    def splits(self) -> int:
        return ceil_div(self.terms.rounds, self.rounds)

    @property
    def slabs(self) -> int:
        return min(self.stages, self.rounds)

    @property
    def tiles(self) -> int:
        """MMAs side by side."""
        return self.tiling.warp_columns // MMA.columns

    @property
    def chain(self) -> int:
        """The MMAs of a round that add to one sum."""
        return self.terms.steps * self.terms.step_taps * self.precision.products

    @property
    def round_mmas(self) -> int:
        return self.chain * self.tiling.patches * self.tiles

    @property
    def flushes(self) -> bool:
        """Whether each round's sums start from zero, and are then added to the totals in float32."""
        return self.precision.parts > 1 and self.rounds * self.chain > LONGEST_CHAIN

    @functools.cached_property
    def loads(self) -> dict[int, list[tuple[int, int]]]:
        """By its slot along a warp's line, the taps of a step and the patches that one load serves."""
        reach = self.slab.reaches[self.tiling.along]
        return (Reach(reach.outputs) if self.terms.shared is None else reach).loads(self.tiling.patch_starts)

    def sums(self, code: Code, arguments: Arguments, seat: Seat, split: Expr, shared: Memory) -> Memory:
        """A warp's, as `[patch][MMA][4]`."""
        first, tiling = code.named(split * self.rounds, "first"), self.tiling
        is_even = self.terms.rounds % self.rounds == 0
        count = self.rounds if is_even else code.named(tirx.min(self.terms.rounds - first, self.rounds), "rounds")
        filling = self._filling(code, arguments, seat, shared)
        total = code.registers("total", [tiling.patches, self.tiles, 4])
        ahead = code.registers("ahead", [self.terms.step_taps, self.precision.parts, self.tiles, 2], "uint32")
        total.clear()

        def afresh(index: Expr) -> Expr:
            """Beside many sums, there are no registers for the 64-bit offsets of an open source."""
            is_tight = is_open(filling.source.view) and self.rounds > 1 and math.prod(total.shape) >= _MANY_SUMS
            return code.unhoisted(index) if is_tight else index

        def fillings(number: Expr) -> list[tuple[Filling, Box]]:
            return [(replace(filling, thread=afresh(seat.thread)), box(number))]

        def box(number: Expr) -> Box:
            layer, (channel, taps) = self.kernel.convolution, self.terms.of_round(first + number)
            axes = zip(seat.origin, layer.stride, taps, layer.dilation, layer.before)
            origin = [code.unhoisted(at * stride + tap * gap - before) for at, stride, tap, gap, before in axes]
            return Box(
                self._slab_of(code, number), afresh(seat.sample), seat.group, code.named(channel, "chunk"), origin
            )

        def read_ahead(step: Expr) -> None:
            start = (seat.group, seat.tile, first * self.terms.steps + step)
            with code.loop(self.terms.step_taps, "tap") as tap, code.loop(self.precision.parts, "part") as part:  # noqa: SIM117
                with code.loop(self.tiles // 2, "pair") as pair:
                    address = arguments.weights.address(*start, tap, part, pair, seat.lane)
                    code.call("voxc_read_16", ahead.address(tap, part, 2 * pair), address)

        read_ahead(0)
        with (
            rounds(code, count, self.slabs, fillings) as number,
            chained(code, total, self.flushes) as sums,
        ):
            row, eight = MMA.named_by(seat.lane)
            rows = code.named(self._slab_of(code, number) + self.slab.unit(0, eight, seat.row_in_box(row)), "rows")
            with code.loop(self.terms.steps, unrolled=self.round_mmas <= _MOST_UNROLLED) as step:
                weights = code.registers("taps", [math.prod(ahead.shape)], "uint32")
                with code.loop(weights.shape[0], "word") as word:
                    weights[word] = ahead.flat()[word]
                with code.when(any_of(step + 1 < self.terms.steps, number + 1 < count)):
                    read_ahead(number * self.terms.steps + step + 1)
                self._step(code, shared, rows, step, weights, sums)
        return total

    def _filling(self, code: Code, arguments: Arguments, seat: Seat, shared: Memory) -> Filling:
        kernel, layer = self.kernel, self.kernel.convolution
        source = (arguments["source"], layer.group_channels, self.precision, seat.thread, self.tiling.threads)
        operands = arguments.operands("prologue", kernel.prologue)
        return Filling(code, self.slab, shared, *source, kernel.prologue, operands, layer.padding_mode)

    def _slab_of(self, code: Code, number: Expr) -> Expr:
        return code.named((number & 1) * self.slab.units, "slab") if self.slabs == 2 else 0

    def _step(self, code: Code, shared: Memory, rows: Expr, step: Expr, weights: Memory, sums: Memory) -> None:
        slab, parts, (group, taps) = self.slab, self.precision.parts, self.terms.of_step(step)
        slots = [pick(tap, reach.tap_slots) for tap, reach in zip(taps, slab.reaches)]
        start = code.named(rows + slab.unit(0, group, slots), "start")
        for slot, served in self.loads.items():
            left = code.registers("left", [parts, UNIT_WORDS], "uint32")
            for part in range(parts):
                unit = start + slab.unit(part, 0, [slot * (axis == self.tiling.along) for axis in range(3)])
                code.call("voxc_ldmatrix_x4", left.address(part), shared.address(UNIT_WORDS * unit))
            for left_part, right_part in PRODUCTS[parts]:
                for tap, patch in served:
                    with code.loop(self.tiles, "tile") as tile:
                        right = weights.address(2 * ((tap * parts + right_part) * self.tiles + tile))
                        MMA.multiply(
                            code, self.precision.operand, sums.address(patch, tile), left.address(left_part), right
                        )
