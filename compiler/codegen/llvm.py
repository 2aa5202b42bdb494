"""From a scheduled function to object code: one plain C function for each parallel loop.

Threads and scratch come from the caller, so the code needs nothing of TVM's runtime.
"""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from ..ir.operators import Shape
from ..ir.program import KernelCode, Stage
from ..ir.sizes import Size, of_atom
from ..target import CpuTarget
from ..te_ops.open_sizes import size_of, variable
from .any_size import atoms_in, with_rare_sizes_apart, with_tails_apart, without_divisions
from .guards import lower_guards
from .lanes import suit_instructions
from .named_values import without_lets
from .safety import scalar_if_it_must_be
from .stages import bindings, buffer_bytes, lowered, on_pointers, parallel_loops, parts_of

# The whole register file of AVX-512. A buffer no larger stays on the stack, where LLVM can keep it in registers.
_STACK_BYTES = 2048


def compile_function(function: Any, target: CpuTarget, symbol: str, dump: Path | None = None) -> KernelCode:
    native, stages, workspaces, sizes = build(function, target, symbol)
    if dump:
        (dump / f"{symbol}.tir.py").write_text(function.script(), encoding="utf-8")
        (dump / f"{symbol}.s").write_text(native.inspect_source("asm"), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        native.write_to_file(str(path), "o")
        return KernelCode(path.read_bytes(), stages, workspaces, sizes=sizes)


def build(function: Any, target: CpuTarget, symbol: str) -> tuple[Any, tuple[Stage, ...], Shape, Shape]:
    """TVM's LLVM module, its stages, the bytes of each workspace, and the open sizes that each stage takes."""
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu})
    function = _lower(function.with_attr("target", llvm), target)
    workspaces, aliases, nests = parts_of(function)
    atoms = atoms_in(function.body)

    functions, stages = {}, []
    for number, nest in enumerate(nests):
        task = tirx.Var("task", "int64")
        body, tasks = _one_task(nest, task)
        body, scratch = _hoist_scratch(body)
        name = f"{symbol}_{number}"
        attributes = {"global_symbol": name, "tirx.noalias": True, "target": llvm}
        buffers, statements = (
            [*function.params, *workspaces, *scratch],
            [*aliases, body, tirx.Return(tirx.const(0, "int32"))],
        )
        pointers, body = on_pointers(buffers, statements)
        parameters = [task, *pointers, *map(variable, atoms)]
        functions[name] = tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32")).with_attrs(attributes)
        stages.append(Stage(name, tasks, tuple(map(buffer_bytes, scratch))))
    native = codegen_build(tvm.IRModule(functions), llvm)
    return native, tuple(stages), tuple(map(buffer_bytes, workspaces)), tuple(map(of_atom, atoms))


def _lower(function: Any, target: CpuTarget) -> Any:
    def if_open(rewrite: Callable[[Any], Any]) -> list[Any]:
        return [tirx.transform.Apply(rewrite)] if has_open_sizes else []

    has_open_sizes = bool(atoms_in(function.body))
    steps = [
        *if_open(with_rare_sizes_apart),
        tirx.transform.StmtSimplify(),
        *if_open(with_tails_apart),
        tirx.transform.Apply(lambda own: tvm_ffi.structural_map(own, (tirx.For, scalar_if_it_must_be))),
        tirx.transform.VectorizeLoop(True),
        tirx.transform.Apply(without_lets),
        tirx.transform.UnrollLoop(),
        tirx.transform.StmtSimplify(),
        tirx.transform.Apply(lambda unrolled: suit_instructions(unrolled, target)),
        tirx.transform.Apply(lower_guards),
        *if_open(without_divisions),
    ]
    return lowered(function, [], steps)


def _one_task(nest: Any, task: Any) -> tuple[Any, int]:
    """The body of the outermost parallel loops, and the number of their iterations."""
    loops, nest = parallel_loops(nest)

    def serial(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    body = tvm_ffi.structural_map(nest, (tirx.For, serial))
    tasks = math.prod(size_of(loop.extent) for loop in loops)
    return tirx.stmt_seq(*bindings(loops, task.astype("uint64")), body), tasks


def _hoist_scratch(body: Any) -> tuple[Any, list[Any]]:
    scratch = []

    def hoist(allocation: Any) -> Any:
        if isinstance(size := buffer_bytes(allocation.buffer), Size):
            raise AssertionError(f"the scratch {allocation.buffer.name} of a task has an open size, {size}")
        if size <= _STACK_BYTES:
            return allocation
        scratch.append(allocation.buffer)
        return tirx.Evaluate(0)

    return tvm_ffi.structural_map(body, (tirx.AllocBuffer, hoist)), scratch
