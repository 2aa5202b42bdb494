"""From a graph to a program: runs the passes, then compiles every distinct kernel."""

import warnings
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from voxc_runtime import VoxcError
from voxc_runtime._system.host import default_threads

from ..failures import REMEDY, cause
from ..graph.calls import Call, GenericKernel, kernel_calls
from ..graph.fold import fold_affine
from ..graph.fuse import fuse_epilogues, fuse_prologues
from ..graph.layout import Place, place_tensors, separate_outputs
from ..ir.graph import External, Graph, Tensor
from ..ir.kernel import Kernel
from ..ir.operators import Convolution, Pooling, TransposedConvolution, WeightGradient
from ..ir.program import Buffer, Pointer, Port, Program, Step, Summary
from ..records.lookup import Lookup
from ..schedules.choice import choose
from ..schedules.template import Template
from ..target import Device
from .kernels import Built, build_generic, build_kernel, build_packing

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class _Compiled:
    template: str
    knobs: dict[str, object]
    kernel: Built
    packing: Built | None = None
    tuned: bool = False


def lower(
    graph: Graph,
    target: Device,
    algorithm: str = "auto",
    channels_last: Collection[Tensor] = (),
    dump: Path | None = None,
    progress: Progress | None = None,
    records: Lookup | None = None,
) -> Program:
    """`channels_last` holds those of the graph's inputs and outputs that are not planar.

    Without `records`, the shipped ones apply.
    """
    places, calls = run_passes(graph, target, channels_last)
    kernels = {call.kernel: call.node.name for call in calls}
    compiled = _compile_all(kernels, target, algorithm, records or Lookup(), dump, progress)

    prepare: list[Step] = []
    run: list[Step] = []
    for call in calls:
        own, reads = compiled[call.kernel], call.reads
        summary = replace(summarize(call), template=own.template, knobs=own.knobs, tuned=own.tuned)
        if own.packing:
            source, weights, *others = reads
            packed = Pointer(Buffer(own.packing.last_bytes))
            label = replace(summary, operator="pack weights", flops=0)
            (run if weights.buffer.data is None else prepare).append(
                Step(own.packing.code, (weights,), (packed,), label)
            )
            reads = (source, packed, *others)
        run.append(Step(own.kernel.code, reads, call.writes, summary))
    if dump:
        lines = [f"{step.code.stages[0].symbol}: {step.summary}\n" for step in prepare + run if step.code.stages]
        (dump / "kernels.txt").write_text("".join(lines), encoding="utf-8")

    def ports(tensors: dict[str, Tensor]) -> tuple[Port, ...]:
        views = {name: graph.port_views.get(name, places[tensor].view) for name, tensor in tensors.items()}
        return tuple(Port(name, views[name], places[tensor].pointer.buffer) for name, tensor in tensors.items())

    return Program(ports(graph.inputs), ports(graph.outputs), tuple(prepare), tuple(run))


def run_passes(
    graph: Graph, target: Device, channels_last: Collection[Tensor] = ()
) -> tuple[dict[Tensor, Place], list[Call]]:
    fuse_epilogues(graph)
    fold_affine(graph)
    fuse_prologues(graph)
    separate_outputs(graph)
    places = place_tensors(graph, target, {*channels_last, *graph.channels_last})
    return places, kernel_calls(graph, places, target)


def _compile_all(
    kernels: dict[Kernel | GenericKernel, str],  # each with the name of a node that runs it
    target: Device,
    algorithm: str,
    records: Lookup,
    dump: Path | None,
    progress: Progress | None,
) -> dict[Kernel | GenericKernel, _Compiled]:
    def build(kernel: Kernel, template: Template, tuned: bool) -> _Compiled:
        packing = build_packing(kernel, template, target, dump) if kernel.weights else None
        return _Compiled(template.name, template.knobs, build_kernel(kernel, template, target, dump), packing, tuned)

    def compile_(kernel: Kernel | GenericKernel) -> _Compiled:
        if isinstance(kernel.operator, External):
            return _Compiled(kernel.operator.device, {}, Built(kernel.operator.code, 0))
        if isinstance(kernel, GenericKernel):
            return _Compiled("generic", {}, build_generic(kernel.operator.function, kernel.views, target, dump))
        if recorded := records.find(kernel, target, algorithm, default_threads()):
            try:
                return build(kernel, recorded, tuned=True)
            except Exception:  # a record of another fusion, or an edited one, was never built for this kernel
                warnings.warn(f"the recorded {recorded} does not compile, so the default is used", stacklevel=2)
        return build(kernel, choose(kernel, target, algorithm), tuned=False)

    def explained(kernel: Kernel | GenericKernel) -> _Compiled:
        try:
            return compile_(kernel)
        except (VoxcError, MemoryError, OSError, Warning):
            raise
        except Exception as error:  # TVM raises every kind
            raise VoxcError(f"cannot compile the kernel of '{kernels[kernel]}': {cause(error)}; {REMEDY}") from error

    compiled = {}
    report = progress or (lambda done, total: None)
    report(0, len(kernels))
    pool = ThreadPoolExecutor(default_threads())  # TVM releases the GIL
    try:
        for kernel, result in zip(kernels, pool.map(explained, kernels)):
            compiled[kernel] = result
            report(len(compiled), len(kernels))
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def summarize(call: Call) -> Summary:
    """With no template yet."""
    kernel, flops = call.kernel, 0
    if isinstance(kernel, GenericKernel):
        words, flops = [kernel.operator.name], kernel.operator.flops if isinstance(kernel.operator, External) else 0
    else:
        words = [step.operator.function for step in kernel.prologue]
        if isinstance(kernel.operator, Convolution | WeightGradient):
            flops = kernel.convolution.flops * kernel.phase_count
        if isinstance(kernel.operator, Convolution | WeightGradient | Pooling):
            words.append(describe_window(call.node.operator))
        words += [step.operator.function for step in kernel.epilogue] + ["statistics"] * bool(kernel.norm)
    text = " + ".join(words).replace("subtract + multiply + add", "normalise") or "copy"
    return Summary(call.node.name, text, call.node.outputs[0].shape, "", {}, flops)


def describe_window(window: Convolution | WeightGradient | Pooling) -> str:
    def axes(values: tuple[int, ...]) -> str:
        return "x".join(map(str, values))

    if isinstance(window, WeightGradient):
        return f"weight gradient of {describe_window(window.convolution)}"
    if isinstance(window, Pooling):
        words = [f"{window.kind} pool", axes(window.kernel)]
    else:
        kind = "deconv" if isinstance(window, TransposedConvolution) else "conv"
        words = [kind, f"{window.channels}>{window.filters}", axes(window.kernel)]
        words += [f"groups {window.groups}"] * (window.groups > 1)
    words += [f"{name} {axes(values)}" for name in ("stride", "dilation") if max(values := getattr(window, name)) > 1]
    return " ".join(words)
