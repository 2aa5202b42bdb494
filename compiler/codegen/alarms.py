"""How a kernel on a processor notices that a transform has spread a NaN or an infinity, and what it then does.

Sums and products never make a finite number of one that is not. So a task whose results are finite before the epilogue
is right, and any other raises the alarm. Three more stages then run: those tasks' results become NaN, the direct sum
replaces each NaN, and the tasks take their statistics again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import sym, tirx

from ..ir.program import Role
from ..te_ops.functions import dtype_of, like, storage_nan
from ..te_ops.open_sizes import size_of
from ..te_ops.stages import WATCHED, Expr, index
from .formulas import find, is_marked, substitute, terms_of
from .lanes import hidden
from .stages import parallel_loops, statements_of, with_innermost_body

# An attribute of a function with watched values: a function of the same parameters, which replaces the result's NaNs.
MEND = "voxc.mend"
_ALARMS = "alarms"  # the workspace with a byte for each task
_MOST_SUMS = 4  # they stay in registers


def with_alarm(function: Any) -> Any:
    """It takes a function on flat buffers, before its loops are unrolled or become vectors."""
    statements = statements_of(function.body)
    (at,) = (number for number, statement in enumerate(statements) if _watched(statement))
    alarms, stages = _in_stages(statements[at])
    body = tirx.stmt_seq(tirx.AllocBuffer(alarms), *statements[:at], *stages, *statements[at + 1 :])
    changed = tirx.PrimFunc(function.params, body, attrs=function.attrs)
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": changed}))["main"]


def kept_rolled(nest: Any) -> Any:
    """With steps that LLVM cannot count. Unrolling code that seldom runs would double the time to compile it."""

    def uncounted(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.SERIAL:
            return loop
        counter, at = tirx.decl_buffer([index(1)], "int64", "counter", scope="local"), [index(0)]
        count = tirx.BufferLoad(counter, at)
        onward = tirx.BufferStore(counter, count + hidden(index(1)), at)
        steps = tirx.While(count < loop.extent, tirx.stmt_seq(tirx.Bind(loop.loop_var, count), loop.body, onward))
        return tirx.stmt_seq(tirx.AllocBuffer(counter), tirx.BufferStore(counter, index(0), at), steps)

    return tvm_ffi.structural_map(nest, (tirx.For, uncounted))


def role_of(nest: Any) -> Role:
    """Of a nest that `with_alarm` has made, by what its tasks begin and end with."""
    statements = statements_of(parallel_loops(nest)[1])
    first, last = statements[0], statements[-1]
    loads = find(first.condition, tvm.ir.TensorLoad) if isinstance(first, tirx.IfThenElse) else []
    if any(load.source.name == _ALARMS for load in loads):
        return "mends"
    return "watches" if isinstance(last, tirx.BufferStore) and last.buffer.name == _ALARMS else "works"


def _in_stages(nest: Any) -> tuple[Any, list[Any]]:
    loops, task = parallel_loops(nest)
    alarms = tirx.decl_buffer([index(math.prod(size_of(loop.extent) for loop in loops))], "uint8", _ALARMS)
    number = index(0)
    for loop in loops:
        number = number * loop.extent + loop.loop_var

    def in_each_task(body: Any) -> Any:
        return with_innermost_body(loops, body)

    def after_alarm(body: Any) -> Any:
        return in_each_task(tirx.IfThenElse(tirx.BufferLoad(alarms, [number]).astype("bool"), body, None))

    def noted(is_raised: Expr) -> Any:
        return tirx.BufferStore(alarms, is_raised.astype("uint8"), [number])

    (store,) = filter(_watched, find(task, tirx.BufferStore))
    spoil = tirx.BufferStore(store.buffer, storage_nan(str(store.buffer.dtype)), store.indices)
    spoiling = _only(task, lambda statement: spoil if statement.same_as(store) else None)
    spoiling = tvm_ffi.structural_map(spoiling, (tirx.For, _serial))
    statistics = _readers(task, store.buffer)
    again = [after_alarm(statistics)] if statistics is not None else []
    return alarms, [in_each_task(_watching(task, store, noted)), after_alarm(spoiling), *again]


def _watching(task: Any, store: Any, noted: Callable[[Expr], Any]) -> Any:
    """It adds up squares, which also overflow for results so large that their rounding would swamp a tile."""
    around = [loop for loop in find(task, tirx.For) if any(map(store.same_as, find(loop, tirx.BufferStore)))]
    vector, line = (_innermost(around, kind) for kind in (tirx.ForKind.VECTORIZED, tirx.ForKind.UNROLLED))
    guard = next((each for each in find(task, tirx.IfThenElse) if each.then_case.same_as(store)), None)
    values, width = [marked.args[0] for marked in _watched(store)], int(vector.extent) if vector else 1
    values = _telling(values, line) if line else values
    count = min(len(values), _MOST_SUMS)
    sums = tirx.decl_buffer([index(count * width)], dtype_of(values[0]), "squares", scope="local")

    def for_each_sum(new: Callable[[Expr, Expr], Expr]) -> Any:
        places = [[index(number % count * width) + (vector.loop_var if vector else 0)] for number in range(len(values))]
        stores = (
            tirx.BufferStore(sums, new(tirx.BufferLoad(sums, at), value), at) for at, value in zip(places, values)
        )
        return tirx.stmt_seq(*(_with_body(vector, each) if vector else each for each in stores))

    def watch(statement: Any) -> Any:
        if not statement.same_as(line or vector or guard or store):
            return statement
        add = for_each_sum(lambda total, value: value * value + total)
        inner = [loop.loop_var for loop in (line, vector) if loop]
        shared = [term for term in terms_of(guard.condition) if not _uses(term, inner)] if guard else []
        return tirx.stmt_seq(statement, tirx.IfThenElse(tirx.all(*shared), add, None) if shared else add)

    task = tvm_ffi.structural_map(task, ((tirx.For, tirx.IfThenElse, tirx.BufferStore), watch))
    task = tvm_ffi.structural_map(task, (tvm.ir.Call, lambda call: call.args[0] if _is_watched(call) else call))
    clear = for_each_sum(lambda *_: like(values[0], 0))
    return tirx.stmt_seq(tirx.AllocBuffer(sums), clear, task, noted(_has_no_finite_sum(sums, count, width)))


def _telling(values: Sequence[Expr], line: Any) -> list[Expr]:
    """Of the results of an unrolled line, enough to read all of its points: as a rule the first and the last."""
    last, analyzer, telling = int(line.extent) - 1, sym.Analyzer(), []
    seen: set[int] = set()
    ends = [(values[0], 0), *((value, at) for at in range(last, -1, -1) for value in reversed(values))]
    for value, at in ends:
        result = substitute(value, {line.loop_var: index(at)})
        if points := set(map(tvm_ffi.structural_hash, find(analyzer.simplify(result), tvm.ir.TensorLoad))) - seen:
            telling.append(result)
        seen |= points
    return telling


def _uses(expression: Expr, variables: Sequence[Expr]) -> bool:
    return any(found.same_as(variable) for found in find(expression, tvm.ir.Var) for variable in variables)


def _has_no_finite_sum(sums: Any, count: int, width: int) -> Expr:
    """Without their signs, the bits of an infinity or a NaN are a larger integer than those of any other number."""
    places = [tirx.Ramp(index(at * width), index(1), width) if width > 1 else index(at) for at in range(count)]
    total = tirx.BufferLoad(sums, places[:1])
    for place in places[1:]:
        total += tirx.BufferLoad(sums, [place])
    infinity = np.array(math.inf, str(sums.dtype))
    integer = f"int{8 * infinity.itemsize}"
    bits = tirx.reinterpret(integer + f"x{width}" * (width > 1), tirx.abs(total))
    largest = tirx.call_llvm_pure_intrin(integer, "llvm.vector.reduce.umax", bits) if width > 1 else bits
    return largest >= tirx.const(int(infinity.view(integer)), integer)


def _readers(task: Any, result: Any) -> Any:
    """What a task makes of the results that it has stored, or None."""
    buffers = [result]
    for store in find(task, tirx.BufferStore):
        if any(load.source.same_as(buffer) for load in find(store.value, tvm.ir.TensorLoad) for buffer in buffers):
            buffers.append(store.buffer)

    def if_reader(statement: Any) -> Any:
        return statement if any(map(statement.buffer.same_as, buffers[1:])) else None

    return _only(task, if_reader)


def _only(statement: Any, keep: Callable[[Any], Any]) -> Any:
    """What `keep` gives for the stores and the allocations, in their loops and conditions. None if that is nothing."""
    if isinstance(statement, tirx.BufferStore | tirx.AllocBuffer):
        return keep(statement)
    if isinstance(statement, tirx.SeqStmt):
        kept = [part for part in (_only(each, keep) for each in statement.seq) if part is not None]
        return tirx.stmt_seq(*kept) if kept else None
    if isinstance(statement, tirx.For):
        body = _only(statement.body, keep)
        return None if body is None else _with_body(statement, body)
    if isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
        body = _only(statement.then_case, keep)
        return None if body is None else tirx.IfThenElse(statement.condition, body, None)
    if not isinstance(statement, tirx.Evaluate):  # a prefetch
        raise AssertionError(f"a task with watched values holds a {type(statement).__name__}")
    return None


def _innermost(loops: Sequence[Any], kind: Any) -> Any:
    return next((loop for loop in loops if loop.kind == kind), None)


def _with_body(loop: Any, body: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)


def _serial(loop: Any) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)


def _watched(statement: Any) -> list[Expr]:
    return list(filter(_is_watched, find(statement, tvm.ir.Call)))


def _is_watched(call: Expr) -> bool:
    return is_marked(call, WATCHED)
