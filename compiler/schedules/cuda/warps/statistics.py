"""A norm's statistics, gathered while a kernel writes its result. The shapes alone decide the order of every sum.

A warp adds its values in float32, a block joins its warps, and one more launch joins the blocks in float64. Float32
results are summed about a pivot, or a large mean would swamp the variance. 16-bit results need none: their squares
are exact in float32, and what the sums lose is less than their own rounding.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.precision import HALVES
from ....ir.sizes import bounds, may_exceed
from ....te_ops.norm.terms import real, wide
from ....te_ops.stages import Expr, index
from ...template import ceil_div
from .statements import Code, Memory, all_of, as_float, as_word, below, select, unravel
from .tensors import WORD_BYTES, Arguments, words_in_registers
from .tiling import Seat, Tiling

_ROW_MASKS = (16, 8, 4)  # of the lanes that have the same columns
_TERM_THREADS = 256


def statistics_words(kernel: Kernel, tiling: Tiling) -> int:
    """Of shared memory."""
    return _record_size(kernel) * math.prod(tiling.warps) * tiling.block_columns if kernel.norm else 0


def _record_size(kernel: Kernel) -> int:
    """A record is a sum and a sum of squares, and with a pivot also the count and that pivot."""
    return 2 if kernel.dtype in HALVES else 4


def _about(pivot: Expr, record: Sequence[Expr]) -> list[Expr]:
    """A record's sums, moved to another pivot."""
    if len(record) == 2:
        return list(record)
    first, second, count, old = record
    step = tirx.Select(count > 0, old - pivot, tirx.const(0, str(pivot.ty.dtype)))
    return [first + count * step, second + (first + first + count * step) * step, count]


class Statistics:
    def __init__(self, code: Code, arguments: Arguments, kernel: Kernel, tiling: Tiling) -> None:
        assert kernel.norm and (view := kernel.result or kernel.source)
        self._code, self._arguments, self._kernel, self._norm = code, arguments, kernel, kernel.norm
        self._shape = view.shape
        shape = [*self._shape[:2], kernel.phase_count, math.prod(tiling.boxes), _record_size(kernel)]
        self._records = code.workspace("records", shape, "uint32")

    def lane_sums(self, seat: Seat) -> "LaneSums":
        return LaneSums(self._code, seat, self._records)

    def make_terms(self) -> None:
        """A launch with a block for each set of channels that share their statistics."""
        code, (samples, sets), arguments = self._code, self._norm.sets(self._shape), self._arguments
        members = self._shape[1] // sets
        with code.launch(samples * sets, _TERM_THREADS) as (block, thread):
            sample, number = unravel(block, [samples, sets])
            pivot, totals = self._set_totals(sample, number * members, members, thread)
            distance, square = (
                code.value(total / wide(index(members * math.prod(self._shape[2:])))) for total in totals
            )
            spread = code.value(square - distance * distance)
            deviation = tirx.sqrt(tirx.Select(spread < real(0), real(0), spread) + real(self._norm.epsilon))
            mean = code.value((pivot + distance).astype("float32"), "mean")
            with code.loop(ceil_div(members, _TERM_THREADS), unrolled=False) as turn:
                member = code.named(turn * _TERM_THREADS + thread)
                with code.when(below(member, members)):
                    channel = number * members + member
                    factor = code.value(wide(arguments["scale"][channel,]) / deviation, "factor")
                    # The shift makes up for the rounding of the mean.
                    shift = ((wide(mean) - pivot) - distance) * factor + wide(arguments["bias"][channel,])
                    for name, term in {"mean": mean, "factor": factor, "shift": shift}.items():
                        arguments[name][sample, channel] = term

    def _set_totals(self, sample: Expr, channel: Expr, members: int, thread: Expr) -> tuple[Expr, list[Expr]]:
        """The pivot of the set's first record, and the two sums about it, which every thread gets."""
        code, records, size = self._code, self._records, self._records.shape[-1]
        count = members * math.prod(records.shape[2:4])
        pivot = code.value(wide(as_float(records[sample, channel, 0, 0, 3])) if size > 2 else real(0), "pivot")
        totals, joined = code.registers("totals", [2], "float64"), code.shared("joined", [2, _TERM_THREADS], "float64")
        totals.clear()
        with code.loop(ceil_div(count, _TERM_THREADS), unrolled=not may_exceed(count, 16 * _TERM_THREADS)) as turn:
            at = code.named(turn * _TERM_THREADS + thread)
            with code.when(count % _TERM_THREADS == 0 or below(at, count)):
                words = code.registers("record", [size], "uint32")
                code.call(f"voxc_read_{size * WORD_BYTES}", words.address(), records.address(sample, channel, 0, at))
                for moment, term in enumerate(_about(pivot, [wide(as_float(words[n])) for n in range(size)])[:2]):
                    totals[moment] += term
        for moment in range(2):
            joined[moment, thread] = totals[moment]
        apart = _TERM_THREADS if may_exceed(count, _TERM_THREADS) else 1 << (int(bounds(count)[1]) - 1).bit_length()
        while apart := apart // 2:
            code.barrier()
            with code.when(below(thread, apart)):
                for moment in range(2):
                    joined[moment, thread] += joined[moment, thread + apart]
        code.barrier()
        return pivot, [joined[moment, 0] for moment in range(2)]


