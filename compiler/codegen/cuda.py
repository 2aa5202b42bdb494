"""From a scheduled function to CUDA source: one kernel for each outermost loop nest.

Each iteration of a nest's parallel loops is a thread. Where the innermost of them is bound to `threadIdx.x`, the others
number the blocks. With open sizes a nest has two kernels, whose indices have 32 and 64 bits, and a launch picks one.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from ..ir.program import WIDE, KernelCode, Stage
from ..ir.sizes import Size, is_open
from ..target import CudaTarget
from ..te_ops.open_sizes import size_of
from ..te_ops.stages import QUOTIENT, REMAINDER, index
from .bfloat16 import with_plain_rounding
from .buffering import with_buffering
from .formulas import find, has_open_sizes, substitute
from .guards import lower_guards
from .launches import Launch, launcher, sizes_in_32_bits, with_size_arguments
from .named_values import without_lets
from .narrowing import narrowed
from .stages import bindings, buffer_bytes, lowered, on_pointers, parallel_loops, parts_of

VECTOR_BYTES = 16  # the widest access of a thread
THREADS = 128  # of a block whose threads share nothing
THREADS_ATTRIBUTE = "voxc.threads"  # on a function, for another number
AS_WRITTEN = "voxc.as_written"  # on a function whose buffers are flat, and whose indices need no simplifying
COUNTED = "voxc.counted"  # on such a function: more open sizes that its indices of 32 bits run up to
DYNAMIC_SHARED = "shared.dyn"  # the scope of shared memory that may exceed 48 KB
_ROW_OF_BANKS = 128  # bytes; each dynamic buffer starts in the first bank
_MOST_BLOCKS = (1 << 31) - 1
_COOPERATES = "voxc.cooperates"
_DEVICE_KERNEL = 2  # TVM's calling convention


def compile_function(function: Any, target: CudaTarget, symbol: str, dump: Path | None = None) -> KernelCode:
    """Its code is source, since nvcc is faster on a whole module than on each kernel."""
    cuda = tvm.target.Target({"kind": "cuda", "arch": target.architecture})
    threads = int(function.attrs.get(THREADS_ATTRIBUTE, THREADS))
    sources, choices = [], dict[str, list[tuple[Sequence[int], Launch]]]()
    limited = list(map(size_of, function.attrs.get(COUNTED, ())))
    for suffix, flat, must_fit in _versions(with_plain_rounding(function).with_attr("target", cuda)):
        workspaces, aliases, nests = parts_of(flat)
        buffers = [*flat.params, *workspaces]
        for number, nest in enumerate(nests):
            name = f"{symbol}_{number}"
            body, blocks, block_threads = _as_threads(_on_chip(nest), threads, is_narrow=bool(must_fit))
            body, shared_bytes = _in_one_dynamic_array(body)
            limited += [blocks, *sizes_in_32_bits(body)] if AS_WRITTEN in flat.attrs else []
            pointers, body = on_pointers(buffers, [*aliases, body])
            body, given = with_size_arguments(body)
            launch = Launch(f"{name}_kernel{suffix}", blocks, block_threads, shared_bytes, tuple(given))
            sources.append(kernel_definition(launch.kernel, tirx.PrimFunc([*pointers, *given.values()], body), cuda))
            choices.setdefault(name, []).append((must_fit, launch))
    used = (size for both in choices.values() for fit, launch in both for size in (*fit, launch.blocks, *launch.sizes))
    sizes = _open_among(used)
    sources += [launcher(name, len(buffers), sizes, both) for name, both in choices.items()]
    stages = tuple(Stage(name, int(both[0][1].blocks != 0), ()) for name, both in choices.items())
    if dump:
        (dump / f"{symbol}.tir.py").write_text(function.script(), encoding="utf-8")
    code, workspace_bytes = "".join(sources).encode(), tuple(map(buffer_bytes, workspaces))
    return KernelCode(code, stages, workspace_bytes, takes_context=True, sizes=sizes, limited=_open_among(limited))


def _open_among(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(size for size in sizes if isinstance(size, Size)))


def _versions(function: Any) -> list[tuple[str, Any, Sequence[int]]]:
    """The lowered functions. Each has a suffix for its kernels, and the sizes that must fit in 32 bits for it."""
    if AS_WRITTEN in function.attrs:
        function = without_lets(_with_one_thread_loop(function))
        steps = [tirx.transform.LowerIntrin(), tirx.transform.ConvertSSA()]
        return [("", tvm.transform.Sequential(steps)(tvm.IRModule({"main": function}))["main"], ())]
    if not has_open_sizes(function.body):
        return [("", _lower(function, _in_32_bits), ())]
    must_fit: list[int] = []

    def narrow(flat: Any) -> Any:
        flat, must_fit[:] = narrowed(flat)
        return flat

    usual = _lower(function, narrow)
    must_fit += [math.prod(size_of(loop.extent) for loop in parallel_loops(nest)[0]) for nest in parts_of(usual)[2]]
    return [("", usual, tuple(dict.fromkeys(must_fit))), (WIDE, _lower(function, lambda flat: flat), ())]


def _lower(function: Any, narrow: Callable[[Any], Any]) -> Any:
    """Loops stay rolled, with `#pragma unroll`, so that the source is short enough to read."""
    steps = [
        tirx.transform.Apply(with_buffering),
        tirx.transform.RemoveNoOp(),
        tirx.transform.ConvertSSA(),
        tirx.transform.Apply(without_lets),
        tirx.transform.StmtSimplify(),
        tirx.transform.Apply(lower_guards),
        tirx.transform.Apply(with_calls_spelt_out),
        tirx.transform.Apply(narrow),
        tirx.transform.VectorizeLoop(True),
    ]
    return lowered(function, [tirx.transform.Apply(_with_one_thread_loop)], steps)


def with_calls_spelt_out(function: Any) -> Any:
    return tvm_ffi.structural_map(function, (tvm.ir.Call, _spelt_out))


def _spelt_out(call: Any) -> Any:
    """TVM has no rule for a fused multiply-add on CUDA, nor for the divisions that were hidden from it."""
    name = getattr(call.op, "name", "")
    if name in (QUOTIENT, REMAINDER):
        return (tirx.floordiv if name == QUOTIENT else tirx.floormod)(*call.args)
    if name != "tirx.fma":
        return call
    dtype = str(call.ty.dtype)
    return tirx.call_pure_extern(dtype, "fmaf" if dtype == "float32" else "fma", *call.args)


def _with_one_thread_loop(function: Any) -> Any:
    """A loop over threads inside another is the same threads, of which any beyond its extent stay idle."""

    def unified(loop: Any) -> Any:
        """Inner loops come first, so they are parallel already."""

        def inner(own: Any) -> Any:
            if _COOPERATES not in own.annotations:
                return own
            body = substitute(own.body, {own.loop_var: loop.loop_var})
            return tirx.IfThenElse(loop.loop_var < own.extent, body, None)

        if loop.kind != tirx.ForKind.THREAD_BINDING:
            return loop
        body = tvm_ffi.structural_map(loop.body, (tirx.For, inner))
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.PARALLEL, body, None, {_COOPERATES: 1})

    return tvm_ffi.structural_map(function, (tirx.For, unified))


def _in_32_bits(function: Any) -> Any:
    """A GPU does 64-bit arithmetic in several instructions. TVM narrows the indices whose bounds allow it."""
    buffers = [*function.params, *(allocation.buffer for allocation in find(function.body, tirx.AllocBuffer))]
    sizes = [math.prod(map(size_of, buffer.shape)) for buffer in buffers]
    if any(is_open(size) or size >= 1 << 30 for size in sizes):
        return function
    return tirx.transform.NarrowDataType(32)(tvm.IRModule({"main": function}))["main"]


def _on_chip(nest: Any) -> Any:
    """What a nest allocates is in shared memory or in a thread's registers, aligned for vectors."""
    moved = {}
    for buffer in (allocation.buffer for allocation in find(nest, tirx.AllocBuffer)):
        scope = buffer.scope() if buffer.scope() in ("shared", DYNAMIC_SHARED) else "local"
        moved[buffer] = tirx.decl_buffer(
            buffer.shape, str(buffer.dtype), buffer.name, scope=scope, data_alignment=VECTOR_BYTES
        )
    nest = tvm_ffi.structural_map(nest, (tvm.ir.Var, lambda variable: moved.get(variable, variable)))
    return tvm_ffi.structural_map(nest, (tirx.AllocBuffer, lambda allocation: tirx.AllocBuffer(allocation.buffer)))


