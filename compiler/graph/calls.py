"""Turns each node of a fused and placed graph into calls of kernels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..ir.graph import Fused, Generic, Graph, Node, Tensor
from ..ir.kernel import Applied, Copy, Kernel, Moments
from ..ir.operators import Convolution, InstanceNorm, TransposedConvolution, WeightGradient
from ..ir.program import Pointer
from ..ir.transposed import by_phase, leaves_gaps
from ..ir.view import View
from ..schedules.choice import gathers_statistics
from ..target import Device
from .layout import Place

_BLIND_SHARE = 1e-3  # of a filter's squared weights; with more on the border taps, the border dwarfs any rounding


@dataclass(frozen=True)
class GenericKernel:
    operator: Generic
    views: tuple[View, ...]


@dataclass(frozen=True)
class Call:
    node: Node
    kernel: Kernel | GenericKernel
    reads: tuple[Pointer, ...]  # with the weights as given, second, in place of the packed ones
    writes: tuple[Pointer, ...]


def kernel_calls(graph: Graph, places: Mapping[Tensor, Place], target: Device) -> list[Call]:
    # A norm can join the kernel before it only if its scale and bias are there from the start.
    ready = set(graph.inputs.values())
    norms = {
        node.inputs[0]: node
        for node in graph.nodes
        if isinstance(node.operator, InstanceNorm) and all(t.data is not None or t in ready for t in node.inputs[1:])
    }
    has_norms = any(isinstance(node.operator, InstanceNorm) for node in graph.nodes)
    calls: list[Call] = []
    gathered = set()
    for node in graph.nodes:
        if node in gathered or not any(math.prod(tensor.shape) for tensor in node.outputs):
            continue
        own = list(_calls(node, places, has_norms))
        norm, first = norms.get(node.outputs[0]), own[0].kernel
        if norm and len(own) == 1 and isinstance(first, Kernel) and gathers_statistics(first, target):
            reads, writes = own[0].reads + _pointers(norm.inputs[1:], places), _pointers(norm.outputs, places)
            own = [Call(node, replace(first, norm=norm.operator), reads, own[0].writes + writes)]
            gathered.add(norm)
        calls += own
    return calls


def _calls(node: Node, places: Mapping[Tensor, Place], has_norms: bool) -> Iterator[Call]:
    operator, reads, writes = node.operator, _pointers(node.reads, places), _pointers(node.outputs, places)
    if isinstance(operator, Generic):
        views = tuple(places[tensor].view for tensor in node.inputs + node.outputs)
        yield Call(node, GenericKernel(operator, views), reads, writes)
        return
    source, result = places[node.inputs[0]].view, places[node.outputs[0]].view
    if isinstance(operator, InstanceNorm):
        yield Call(node, Kernel(Moments(), source.in_5d(), None, norm=operator).flattened(), reads, writes)
        return
    if operator is None and not node.epilogue:
        source, result = _as_bits(source), _as_bits(result)

    def applied(steps: list[Fused], shape: tuple[int, ...]) -> tuple[Applied, ...]:
        return tuple(
            Applied(s.operator, places[s.operand].view.broadcast_to(shape).in_5d() if s.operand else None)
            for s in steps
        )

    prologue, epilogue = applied(node.prologue, source.shape), applied(node.epilogue, result.shape)
    kernel = Kernel(operator or Copy(), source.in_5d(), result.in_5d(), None, prologue, epilogue)
    if isinstance(operator, Convolution):
        weights = places[node.inputs[1]]
        is_constant = weights.pointer.buffer.data is not None
        kernel = replace(kernel, weights=_weights(operator, weights.view), constant_weights=is_constant)
        kernel = replace(kernel, blind_filter=has_norms and _has_blind_filter(operator, node.inputs[1]))
    elif isinstance(operator, WeightGradient):
        kernel = replace(kernel, gradient=places[node.inputs[1]].view.in_5d())
    if not isinstance(operator, TransposedConvolution):
        yield Call(node, kernel.flattened(), reads, writes)
        return
    if leaves_gaps(operator):
        operands = _pointers([step.operand for step in node.epilogue if step.operand], places)
        yield Call(node, Kernel(Copy(), None, kernel.result, epilogue=epilogue).flattened(), operands, writes)
    for convolution, phases in by_phase(operator):
        yield Call(node, replace(kernel, operator=convolution, phases=phases), reads, writes)


def _pointers(tensors: list[Tensor], places: Mapping[Tensor, Place]) -> tuple[Pointer, ...]:
    return tuple(places[tensor].pointer for tensor in tensors)


def _as_bits(view: View) -> View:
    """A copy moves bits of any dtype. Beyond five axes a tensor is always planar."""
    dtype = f"uint{8 * np.dtype(view.dtype).itemsize}"
    return View.planar((view.span,), dtype) if len(view.shape) > 5 else replace(view, dtype=dtype)


def _has_blind_filter(convolution: Convolution, weights: Tensor) -> bool:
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