class LaneSums:
    """Those of one lane, for each of its columns."""

    def __init__(self, code: Code, seat: Seat, records: Memory) -> None:
        self._code, self._seat, self._records, self._size = code, seat, records, records.shape[-1]
        self.has_pivots = self._size > 2
        self._sums = code.registers("sums", [self._size, seat.tiling.lane_columns])
        self._sums.clear()

    def take_pivots(self, first: Expr, values: Sequence[Expr]) -> None:
        """From the lanes that have the warp's first row."""
        for number, value in enumerate(values):
            self._sums[3, first + number] = self._code.result_of("voxc_shuffle", value, self._seat.lane & 3)

    def add(self, first: Expr, values: Sequence[Expr]) -> None:
        for number, value in enumerate(values):
            column = first + number
            distance = self._code.value(value - self._sums[3, column] if self.has_pivots else value, "distance")
            self._sums[0, column] += distance
            self._sums[1, column] += distance * distance
            if self.has_pivots:
                self._sums[2, column] += tirx.const(1, "float32")

    def gather(self, shared: Memory) -> None:
        """Writes the block's record for each of its columns."""
        code, seat, tiling = self._code, self._seat, self._seat.tiling

        def place(moment: int, warp: Expr, column: Expr) -> Expr:
            return (warp * self._size + moment) * tiling.block_columns + column

        def put(moment: int, number: Expr, value: Expr) -> None:
            column = seat.column_warp * tiling.warp_columns + seat.column_in_warp(number)
            shared[place(moment, seat.warp, column)] = as_word(value)

        code.barrier()
        for moment in range(min(self._size, 3)):
            self._add_over_rows(moment, put)
        with code.when(all_of(self.has_pivots, below(seat.lane, 4))):
            for number in range(tiling.lane_columns if self.has_pivots else 0):
                put(3, number, self._sums[3, number])
        code.barrier()
        with code.loop(ceil_div(tiling.block_columns, tiling.threads)) as turn:
            in_block = code.named(turn * tiling.threads + seat.thread)
            column = code.named(seat.column_block * tiling.block_columns + in_block, "column")
            with code.when(all_of(below(in_block, tiling.block_columns), seat.has_column(column))):
                first, *others = (
                    [code.value(as_float(shared[place(moment, warp, in_block)])) for moment in range(self._size)]
                    for warp in range(math.prod(tiling.warps))
                )
                for other in others:
                    moved = _about(first[-1], other)
                    first[: len(moved)] = [code.value(total + term) for total, term in zip(first, moved)]
                self._write(column, first)

    def _add_over_rows(self, moment: int, put: Callable[[int, Expr, Expr], None]) -> None:
        """Each exchange halves the columns that a lane holds, until it has one."""
        code, lane = self._code, self._seat.lane
        held, first = [self._sums[moment, number] for number in range(self._seat.tiling.lane_columns)], 0
        writes = True
        for mask in _ROW_MASKS:
            is_upper, half = (lane & mask) != 0, len(held) // 2
            if not half:
                held, writes = (
                    [code.value(held[0] + code.result_of("voxc_shuffle_xor", held[0], mask))],
                    all_of(writes, tirx.Not(is_upper)),
                )
                continue
            halves = list(zip(held[:half], held[half:]))
            got = [code.result_of("voxc_shuffle_xor", select(is_upper, low, high), mask) for low, high in halves]
            held = [code.value(select(is_upper, high, low) + other) for (low, high), other in zip(halves, got)]
            first += select(is_upper, half, 0)
        with code.when(writes):
            for number, total in enumerate(held):
                put(moment, first + number, total)

    def _write(self, column: Expr, record: Sequence[Expr]) -> None:
        seat, phases = self._seat, self._records.shape[2]
        phase, filter_ = unravel(column, [phases, filters := seat.tiling.columns // phases])
        words = words_in_registers(self._code, list(map(as_word, record)))
        address = self._records.address(seat.sample, seat.group * filters + filter_, phase, seat.box)
        self._code.call(f"voxc_store_{self._size * WORD_BYTES}", address, words.address())
