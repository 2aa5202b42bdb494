"""Turns each node of a fused and placed graph into calls of kernels."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir.graph import External, Fused, Generic, Graph, Node, Tensor, Viewing, Windowed
from ..ir.kernel import Applied, Copy, Kernel, Moments, arithmetic_dtype
from ..ir.layers import Layer, LayerKernel, Templated
from ..ir.operators import (
    Concat,
    Convolution,
    Norm,
    NormGradients,
    Part,
    Statistics,
    TransposedConvolution,
    WeightGradient,
)
from ..ir.program import Buffer, Pointer, Summary
from ..ir.scalar import Elementwise
from ..ir.text import describe_node
from ..ir.transposed import by_phase, leaves_gaps
from ..ir.view import View
from ..schedules.backend import backend_of
from ..schedules.choice import gathers_statistics, worth_trying
from ..target import Device
from .counts import with_counts
from .expand import as_generic
from .layout import Place

_BLIND_SHARE = 1e-3  # of a filter's squared weights; with more on the border taps, the border dwarfs any rounding


@dataclass(frozen=True)
class GenericKernel:
    operator: Generic | External
    views: tuple[View, ...]


AnyKernel = Templated | GenericKernel


@dataclass(frozen=True)
class Call:
    kernel: AnyKernel
    reads: tuple[Pointer, ...]  # with the weights as given, in place of the packed ones
    writes: tuple[Pointer, ...]
    summary: Summary  # with no template yet


def kernel_calls(graph: Graph, places: Mapping[Tensor, Place], target: Device, gathers: bool = True) -> list[Call]:
    # Statistics can join the kernel before them only if their scale and bias are there from the start.
    norms = [(node, node.operator.norm) for node in graph.nodes if isinstance(node.operator, Statistics)]
    early = {node.inputs[0]: (node, norm) for node, norm in norms if graph.producers.keys().isdisjoint(node.inputs[1:])}
    calls, gathered = [], set()
    for node in graph.nodes:
        if (
            node in gathered
            or isinstance(node.operator, Viewing | Part | Concat)
            or not any(t.size for t in node.outputs)
        ):
            continue
        kernels, words = list(_kernels(node, places, target, has_norms=bool(norms))), describe_node(node)
        tensors, (first, *others) = _arguments(node), kernels
        if gathers and node.outputs[0] in early and not others and isinstance(first, Kernel):
            statistics, norm = early[node.outputs[0]]
            if gathers_statistics(first, with_norm := first.with_norm(norm, statistics.inputs[1].dtype), target):
                kernels, words = [with_norm], f"{words} + statistics"
                tensors = _arguments(statistics) | tensors
                gathered.add(statistics)
        for kernel in kernels:
            reads, writes, flops = node.reads, node.outputs, getattr(node.operator, "flops", 0)
            if isinstance(kernel, LayerKernel):
                flops = kernel.flops
            if isinstance(kernel, Kernel) and kernel is not node.operator:
                reads, writes = ([tensors[name] for name in names] for names in kernel.signature)
                flops = kernel.flops
            read, written = (tuple(places[tensor].pointer for tensor in own) for own in (reads, writes))
            summary = Summary(node.name, words, node.outputs[0].shape, "", {}, flops)
            calls.append(Call(kernel, read, written, with_counts(summary, node, kernel, reads)))
    return calls


def private_pairs(calls: Sequence[Call], outputs: Collection[Buffer]) -> Iterator[tuple[int, int, Kernel, Kernel]]:
    """The numbers and the kernels of two calls, where the second alone reads the result of the first, as its source."""
    uses = Counter(pointer.buffer for call in calls for pointer in (*call.reads, *call.writes))
    writers = {call.writes[0]: number for number, call in enumerate(calls) if call.writes}
    for second, call in enumerate(calls):
        between = next(iter(call.reads), None)
        if between not in writers or uses[between.buffer] > 2 or between.buffer in outputs:
            continue
        if isinstance(before := calls[writers[between]].kernel, Kernel) and isinstance(call.kernel, Kernel):
            yield writers[between], second, before, call.kernel


def _arguments(node: Node) -> dict[str, Tensor]:
    """Its tensors, by the names that a kernel's signature has for them."""
    operator, operands, reads, writes = node.operator, node.epilogue.operands, ["source"], ["result"]
    if isinstance(operator, Elementwise):
        operands = tuple(node.inputs[1:])
    elif isinstance(operator, Convolution | WeightGradient):
        reads += ["weights" if isinstance(operator, Convolution) else "gradient"]
    elif isinstance(operator, Statistics):
        reads, writes = ["source", "scale", "bias"], ["mean", "factor", "shift"]
    elif isinstance(operator, Norm):
        reads, writes = ["source", "scale", "bias", "running_mean", "running_variance"], ["result", "mean", "variance"]
    elif isinstance(operator, NormGradients):
        reads = ["source", "gradient", "mean", "variance", "scale", "bias"]
        writes = [name for name, wanted in zip(("result", "of_scale", "of_bias"), operator.wanted) if wanted]
    fused = {f"prologue{number}": tensor for number, tensor in enumerate(node.prologue.operands)}
    fused |= {f"epilogue{number}": tensor for number, tensor in enumerate(operands)}
    return dict(zip(reads, node.inputs)) | dict(zip(writes, node.outputs)) | fused


