"""Compiles the job's kernels for one device. They know only a head's features, so models share them in the cache."""

import base64
import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from ..cache import cached
from ..codegen.cuda import THREADS, kernel_definition, with_calls_spelt_out
from ..codegen.named_values import without_lets
from ..ir.program import Features, Head, Job, JobKernel
from ..target import CpuTarget, CudaTarget, Device
from . import rows, voxels
from .statements import Arguments, Work, named, steps

Definition = Callable[[Arguments], Work]


def build_job(head: Head | None, target: Device) -> Job:
    kernels = [_compiled(name, definition, None, target) for name, definition in _for_any_model(target).items()]
    if head:
        kernels += [_compiled(*each, head.features, target) for each in _for_head(head.features, target).items()]
    on_gpu = isinstance(target, CudaTarget)
    facts = {"lanes": _lanes(target), "most_classes": rows.MOST_CLASSES, "row_floats": rows.ROW_FLOATS}
    return Job(tuple(kernels), facts | {"scratch_bytes": 0 if on_gpu else rows.SCRATCH_BYTES}, head)


def _lanes(target: Device) -> int:
    return voxels.LANES if isinstance(target, CudaTarget) else target.vector_bytes // 4


def _form(name: str, target: Device, **settings: Any) -> Definition:
    """Of a kernel that has one for each kind of device."""
    if isinstance(target, CudaTarget):
        return functools.partial(getattr(voxels, name), **settings)
    return functools.partial(getattr(rows, name), **settings, width=_lanes(target))


def _for_any_model(target: Device) -> dict[str, Definition]:
    kernels = {name: _form(name, target) for name in ("resample", "cut", "activate", "label", "paint", "sample")}
    kernels |= {name: _form(name, target, features=None, has_head=False) for name in ("weigh", "judge")}
    kernels |= {"add_fold": voxels.add_fold} if isinstance(target, CudaTarget) else {}
    return kernels | {"finish": _form("finish", target, features=None)}


def _for_head(features: Features, target: Device) -> dict[str, Definition]:
    return {
        "weigh_head": _form("weigh", target, features=features, has_head=True),
        "judge_head": _form("judge", target, features=features, has_head=True),
        "weigh_features": _form("weigh", target, features=features, has_head=False),
        "finish_features": _form("finish", target, features=features),
    }


def _compiled(name: str, definition: Definition, features: Features | None, target: Device) -> JobKernel:
    def compile_() -> bytes:
        work = definition(arguments := Arguments())
        types = ["int64_t" if isinstance(word.ty, tvm.ir.PrimType) else "void *" for word in arguments.variables]
        extents = [next(n for n, word in enumerate(arguments.variables) if word.same_as(each)) for each in work.extents]
        if isinstance(target, CudaTarget):
            code = _for_gpu(f"job_{name}", arguments, work, types, target)
        else:
            code = _for_processor(f"job_{name}", arguments, work, target)
        return json.dumps([base64.b64encode(code).decode(), types, extents]).encode()

    code, types, extents = json.loads(cached("kernel", repr(("job", name, features, target)), compile_))
    return JobKernel(name, base64.b64decode(code), tuple(types), tuple(extents))


def _at_point(number: Any, work: Work) -> Any:
    """The body at that point of the grid, counted with the last axis fastest."""

    def unravelled(rest: Any, position: Sequence[Any]) -> Any:
        if len(position) == len(work.extents) - 1:
            return work.body(rest.astype("int64"), *position)
        extent = work.extents[-1 - len(position)].astype("uint64")
        parts = [tirx.Div(rest, extent), tirx.Mod(rest, extent).astype("int64")]
        return named(parts, lambda outer, inner: unravelled(outer, [inner, *position]))

    return unravelled(number, [])


def _lowered(function: Any, target: Any, rewrites: Sequence[Callable[[Any], Any]] = ()) -> Any:
    """The statements are written as they should run, so no pass simplifies them."""
    passes = [
        tirx.transform.ConvertSSA(),
        tirx.transform.VectorizeLoop(True),
        *map(tirx.transform.Apply, (without_lets, *rewrites)),
        tirx.transform.LowerIntrin(),
        tirx.transform.ConvertSSA(),
    ]
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function.with_attr("target", target)}))["main"]


def _for_processor(symbol: str, arguments: Arguments, work: Work, target: CpuTarget) -> bytes:
    task = tirx.Var("task", "int64")
    body = steps(*arguments.declarations, _at_point(task.astype("uint64"), work), tirx.Return(tirx.const(0, "int32")))
    function = tirx.PrimFunc([task, *arguments.variables], body, tvm.ir.PrimType("int32"))
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": target.cpu})
    function = _lowered(function.with_attrs({"global_symbol": symbol, "tirx.noalias": True}), llvm)
    with tempfile.TemporaryDirectory() as folder:
        codegen_build(tvm.IRModule({symbol: function}), llvm).write_to_file(str(Path(folder, "kernel.o")), "o")
        return Path(folder, "kernel.o").read_bytes()


def _for_gpu(symbol: str, arguments: Arguments, work: Work, types: Sequence[str], target: CudaTarget) -> bytes:
    """Its launcher takes the count of threads where a processor's kernel takes the number of a task."""
    count, block, thread = tirx.Var("count", "int64"), tirx.Var("blockIdx.x", "int32"), tirx.Var("threadIdx.x", "int32")
    body = named(
        [block.astype("uint64") * tirx.const(THREADS, "uint64") + thread.astype("uint64")],
        lambda number: tirx.IfThenElse(number < count.astype("uint64"), _at_point(number, work), None),
    )
    for variable, extent in ((thread, THREADS), (block, (1 << 31) - 1)):
        axis = tirx.IterVar(tvm.ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, variable.name)
        body = tirx.AttrStmt(axis, "thread_extent", tirx.const(extent, "int32"), body)
    function = tirx.PrimFunc([count, *arguments.variables], steps(*arguments.declarations, body))
    cuda = tvm.target.Target({"kind": "cuda", "arch": target.architecture})
    definition = kernel_definition(f"{symbol}_kernel", _lowered(function, cuda, [with_calls_spelt_out]), cuda)
    names = [f"a{number}" for number in range(len(types))]
    parameters = ", ".join(map("{} {}".format, types, names))
    return f"""{definition}\
extern "C" int32_t {symbol}(int64_t count, {parameters}, const VoxcContext *context) {{
  return launch(context, {symbol}_kernel, (count + {THREADS - 1}) / {THREADS}, {THREADS}, 0, count, {", ".join(names)});
}}

""".encode()