def _in_one_dynamic_array(body: Any) -> tuple[Any, int]:
    """A kernel has one array of dynamic shared memory, so its buffers follow each other there. Also gives its bytes."""
    offsets, size = {}, 0
    for buffer in (allocation.buffer for allocation in find(body, tirx.AllocBuffer)):
        if buffer.scope() == DYNAMIC_SHARED:
            offsets[buffer] = size + -size % _ROW_OF_BANKS
            size = offsets[buffer] + buffer_bytes(buffer)
    if not offsets:
        return body, 0
    array = tirx.decl_buffer([size], "uint8", "dynamic_shared", scope=DYNAMIC_SHARED, data_alignment=_ROW_OF_BANKS)

    def placed(allocation: Any) -> Any:
        if allocation.buffer not in offsets:
            return allocation
        start = tirx.address_of(tirx.BufferLoad(array, [offsets[allocation.buffer]]))
        return tirx.DeclBuffer(allocation.buffer, data=start)

    return tirx.stmt_seq(tirx.AllocBuffer(array), tvm_ffi.structural_map(body, (tirx.AllocBuffer, placed))), size


def _as_threads(nest: Any, threads: int, is_narrow: bool) -> tuple[Any, int, int]:
    """What one thread does, the number of blocks, and the threads of each."""
    loops, nest = parallel_loops(nest)
    block, thread = tirx.Var("blockIdx.x", "int32"), tirx.Var("threadIdx.x", "int32")
    count = math.prod(size_of(loop.extent) for loop in loops)
    if loops and _COOPERATES in loops[-1].annotations:
        threads = int(loops[-1].extent)
        body = tirx.stmt_seq(*bindings(loops[:-1], block.astype("uint32")), *bindings(loops[-1:], thread), nest)
    else:
        dtype = "uint32" if (is_narrow if is_open(count) else count < 1 << 31) else "uint64"
        item = tirx.Var("item", dtype)
        work = tirx.IfThenElse(item < index(count).astype(dtype), tirx.stmt_seq(*bindings(loops, item), nest), None)
        body = tirx.stmt_seq(
            tirx.Bind(item, block.astype(dtype) * tirx.const(threads, dtype) + thread.astype(dtype)), work
        )
    blocks = -(-count // threads)
    for variable, extent in ((thread, threads), (block, _MOST_BLOCKS if is_open(blocks) else max(blocks, 1))):
        axis = tirx.IterVar(tvm.ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, variable.name)
        body = tirx.AttrStmt(axis, "thread_extent", tirx.const(extent, "int32"), body)
    return body, blocks, threads


def kernel_definition(symbol: str, kernel: Any, cuda: Any) -> str:
    """Without TVM's preamble, which `targets/cuda_kernels.h` stands for."""
    attributes = {"global_symbol": symbol, "tirx.noalias": True, "target": cuda, "calling_conv": _DEVICE_KERNEL}
    source = codegen_build(tvm.IRModule({symbol: kernel.with_attrs(attributes)}), cuda).inspect_source()
    definition = source[source.rindex('extern "C" __global__') :].removeprefix('extern "C" ')
    return f"static {definition}"
