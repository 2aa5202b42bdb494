"""Turns each `Let` into a buffer of one vector, which LLVM keeps in a register.

TVM's analyser substitutes a `Let` into its uses, and so takes exponential time over a chain of them.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te_ops.stages import NAMED, Expr, index
from .formulas import is_marked


def without_lets(function: Any) -> Any:
    function = tvm_ffi.structural_map(function, (tvm.ir.Call, _unmarked))
    return tvm_ffi.structural_map(function, (tirx.BufferStore, _in_steps))


def _unmarked(call: Expr) -> Expr:
    return call.args[0] if is_marked(call, NAMED) else call


def _has_let(expression: Expr) -> bool:
    found: list[Expr] = []

    def note(let: Expr) -> Expr:
        found.append(let)
        return let

    tvm_ffi.structural_map(expression, (tirx.Let, note))
    return bool(found)


def _in_steps(store: Any) -> Any:
    buffers, loads = [], {}

    def new_buffer(like: Expr) -> tuple[Any, list[Expr]]:
        dtype = tvm.DataType(str(like.ty.dtype))
        buffers.append(tirx.decl_buffer([index(dtype.lanes)], str(dtype.with_lanes(1)), "value", scope="local"))
        return buffers[-1], [tirx.Ramp(index(0), index(1), dtype.lanes) if dtype.lanes > 1 else index(0)]

    def assigned(buffer: Any, indices: list[Expr], value: Expr) -> Any:
        steps = []

        def bind(let: Expr) -> Expr:
            place = new_buffer(let.var)
            steps.append(assigned(*place, let.value))
            loads[let.var] = tirx.BufferLoad(*place)
            return unbound(let.body)

        def branch(call: Expr) -> Expr:
            """What is behind a condition must stay there, since it may load from outside a tensor."""
            if not getattr(call.op, "name", "").endswith("if_then_else") or not _has_let(call):
                return call
            condition, *sides = call.args
            place = new_buffer(call)
            steps.append(tirx.IfThenElse(unbound(condition), *(assigned(*place, side) for side in sides)))
            return tirx.BufferLoad(*place)

        def unbound(expression: Expr) -> Expr:
            rules = [(tirx.Let, bind), (tvm.ir.Call, branch), (tvm.ir.Var, lambda name: loads.get(name, name))]
            return tvm_ffi.structural_map(expression, rules, order="pre")

        last = tirx.BufferStore(buffer, unbound(value), indices)
        return tirx.stmt_seq(*steps, last)

    if not _has_let(store.value):
        return store
    steps = assigned(store.buffer, store.indices, store.value)
    return tirx.stmt_seq(*map(tirx.AllocBuffer, buffers), steps)
