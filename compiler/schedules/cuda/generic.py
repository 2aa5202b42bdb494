"""A GPU schedule for any of TVM's functions, on tensors with any strides: a launch for each tensor that it computes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...codegen.formulas import Axis, Formula, intrinsic, points, substitute
from ...ir.kernel import arithmetic_dtype
from ...ir.sizes import bounds, typical
from ...ir.view import View
from ...target import CudaTarget
from ...te_ops.stages import Expr, index, unravel
from ..generic import on_views
from ..template import ceil_div

_FEWEST_TERMS = 32  # that are worth a thread
_LONGEST_FLOAT32_SUM = 1024


def schedule_generic(function: Any, views: Sequence[View], target: CudaTarget) -> Any:
    """One that computes its own addresses gets a thread for each iteration of its parallel loops."""
    scheduled = on_views(function, views, lambda formula: _launches(formula, target), lambda loop: loop)
    return tvm_ffi.structural_map(scheduled, (tvm.ir.Call, _in_float32))


def _launches(formula: Formula, gpu: CudaTarget) -> list[Any]:
    """A reduction with too few results to fill the GPU is cut into parts, which a later launch combines."""
    if not formula.reducer:
        return [_threads(formula.spatial, tirx.BufferStore(formula.target, formula.value, list(formula.indices)))]
    results, terms = points(formula.spatial), points(formula.reduced)
    parts = min(typical(terms) // _FEWEST_TERMS, gpu.multiprocessors * gpu.resident_threads // max(typical(results), 1))
    if parts < 4:
        return [_threads(formula.spatial, _reduction(formula))]

    # Neighbouring threads take neighbouring terms.
    part, step, dtype = Axis.new("part", parts), Axis.new("step", ceil_div(terms, parts)), _sum_dtype(formula)
    term = step.variable * parts + part.variable
    place = dict(zip((axis.variable for axis in formula.reduced), unravel(term, [a.extent for a in formula.reduced])))
    identity = formula.identity.astype(dtype)
    value = tirx.if_then_else(term < terms, substitute(formula.value, place).astype(dtype), identity)
    partial = tirx.decl_buffer([index(results * parts)], dtype, "partial")
    offset = index(0)
    for axis in (*formula.spatial, part):
        offset = offset * axis.extent + axis.variable
    first = Formula(partial, (offset,), value, (*formula.spatial, part), (step,), formula.reducer, identity)
    rest = replace(formula, value=tirx.BufferLoad(partial, [offset]), reduced=(part,), identity=identity)
    return [tirx.AllocBuffer(partial), _threads(first.spatial, _reduction(first)), *_launches(rest, gpu)]


def _sum_dtype(formula: Formula) -> str:
    return arithmetic_dtype(str(formula.value.ty.dtype))


def _reduction(formula: Formula) -> Any:
    assert formula.reducer
    dtype, at = _sum_dtype(formula), [index(0)]
    if dtype == "float32" and formula.reducer is tirx.Add and bounds(points(formula.reduced))[1] > _LONGEST_FLOAT32_SUM:
        dtype = "float64"
    total = tirx.decl_buffer([index(1)], dtype, "total", scope="local")
    add = tirx.BufferStore(total, formula.reducer(tirx.BufferLoad(total, at), formula.value.astype(dtype)), at)
    return tirx.stmt_seq(
        tirx.AllocBuffer(total),
        tirx.BufferStore(total, formula.identity.astype(dtype), at),
        _loops(formula.reduced, tirx.ForKind.SERIAL, add),
        tirx.BufferStore(
            formula.target, tirx.BufferLoad(total, at).astype(str(formula.target.dtype)), list(formula.indices)
        ),
    )


def _threads(axes: Sequence[Axis], body: Any) -> Any:
    """There is always a loop, since what is allocated outside all loops lies in device memory."""
    return _loops(axes or [Axis.new("only", 1)], tirx.ForKind.PARALLEL, body, {"voxc.launch": 1})


def _loops(axes: Sequence[Axis], kind: Any, body: Any, annotations: dict[str, int] | None = None) -> Any:
    for axis in reversed(axes):
        body = tirx.For(axis.variable, index(0), index(axis.extent), kind, body, None, annotations)
    return body


def _in_float32(call: Expr) -> Expr:
    """CUDA's functions of float16 are approximate."""
    name = intrinsic(call)
    if str(call.ty.dtype) != "float16" or name in ("if_then_else", "reinterpret") or name.startswith("voxc"):
        return call
    return tirx.call_intrin("float32", call.op, *(argument.astype("float32") for argument in call.args)).astype(
        "float16"
    )
