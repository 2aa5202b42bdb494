"""A softmax or a norm along one axis. A team of threads holds a row in its registers, so memory is read once."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from ....ir.kernel import item_bytes
from ....ir.layers import LayerKernel, RowNorm, Softmax
from ....ir.sizes import common_divisor
from ....ir.view import even_runs
from ....target import CudaTarget
from ....te_ops.functions import like
from ....te_ops.stages import Expr
from ...template import ceil_div
from ..cost import WARP, Cost, view_bytes
from ..warps.estimate import MEMORY_LATENCY
from ..warps.statements import Code, Condition, all_of, at_most, below, integer, select, unravel
from ..warps.tensors import Arguments, Position, run_length
from .family import OfLayer, arithmetic_of, registers_of_number, up_to, write_result
from .lanes import Combine, across_lanes, weight

_SPARE_REGISTERS = 40
_MOST_HELD = 64  # registers with a thread's share of its rows; the epilogue's loads may take as many again
_LINE_BYTES = 128  # the first cache serves a warp one line in a cycle

Term = Callable[[Expr, Expr], Expr]  # of a number, and which of the thread's rows it is in


@dataclass(frozen=True)
class Rows(OfLayer):
    name = "rows"
    computes = Softmax | RowNorm

    team: int  # threads that share a row
    run: int  # numbers of one access: neighbours in a row or, where rows are strided, one each of neighbouring rows
    threads: int

    @classmethod
    def space(cls, kernel: LayerKernel, target: CudaTarget) -> dict[str, Sequence[Any]]:
        source, result = (flat := _flattened(kernel)).inputs[0], flat.result
        longest = max(run_length(view, view.shape[axis := _run_axis(flat)], axis) for view in (source, result))
        teams = up_to([1 << power for power in range(9)], source.shape[-1])
        return {"team": teams, "run": up_to((1, 2, 4, 8), longest), "threads": (128, 256)}

    def is_legal(self, kernel: LayerKernel, target: CudaTarget) -> bool:
        return (
            self.team <= self.threads
            and self._held(_flattened(kernel)) <= _MOST_HELD
            and super().is_legal(kernel, target)
        )

    def costs(self, kernel: LayerKernel, target: CudaTarget) -> list[Cost]:
        flat = _flattened(kernel)
        steps, is_along = self.steps(flat), _is_along(flat)
        neighbours = min(self.team if is_along else self.threads // self.team, WARP)
        pieces = [neighbours * self.run * item_bytes(view.dtype) for view in (flat.inputs[0], flat.result)]
        # A cycle of the first cache displaces four instructions.
        accesses = sum(4 * WARP // neighbours * ceil_div(size, _LINE_BYTES) + 3 for size in pieces)
        reducing = 2 * (1 if is_along else self.run) * (3 * self.team.bit_length() + 10)
        instructions = steps * (accesses + self.run * (8 + 2 * len(kernel.epilogue))) + reducing + 30
        wasted = max(target.vector_bytes / min(pieces), 1) if not is_along else 1  # of each sector
        registers = 2 * self._held(flat) + _SPARE_REGISTERS
        moved = view_bytes(flat.inputs[0], flat.result) * wasted
        return [Cost(self._blocks(flat), self.threads, registers, instructions, moved, waits=MEMORY_LATENCY)]

    def schedule(self, kernel: LayerKernel, target: CudaTarget) -> Any:
        code, layer = Code(), kernel.operator
        arguments = Arguments(code, flat := _flattened(kernel))
        # An open axis may not divide by a run that suits its typical size.
        knobs = replace(self, run=common_divisor(self.run, flat.result.shape[_run_axis(flat)]))
        with code.launch(knobs._blocks(flat), self.threads) as (block, thread):
            member = _Member(code, arguments, knobs, flat, block, thread)
            member.write(_norm(member, layer) if isinstance(layer, RowNorm) else _softmax(member))
        return arguments.function()

    def steps(self, flat: LayerKernel) -> int:
        """The accesses with which a thread reads its share."""
        return ceil_div(flat.result.shape[-1], self.team * (self.run if _is_along(flat) else 1))

    def teams(self, flat: LayerKernel) -> list[int]:
        """Along each of the other axes."""
        *outer, across, _ = flat.result.shape
        return [*outer, across if _is_along(flat) else across // self.run]

    def _blocks(self, flat: LayerKernel) -> int:
        return ceil_div(math.prod(self.teams(flat)) * self.team, self.threads)

    def _held(self, flat: LayerKernel) -> int:
        return self.steps(flat) * self.run * registers_of_number(flat)


@functools.lru_cache(maxsize=4)
def _flattened(kernel: LayerKernel) -> LayerKernel:
    """With as few axes as can be, and the rows along the last."""
    assert isinstance(layer := kernel.operator, Softmax | RowNorm)
    groups = [*even_runs([*kernel.inputs, *kernel.epilogue.operands, kernel.result], layer.axis), [layer.axis]]
    return kernel.with_views(lambda view: view.grouped(groups))


def _is_along(flat: LayerKernel) -> bool:
    """Whether neighbouring threads take neighbours in one row."""
    return flat.inputs[0].innermost != len(flat.result.shape) - 2


def _run_axis(flat: LayerKernel) -> int:
    return len(flat.result.shape) - (1 if _is_along(flat) else 2)


class _Member:
    """A thread of a team, and the numbers that it holds."""

    def __init__(
        self, code: Code, arguments: Arguments, knobs: Rows, flat: LayerKernel, block: Expr, thread: Expr
    ) -> None:
        self._code, self._arguments, self._knobs, self._flat = code, arguments, knobs, flat
        self._is_along, self._steps, self.length = _is_along(flat), knobs.steps(flat), flat.result.shape[-1]
        self._rows, self._block_teams = 1 if self._is_along else knobs.run, knobs.threads // knobs.team
        if self._is_along:
            self._team, self._member = map(code.named, unravel(thread, [self._block_teams, knobs.team]))
        else:
            self._member, self._team = map(code.named, unravel(thread, [knobs.team, self._block_teams]))
        teams, number = knobs.teams(flat), code.named(block * self._block_teams + self._team, "team")
        self._has_row = math.prod(teams) % self._block_teams == 0 or below(number, math.prod(teams))
        # A team past the end stands in for the last, since it must take part in the shuffles.
        *outer, across = unravel(code.named(at_most(number, math.prod(teams) - 1)), teams)
        self._row = [code.named(at) for at in (*outer, across * self._rows)]
        self._numbers = code.registers("numbers", [self._steps, knobs.run], arithmetic_of(flat))
        with code.loop(self._steps) as step:
            position, exists = self._run(step)
            for element, value in enumerate(arguments["input0"].read(position, knobs.run, exists, _run_axis(flat))):
                self._numbers[step, element] = value

    def first(self) -> Callable[[Expr], Expr]:
        """The first number of each row."""
        return self.kept(lambda row: self._arguments["input0"][[*self._row[:-1], self._row[-1] + row, 0]])

    def kept(self, value: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        """Computed once for each row."""
        held = self._code.registers("kept", [self._rows], self._numbers.dtype)
        with self._code.loop(self._rows, "row") as row:
            held[row] = value(row)
        return held.__getitem__

    def update(self, term: Term) -> None:
        with self._code.loop(self._steps) as step, self._code.loop(self._knobs.run, "element") as element:
            self._numbers[step, element] = term(self._numbers[step, element], self._row_of(element))

    def reduce(self, term: Term, combine: Combine, start: float = 0) -> Callable[[Expr], Expr]:
        """Over each row: a thread's own numbers, then the team's lanes in a warp, then its warps in order."""
        code, team = self._code, self._knobs.team
        totals, neutral = code.registers("totals", [self._rows], self._numbers.dtype), like(self._numbers[0, 0], start)
        with code.loop(self._rows, "row") as row:
            totals[row] = neutral
        with code.loop(self._steps) as step, code.loop(self._knobs.run, "element") as element:
            row = self._row_of(element)
            value = select(self._run(step)[1], term(self._numbers[step, element], row), neutral)
            totals[row] = combine(totals[row], value)
        gap = 1 if self._is_along else self._block_teams
        lanes = min(team, max(WARP // gap, 1))
        with code.loop(self._rows, "row") as row:
            totals[row] = across_lanes(code, totals[row], combine, lanes, gap)
        if warps := team // lanes * (team > lanes):
            shared = code.shared("totals", [self._rows, warps, self._block_teams], totals.dtype)
            warp, lane = unravel(self._member, [warps, lanes])
            with code.when(lanes == 1 or lane < 1), code.loop(self._rows, "row") as row:
                shared[row, warp, self._team] = totals[row]
            code.barrier()
            with code.loop(self._rows, "row") as row:
                totals[row] = functools.reduce(combine, (shared[row, each, self._team] for each in range(warps)))
        return totals.__getitem__

    def write(self, term: Term) -> None:
        code, run = self._code, self._knobs.run
        with code.loop(self._steps) as step:
            position, exists = self._run(step)
            with code.when(all_of(self._has_row, exists)):
                values = [term(self._numbers[step, element], self._row_of(element)) for element in range(run)]
                write_result(code, self._arguments, self._flat, position, values, _run_axis(self._flat))

    def _row_of(self, element: Expr) -> Expr:
        return 0 if self._is_along else element

    def _run(self, step: Expr) -> tuple[Position, Condition]:
        """Where one of the thread's accesses starts, and whether that is inside the row."""
        along = self._knobs.run if self._is_along else 1
        at = integer((step * self._knobs.team + self._member) * along)
        return [*self._row, at], self.length % (self._knobs.team * along) == 0 or below(at, self.length)


def _softmax(member: _Member) -> Term:
    """A NaN is lost from the maximum, but reaches the sum."""
    top = member.reduce(lambda x, _: x, tirx.max, -math.inf)
    member.update(lambda x, row: weight(x - top(row)))
    total = member.reduce(lambda x, _: x, operator.add)
    factor = member.kept(lambda row: like(total(row), 1) / total(row))
    return lambda x, row: x * factor(row)


def _norm(member: _Member, norm: RowNorm) -> Term:
    """About the row's first element, so that a large mean costs no digits, and a constant row gives exactly 0."""

    def mean_of(term: Term) -> Callable[[Expr], Expr]:
        total = member.reduce(term, operator.add)
        return member.kept(lambda row: total(row) * like(total(row), 1 / member.length))

    if norm.is_centred:
        pivot = member.first()
        member.update(lambda x, row: x - pivot(row))
        mean = mean_of(lambda x, _: x)
        member.update(lambda x, row: x - mean(row))
    variance = mean_of(lambda x, _: x * x)
    factor = member.kept(
        lambda row: like(variance(row), 1) / tirx.sqrt(variance(row) + like(variance(row), norm.epsilon))
    )
    return lambda x, row: x * factor(row)
