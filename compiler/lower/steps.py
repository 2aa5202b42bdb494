"""From a graph to a program: runs the passes, then compiles every distinct kernel."""

import math
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import default_threads

from ..failures import REMEDY, cause
from ..graph.calls import AnyKernel, GenericKernel
from ..graph.counts import as_float32
from ..graph.layout import port_view
from ..graph.passes import as_calls
from ..ir.graph import External, Graph, Tensor
from ..ir.kernel import Kernel, item_bytes
from ..ir.layers import Templated
from ..ir.limits import MAX_COUNT
from ..ir.program import Buffer, IndexCheck, KernelCode, Pointer, Port, Program, Step, Summary
from ..ir.sizes import OpenSizes, Requirement, Size, bounds, typical
from ..job.head import find_head
from ..job.library import build_job
from ..options import Options
from ..records.lookup import Lookup
from ..schedules.packing import PackedFormat
from ..schedules.template import Template
from ..target import Device
from .kernels import build_generic, build_kernel, build_packing, default_template


@dataclass(frozen=True)
class _Compiled:
    code: KernelCode
    template: str
    knobs: dict[str, Any] = field(default_factory=dict)
    packing: tuple[PackedFormat, KernelCode] | None = None
    tuned: bool = False
    done_flops: int | None = None  # where a template counts them


def lower(graph: Graph, target: Device, options: Options, records: Lookup, with_job: bool = False) -> Program:
    """The graph is a simplified one. `with_job` adds the kernels that label a whole scan with it."""
    sizes = _with_no_empty_axis(graph)
    arrangement = options.arrangement or records.arrangement(graph, target, default_threads())
    graph, places, calls = as_calls(graph, target, replace(options, arrangement=arrangement))
    compiled = _compile_all({call.kernel: call.summary.name for call in calls}, target, options, records)
    prepare: list[Step] = []
    run: list[Step] = []
    packed: dict[tuple[Pointer, PackedFormat], Pointer] = {}
    for call in calls:
        own, reads = compiled[call.kernel], list(call.reads)
        summary = replace(call.summary, template=own.template, knobs=own.knobs, tuned=own.tuned)
        if own.done_flops is not None:
            summary = replace(summary, done_flops=own.done_flops)
        if own.packing and isinstance(call.kernel, Kernel):
            (form, code), at = own.packing, list(call.kernel.signature.reads).index("weights")
            if (key := (reads[at], form)) not in packed:
                packed[key] = Pointer(Buffer(form.bytes))
                step = Step(code, (reads[at],), (packed[key],), _of_packing(summary, form))
                (prepare if call.kernel.constant_weights else run).append(step)
            reads += [reads[at]] * own.code.reads_given_weights
            reads[at], summary = packed[key], replace(summary, read_bytes=summary.read_bytes + form.bytes)
        run.append(Step(own.code, tuple(reads), call.writes, summary))
    steps = (step for step in prepare + run if step.code.stages)
    options.write_dump("kernels.txt", lambda: "".join(f"{s.code.stages[0].symbol}: {s.summary}\n" for s in steps))

    def ports(tensors: Mapping[str, Tensor]) -> tuple[Port, ...]:
        views = {name: graph.port_views.get(name) or port_view(graph, name, own) for name, own in tensors.items()}
        return tuple(Port(name, views[name], places[own].pointer.buffer) for name, own in tensors.items())

    outputs = ports({name: tensor for name, tensor in graph.outputs.items() if name not in graph.checks})
    checks = tuple(IndexCheck(why, places[graph.outputs[name]].pointer.buffer) for name, why in graph.checks.items())
    sizes = _with_limits(sizes, run)
    job = build_job(find_head(graph, places), target) if with_job else None
    return Program(ports(graph.inputs), outputs, tuple(prepare), tuple(run), sizes, graph.precision, checks, job)


def _of_packing(summary: Summary, form: PackedFormat) -> Summary:
    given = min(math.prod(form.weights.shape) * item_bytes(form.weights.dtype), form.bytes)  # it may take some taps
    return replace(summary, operator="pack weights", flops=0, done_flops=0, read_bytes=given, written_bytes=form.bytes)


def _with_no_empty_axis(graph: Graph) -> OpenSizes:
    """In the order of the nodes, so that the first to fail is the cause."""
    tensors = [(f"the input {name!r}", tensor) for name, tensor in graph.inputs.items()]
    tensors += [(f"the result of {node.name!r}", tensor) for node in graph.nodes for tensor in node.outputs]
    filled = [
        Requirement(size, "positive", f"{label} would be empty")
        for label, tensor in tensors
        for size in tensor.shape
        if isinstance(size, Size) and bounds(size)[0] < 1
    ]
    return replace(graph.sizes, requirements=tuple(dict.fromkeys([*graph.sizes.requirements, *filled])))


def _with_limits(sizes: OpenSizes, steps: Sequence[Step]) -> OpenSizes:
    reason = f"a kernel on the GPU would have to count past {MAX_COUNT:,}"
    limits = (Requirement(MAX_COUNT + 1 - size, "positive", reason) for step in steps for size in step.code.limited)
    return replace(sizes, requirements=tuple(dict.fromkeys([*sizes.requirements, *limits])))


def _compile_all(
    names: Mapping[AnyKernel, str], target: Device, options: Options, records: Lookup
) -> dict[AnyKernel, _Compiled]:
    """`names` has the name of a node that runs each kernel."""
    dump = options.dump_folder()

    def build(kernel: Templated, template: Template, tuned: bool = False) -> _Compiled:
        form = template.packed_format(kernel, target) if kernel.weights else None
        packing = (form, build_packing(form, target, dump)) if form else None
        code = build_kernel(kernel, template, target, dump)
        done = as_float32(template.done_flops(typical(kernel), target), kernel.dtype)
        return _Compiled(code, template.name, template.knobs, packing, tuned, done)

    def compile_(kernel: AnyKernel) -> _Compiled:
        if isinstance(kernel, GenericKernel):
            if isinstance(kernel.operator, External):
                return _Compiled(kernel.operator.code, kernel.operator.device)
            return _Compiled(build_generic(kernel.operator, kernel.views, target, dump), "generic")
        if kernel in options.forced:
            return build(kernel, options.forced[kernel])
        recorded = records.find(kernel, target, options.algorithm, default_threads())
        if recorded and not recorded.refusal(kernel, target):
            try:
                return build(kernel, recorded, tuned=True)
            except Exception:  # a record of another fusion, or an edited one, was never built for this kernel
                warnings.warn(f"the recorded {recorded} does not compile, so the default is used", stacklevel=2)
        return build(kernel, default_template(kernel, target, options.algorithm, options.is_lean))

    def explained(kernel: AnyKernel) -> _Compiled:
        try:
            return compile_(kernel)
        except (VoxcError, MemoryError, OSError, Warning):
            raise
        except Exception as error:  # TVM raises every kind
            if kernel in options.forced:
                raise
            raise VoxcError(f"cannot compile the kernel of '{names[kernel]}': {cause(error)}; {REMEDY}") from error

    compiled = {}
    options.progress(0, len(names))
    pool = ThreadPoolExecutor(default_threads())  # TVM releases the GIL
    try:
        for kernel, result in zip(names, pool.map(explained, names)):
            compiled[kernel] = result
            options.progress(len(compiled), len(names))
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled
