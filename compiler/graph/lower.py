"""From a graph to a program: runs the passes, then compiles every distinct kernel."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from voxc_runtime._host import default_threads

from ..export.program import Buffer, Pointer, Port, Program, Step, Summary
from ..schedules.build import Built, build_generic, build_kernel, build_packing
from ..schedules.cpu.choice import choose
from ..target import Target
from ..te_ops.kernel import Kernel
from ..te_ops.operators import Convolution, Pooling, TransposedConvolution, WeightGradient
from .calls import Call, GenericKernel, kernel_calls
from .fold import fold_affine
from .fuse import fuse_epilogues, fuse_prologues
from .ir import Graph, Tensor
from .layout import place_tensors, separate_outputs

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class _Compiled:
    template: str
    knobs: dict[str, object]
    kernel: Built
    packing: Built | None = None


def lower(
    graph: Graph,
    target: Target,
    algorithm: str = "auto",
    channels_last: Collection[Tensor] = (),
    dump: Path | None = None,
    progress: Progress | None = None,
) -> Program:
    """`channels_last` holds those of the graph's inputs and outputs that are not planar."""
    fuse_epilogues(graph)
    fold_affine(graph)
    fuse_prologues(graph)
    separate_outputs(graph)
    places = place_tensors(graph, target, {*channels_last, *graph.channels_last})
    calls = kernel_calls(graph, places, target)
    compiled = _compile_all(list(dict.fromkeys(call.kernel for call in calls)), target, algorithm, dump, progress)

    prepare: list[Step] = []
    run: list[Step] = []
    for call in calls:
        own, reads = compiled[call.kernel], call.reads
        summary = _summary(call, own)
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


def _compile_all(
    kernels: list[Kernel | GenericKernel], target: Target, algorithm: str, dump: Path | None, progress: Progress | None
) -> dict[Kernel | GenericKernel, _Compiled]:
    def compile_(kernel: Kernel | GenericKernel) -> _Compiled:
        if isinstance(kernel, GenericKernel):
            return _Compiled("generic", {}, build_generic(kernel.operator.function, kernel.views, target, dump))
        template = choose(kernel, target, algorithm)
        packing = build_packing(kernel, template, target, dump) if kernel.weights else None
        return _Compiled(template.name, template.knobs, build_kernel(kernel, template, target, dump), packing)

    compiled = {}
    report = progress or (lambda done, total: None)
    report(0, len(kernels))
    pool = ThreadPoolExecutor(default_threads())  # TVM releases the GIL
    try:
        for kernel, result in zip(kernels, pool.map(compile_, kernels)):
            compiled[kernel] = result
            report(len(compiled), len(kernels))
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _summary(call: Call, compiled: _Compiled) -> Summary:
    kernel, flops = call.kernel, 0
    if isinstance(kernel, GenericKernel):
        words = [kernel.operator.name]
    else:
        words = [step.operator.function for step in kernel.prologue]
        if isinstance(kernel.operator, Convolution | WeightGradient):
            flops = kernel.convolution.flops * kernel.phase_count
        if kernel.operator:
            words.append(_describe(call.node.operator))
        words += [step.operator.function for step in kernel.epilogue] + ["statistics"] * bool(kernel.norm)
    text = " + ".join(words).replace("subtract + multiply + add", "normalise") or "copy"
    return Summary(call.node.name, text, call.node.outputs[0].shape, compiled.template, compiled.knobs, flops)


def _describe(window: Convolution | WeightGradient | Pooling) -> str:
    def axes(values: tuple[int, ...]) -> str:
        return "x".join(map(str, values))

    if isinstance(window, WeightGradient):
        return f"weight gradient of {_describe(window.convolution)}"
    if isinstance(window, Pooling):
        words = [f"{window.kind} pool", axes(window.kernel)]
    else:
        kind = "deconv" if isinstance(window, TransposedConvolution) else "conv"
        words = [kind, f"{window.channels}>{window.filters}", axes(window.kernel)]
        words += [f"groups {window.groups}"] * (window.groups > 1)
    words += [f"{name} {axes(values)}" for name in ("stride", "dilation") if max(values := getattr(window, name)) > 1]
    return " ".join(words)
