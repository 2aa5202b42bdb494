"""From a scheduled function to object code: one plain C function for each parallel loop.

Threads and scratch come from the caller, so the code needs nothing of TVM's runtime.
"""

import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from ..ir.operators import Shape
from ..ir.program import KernelCode, Role, Stage
from ..ir.sizes import Size, of_atom
from ..target import CpuTarget
from ..te_ops.open_sizes import size_of, variable
from ..te_ops.stages import DOT, PAIR, ROUNDED, STREAMED, UNZIPPED, ZIPPED
from .alarms import MEND, kept_rolled, role_of, with_alarm
from .any_size import atoms_in, with_rare_sizes_apart, with_tails_apart, without_divisions
from .bfloat16 import llvm_features, with_instructions, with_plain_rounding, with_wrappers
from .formulas import find
from .guards import lower_guards
from .lanes import suit_instructions
from .named_values import without_lets
from .safety import scalar_if_it_must_be
from .stages import bindings, buffer_bytes, lowered, on_pointers, parallel_loops, parts_of, statements_of
from .streams import fenced, with_copies, with_streams, without_streams

# The whole register file of AVX-512. A buffer no larger stays on the stack, where LLVM can keep it in registers.
_STACK_BYTES = 2048


class _Nest(NamedTuple):
    arguments: Sequence[Any]
    aliases: list[Any]
    body: Any
    role: Role


def compile_function(function: Any, target: CpuTarget, symbol: str, dump: Path | None = None) -> KernelCode:
    native, stages, workspaces, sizes = build(function, target, symbol)
    if dump:
        scripts = (part.script() for part in _parts(function))
        (dump / f"{symbol}.tir.py").write_text("\n\n".join(scripts), encoding="utf-8")
        (dump / f"{symbol}.s").write_text(native.inspect_source("asm"), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        native.write_to_file(str(path), "o")
        return KernelCode(path.read_bytes(), stages, workspaces, sizes=sizes)


def build(function: Any, target: CpuTarget, symbol: str) -> tuple[Any, tuple[Stage, ...], Shape, Shape]:
    """TVM's LLVM module, its stages, the bytes of each workspace, and the open sizes that each stage takes."""
    processor = {"mtriple": target.triple, "mcpu": target.cpu, "mattr": llvm_features(target.bfloat16_dot)}
    llvm = tvm.target.Target({"kind": "llvm", **processor})
    function, *mends = (part.with_attr("target", llvm) for part in _parts(function))
    function, mends = _lower(function, target, watches=bool(mends)), [_lower(mend, target) for mend in mends]
    workspaces, aliases, bodies = parts_of(function)
    nests = [_Nest(function.params, aliases, body, role_of(body) if mends else "works") for body in bodies]
    for mend in mends:  # after the first that follows the alarm, which marks the results to replace
        after = [nest.role for nest in nests].index("mends") + 1
        nests.insert(after, _as_one_nest(mend))
        if nests[after - 2].role != "watches":
            raise AssertionError(f"no stage of {symbol} is known to raise the alarm")
    atoms = atoms_in(tirx.stmt_seq(*(part.body for part in (function, *mends))))

    functions, stages = {}, []
    for number, (arguments, aliases, nest, role) in enumerate(nests):
        task = tirx.Var("task", "int64")
        body, tasks = _one_task(kept_rolled(nest) if role == "mends" else nest, task)
        body, scratch = _hoist_scratch(body)
        name = f"{symbol}_{number}"
        attributes = {"global_symbol": name, "tirx.noalias": True, "target": llvm}
        buffers, statements = (
            [*arguments, *workspaces, *scratch],
            [*aliases, fenced(body) if target.streams_stores else body, tirx.Return(tirx.const(0, "int32"))],
        )
        pointers, body = on_pointers(buffers, statements)
        body = with_wrappers(body, target.bfloat16_dot)
        parameters = [task, *pointers, *map(variable, atoms)]
        functions[name] = tirx.PrimFunc(parameters, body, tvm.ir.PrimType("int32")).with_attrs(attributes)
        stages.append(Stage(name, tasks, tuple(map(buffer_bytes, scratch)), role))
    native = codegen_build(tvm.IRModule(functions), llvm)
    return native, tuple(stages), tuple(map(buffer_bytes, workspaces)), tuple(map(of_atom, atoms))


def _parts(function: Any) -> list[Any]:
    """The function itself, and any that mends its result."""
    return [function.without_attr(MEND), function.attrs[MEND]] if MEND in function.attrs else [function]


def _as_one_nest(mend: Any) -> _Nest:
    """If it is only one task, its scratch and its loops are outermost."""
    statements = statements_of(mend.body)
    aliases = [statement for statement in statements if isinstance(statement, tirx.DeclBuffer)]
    work = [statement for statement in statements if not isinstance(statement, tirx.DeclBuffer)]
    return _Nest(mend.params, aliases, tirx.stmt_seq(*work), "mends")


def _lower(function: Any, target: CpuTarget, *, watches: bool = False) -> Any:
    def if_open(rewrite: Callable[[Any], Any]) -> list[Any]:
        return [tirx.transform.Apply(rewrite)] if has_open_sizes else []

    def if_marked(markers: Collection[str], rewrite: Callable[[Any], Any]) -> list[Any]:
        """A rewrite calls Python for each node of its kind, which would slow every compile."""
        return [] if called.isdisjoint(markers) else [tirx.transform.Apply(rewrite)]

    has_open_sizes = bool(atoms_in(function.body))
    called = {getattr(call.op, "name", "") for call in find(function.body, tvm.ir.Call)}
    steps = [
        *[tirx.transform.Apply(with_alarm)] * watches,
        *if_marked([STREAMED], with_copies if target.streams_stores else without_streams),
        *if_marked([ROUNDED], with_plain_rounding) * (not llvm_features(target.bfloat16_dot)),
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
        *if_marked([STREAMED], with_streams) * target.streams_stores,
        *if_marked(
            [ROUNDED, PAIR, DOT, ZIPPED, UNZIPPED], lambda unrolled: with_instructions(unrolled, target.bfloat16_dot)
        ),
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
