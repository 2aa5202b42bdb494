"""Gives every tensor a layout and a place, so that concatenations and reshapes are views."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..codegen.formulas import read_formulas
from ..ir.graph import External, Generic, Graph, Node, Tensor
from ..ir.operators import Concat, Convolution, Reshape, WeightGradient
from ..ir.program import Buffer, Pointer
from ..ir.view import View
from ..schedules.backend import backend_of
from ..target import Device
from ..te_ops.functions import arithmetic_dtype

_ALIASING_BYTES = 1 << 16  # one way of a second-level cache
_STAGGER_BYTES = 205 * 64  # an odd number of lines, and a fifth of that way


@dataclass(frozen=True)
class Place:
    pointer: Pointer
    view: View


def place_tensors(graph: Graph, target: Device, channels_last: set[Tensor]) -> dict[Tensor, Place]:
    """Rewrites the graph: copies come in where a view cannot do, and `Concat` and `Reshape` go.

    `channels_last` holds those of the graph's inputs and outputs that are not planar.
    """
    planner = _Planner(graph, target, channels_last)
    for node in graph.nodes:
        planner.add(node)
    graph.nodes = planner.nodes
    tensors = [*graph.inputs.values(), *graph.outputs.values(), *(t for n in graph.nodes for t in n.reads + n.outputs)]
    return {tensor: planner.place(tensor) for tensor in tensors}


def separate_outputs(graph: Graph) -> None:
    """Make each output a tensor that a kernel writes and that is no other output."""
    written = {tensor for node in graph.nodes if not isinstance(node.operator, Reshape) for tensor in node.outputs}
    for name, tensor in graph.outputs.items():
        if tensor not in written:
            graph.outputs[name] = Tensor(tensor.shape, tensor.dtype)
            graph.nodes.append(Node(None, [tensor], [graph.outputs[name]], name))
        written.discard(tensor)


class _Planner:
    def __init__(self, graph: Graph, target: Device, channels_last: set[Tensor]) -> None:
        self.nodes: list[Node] = []
        self._target = target
        self._channels_last = set(channels_last)
        self._ports = {*graph.inputs.values(), *graph.outputs.values()}
        self._slices: dict[Tensor, tuple[Tensor, int, int]] = {}  # of a whole, along an axis, from a start
        self._reshapes: dict[Tensor, Tensor] = {}
        self._converted: dict[tuple[Tensor, bool], Tensor] = {}
        self._places: dict[Tensor, Place] = {}
        # Tensors that must have no gaps, and so cannot be a slice.
        self._dense = set(self._ports)
        for node in graph.nodes:
            if isinstance(node.operator, Reshape) or _needs_planar(node):
                self._dense.update(node.inputs + node.outputs)

    def add(self, node: Node) -> None:
        if isinstance(node.operator, Reshape):
            self._reshapes[node.outputs[0]] = self._in_layout(node.inputs[0], False, node)
            return
        if isinstance(node.operator, Convolution):
            self._convolve(node)
            return
        if _needs_planar(node):
            node.inputs = [self._in_layout(tensor, False, node) for tensor in node.inputs]
        elif isinstance(node.operator, WeightGradient):
            node.inputs = [self._in_layout(t, True, node) if self._is_wide(t) else t for t in node.inputs]
        elif any(tensor in self._channels_last for tensor in node.inputs):
            self._channels_last.update(t for t in node.outputs if self._is_wide(t) and t not in self._ports)
        if isinstance(node.operator, Concat):
            self._concatenate(node)
            return
        self.nodes.append(node)
        if isinstance(node.operator, Generic) and len(node.outputs) == 1 and not _needs_planar(node):
            result = node.outputs[0]
            alike = [t for t in node.inputs if t in self._channels_last and t.shape[:2] == result.shape[:2]]
            if alike and self._is_wide(result) and result not in self._channels_last:
                self._transpose_result(node)

    def place(self, tensor: Tensor) -> Place:
        if tensor not in self._places:
            self._places[tensor] = self._new_place(tensor)
        return self._places[tensor]

    def _lanes(self, tensor: Tensor) -> int:
        return self._target.vector_bytes // np.dtype(arithmetic_dtype(tensor.dtype)).itemsize

    def _is_wide(self, tensor: Tensor) -> bool:
        """Whether its channels fill a vector."""
        return 3 <= len(tensor.shape) <= 5 and tensor.shape[1] >= self._lanes(tensor)

    def _convolve(self, node: Node) -> None:
        """Lanes along the channels want both tensors channels-last, and lanes along the width want both planar."""
        convolution, source, result = node.operator, node.inputs[0], node.outputs[0]
        must_be_planar = result in self._ports and result not in self._channels_last
        if self._is_wide(source) and math.prod(convolution.kernel) > 1:
            if 2 * convolution.filters <= self._lanes(result):
                source = self._in_layout(source, False, node)
            elif not (must_be_planar and convolution.group_filters == 1):
                source = self._in_layout(source, True, node)
        node.inputs[0] = source
        self.nodes.append(node)
        if not self._is_wide(result):
            return
        if result not in self._ports:
            self._channels_last.add(result)
        elif must_be_planar and source in self._channels_last:
            self._transpose_result(node)

    def _transpose_result(self, node: Node) -> None:
        """A transposing copy is several times faster than storing a lane at a time."""
        (result,) = node.outputs
        node.outputs = [Tensor(result.shape, result.dtype)]
        self._channels_last.update(node.outputs)
        self.nodes.append(Node(None, node.outputs[:], [result], node.name, epilogue=node.epilogue))
        node.epilogue = []

    def _in_layout(self, tensor: Tensor, channels_last: bool, user: Node) -> Tensor:
        if (tensor in self._channels_last) == channels_last or tensor.shape[1] in (1, math.prod(tensor.shape[1:])):
            return tensor
        if (tensor, channels_last) not in self._converted:
            copy = self._converted[tensor, channels_last] = Tensor(tensor.shape, tensor.dtype)
            self.nodes.append(Node(None, [tensor], [copy], user.name))
            (self._channels_last if channels_last else self._dense).add(copy)
        return self._converted[tensor, channels_last]

    def _concatenate(self, node: Node) -> None:
        whole, axis, start = node.outputs[0], node.operator.axis, 0
        for part in node.inputs:
            # Slices of the volume would have uneven rows, which not every kernel reads.
            is_misplaced = axis > 1 or start % backend_of(self._target).SLICE_MULTIPLE
            if is_misplaced or part.data is not None or part in self._dense or part in self._slices:
                copy = Tensor(part.shape, part.dtype)
                self.nodes.append(Node(None, [part], [copy], node.name))
                part = copy
            self._slices[part] = (whole, axis, start)
            start += part.shape[axis]

    def _new_place(self, tensor: Tensor) -> Place:
        size = np.dtype(tensor.dtype).itemsize
        if tensor in self._reshapes:
            return Place(self.place(self._reshapes[tensor]).pointer, View.planar(tensor.shape, tensor.dtype))
        if tensor in self._slices:
            whole, axis, start = self._slices[tensor]
            outer = self.place(whole)
            pointer = replace(outer.pointer, offset=outer.pointer.offset + start * outer.view.strides[axis] * size)
            return Place(pointer, replace(outer.view, shape=tensor.shape))
        view = (View.channels_last if tensor in self._channels_last else View.planar)(tensor.shape, tensor.dtype)
        if not view.is_channels_last and tensor not in self._dense and tensor.data is None:
            view = _staggered(view)
        data = None if tensor.data is None else np.ascontiguousarray(tensor.data)
        return Place(Pointer(Buffer(view.span * size, data)), view)


def _staggered(view: View) -> View:
    """Keep large planar channels from all falling on the same sets of the caches."""
    size = np.dtype(view.dtype).itemsize
    if not 3 <= len(view.shape) <= 5 or view.strides[1] * size % _ALIASING_BYTES:
        return view
    channel = view.strides[1] + _STAGGER_BYTES // size
    return replace(view, strides=(channel * view.shape[1], channel, *view.strides[2:]))


def _needs_planar(node: Node) -> bool:
    own = node.operator
    return isinstance(own, External) or (isinstance(own, Generic) and read_formulas(own.function) is None)
