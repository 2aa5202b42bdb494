"""Stores a large result past the caches, so that memory is not first read for lines that are then overwritten whole.

Such a store cannot be read back cheaply, so a task takes a norm's statistics from a copy in its scratch.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te_ops.functions import dtype_of
from ..te_ops.stages import COPIED, STREAMED, Expr, index
from .formulas import find, is_marked
from .stages import parallel_loops, statements_of, with_innermost_body

_STORE, _FENCE = "voxc_stream", "voxc_fence"
# A caller's array need not be aligned, and such a store must be.
_STORE_DEFINITION = """
define linkonce_odr i32 @{name}(ptr %to, {vector} %value) {{
  %address = ptrtoint ptr %to to i64
  %offset = and i64 %address, {last}
  %is_aligned = icmp eq i64 %offset, 0
  br i1 %is_aligned, label %streamed, label %plain, !prof !{{!"branch_weights", i32 1000, i32 1}}
streamed:
  store {vector} %value, ptr %to, align {size}, !nontemporal !{{i32 1}}
  ret i32 0
plain:
  store volatile {vector} %value, ptr %to, align 1
  ret i32 0
}}
"""
_FENCE_DEFINITION = f"define linkonce_odr i32 @{_FENCE}() {{\n  fence seq_cst\n  ret i32 0\n}}\n"


def without_streams(function: Any) -> Any:
    def plain(call: Expr) -> Expr:
        return call.args[0] if is_marked(call, STREAMED) or is_marked(call, COPIED) else call

    return tvm_ffi.structural_map(function, (tvm.ir.Call, plain))


def with_copies(function: Any) -> Any:
    """It goes before the loops become vectors. The tasks that mend a result read it where it lies."""
    nests = [
        _with_copy(nest) if _marked(nest, STREAMED) else without_streams(nest) for nest in statements_of(function.body)
    ]
    return tirx.PrimFunc(function.params, tirx.stmt_seq(*nests), attrs=function.attrs)


def with_streams(function: Any) -> Any:
    """It goes after unrolling."""

    def streamed(store: Any) -> Any:
        if not is_marked(store.value, STREAMED):
            return store
        (at,), value = store.indices, store.value.args[0]
        if not isinstance(at, tirx.Ramp) or getattr(at.stride, "value", None) != 1:
            return tirx.BufferStore(store.buffer, value, [at])
        words = tirx.reinterpret(f"uint32x{_bytes(value) // 4}", value)
        address = tirx.address_of(tirx.BufferLoad(store.buffer, [at.base]))
        return tirx.Evaluate(tirx.call_extern("int32", f"{_STORE}_{_bytes(value)}", address, words))

    return tvm_ffi.structural_map(function, (tirx.BufferStore, streamed))


def fenced(task: Any) -> Any:
    """With the definitions of its stores. They are not ordered, so another thread sees them only after a fence."""
    names = {
        name for call in find(task, tvm.ir.Call) if call.args and _is_store(name := getattr(call.args[0], "value", ""))
    }
    if not names:
        return task
    sizes = {name: int(name.rpartition("_")[2]) for name in sorted(names)}
    stores = (
        _STORE_DEFINITION.format(name=name, vector=f"<{size // 4} x i32>", size=size, last=size - 1)
        for name, size in sizes.items()
    )
    body = tirx.stmt_seq(task, tirx.Evaluate(tirx.call_extern("int32", _FENCE)))
    return tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm("".join([*stores, _FENCE_DEFINITION])), body)


def _with_copy(nest: Any) -> Any:
    (store,) = (store for store in find(nest, tirx.BufferStore) if is_marked(store.value, STREAMED))
    value, place, count = store.value.args
    copy, is_read = tirx.decl_buffer([index(int(count))], dtype_of(value), "copy", scope="local"), _marked(nest, COPIED)

    def stored(statement: Any) -> Any:
        if not is_marked(getattr(statement, "value", None), STREAMED):
            return statement
        source = tirx.BufferLoad(copy, [place]) if is_read else value
        streamed = tirx.BufferStore(store.buffer, tirx.call_intrin(dtype_of(value), STREAMED, source), store.indices)
        return tirx.stmt_seq(tirx.BufferStore(copy, value, [place]), streamed) if is_read else streamed

    def loaded(call: Expr) -> Expr:
        return tirx.BufferLoad(copy, [call.args[1]]) if is_marked(call, COPIED) else call

    def unless_of_result(prefetch: Any) -> Any:
        is_of_result = any(load.source.same_as(store.buffer) for load in find(prefetch.value, tvm.ir.TensorLoad))
        return tirx.Evaluate(0) if is_of_result else prefetch

    loops, task = parallel_loops(nest)
    task = tvm_ffi.structural_map(task, (tirx.BufferStore, stored))
    task = tvm_ffi.structural_map(task, [(tvm.ir.Call, loaded), (tirx.Evaluate, unless_of_result)])
    return with_innermost_body(loops, tirx.stmt_seq(tirx.AllocBuffer(copy), task) if is_read else task)


def _marked(nest: Any, marker: str) -> bool:
    return any(is_marked(call, marker) for call in find(nest, tvm.ir.Call))


def _is_store(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_STORE)


def _bytes(value: Expr) -> int:
    dtype = tvm.DataType(dtype_of(value))
    return int(dtype.lanes * dtype.bits // 8)
