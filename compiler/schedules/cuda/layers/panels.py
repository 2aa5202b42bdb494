"""A block's share of one factor of a product, in shared memory.

A panel keeps the order that its matrix has, as `[part][unit of 16 bytes along a line][line]`. The same unit of eight
neighbouring lines is then 128 contiguous bytes, so no read has a bank conflict.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ....codegen.cuda import VECTOR_BYTES
from ....ir.kernel import item_bytes
from ....ir.precision import HALVES, Precision
from ....ir.sizes import common_divisor
from ....ir.view import View
from ....te_ops.stages import Expr
from ...template import ceil_div, divisor
from ..warps.atom import in_parts
from ..warps.estimate import L2_LATENCY
from ..warps.statements import Code, Condition, all_of, below, unravel
from ..warps.tensors import Position, Tensor, pairs, run_length, words_in_registers
from .lanes import words_of

_BANK_UNITS = 8  # in the 32 banks
_READS_AT_ONCE = 4  # of whole units


@dataclass(frozen=True)
class Panel:
    """`side` rows or columns of a matrix, by `terms` of the sum."""

    view: View  # of (..., side, terms)
    side: int
    terms: int
    precision: Precision
    has_async_copies: bool
    # A lane's sums are in every eighth row. With this many of them, the panel's rows are so ordered that those are
    # neighbours in the matrix.
    interleaved: int = 1

    @property
    def is_along_terms(self) -> bool:
        return self.interleaved > 1 or self.view.strides[-2] != 1 or self.view.shape[-2] == 1

    @property
    def axis(self) -> int:
        """That of the matrix along which the lines run."""
        return len(self.view.shape) - (1 if self.is_along_terms else 2)

    @property
    def unit(self) -> int:
        """Its numbers."""
        return VECTOR_BYTES // item_bytes(self.precision.operand)

    @property
    def lines(self) -> int:
        return self.side if self.is_along_terms else self.terms

    @property
    def line_units(self) -> int:
        return self.side * self.terms // self.lines // self.unit

    @property
    def together(self) -> int:
        """The units of a line that neighbouring threads fill."""
        return math.gcd(self.line_units, _BANK_UNITS)

    @property
    def pitch(self) -> int:
        """From one unit of a line to the next. The gap puts the stores of eight threads in different banks."""
        return self.lines + _BANK_UNITS // self.together

    @property
    def units(self) -> int:
        return self.precision.parts * self.line_units * self.pitch

    @property
    def bytes(self) -> int:
        return self.units * VECTOR_BYTES

    @property
    def source_bytes(self) -> int:
        return self.side * self.terms * item_bytes(self.view.dtype)

    @property
    def run(self) -> int:
        """The numbers of one read."""
        return run_length(self.view, common_divisor(self.unit, self.view.shape[self.axis]), self.axis)

    @property
    def is_copied(self) -> bool:
        """Whether the matrix's bytes go straight to shared memory."""
        is_as_stored = self.view.dtype == self.precision.operand and self.precision.parts == 1
        return self.has_async_copies and is_as_stored and self.run == self.unit

    def turns(self, threads: int) -> int:
        """The units that a thread fills."""
        return self.line_units // self.together * ceil_div(self.lines, threads // self.together)

    @property
    def at_once(self) -> int:
        """The units that a thread has on their way through its registers."""
        return max(_READS_AT_ONCE * self.run // self.unit, 1)

    def waits(self, threads: int, working: float) -> float:
        """The cycles that a filling leaves a block idle, which has that many cycles of work to do meanwhile."""
        return (
            max(L2_LATENCY - working, 0) if self.is_copied else L2_LATENCY * ceil_div(self.turns(threads), self.at_once)
        )

    def filling_instructions(self, threads: int) -> int:
        """Of a thread: an address and a condition for each read, and the rounding and the store of each part."""
        parts = self.precision.parts
        return self.turns(threads) * (6 if self.is_copied else 6 * self.unit // self.run + 5 * parts + 16 * (parts - 1))


class Factor:
    """A panel in a launch, with room for `stages` fillings. `batch` has the matrix's leading indices."""

    def __init__(
        self, code: Code, panel: Panel, source: Tensor, batch: Position, thread: Expr, threads: int, stages: int = 1
    ) -> None:
        self.panel, self._code, self._batch, self._thread, self._threads = panel, code, batch, thread, threads
        self._source = Tensor(code, "source", panel.view, source.memory)
        dtype = "uint16" if panel.precision.operand in HALVES else panel.precision.operand
        self._shared = code.shared("panel", [stages * panel.units, panel.unit], dtype)

    def address(self, stage: Expr, part: int, unit: Expr, line: Expr) -> Expr:
        return self._shared.address(self._place(stage, part, unit, line))

    def number(self, stage: Expr, side: Position, term: Position) -> Expr:
        """Each index is a multiple of 8 and a rest, so that nvcc sees which loads are neighbours."""
        (line, within), (start, rest) = (side, term) if self.panel.is_along_terms else (term, side)
        unit, element = unravel(rest, [0, self.panel.unit])
        return self._shared[self._place(stage, 0, start * (8 // self.panel.unit) + unit, 8 * line + within), element]

    def fill(self, stage: Expr, side: Expr, term: Expr) -> None:
        """From that row and term on, with zeros past the matrix. `arrive` must follow before it is read."""
        code, panel = self._code, self.panel
        lines = self._threads // panel.together
        first_line, first_unit = map(code.named, unravel(self._thread, [lines, panel.together]))
        line_start, unit_start = (side, term) if panel.is_along_terms else (term, side)
        turns = panel.turns(self._threads)
        at_once = turns if panel.is_copied else divisor(turns, panel.at_once)
        with code.loop(turns // at_once, "batch", unrolled=False) as batch:
            units = []
            for number in range(at_once):
                group, turn = unravel(batch * at_once + number, [0, ceil_div(panel.lines, lines)])
                line, unit = code.named(turn * lines + first_line), code.named(group * panel.together + first_unit)
                is_kept = panel.lines % lines == 0 or below(line, panel.lines)
                addresses = [self.address(stage, part, unit, line) for part in range(panel.precision.parts)]
                across, along = line_start + self._in_matrix(line), unit_start + unit * panel.unit
                units.append((is_kept, addresses, self._fetch(addresses[0], across, along, is_kept)))
            for is_kept, addresses, numbers in [] if panel.is_copied else units:
                with code.when(is_kept):
                    for address, words in zip(addresses, self._as_parts(numbers)):
                        code.call("voxc_store_16", address, words_in_registers(code, words).address())

    def _fetch(self, address: Expr, across: Expr, along: Expr, is_kept: Condition) -> list[Expr]:
        """Starts the copy of a unit, or else gives its numbers."""
        code, panel = self._code, self.panel

        def position(step: int) -> Position:
            return [*self._batch, *((across, along + step) if panel.is_along_terms else (along + step, across))]

        def exists(step: int) -> Condition:
            axes = zip(position(step)[-2:], panel.view.shape[-2:], (panel.side, panel.terms))
            return all_of(*(size % extent == 0 or below(at, size) for at, size, extent in axes))

        if panel.is_copied:
            with code.when(is_kept):
                code.call("voxc_copy_async", address, self._source.address(position(0)), exists(0))
            return []
        runs = ((position(at), panel.run, all_of(is_kept, exists(at))) for at in range(0, panel.unit, panel.run))
        return [number for run in runs for number in self._source.read(*run, panel.axis)]

    def _as_parts(self, numbers: Sequence[Expr]) -> Sequence[Sequence[Expr]]:
        code, precision = self._code, self.panel.precision
        if precision.operand not in HALVES:
            return [[word for x in numbers for word in words_of(code, code.value(x.astype(precision.operand)))]]
        return list(zip(*(in_parts(code, precision, *two) for two in pairs(numbers))))

    def _place(self, stage: Expr, part: int, unit: Expr, line: Expr) -> Expr:
        return stage * self.panel.units + (part * self.panel.line_units + unit) * self.panel.pitch + line

    def _in_matrix(self, line: Expr) -> Expr:
        if (count := self.panel.interleaved) == 1:
            return line
        warp, row, lane = unravel(line, [0, count, 8])
        return (warp * 8 + lane) * count + row


def arrive(code: Code, *factors: Factor) -> None:
    """After it, every thread sees all that was filled, and none still reads what came before."""
    if any(factor.panel.is_copied for factor in factors):
        code.call("voxc_commit_copies")
        code.call("voxc_wait_copies", 0)
    code.barrier()


def transposed(view: View) -> View:
    rank = len(view.shape)
    return view.grouped([[axis] for axis in (*range(rank - 2), rank - 1, rank - 2)])
