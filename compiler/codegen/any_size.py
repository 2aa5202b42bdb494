"""Rewrites that keep a kernel of open sizes as fast as one of a fixed shape."""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import sym, tirx

from ..ir.sizes import Atom
from ..te_ops.open_sizes import atom_of
from ..te_ops.stages import USUALLY, Expr, index
from .formulas import find, is_marked, substitute, terms_of
from .lanes import hidden

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def atoms_in(statement: Any) -> list[Atom]:
    return sorted(filter(None, set(map(atom_of, find(statement, tvm.ir.Var)))), key=repr)


def with_rare_sizes_apart(function: Any) -> Any:
    """A task that holds a `usually` gets a second body, of plain loops, which are quick to compile."""

    def side(number: int, statement: Any) -> Any:
        return tvm_ffi.structural_map(statement, (tvm.ir.Call, lambda own: own.args[number] if _is_usual(own) else own))

    def plain(loop: Any) -> Any:
        is_unaffected = not any(_uses(call, loop.loop_var) for call in find(loop, tvm.ir.Call) if _is_usual(call))
        return loop if loop.kind == tirx.ForKind.VECTORIZED and is_unaffected else _rolled(loop)

    def in_two(nest: Any) -> Any:
        if nest.kind == tirx.ForKind.PARALLEL and isinstance(nest.body, tirx.For):
            return _like(nest, in_two(nest.body))
        is_task = nest.kind == tirx.ForKind.PARALLEL
        body = nest.body if is_task else nest
        conditions = {str(call.args[0]): call.args[0] for call in find(body, tvm.ir.Call) if _is_usual(call)}
        if not conditions:
            return nest
        slow = side(2, tvm_ffi.structural_map(body, (tirx.For, plain)))
        both = tirx.IfThenElse(functools.reduce(tirx.And, conditions.values()), side(1, body), slow)
        return _like(nest, both) if is_task else both

    changed = tvm_ffi.structural_map(function, (tirx.For, in_two), order="pre")
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": changed}))["main"]


def with_tails_apart(function: Any) -> Any:
    """A condition on the lanes would make their loop scalar. Only the vector that it cuts need be."""

    def split(loop: Any) -> Any:
        guard = loop.body
        if loop.kind != tirx.ForKind.VECTORIZED or not isinstance(guard, tirx.IfThenElse) or guard.else_case:
            return loop
        lane, terms = loop.loop_var, terms_of(guard.condition)
        by_lane = [term for term in terms if _uses(term, lane)]
        if not by_lane or not all(_is_linear(term, lane) for term in by_lane):
            return loop
        first, last = (substitute(guard.condition, {lane: end}) for end in (index(0), loop.extent - 1))
        return tirx.IfThenElse(tirx.And(first, last), _like(loop, guard.then_case), tail(loop))

    def tail(loop: Any) -> Any:
        """It reads copies, since an index that varies would keep the accumulators out of the registers."""
        copies: list[Any] = []

        def copied(load: Expr) -> Expr:
            if not any(map(load.source.same_as, allocated)) or not _uses(load, loop.loop_var):
                return load
            copy = tirx.decl_buffer([loop.extent], load.source.dtype, "tail", scope="local")
            copies.extend([tirx.AllocBuffer(copy), _like(loop, tirx.BufferStore(copy, load, [loop.loop_var]))])
            return tirx.BufferLoad(copy, [loop.loop_var])

        body = tvm_ffi.structural_map(loop.body, (tvm.ir.TensorLoad, copied))
        return tirx.stmt_seq(*copies, _rolled(_like(loop, body)))

    # Only these may be read outside the condition.
    allocated = [own.buffer for own in find(function.body, tirx.AllocBuffer)]

    changed = tvm_ffi.structural_map(function, (tirx.For, split))
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": changed}))["main"]


def without_divisions(function: Any) -> Any:
    """By an open size, in an index. A product is faster, and LLVM may hoist it, since it cannot trap.

    Half a step from any whole quotient, a float64 rounds to the right side for all indices under 2^50.
    """

    def multiplied(division: Expr) -> Expr:
        a, b = division.a, division.b
        is_by_size = str(division.ty.dtype) == "int64" and _is_of_sizes(b) and not find(a, tvm.ir.TensorLoad)
        if not is_by_size or _is_of_sizes(a):
            return division
        half, one = (tirx.const(number, "float64") for number in (0.5, 1.0))
        quotient = tirx.floor((a.astype("float64") + half) * (one / b.astype("float64"))).astype("int64")
        return quotient if isinstance(division, tirx.FloorDiv) else a - quotient * b

    return tvm_ffi.structural_map(function, ((tirx.FloorDiv, tirx.FloorMod), multiplied))


def _is_of_sizes(expression: Expr) -> bool:
    variables = find(expression, tvm.ir.Var)
    return bool(variables) and all(map(atom_of, variables))


def _uses(expression: Expr, variable: Expr) -> bool:
    return any(map(variable.same_as, find(expression, tvm.ir.Var)))


def _is_usual(call: Expr) -> bool:
    return is_marked(call, USUALLY)


def _is_linear(term: Expr, lane: Expr) -> bool:
    return isinstance(term, _COMPARISONS) and len(sym.detect_linear_equation(term.a - term.b, [lane])) > 0


def _like(loop: Any, body: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)


def _rolled(loop: Any) -> Any:
    """LLVM would unroll a short loop if it saw its extent."""
    if loop.kind not in (tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED):
        return loop
    return tirx.For(loop.loop_var, loop.min, hidden(loop.extent), tirx.ForKind.SERIAL, loop.body)
