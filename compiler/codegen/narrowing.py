"""A function of open sizes with its indices in 32 bits, and the values that must fit for it to be right.

A GPU does 64-bit arithmetic in several instructions and two registers. TVM narrows only what has constant bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from ..ir.sizes import Size, Undecided, bounds, larger, may_exceed
from ..te_ops.open_sizes import size_of
from ..te_ops.stages import ALWAYS, Expr, index
from .formulas import find, substitute

_SUMS = (tirx.Add, tirx.Sub, tirx.Mul)
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)
_EXTREMES = (tirx.Min, tirx.Max)
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)


class _Narrow(NamedTuple):
    value: Expr  # in 32 bits
    most: int  # no value is farther from 0
    is_signed: bool  # it may be negative


def narrowed(function: Any) -> tuple[Any, list[int]]:
    """The new function computes the same wherever all the sizes in the list are below 2^31."""
    narrowing = _Narrowing()
    body = narrowing.rewritten(tvm_ffi.structural_map(function.body, (tirx.For, narrowing.loop), order="pre"))
    for cast in find(body, tirx.Cast):
        narrowing.must_fit(cast)
    return function.with_body(body), _largest(list(narrowing.needed))


class _Narrowing:
    """An index that has been narrowed stands in the function as its cast to 64 bits, until its user is narrowed too."""

    def __init__(self) -> None:
        self._known: dict[Expr, _Narrow] = {}
        self.needed: dict[int, None] = {}

    def loop(self, loop: Any) -> Any:
        if not isinstance(loop.min, tirx.IntImm) or loop.min.value:
            return loop
        if not (extent := self._of(self.rewritten(loop.extent))):
            return loop
        self.needed[extent.most] = None
        variable = tirx.Var(loop.loop_var.name, "int32")
        body = substitute(loop.body, {loop.loop_var: self._standing(variable, extent.most - 1, is_signed=False)})
        return tirx.For(variable, tirx.const(0, "int32"), extent.value, loop.kind, body, None, loop.annotations)

    def rewritten(self, root: Any) -> Any:
        rules = [
            ((*_SUMS, *_DIVISIONS, *_EXTREMES, *_COMPARISONS), self._binary),
            (tvm.ir.TensorLoad, lambda load: tirx.BufferLoad(load.source, self._indices(load))),
            (tirx.BufferStore, lambda store: tirx.BufferStore(store.buffer, store.value, self._indices(store))),
        ]
        return tvm_ffi.structural_map(root, rules)

    def must_fit(self, cast: Expr) -> None:
        if known := self._known.get(cast.value):
            self.needed[known.most] = None

    def _indices(self, access: Any) -> list[Expr]:
        found = [self._of(at) for at in access.indices]
        self.needed |= dict.fromkeys(narrow.most for narrow in found if narrow)
        return [narrow.value if narrow else at for narrow, at in zip(found, access.indices)]

    def _binary(self, node: Expr) -> Expr:
        kind, sizes = type(node), [_as_size(node.a), _as_size(node.b)]
        if None not in sizes or not (a := self._of(node.a)) or not (b := self._of(node.b)):
            return node
        is_signed = a.is_signed or b.is_signed
        if kind in _SUMS:  # the result's bound covers its terms
            combine: Callable[[int, int], int] = operator.mul if kind is tirx.Mul else operator.add
            return self._standing(kind(a.value, b.value), combine(a.most, b.most), is_signed or kind is tirx.Sub)
        if _always_holds(kind, a, b, *sizes):
            return ALWAYS
        self.needed |= dict.fromkeys((a.most, b.most))
        if kind in _COMPARISONS:
            return kind(a.value, b.value)
        if kind in _EXTREMES:
            is_signed = is_signed if kind is tirx.Min else a.is_signed and b.is_signed
            most = b.most if kind is tirx.Min and not is_signed else larger(a.most, b.most)
            return self._standing(kind(a.value, b.value), most, is_signed)
        divisor = sizes[1]  # an open one is the size of an axis, and so positive
        if divisor is None or not (isinstance(divisor, Size) or divisor > 0):
            return node
        value = _by_size(kind, a, b.value) if isinstance(divisor, Size) else kind(a.value, b.value)
        if kind is tirx.FloorMod:
            return self._standing(value, divisor - 1, is_signed=False)
        return self._standing(value, a.most // divisor + a.is_signed, a.is_signed)

    def _standing(self, value: Expr, most: int, is_signed: bool) -> Expr:
        self._known[value] = _Narrow(value, most, is_signed)
        return tirx.Cast("int64", value)

    def _of(self, expression: Expr) -> _Narrow | None:
        if str(expression.ty.dtype) != "int64":
            return None
        if isinstance(expression, tirx.Cast) and expression.value in self._known:
            return self._known[expression.value]
        if (size := _as_size(expression)) is None or (not isinstance(size, Size) and abs(size) >= 1 << 31):
            return None
        least = bounds(size)[0]
        most = larger(size, -size) if math.isinf(least) else size - 2 * min(int(least), 0)
        return _Narrow(index(size).astype("int32"), most, least < 0)


def _as_size(expression: Expr) -> int | None:
    try:
        return size_of(expression) if str(expression.ty.dtype) == "int64" else None
    except Undecided:
        return None


def _always_holds(kind: Any, a: _Narrow, b: _Narrow, size_a: int | None, size_b: int | None) -> bool:
    """The tests that an index is inside its axis, in the form that TVM's simplifier leaves them."""
    if kind is tirx.LE and size_a == 0:
        return not b.is_signed
    return kind is tirx.LT and size_b is not None and not may_exceed(a.most + 1, size_b)


def _by_size(kind: Any, dividend: _Narrow, divisor: Expr) -> Expr:
    """Without a sign, which `launches.py` turns into a multiplication. Below 0, `n // d` is `~(~n // d)`."""
    value = dividend.value
    sign = value >> 31 if dividend.is_signed else None
    natural = (value if sign is None else value ^ sign).astype("uint32")
    quotient = tirx.Div(natural, divisor.astype("uint32")).astype("int32")
    quotient = quotient if sign is None else quotient ^ sign
    return quotient if kind is tirx.FloorDiv else value - quotient * divisor


def _largest(sizes: list[int]) -> list[int]:
    """Less those that fit, or that do whenever another does."""
    kept: list[int] = []
    for size in sizes:
        if bounds(size)[1] >= 1 << 31 and not any(bounds(other - size)[0] >= 0 for other in kept):
            kept = [*(other for other in kept if bounds(size - other)[0] < 0), size]
    return kept
