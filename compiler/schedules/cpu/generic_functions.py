"""Replaces TVM's scalar functions: its exponentials call libm for each lane, and its extremes may drop a NaN."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...te_ops import functions
from .generic_formulas import Expr, find, guards, index, substitute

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
    return _in_steps(loop.body, loop) if _has_steps(loop.body) else loop


def _has_steps(store: Any) -> bool:
    """What is behind a guard must stay there, since it may load from outside a tensor."""
    return bool(find(store.value, tirx.Let)) and not any(find(guard, tirx.Let) for guard in guards(store.value))


def _in_steps(store: Any, loop: Any = None) -> Any:
    """Each bound value goes into a buffer of one vector, which LLVM turns into a register."""
    if not _has_steps(store):
        return store
    width, lane = (index(1), index(0)) if loop is None else (loop.extent, loop.loop_var)
    steps, loads = [], {}

    def bind(let: Expr) -> Expr:
        buffer = tirx.decl_buffer((width,), functions.dtype_of(let.var), "value", scope="local")
        steps.append(tirx.BufferStore(buffer, unbound(let.value), [lane]))
        loads[let.var] = buffer[lane]
        return unbound(let.body)

    def unbound(expression: Expr) -> Expr:
        return substitute(tvm_ffi.structural_map(expression, (tirx.Let, bind), order="pre"), loads)

    def each_lane(statement: Any) -> Any:
        if loop is None:
            return statement
        own = tirx.Var("lane", "int64")
        return tirx.For(own, loop.min, width, loop.kind, substitute(statement, {lane: own}))

    last = tirx.BufferStore(store.buffer, unbound(store.value), store.indices)
    return tirx.stmt_seq(*(tirx.AllocBuffer(step.buffer) for step in steps), *map(each_lane, [*steps, last]))
