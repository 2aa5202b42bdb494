"""Replaces those of TVM's scalar functions that are slow or unsafe.

Its exponentials call libm for each lane, its extremes may drop a NaN, its integer division may kill the process, and
its simplifier takes floats for real numbers.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te_ops import functions
from .formulas import Expr, find, is_guard

_QUOTIENTS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
# For these TVM has no code, or formulas that lose their digits near 0.
_FROM_LIBM = ("sinh", "cosh", "tan", "asin", "acos", "atanh")


def _log1p(x: Expr) -> Expr:
    """For finite x. The quotient undoes the rounding of 1 + x."""

    def corrected(x: Expr, rounded: Expr) -> Expr:
        one = functions.like(x, 1)
        return tirx.Select(tirx.EQ(rounded, one), x, tirx.log(rounded) * (x / (rounded - one)))

    return functions.let(x, lambda x: functions.let(x + functions.like(x, 1), lambda rounded: corrected(x, rounded)))


_IN_VECTORS: dict[str, Callable[[Expr], Expr]] = {
    "exp": functions.exp,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": functions.erf,
    "log1p": _log1p,
}


def with_own_functions(body: Any) -> Any:
    body = tvm_ffi.structural_map(body, (tirx.Select, _select))
    rules = [(tvm.ir.Call, _call), ((tirx.Max, tirx.Min), _extreme), ((*_QUOTIENTS, *_REMAINDERS), _division)]
    rules += [(tirx.Sub, _difference), (_COMPARISONS, _comparison)]
    return tvm_ffi.structural_map(body, [*rules, (tirx.For, _scalar_if_it_must_be)])


def _difference(difference: Expr) -> Expr:
    """Named, or x - x would become 0, and (x + y) - y would become x."""
    if not functions.is_float(difference):
        return difference
    return functions.let(difference.a, lambda a: functions.let(tirx.Sub(a, difference.b), lambda result: result))


def _comparison(comparison: Expr) -> Expr:
    """Named, or x == x would become true, and not x < y would become x >= y, which are false for a NaN."""
    if not functions.is_float(comparison.a):
        return comparison

    def compared(a: Expr) -> Expr:
        holds = type(comparison)(a, comparison.b).astype("int32")
        return functions.let(holds, lambda holds: tirx.NE(holds, functions.like(holds, 0)))

    return functions.let(comparison.a, compared)


def _scalar_if_it_must_be(loop: Any) -> Any:
    """TVM's vectoriser fails on a `Let` in an index, or beside a call with no vector form. Both go lane by lane."""
    if loop.kind != tirx.ForKind.VECTORIZED or not find(loop.body, tirx.Let):
        return loop
    indices = (at for load in find(loop.body, tvm.ir.TensorLoad) for at in load.indices)
    if all(map(_has_vector_form, find(loop.body, tvm.ir.Call))) and not any(find(at, tirx.Let) for at in indices):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def _has_vector_form(call: Expr) -> bool:
    return is_guard(call) or call.op.name.endswith("reinterpret") or bool(call.op.get_attr("TVectorizable"))


def _select(select: Expr) -> Expr:
    """Both sides are evaluated, yet TVM drops from each any clamp or guard that the condition implies."""

    def outside(side: Expr, body: Callable[[Expr], Expr]) -> Expr:
        loads = find(side, tvm.ir.TensorLoad)
        is_clamped = any(find(at, (tirx.Min, tirx.Max, tirx.Select)) for load in loads for at in load.indices)
        is_fragile = is_clamped or any(map(is_guard, find(side, tvm.ir.Call))) or any(map(_may_trap, _divisions(side)))
        return functions.let(side, body) if is_fragile else body(side)

    return outside(
        select.true_value, lambda yes: outside(select.false_value, lambda no: tirx.Select(select.condition, yes, no))
    )


def _divisions(expression: Expr) -> list[Expr]:
    return find(expression, (*_QUOTIENTS, *_REMAINDERS))


def _may_trap(division: Expr) -> bool:
    """By a zero in the data, or by -1 under the lowest integer."""
    return "int" in functions.dtype_of(division) and bool(find(division.b, tvm.ir.TensorLoad))


def _division(division: Expr) -> Expr:
    """As in NumPy, a zero divisor gives 0."""
    if not _may_trap(division):
        return division

    def safely(divisor: Expr) -> Expr:
        one, traps = functions.like(divisor, 1), tirx.EQ(divisor, functions.like(divisor, 0))
        if not functions.dtype_of(divisor).startswith("u"):
            traps = tirx.any(traps, tirx.EQ(divisor, functions.like(divisor, -1)))
        result = type(division)(division.a, tirx.Select(traps, one, divisor))
        return result * tirx.Select(traps, divisor, one) if isinstance(division, _QUOTIENTS) else result

    return functions.let(division.b, safely)


def _call(call: Expr) -> Expr:
    name = getattr(call.op, "name", "").rpartition(".")[2]
    if name in _FROM_LIBM:
        dtype = functions.dtype_of(call)
        wide, symbol = ("float64", name) if dtype == "float64" else ("float32", f"{name}f")
        return tirx.call_pure_extern(wide, symbol, call.args[0].astype(wide)).astype(dtype)
    return _IN_VECTORS[name](call.args[0]) if name in _IN_VECTORS else call


def _extreme(extreme: Expr) -> Expr:
    own = functions.maximum if isinstance(extreme, tirx.Max) else functions.minimum
    return own(extreme.a, extreme.b) if functions.is_float(extreme) else extreme
