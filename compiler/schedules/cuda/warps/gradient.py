"""A weight gradient's sum on tensor cores. The voxels are the terms, so both factors are loaded transposed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.precision import Precision
from ....ir.sizes import may_exceed, typical
from ....te_ops.scalars import evaluate
from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import WARP
from .atom import LONGEST_CHAIN, MMA, PRODUCTS, chained
from .filling import Box, Filling, rounds
from .slab import UNIT_CHANNELS, UNIT_WORDS, Reach, Slab, chunk_channel
from .statements import Code, Condition, Memory, all_of, as_word, below, integer, pick, ravel, select, unravel
from .tensors import Arguments, words_in_registers

_ADDING_WARPS = 8


@dataclass(frozen=True)
class _Seat:
    """What one thread has. Each pair is for the filters, and then for the channels."""

    thread: Expr
    lane: Expr
    split: Expr
    group: Expr
    firsts: Sequence[Expr]  # of the block
    warps: Sequence[Expr]
    piece: Sequence[Expr]  # the block's first tap
    taps: Sequence[Expr]  # the warp's first, in that piece


@dataclass(frozen=True)
class Gradient:
    """A block owns some filters, channels and taps, and takes every so many boxes of the output's gradient.

    One load of a plane of the input serves all the taps along the depth that a warp holds.
    """

    kernel: Kernel
    precision: Precision
    width: int  # of a patch of 16 voxels
    patches: tuple[int, ...]  # of a box, along each axis
    held: tuple[int, ...]  # the taps of a warp: along each axis, all or one
    tap_warps: int  # among which the taps along the height are spread
    sides: tuple[int, int]  # the filters and the channels of a warp
    warps: tuple[int, int]  # along those
    stages: int
    most_splits: int

    @functools.cached_property
    def box(self) -> tuple[int, ...]:
        return tuple(size * count for size, count in zip((1, MMA.rows // self.width, self.width), self.patches))

    @functools.cached_property
    def boxes(self) -> tuple[int, ...]:
        """Along the samples, and each axis."""
        return self.kernel.convolution.batch, *map(ceil_div, self.kernel.convolution.out_volume, self.box)

    @property
    def rounds(self) -> int:
        return ceil_div(math.prod(self.boxes), self.most_splits)

    @property
    def splits(self) -> int:
        return ceil_div(math.prod(self.boxes), self.rounds)

    @property
    def piece(self) -> tuple[int, ...]:
        return self.held[0], self.held[1] * self.tap_warps, self.held[2]

    @functools.cached_property
    def slabs(self) -> tuple[Slab, Slab]:
        """Of the output's gradient, and of the input."""
        layer, chunks = self.kernel.convolution, [side * count for side, count in zip(self.sides, self.warps)]
        reaches = tuple(map(Reach, self.box)), tuple(map(Reach, self.box, self.piece, layer.stride, layer.dilation))
        left, right = (Slab(each, chunk, self.precision.parts, self.width) for each, chunk in zip(reaches, chunks))
        return left, right

    @functools.cached_property
    def tiles(self) -> list[int]:
        """The blocks of one split: along the groups, the filters, the channels and each axis of the taps."""
        layer, (left, right) = self.kernel.convolution, self.slabs
        sides = ceil_div(layer.group_filters, left.chunk), ceil_div(layer.group_channels, right.chunk)
        return [layer.groups, *sides, *(taps // some for taps, some in zip(layer.kernel, self.piece))]

    @property
    def threads(self) -> int:
        return WARP * self.tap_warps * math.prod(self.warps)

    @property
    def sets(self) -> int:
        """Of the two slabs."""
        return min(self.stages, typical(self.rounds))

    @property
    def set_units(self) -> int:
        return sum(slab.units for slab in self.slabs)

    @property
    def chain(self) -> int:
        """The MMAs of a round that add to one sum."""
        return math.prod(self.patches) * self.precision.products

    @property
    def flushes(self) -> bool:
        return self.precision.parts > 1 and may_exceed(self.rounds * self.chain, LONGEST_CHAIN)

    @property
    def mmas(self) -> tuple[int, int]:
        """Of a warp for one tap, along the filters and the channels."""
        return self.sides[0] // MMA.rows, self.sides[1] // MMA.columns

    @functools.cached_property
    def loads(self) -> dict[int, list[tuple[int, int]]]:
        return self.slabs[1].reaches[0].loads(range(self.patches[0]))

    @property
    def share_shape(self) -> list[int]:
        groups, *sides = self.tiles[:3]
        padded = (count * slab.chunk for count, slab in zip(sides, self.slabs))
        return [self.splits, groups, math.prod(self.kernel.convolution.kernel), *padded]

    @property
    def adding_launch(self) -> tuple[int, int]:
        """Its blocks, and the warps of each."""
        return ceil_div(math.prod(self.share_shape[1:]), WARP), min(typical(self.splits), _ADDING_WARPS)

    def write_shares(self, code: Code, arguments: Arguments, shares: Memory) -> None:
        with code.launch(self.splits * math.prod(self.tiles), self.threads) as (block, thread):
            split, group, *tiles = map(code.named, unravel(block, [self.splits, *self.tiles]))
            tap_warp, *warps, lane = map(code.named, unravel(thread, [self.tap_warps, *self.warps, WARP]))
            firsts = [tile * slab.chunk for tile, slab in zip(tiles, self.slabs)]
            spread = (0, tap_warp if self.tap_warps > 1 else 0, 0)
            seat = _Seat(thread, lane, split, group, firsts, warps, tiles[2:], spread)
            self._store(code, seat, self._sums(code, arguments, seat), shares)

    def add_shares(self, code: Code, arguments: Arguments, shares: Memory) -> None:
        """A warp for every so many splits. The first then adds the others' sums, in their order."""
        layer, (blocks, warps) = self.kernel.convolution, self.adding_launch
        with code.launch(blocks, warps * WARP) as (block, thread):
            warp, lane = map(code.named, unravel(thread, [warps, WARP]))
            element, sums = code.named(block * WARP + lane, "element"), code.shared("sums", [warps, WARP], "float32")
            total = code.registers("total", [1])
            total.clear()
            with code.loop(turns := ceil_div(self.splits, warps), unrolled=not may_exceed(turns, 64)) as turn:  # noqa: SIM117
                with code.when(self.splits % warps == 0 or below(turn * warps + warp, self.splits)):
                    total[0] += shares[turn * warps + warp, 0, 0, 0, element]
            sums[warp, lane] = total[0]
            code.barrier()
            group, tap, filter_, channel = map(code.named, unravel(element, shares.shape[1:]))
            with code.when(
                all_of(below(warp, 1), below(filter_, layer.group_filters), below(channel, layer.group_channels))
            ):
                for other in range(1, warps):
                    total[0] += sums[other, lane]
                position = (group * layer.group_filters + filter_, channel, *unravel(tap, layer.kernel))
                operands = (each[position] for each in arguments.operands("epilogue", self.kernel.epilogue))
                arguments["result"][position] = evaluate(self.kernel.epilogue.expression, [total[0], *operands])

    def _sums(self, code: Code, arguments: Arguments, seat: _Seat) -> Memory:
        layer, (left, right), boxes = self.kernel.convolution, self.slabs, math.prod(self.boxes)
        shared = code.shared("slabs", [self.sets * self.set_units * UNIT_WORDS])
        threads = (self.precision, seat.thread, self.threads)
        of_gradient = Filling(code, left, shared, arguments["gradient"], layer.group_filters, *threads)
        of_source = Filling(code, right, shared, arguments["source"], layer.group_channels, *threads)
        total = code.registers("total", [*self.held, *self.mmas, 4])
        total.clear()

        def place(number: Expr) -> list[Expr]:
            """The set of slabs, the sample, and the box's first output."""
            sample, *box = unravel(code.named(number * integer(self.splits) + seat.split), self.boxes)
            unit = (number & 1) * self.set_units if self.sets == 2 else 0
            return list(map(code.named, [unit, sample, *(at * size for at, size in zip(box, self.box))]))

        def fillings(number: Expr) -> list[tuple[Filling, Box]]:
            unit, sample, *origin = place(number)
            axes = zip(origin, layer.stride, seat.piece, layer.dilation, layer.before)
            inputs = [code.named(at * stride + tap * gap - before) for at, stride, tap, gap, before in axes]
            return [
                (of_gradient, Box(unit, sample, seat.group, seat.firsts[0], origin)),
                (of_source, Box(unit + left.units, sample, seat.group, seat.firsts[1], inputs)),
            ]

        count, rest = divmod(boxes, self.splits)
        count = code.named(select(below(seat.split, rest), self.rounds, count)) if rest else count
        with rounds(code, count, self.sets, fillings) as number, chained(code, total, self.flushes) as sums:
            unit, _, *origin = place(number)
            with code.loop(math.prod(self.patches[1:]), "patch", unrolled=False) as patch:
                steps = zip(unravel(patch, self.patches[1:]), (MMA.rows // self.width, self.width))
                corner = [0, *(code.named(at * size) for at, size in steps)]
                self._line(code, seat, shared, unit, origin, corner, sums)
        return total

    def _line(
        self,
        code: Code,
        seat: _Seat,
        shared: Memory,
        unit: Expr,
        origin: Sequence[Expr],
        corner: Sequence[Expr],
        sums: Memory,
    ) -> None:
        """One patch of each plane of the box."""
        (left, right), parts, depth = self.slabs, self.precision.parts, self.kernel.convolution.out_volume[0]
        far, lower, near = unravel(seat.lane, [2, 2, 8])
        row, eight = MMA.named_by(seat.lane)
        groups = [warp * (side // UNIT_CHANNELS) for warp, side in zip(seat.warps, self.sides)]
        left_start = code.named(unit + left.unit(0, groups[0] + lower, self._in_box(corner, 8 * far + near)))
        right_start = code.named(unit + left.units + right.unit(0, groups[1] + eight, self._in_box(corner, row)))
        lefts = code.registers("left", [self.patches[0], parts, self.mmas[0], UNIT_WORDS], "uint32")
        masks, loaded = self._masks(code, seat, origin, corner), set[int]()

        def load(slab: Slab, start: Expr, slot: Sequence[Expr], into: Memory, *at: Expr) -> None:
            with code.loop(parts, "part") as part, code.loop(into.shape[-2], "pair") as pair:
                address = shared.address(UNIT_WORDS * (start + slab.unit(part, 2 * pair, slot)))
                code.call("voxc_ldmatrix_x4_trans", into.address(*at, part, pair), address)

        for slot, served in self.loads.items():
            for plane in sorted({plane for _, plane in served} - loaded):
                load(left, left_start, (plane, 0, 0), lefts, plane)
                loaded.add(plane)
            with code.loop(self.held[1], "tap_h") as tap_h, code.loop(self.held[2], "tap_w") as tap_w:
                rights = code.registers("right", [parts, self.mmas[1] // 2, UNIT_WORDS], "uint32")
                slots = [
                    pick(first + tap, reach.tap_slots)
                    for first, tap, reach in zip(seat.taps[1:], (tap_h, tap_w), right.reaches[1:])
                ]
                load(right, right_start, (slot, *slots), rights)
                with code.loop(math.prod(rights.shape) // 2 if masks else 1, "word") as word:
                    for number, mask in enumerate(masks):
                        rights[0, 0, 2 * word + number] &= mask
                for tap_d, plane in served:
                    with code.when(depth % self.box[0] == 0 or below(origin[0] + plane, depth)):
                        self._multiply(code, sums, (tap_d, tap_h, tap_w), lefts, plane, rights)

    def _multiply(
        self, code: Code, sums: Memory, taps: Sequence[Expr], lefts: Memory, plane: int, rights: Memory
    ) -> None:
        for left_part, right_part in PRODUCTS[self.precision.parts]:
            with code.loop(self.mmas[0], "down") as down, code.loop(self.mmas[1], "across") as across:
                factors = lefts.address(plane, left_part, down), rights.address(right_part, 0, 2 * across)
                MMA.multiply(code, self.precision.operand, sums.address(*taps, down, across), *factors)

    def _in_box(self, corner: Sequence[Expr], voxel: Expr) -> list[Expr]:
        return [start + at for start, at in zip(corner, [0, *unravel(voxel, [0, self.width])])]

    def _masks(self, code: Code, seat: _Seat, origin: Sequence[Expr], corner: Sequence[Expr]) -> list[Expr]:
        """For a lane's two words of the input. Past the last output the gradient is 0, which would keep a NaN there."""
        volume = self.kernel.convolution.out_volume
        if not (ragged := [axis for axis in (1, 2) if volume[axis] % self.box[axis]]):
            return []

        def exists(voxel: Expr) -> Condition:
            return all_of(*(below(origin[axis] + self._in_box(corner, voxel)[axis], volume[axis]) for axis in ragged))

        halves, none = [tirx.const(bits, "uint32") for bits in (0xFFFF, 0xFFFF0000)], tirx.const(0, "uint32")
        terms = (MMA.right_word(seat.lane, word)[1] for word in range(2))
        return [
            code.value(select(exists(term), halves[0], none) | select(exists(term + 1), halves[1], none))
            for term in terms
        ]

    def _store(self, code: Code, seat: _Seat, total: Memory, shares: Memory) -> None:
        def among(side: int, eight: Expr, element: Expr) -> Expr:
            slab, group = self.slabs[side], seat.warps[side] * (self.sides[side] // UNIT_CHANNELS) + eight
            return seat.firsts[side] + chunk_channel(slab.chunk, slab.parts, group, element)

        row, pair = MMA.sums_of(seat.lane)
        with code.loop(math.prod(total.shape) // 2, "pair") as number:
            *taps, down, across, lower = unravel(number, [*total.shape[:-1], 2])
            tap = ravel([sum(each) for each in zip(seat.piece, seat.taps, taps)], self.kernel.convolution.kernel)
            address = shares.address(
                seat.split, seat.group, tap, among(0, 2 * down + lower, row), among(1, across, 2 * pair)
            )
            words = words_in_registers(
                code, [as_word(total[(*taps, down, across, 2 * lower + odd)]) for odd in range(2)]
            )
            code.call("voxc_store_8", address, words.address())
