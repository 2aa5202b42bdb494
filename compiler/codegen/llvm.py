"""From a scheduled function to object code: one plain C function for each parallel loop.

Threads and scratch come from the caller, so the code needs nothing of TVM's runtime.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.tirx.build import codegen_build

from ..ir.program import KernelCode, Stage
from ..target import CpuTarget
from .guards import lower_guards
from .lanes import suit_instructions
from .named_values import without_lets
from .safety import scalar_if_it_must_be

# The whole register file of AVX-512. A buffer no larger stays on the stack, where LLVM can keep it in registers.
_STACK_BYTES = 2048


def compile_function(function: Any, target: CpuTarget, symbol: str, dump: Path | None = None) -> KernelCode:
    native, stages, workspaces = build(function, target, symbol)
    if dump:
        (dump / f"{symbol}.tir.py").write_text(function.script(), encoding="utf-8")
        (dump / f"{symbol}.s").write_text(native.inspect_source("asm"), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        native.write_to_file(str(path), "o")
        return KernelCode(path.read_bytes(), stages, workspaces)


def build(function: Any, target: CpuTarget, symbol: str) -> tuple[Any, tuple[Stage, ...], tuple[int, ...]]:
    """TVM's LLVM module, its stages, and the bytes of each workspace."""
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu})
    lowered = _lower(function.with_attr("target", llvm), target)
    statements = _flatten(lowered.body)
    workspaces = [statement.buffer for statement in statements if isinstance(statement, tirx.AllocBuffer)]
    aliases = [statement for statement in statements if isinstance(statement, tirx.DeclBuffer | tirx.Bind)]
    nests = [s for s in statements if not isinstance(s, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind)]

    functions, stages = {}, []
    for number, nest in enumerate(nests):
        task = tirx.Var("task", "int64")
        body, tasks = _one_task(nest, task)
        body, scratch = _hoist_scratch(body)
        name = f"{symbol}_{number}"
        attributes = {"global_symbol": name, "tirx.noalias": True, "target": llvm}
        functions[name] = _with_pointers(task, [*lowered.params, *workspaces, *scratch], [*aliases, body], attributes)
        stages.append(Stage(name, tasks, tuple(map(buffer_bytes, scratch))))
    return codegen_build(tvm.IRModule(functions), llvm), tuple(stages), tuple(map(buffer_bytes, workspaces))


def _lower(function: Any, target: CpuTarget) -> Any:
    """TVM's own pipeline, less the passes for devices and the packed calling convention."""
    module = tvm.IRModule({"main": function})
    for step in (
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
        tirx.transform.StmtSimplify(),
        tirx.transform.Apply(lambda own: tvm_ffi.structural_map(own, (tirx.For, scalar_if_it_must_be))),
        tirx.transform.VectorizeLoop(True),
        tirx.transform.Apply(without_lets),
        tirx.transform.UnrollLoop(),
        tirx.transform.StmtSimplify(),
        tirx.transform.Apply(lambda unrolled: suit_instructions(unrolled, target)),
        tirx.transform.Apply(lower_guards),
        tirx.transform.RemoveNoOp(),
        tirx.transform.LowerIntrin(),
        tirx.transform.ConvertSSA(),
    ):
        module = step(module)
    return module["main"]


def _flatten(statement: Any) -> list[Any]:
    if isinstance(statement, tirx.SeqStmt):
        return [leaf for child in statement.seq for leaf in _flatten(child)]
    return [statement]


def _one_task(nest: Any, task: Any) -> tuple[Any, int]:
    """The body of the outermost parallel loops, and the number of their iterations."""
    loops = []
    while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.PARALLEL:
        loops.append(nest)
        nest = nest.body
    bindings, rest = [], task.astype("uint64")
    for loop in reversed(loops):
        extent = tirx.const(int(loop.extent), "uint64")
        bindings.append(tirx.Bind(loop.loop_var, tirx.Mod(rest, extent).astype(str(loop.loop_var.ty.dtype))))
        rest = tirx.Div(rest, extent)

    def serial(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    body = tvm_ffi.structural_map(nest, (tirx.For, serial))
    return tirx.stmt_seq(*bindings, body), math.prod(int(loop.extent) for loop in loops)


def _hoist_scratch(body: Any) -> tuple[Any, list[Any]]:
    scratch = []

    def hoist(allocation: Any) -> Any:
        if buffer_bytes(allocation.buffer) <= _STACK_BYTES:
            return allocation
        scratch.append(allocation.buffer)
        return tirx.Evaluate(0)

    return tvm_ffi.structural_map(body, (tirx.AllocBuffer, hoist)), scratch


def buffer_bytes(buffer: Any) -> int:
    return math.prod(int(size) for size in buffer.shape) * int(tvm.DataType(str(buffer.dtype)).itemsize)


def _with_pointers(task: Any, buffers: list[Any], statements: list[Any], attributes: dict[str, Any]) -> Any:
    pointers = [tirx.Var(buffer.name, tvm.ir.PointerType(tvm.ir.PrimType(str(buffer.dtype)))) for buffer in buffers]
    declarations = [tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in zip(buffers, pointers)]
    body = tirx.stmt_seq(*declarations, *statements, tirx.Return(tirx.const(0, "int32")))
    return tirx.PrimFunc([task, *pointers], body, tvm.ir.PrimType("int32")).with_attrs(attributes)
