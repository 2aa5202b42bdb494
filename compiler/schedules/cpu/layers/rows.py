"""A softmax or a norm along one axis. All passes over a row are made while it is in the first cache."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from ....ir.layers import LayerKernel, RowNorm, Softmax
from ....ir.sizes import Size, typical
from ....ir.view import even_runs
from ....target import CpuTarget
from ....te_ops.functions import decay, greater, let, like, lowest
from ....te_ops.stages import Expr, index
from ...loops import FLOAT32_TERMS, Statement, lanes, loop, pieces, tasks
from ...scratch import Position, Scratch, using
from ..families import OfLayer
from ..steps.result import element_of
from .memory import Arguments, regroup

Lane = Callable[[Expr], Expr]
Term = Callable[[Expr, Expr], Expr]  # of an element of the row, and a lane


@dataclass(frozen=True)
class _Rows:
    """One row with its elements in the lanes, or else a row in each lane."""

    length: int
    width: int
    is_along: bool
    dtype: str

    def each(self, body: Callable[[Expr, Expr], Statement]) -> Statement:
        if not self.is_along:
            return loop(self.length, lambda element: lanes(self.width, lambda lane: body(element, lane)))
        whole, rest = divmod(self.length, self.width)
        last = [lanes(rest, lambda lane: body(lane + whole * self.width, lane))] if rest else []
        return tirx.stmt_seq(loop(whole, lambda n: lanes(self.width, lambda at: body(n * self.width + at, at))), *last)

    def reduce(self, term: Term, combine: Callable[[Expr, Expr], Expr], start: float = 0) -> tuple[Statement, Lane]:
        is_long = combine is operator.add and self.length > FLOAT32_TERMS * (self.width if self.is_along else 1)
        total = Scratch("total", [self.width], dtype := "float64" if is_long else self.dtype)
        steps = [total.fill([], lambda _: tirx.const(start, dtype))]
        steps.append(
            self.each(lambda at, lane: total.store([lane], combine(total(lane), term(at, lane).astype(dtype))))
        )
        count = self.width if self.is_along else 1
        while half := count // 2:
            count -= half
            steps.append(total.fill([], lambda lane, gap=count: combine(total(lane), total(lane + gap)), half))  # type: ignore[misc]
        return using([total], *steps), lambda lane: total(0 if self.is_along else lane).astype(self.dtype)

    def kept(self, value: Lane) -> tuple[Statement, Lane]:
        """Computed once for each row."""
        held = Scratch("held", [1 if self.is_along else self.width], self.dtype)
        return using([held], held.fill([], value)), held


@dataclass(frozen=True)
class Rows(OfLayer):
    name = "rows"
    computes = Softmax | RowNorm
    choices: ClassVar = {"vectors": (1, 2, 4)}

    vectors: int = 2  # at once, where there are eight or more; two sums hide the latency of an addition

    def schedule(self, kernel: LayerKernel, target: CpuTarget) -> Any:
        assert isinstance(layer := kernel.operator, Softmax | RowNorm)
        arguments = Arguments(kernel, target)
        (source,), widest = arguments.inputs, arguments.lanes
        arrays = [source, *arguments.operands, arguments.result]
        regroup(arrays, [*even_runs([own.view for own in arrays], layer.axis), [layer.axis]])
        *outer, across, length = source.view.shape
        is_along = (source.view.strides[-1] == 1 and 2 * length >= widest) or typical(across) < min(length, widest // 2)
        if is_along:
            width = min(length, widest * (self.vectors if length >= 8 * widest else 1))
        else:
            width = self.vectors * widest if typical(across) >= 8 * widest else widest
            width = width if isinstance(across, Size) else min(width, across)
        rows = _Rows(length, width, is_along, arguments.dtype)

        def tile(numbers: Sequence[Expr]) -> Statement:
            def position(element: Expr, lane: Expr) -> Position:
                row = numbers[-1] if is_along else element_of(numbers[-1], lane, across, width)
                return [*numbers[:-1], row, element]

            def read(element: Expr, lane: Expr) -> Expr:
                return source(*position(element, lane))

            passes, value = _softmax(rows, read) if isinstance(layer, Softmax) else _norm(layer, rows, read)
            return tirx.stmt_seq(*passes, rows.each(lambda *at: arguments.write(position(*at), value(*at))))

        together = 1 if is_along else width
        return arguments.function(tasks([*outer, pieces(across, together)], length * together, tile))


def _softmax(rows: _Rows, read: Term) -> tuple[list[Statement], Term]:
    """A NaN may be lost from the maximum, but reaches the sum."""
    powers = Scratch("powers", [rows.length, 1 if rows.is_along else rows.width], rows.dtype)
    finding, top = rows.reduce(read, greater, lowest(rows.dtype))
    raising = rows.each(lambda at, lane: powers.store([at, lane], decay(read(at, lane) - top(lane))))
    summing, total = rows.reduce(powers, operator.add)
    inverting, factor = rows.kept(lambda lane: like(total(lane), 1) / total(lane))
    return [finding, using([powers], raising), summing, inverting], lambda at, lane: powers(at, lane) * factor(lane)


def _norm(norm: RowNorm, rows: _Rows, read: Term) -> tuple[list[Statement], Term]:
    """About the row's first element, so that a large mean costs no digits, and a constant row gives exactly 0."""
    length, epsilon = (tirx.const(float(number), rows.dtype) for number in (rows.length, norm.epsilon))
    passes, centred = [], read
    if norm.is_centred:
        taking, pivot = rows.kept(lambda lane: read(index(0), lane))
        summing, total = rows.reduce(lambda at, lane: read(at, lane) - pivot(lane), operator.add)
        dividing, mean = rows.kept(lambda lane: total(lane) / length)
        passes = [taking, summing, dividing]

        def centred(at: Expr, lane: Expr) -> Expr:
            return let(read(at, lane) - pivot(lane), lambda near: near - mean(lane))

    summing, squares = rows.reduce(lambda at, lane: let(centred(at, lane), lambda x: x * x), operator.add)
    inverting, factor = rows.kept(lambda lane: like(length, 1) / tirx.sqrt(squares(lane) / length + epsilon))
    return [*passes, summing, inverting], lambda at, lane: centred(at, lane) * factor(lane)
