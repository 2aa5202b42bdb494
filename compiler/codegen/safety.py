"""Makes TVM's own formulas safe: for NaN, for loads behind a condition, and for division by a zero in the data."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te_ops import functions
from ..te_ops.scalars import NODES, OWN
from ..te_ops.stages import Expr
from .formulas import find, intrinsic, is_guard

_QUOTIENTS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)
_OWN_NODES = {kind: OWN[name] for name, kind in NODES.items() if name in OWN}


def with_own_functions(body: Any) -> Any:
    body = tvm_ffi.structural_map(body, (tirx.Select, _select))
    rules = [(tvm.ir.Call, _call), (tuple(_OWN_NODES), _node), ((*_QUOTIENTS, *_REMAINDERS), _division)]
    return tvm_ffi.structural_map(body, rules)


def _call(call: Expr) -> Expr:
    return OWN[intrinsic(call)](*call.args) if intrinsic(call) in OWN else call


def _node(node: Expr) -> Expr:
    return _OWN_NODES[type(node)](node.a, node.b) if functions.is_float(node.a) else node


def scalar_if_it_must_be(loop: Any) -> Any:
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
