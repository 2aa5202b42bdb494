"""Guarded loads, once they are vectors, as masked loads."""

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te_ops.stages import GUARDED, index
from .formulas import terms_of

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_FAR = 1 << 30  # beyond any lane's offset


def lower_guards(function: Any) -> Any:
    return tvm_ffi.structural_map(function, [(tvm.ir.Call, _lower_guard), (_COMPARISONS, _compare_in_32_bits)])


def _compare_in_32_bits(comparison: Any) -> Any:
    """Compare lane numbers with one scalar. TVM would build a vector of 64-bit indices, an element at a time."""
    sides = (comparison.a, comparison.b)
    ramp, limit = sides if isinstance(comparison.a, tirx.Ramp) else sides[::-1]
    if not (isinstance(ramp, tirx.Ramp) and isinstance(ramp.stride, tirx.IntImm) and isinstance(limit, tirx.Broadcast)):
        return comparison
    if abs(ramp.stride.value) * int(ramp.lanes) >= _FAR:
        return comparison
    distance = limit.value.astype("int64") - ramp.base.astype("int64")
    bound = tirx.Broadcast(tirx.max(tirx.min(distance, index(_FAR)), index(-_FAR)).astype("int32"), ramp.lanes)
    lanes = tirx.Ramp(tirx.const(0, "int32"), tirx.const(ramp.stride.value, "int32"), ramp.lanes)
    return type(comparison)(*((lanes, bound) if ramp is sides[0] else (bound, lanes)))


def _lower_guard(call: Any) -> Any:
    if not isinstance(call.op, tvm.ir.Op) or call.op.name != GUARDED:
        return call
    condition, load = call.args
    dtype = tvm.DataType(str(call.ty.dtype))
    zero = tirx.const(0, str(dtype.with_lanes(1)))
    if dtype.lanes > 1:
        zero = tirx.Broadcast(zero, dtype.lanes)
    if dtype.lanes == 1:
        return tirx.if_then_else(condition, load, zero)
    # What holds for all lanes alike is a branch. LLVM can miscompile a mask that mixes it with constant lanes.
    terms = terms_of(condition)
    by_lane = [term for term in terms if not isinstance(term, tirx.Broadcast)]
    uniform = [term.value for term in terms if isinstance(term, tirx.Broadcast)]
    value = _masked(functools.reduce(tirx.And, by_lane), load, zero) if by_lane else load
    return tirx.if_then_else(functools.reduce(tirx.And, uniform), value, zero) if uniform else value


def _masked(condition: Any, load: Any, zero: Any) -> Any:
    dtype = tvm.DataType(str(load.ty.dtype))
    if isinstance(load, tirx.Broadcast):  # every lane reads one place, which an axis of size 1 makes valid
        return tirx.Select(condition, load, zero)
    (where,) = load.indices
    if isinstance(where, tirx.Ramp) and isinstance(where.stride, tirx.IntImm) and where.stride.value == 1:
        # Bound outside the select, or LLVM makes it a plain load.
        masked = tirx.Var("masked", str(dtype))
        read = tirx.op.masked_load(str(dtype), load.source, where, condition)
        return tirx.Let(masked, read, tirx.Select(condition, masked, zero))
    first = tirx.Broadcast(tirx.const(0, "int64"), dtype.lanes)
    return tirx.Select(condition, tirx.BufferLoad(load.source, [tirx.Select(condition, where, first)]), zero)
