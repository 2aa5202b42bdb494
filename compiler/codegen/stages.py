"""What both code generators do: a lowered function's outermost loop nests become functions of plain pointers."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from ..ir.sizes import is_open, typical
from ..te_ops.open_sizes import atom_of, size_of
from .affine import affine
from .formulas import find

# An attribute of a function whose buffers have the right sizes already. TVM's bounds for them may be no open size.
AS_ALLOCATED = "voxc.as_allocated"
_HIDDEN = "voxc_hidden"


def lowered(function: Any, before_flattening: Sequence[Any], steps: Sequence[Any]) -> Any:
    """TVM's own pipeline, less the passes for its devices and its calling convention."""
    module = tvm.IRModule({"main": function})
    for step in (
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        *([] if AS_ALLOCATED in function.attrs else [tirx.transform.Apply(_compacted)]),
        *before_flattening,
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.Apply(_flattened_with_care),
        *steps,
        tirx.transform.RemoveNoOp(),
        tirx.transform.LowerIntrin(),
        tirx.transform.ConvertSSA(),
    ):
        module = step(module)
    return module["main"]


def _compacted(function: Any) -> Any:
    """TVM may shrink a workspace to bounds that are no open size, so it passes for a parameter meanwhile."""

    def with_root(own: Any, parameters: Sequence[Any], allocated: Sequence[Any]) -> Any:
        root = own.body.block
        block = s_tir.SBlock([], root.reads, root.writes, root.name_hint, root.body, None, allocated)
        return tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, block), attrs=own.attrs)

    def compacted(own: Any) -> Any:
        return s_tir.transform.CompactBufferAllocation()(tvm.IRModule({"main": own}))["main"]

    allocated = list(function.body.block.alloc_buffers) if isinstance(function.body, s_tir.SBlockRealize) else []
    if not (kept := [own for own in allocated if is_open(buffer_bytes(own))]):
        return compacted(function)
    others = [own for own in allocated if not any(map(own.same_as, kept))]
    result = compacted(with_root(function, [*function.params, *kept], others))
    return with_root(result, function.params, [*kept, *result.body.block.alloc_buffers])


def _flattened_with_care(function: Any) -> Any:
    """TVM's pass simplifies indices too, and may drop the offset of one that is divided, as in a roll or a flip."""

    def hide(division: Any) -> Any:
        if "int" not in str(division.ty.dtype) or all(map(atom_of, find(division.a, tvm.ir.Var))):
            return division
        dividend = affine(division.a, {})
        is_plain = dividend.constant == 0 and all(typical(step) > 0 for step in dividend.terms.values())
        return division if is_plain else tirx.call_pure_extern(str(division.ty.dtype), _HIDDEN, division)

    def show(call: Any) -> Any:
        return call.args[1] if len(call.args) == 2 and _is_hiding(call.args[0]) else call

    hidden = tvm_ffi.structural_map(function, ((tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod), hide))
    flat = tirx.transform.FlattenBuffer()(tvm.IRModule({"main": hidden}))["main"]
    return tvm_ffi.structural_map(flat, (tvm.ir.Call, show))


def _is_hiding(name: Any) -> bool:
    return isinstance(text := getattr(name, "value", None), str) and text == _HIDDEN


def parts_of(function: Any) -> tuple[list[Any], list[Any], list[Any]]:
    """Its workspaces, the declarations that every nest needs, and the nests."""
    statements = statements_of(function.body)
    workspaces = [statement.buffer for statement in statements if isinstance(statement, tirx.AllocBuffer)]
    aliases = [statement for statement in statements if isinstance(statement, tirx.DeclBuffer | tirx.Bind)]
    return (
        workspaces,
        aliases,
        [s for s in statements if not isinstance(s, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind)],
    )


def statements_of(statement: Any) -> list[Any]:
    if isinstance(statement, tirx.SeqStmt):
        return [leaf for child in statement.seq for leaf in statements_of(child)]
    return [statement]


def parallel_loops(nest: Any) -> tuple[list[Any], Any]:
    """The outermost ones, and their body."""
    loops = []
    while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.PARALLEL:
        loops.append(nest)
        nest = nest.body
    return loops, nest


def with_innermost_body(loops: Sequence[Any], body: Any) -> Any:
    for loop in reversed(loops):
        body = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
    return body


def bindings(loops: list[Any], number: Any) -> list[Any]:
    """The loops' variables, from the number of an iteration."""
    bound = []
    for loop in reversed(loops):
        dtype = str(number.ty.dtype)
        extent = (
            tirx.const(int(loop.extent), dtype) if isinstance(loop.extent, tirx.IntImm) else loop.extent.astype(dtype)
        )
        is_whole = loop is loops[0] and not isinstance(extent, tirx.IntImm)  # no compiler would see that
        value = number if is_whole else tirx.Mod(number, extent)
        bound.append(tirx.Bind(loop.loop_var, value.astype(str(loop.loop_var.ty.dtype))))
        number = tirx.Div(number, extent)
    return bound


def on_pointers(buffers: list[Any], statements: list[Any]) -> tuple[list[Any], Any]:
    pointers = [tirx.Var(buffer.name, tvm.ir.PointerType(tvm.ir.PrimType(str(buffer.dtype)))) for buffer in buffers]
    return pointers, tirx.stmt_seq(*(tirx.DeclBuffer(own, data=at) for own, at in zip(buffers, pointers)), *statements)


def buffer_bytes(buffer: Any) -> int:
    return math.prod(map(size_of, buffer.shape)) * int(tvm.DataType(str(buffer.dtype)).itemsize)
