"""Replaces TVM's scalar functions: its exponentials call libm for each lane, and its extremes may drop a NaN."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...te_ops import functions
from .generic_formulas import Expr, find, index, is_guard, substitute

_IN_VECTORS: dict[str, Callable[[Expr], Expr]] = {
    "exp": functions.exp,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "erf": functions.erf,
    "cosh": lambda x: (functions.exp(x) + functions.exp(-x)) * functions.like(x, 0.5),
}


def with_own_functions(body: Any) -> Any:
    """The result holds no `Let`. TVM's simplifier takes exponential time over a chain of them, or fails."""
    body = tvm_ffi.structural_map(body, [(tvm.ir.Call, _call), ((tirx.Max, tirx.Min), _extreme)])
    body = tvm_ffi.structural_map(body, [(tirx.For, _vector_in_steps), (tirx.BufferStore, _in_steps)], order="pre")
    return tvm_ffi.structural_map(body, (tirx.Let, lambda let: substitute(let.body, {let.var: let.value})))


def _call(call: Expr) -> Expr:
    own = _IN_VECTORS.get(getattr(call.op, "name", "").rpartition(".")[2])
    return own(call.args[0]) if own else call


def _extreme(extreme: Expr) -> Expr:
    own = functions.maximum if isinstance(extreme, tirx.Max) else functions.minimum
    return own(extreme.a, extreme.b) if functions.is_float(extreme) else extreme


def _vector_in_steps(loop: Any) -> Any:
    if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(loop.body, tirx.BufferStore):
        return loop
    return _in_steps(loop.body, loop) if find(loop.body, tirx.Let) else loop


def _in_steps(store: Any, loop: Any = None) -> Any:
    """Each bound value goes into a buffer of one vector, which LLVM turns into a register."""
    if not find(store.value, tirx.Let):
        return store
    width, lane = (index(1), index(0)) if loop is None else (loop.extent, loop.loop_var)
    buffers, loads = [], {}

    def new_buffer(like: Expr) -> Any:
        buffers.append(tirx.decl_buffer((width,), functions.dtype_of(like), "value", scope="local"))
        return buffers[-1]

    def assigned(buffer: Any, indices: Any, value: Expr) -> list[Any]:
        steps = []

        def bind(let: Expr) -> Expr:
            bound = new_buffer(let.var)
            steps.extend(assigned(bound, [lane], let.value))
            loads[let.var] = bound[lane]
            return unbound(let.body)

        def branch(call: Expr) -> Expr:
            """What is behind a guard must stay there, since it may load from outside a tensor."""
            if not is_guard(call) or not find(call, tirx.Let):
                return call
            condition, chosen = unbound(call.args[0]), new_buffer(call)
            sides = (tirx.stmt_seq(*assigned(chosen, [lane], side)) for side in list(call.args)[1:])
            steps.append(tirx.IfThenElse(condition, *sides))
            return chosen[lane]

        def unbound(expression: Expr) -> Expr:
            callbacks = [(tirx.Let, bind), (tvm.ir.Call, branch)]
            return substitute(tvm_ffi.structural_map(expression, callbacks, order="pre"), loads)

        last = tirx.BufferStore(buffer, unbound(value), indices)
        return [*steps, last]

    def each_lane(statement: Any) -> Any:
        if loop is None:
            return statement
        own = tirx.Var("lane", "int64")
        return tirx.For(own, loop.min, width, loop.kind, substitute(statement, {lane: own}))

    statements = assigned(store.buffer, store.indices, store.value)
    return tirx.stmt_seq(*map(tirx.AllocBuffer, buffers), *map(each_lane, statements))