def _kernels(node: Node, places: Mapping[Tensor, Place], target: Device, has_norms: bool) -> Iterator[AnyKernel]:
    operator, views = node.operator, tuple(places[tensor].view for tensor in (*node.inputs, *node.outputs))
    if isinstance(operator, Templated):
        yield operator
    elif isinstance(operator, Generic | External):
        yield GenericKernel(operator, views)
    elif isinstance(operator, Layer):
        operands = tuple(places[tensor].view.broadcast_to(views[-1].shape) for tensor in node.epilogue.operands)
        yield LayerKernel(operator, views[:-1], Applied(node.epilogue.expression, operands), views[-1], node.precision)
    elif isinstance(operator, Elementwise):
        kernel = _map(node, operator, places, target)
        yield kernel if kernel and worth_trying(kernel, target) else GenericKernel(as_generic(node), views)
    elif isinstance(operator, Statistics):
        yield Kernel(Moments(), views[0].in_5d(), None).with_norm(operator.norm, views[1].dtype).flattened()
    else:
        assert isinstance(operator, Windowed | Norm | NormGradients)
        own = {name: places[tensor].view for name, tensor in _arguments(node).items()}
        source, result, gradient = (
            own[name].in_5d() if name in own else None for name in ("source", "result", "gradient")
        )
        fused = _applied(node.prologue, node.inputs, places), _applied(node.epilogue, node.outputs, places)
        kernel = Kernel(operator, source, result, None, *fused, gradient=gradient, precision=node.precision)
        if isinstance(operator, Convolution):
            weights = node.inputs[1]
            kernel = replace(
                kernel, weights=_weights(operator, own["weights"]), constant_weights=weights.data is not None
            )
            kernel = replace(kernel, blind_filter=has_norms and has_blind_filter(operator, weights))
        if not isinstance(operator, TransposedConvolution):
            yield kernel.flattened()
            return
        if leaves_gaps(operator):
            yield Kernel(Copy(), None, kernel.result, epilogue=kernel.epilogue).flattened()
        for convolution, phases in by_phase(operator):
            yield replace(kernel, operator=convolution, phases=phases)


def _map(node: Node, expression: Elementwise, places: Mapping[Tensor, Place], target: Device) -> Kernel | None:
    source, result, backend = places[node.inputs[0]].view, places[node.outputs[0]].view, backend_of(target)
    mixed = backend.faster_halves(target)
    dtypes = {arithmetic_dtype(view.dtype) if view.dtype in mixed else view.dtype for view in (source, result)}
    if len(result.shape) > 5 or len(dtypes) > 1 or (result.dtype == "bool" and expression.steps):
        return None
    if any(places[tensor].pointer.offset % backend.ALIGNMENT != 0 for tensor in (*node.inputs, *node.outputs)):
        return None
    epilogue = _applied(Fused(expression, tuple(node.inputs[1:])), node.outputs, places)
    return Kernel(Copy(), source.in_5d(), result.in_5d(), epilogue=epilogue).as_bits().flattened()


def _applied(fused: Fused, to_first_of: Sequence[Tensor], places: Mapping[Tensor, Place]) -> Applied:
    operands = (places[tensor].view.broadcast_to(to_first_of[0].shape).in_5d() for tensor in fused.operands)
    return Applied(fused.expression, tuple(operands))


def has_blind_filter(convolution: Convolution, weights: Tensor) -> bool:
    if weights.data is None or isinstance(convolution, TransposedConvolution):
        return False
    deep, high, wide = np.ix_(*(~np.array(axis) for axis in convolution.border_taps))
    inner = np.zeros(convolution.kernel, bool)
    inner[deep, high, wide] = True
    taps = weights.data.reshape(convolution.filters, -1, inner.size)
    squares = np.einsum("fct,fct->ft", taps, taps, dtype=np.promote_types(taps.dtype, np.float32))
    return not inner.all() and bool((squares[:, ~inner.ravel()].sum(1) < _BLIND_SHARE * squares.sum(1)).any())


def _weights(convolution: Convolution, given: View) -> View:
    outer, inner, *taps = given.in_5d().strides
    shape = (convolution.groups, convolution.group_filters, convolution.group_channels, *convolution.kernel)
    if isinstance(convolution, TransposedConvolution):
        return View(shape, (outer * convolution.group_channels, inner, outer, *taps), given.dtype)
    return View(shape, (outer * convolution.group_filters, outer, inner, *taps), given.dtype)
