"""Replaces those of TVM's scalar functions that are slow or unsafe.

Its exponentials call libm for each lane, its extremes may drop a NaN, and its integer division may kill the process.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...te_ops import functions
from .generic_formulas import Expr, find, is_guard

_QUOTIENTS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)
_IN_VECTORS: dict[str, Callable[[Expr], Expr]] = {
    "exp": functions.exp,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": functions.erf,
    "cosh": lambda x: (functions.exp(x) + functions.exp(-x)) * functions.like(x, 0.5),
}


def with_own_functions(body: Any) -> Any:
    body = tvm_ffi.structural_map(body, (tirx.Select, _select))
    rules = [(tvm.ir.Call, _call), ((tirx.Max, tirx.Min), _extreme), ((*_QUOTIENTS, *_REMAINDERS), _division)]
    return tvm_ffi.structural_map(body, [*rules, (tirx.For, _scalar_if_it_gathers)])


def _scalar_if_it_gathers(loop: Any) -> Any:
    """TVM's vectoriser fails on nested `Let`s in an index. Such a gather loads a lane at a time in any case."""
    indices = (at for load in find(loop.body, tvm.ir.TensorLoad) for at in load.indices)
    if loop.kind != tirx.ForKind.VECTORIZED or not any(find(at, tirx.Let) for at in indices):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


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
    own = _IN_VECTORS.get(getattr(call.op, "name", "").rpartition(".")[2])
    return own(call.args[0]) if own else call


def _extreme(extreme: Expr) -> Expr:
    own = functions.maximum if isinstance(extreme, tirx.Max) else functions.minimum
    return own(extreme.a, extreme.b) if functions.is_float(extreme) else extreme
