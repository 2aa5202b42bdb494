"""Rewrites of vector code for processors that multiply by lane, and for those that have no masked loads."""

from collections import defaultdict
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..target import CpuTarget
from ..te_ops.stages import GUARDED

Expr = Any

_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def suit_instructions(function: Any, target: CpuTarget) -> Any:
    """It goes after unrolling, and before the guards are lowered."""
    if target.multiply_by_lane:
        function = tvm_ffi.structural_map(function, (tirx.For, lambda loop: _share_loads(loop, target.vector_bytes)))
    if not target.masked_loads:
        function = tvm_ffi.structural_map(function, (tvm.ir.Call, _skip_mask_inside))
    return function


def _share_loads(loop: Any, vector_bytes: int) -> Any:
    """Where an inner loop broadcasts neighbouring scalars, load them as one vector, and multiply by its lanes.

    Such a vector holds only what the loop reads in any case, so it never reaches outside a buffer.
    """
    statements = loop.body.seq if isinstance(loop.body, tirx.SeqStmt) else [loop.body]
    if not all(isinstance(statement, tirx.BufferStore | tirx.Evaluate) for statement in statements):
        return loop
    stores = [statement for statement in statements if isinstance(statement, tirx.BufferStore)]
    offsets: dict[tuple[Any, Structure], set[int]] = defaultdict(set)
    for store in stores:
        for factor in _factors(store.value):
            if (load := _broadcast_load(factor)) is not None:
                base, offset = _split_offset(load.indices[0])
                offsets[load.source, base].add(offset)

    def from_lane(broadcast: Any) -> Any:
        if (load := _broadcast_load(broadcast)) is None:
            return broadcast
        base, offset = _split_offset(load.indices[0])
        widest = vector_bytes // int(tvm.DataType(str(load.ty.dtype)).itemsize)
        start, lanes = _vector_around(offset, offsets.get((load.source, base), set()), widest)
        if lanes == 1:
            return broadcast
        first = base.expression + start
        vector = tirx.BufferLoad(load.source, [tirx.Ramp(first, tirx.const(1, str(first.ty.dtype)), lanes)])
        return tirx.Broadcast(tirx.Shuffle([vector], [offset - start]), broadcast.lanes)

    if not offsets:
        return loop
    body = tvm_ffi.structural_map(loop.body, (tirx.Broadcast, from_lane))
    return tirx.For(loop.loop_var, loop.min, hidden(loop.extent), loop.kind, body)


def hidden(extent: Expr) -> Expr:
    """LLVM would unroll a short reduction whole, hoist its broadcasts out of the loop around it, and spill them."""
    fenced = tirx.call_llvm_pure_intrin("float64", "llvm.arithmetic.fence", extent.astype("float64"))
    return fenced.astype(str(extent.ty.dtype))


def _factors(value: Expr) -> list[Expr]:
    """Of `total + a * b`."""
    return [value.b.a, value.b.b] if isinstance(value, tirx.Add) and isinstance(value.b, tirx.Mul) else []


def _broadcast_load(value: Expr) -> Expr | None:
    """Only of floats: their multiply-add by lane takes any register."""
    is_load = isinstance(value, tirx.Broadcast) and isinstance(value.value, tvm.ir.TensorLoad)
    return value.value if is_load and str(value.value.ty.dtype) in ("float32", "float64") else None


class Structure:
    """An expression, compared by its structure."""

    def __init__(self, expression: Expr) -> None:
        self.expression = expression

    def __hash__(self) -> int:
        return int(tvm_ffi.structural_hash(self.expression))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and bool(tvm_ffi.structural_equal(self.expression, other.expression))


def _split_offset(index: Expr) -> tuple[Structure, int]:
    """The simplifier leaves an index's constant term last."""
    if isinstance(index, tirx.Add) and isinstance(index.b, tirx.IntImm):
        return Structure(index.a), int(index.b)
    return Structure(index), 0


def _vector_around(offset: int, offsets: set[int], lanes: int) -> tuple[int, int]:
    """The start and the lanes of the load that holds `offset`. A run is cut into whole vectors, then into halves."""
    if offset not in offsets:
        return offset, 1
    start = offset
    while start - 1 in offsets:
        start -= 1
    while True:
        start += (offset - start) // lanes * lanes
        if offsets.issuperset(range(start, start + lanes)):
            return start, lanes
        lanes //= 2


def _skip_mask_inside(call: Any) -> Any:
    """A masked load becomes a branch for each lane. Only a vector on a border needs that."""
    if not isinstance(call.op, tvm.ir.Op) or call.op.name != GUARDED:
        return call
    condition, load = call.args
    is_uniform = tvm.DataType(str(call.ty.dtype)).lanes == 1 or isinstance(condition, tirx.Broadcast)
    if is_uniform or (inside := _in_every_lane(condition)) is None:
        return call
    return tirx.if_then_else(inside, load, call)


def _in_every_lane(condition: Expr) -> Expr | None:
    """A comparison of linear indices holds in every lane if it holds in the first and the last."""
    if isinstance(condition, tirx.Broadcast):
        return condition.value
    if isinstance(condition, tirx.And):
        a, b = _in_every_lane(condition.a), _in_every_lane(condition.b)
        return None if a is None or b is None else tirx.And(a, b)
    if not isinstance(condition, _COMPARISONS):
        return None
    sides = (condition.a, condition.b)
    if not all(isinstance(side, tirx.Ramp | tirx.Broadcast) for side in sides):
        return None
    return tirx.And(*(type(condition)(*ends) for ends in zip(*map(_ends, sides))))


def _ends(vector: Expr) -> tuple[Expr, Expr]:
    if isinstance(vector, tirx.Broadcast):
        return vector.value, vector.value
    return vector.base, vector.base + vector.stride * (int(vector.lanes) - 1)
