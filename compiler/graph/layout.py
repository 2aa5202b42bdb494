"""Gives every tensor an order of axes and a place, so that permutes, reshapes and concatenations are views."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir.formulas import GridSample, Slice
from ..ir.graph import External, Fused, Generic, Graph, Node, Tensor, Viewing, Windowed
from ..ir.kernel import Kernel, item_bytes
from ..ir.layers import Attention, MatMul, RowNorm, Softmax, Streaming, Templated
from ..ir.operators import Concat, Convolution, Part, Permute, Reshape, Shape, WeightGradient
from ..ir.program import Buffer, Pointer
from ..ir.scalar import COPY, Elementwise
from ..ir.sizes import is_open, smaller
from ..ir.view import CHANNELS, WIDTH, Order, View, order_along
from ..schedules.backend import backend_of
from ..schedules.choice import contiguous_axes
from ..schedules.layouts import is_wide
from ..target import Device
from .expand import as_generic

_ALIASING_BYTES = 1 << 16  # one way of a second-level cache
_STAGGER_BYTES = 205 * 64  # an odd number of lines, and a fifth of that way


@dataclass(frozen=True)
class Place:
    pointer: Pointer
    view: View


def place_tensors(graph: Graph, target: Device, planar_filters: int = 0) -> tuple[Graph, dict[Tensor, Place]]:
    """Copies come in where a view cannot do. Views and concatenations stay in the graph, and need no kernel."""
    graph, pinned = _with_own_outputs(graph)
    planner = _Planner(graph, target, pinned, planar_filters)
    for node in graph.nodes:
        planner.add(node)
    graph = replace(graph, nodes=planner.nodes)
    return graph, {tensor: planner.place(tensor) for tensor in (*graph.inputs.values(), *graph.producers, *graph.users)}


def port_view(graph: Graph, name: str, tensor: Tensor) -> View:
    return _in_order(tensor, graph.orders.get(name) or _along(WIDTH, tensor))


def _with_own_outputs(graph: Graph) -> tuple[Graph, dict[Tensor, View]]:
    """Each output is a tensor that a kernel writes, or a view of one, and shares its memory with no other port."""
    pinned = {tensor: port_view(graph, name, tensor) for name, tensor in graph.inputs.items()}
    outputs, copies = dict(graph.outputs), []
    for name, tensor in graph.outputs.items():
        root, view = tensor, port_view(graph, name, tensor)
        while (node := graph.producers.get(root)) and isinstance(node.operator, Viewing):
            if not (before := _before(node, view)):
                break
            root, view = node.inputs[0], before
        if not node or isinstance(node.operator, Viewing) or root in pinned:
            root = outputs[name] = Tensor(tensor.shape, tensor.dtype)
            view = port_view(graph, name, tensor)
            copies.append(Node(COPY, [tensor], [root], name))
        pinned[root] = view
    return replace(graph, outputs=outputs, nodes=[*graph.nodes, *copies]), pinned


def _before(node: Node, view: View) -> View | None:
    """What a view's input must be for its output to be this."""
    operator = node.operator.inverse if isinstance(node.operator, Permute) else Reshape()
    seen = view.seen_through(operator, node.inputs[0].shape)
    return seen and _in_order(node.inputs[0], seen.order)


class _Planner:
    def __init__(self, graph: Graph, target: Device, pinned: dict[Tensor, View], planar_filters: int) -> None:
        self.nodes: list[Node] = []
        self._graph, self._target, self._pinned, self._planar_filters = graph, target, pinned, planar_filters
        self._views = dict(pinned)  # with no gaps, as if none were a slice
        self._slices: dict[Tensor, tuple[Tensor, int, int]] = {}  # of a whole, along an axis, from a start
        self._aliases: dict[Tensor, tuple[Tensor, int]] = {}  # of another, from an offset
        self._gapped: set[Tensor] = set()  # parts, and views of them: the one exception among `_views`
        self._copies: dict[tuple[Tensor, Order], Tensor] = {}
        self._places: dict[Tensor, Place] = {}
        self._dense = set(pinned)  # these must have no gaps, and so cannot be a slice
        self._wanted: dict[Tensor, View] = {}  # so that a reshape further on needs no copy
        for node in reversed(graph.nodes):
            if isinstance(node.operator, Viewing | Part) or _is_opaque(node):
                self._dense.update([*node.inputs, *node.outputs])
            if isinstance(node.operator, GridSample):  # it loads vectors of each coordinate
                self._wanted[node.inputs[1]] = _in_order(node.inputs[1], (0, 2, 1))
            if isinstance(node.operator, Viewing):
                (source,), later = node.inputs, self._wanted.get(node.outputs[0])
                if isinstance(node.operator, Reshape):
                    self._wanted[source] = View.planar(source.shape, source.dtype)
                if later and (view := _before(node, later)):
                    self._wanted[source] = view

    def add(self, node: Node) -> None:
        if isinstance(node.operator, Viewing):
            self._alias(node, node.operator)
        elif isinstance(node.operator, Part):
            self._add_part(node, node.operator.starts)
        elif _is_opaque(node):
            inputs = [self._along(WIDTH, tensor, node) for tensor in node.inputs]
            self._write(replace(node, inputs=inputs), [_along(WIDTH, tensor) for tensor in node.outputs], insist=True)
        elif isinstance(node.operator, Attention | MatMul):
            self._add_product(node)
        elif isinstance(node.operator, Generic | Elementwise | Streaming):
            self._add_generic(node)
        elif isinstance(node.operator, Concat):
            self._concatenate(node, node.operator.axis)
        else:
            self._add_for_template(node)

    def place(self, tensor: Tensor) -> Place:
        if tensor not in self._places:
            self._places[tensor] = self._new_place(tensor)
        return self._places[tensor]

    def _view(self, tensor: Tensor) -> View:
        return self._views.get(tensor) or View.planar(tensor.shape, tensor.dtype)

    def _alias(self, node: Node, operator: Viewing) -> None:
        (source,), (result,) = node.inputs, node.outputs
        if not self._view(source).seen_through(operator, result.shape):
            source = self._along(WIDTH, source, node)
        seen = self._view(source).seen_through(operator, result.shape)
        assert seen
        self._aliases[result] = source, 0
        self._views[result] = seen if source in self._gapped else _in_order(result, seen.order)
        self._gapped.update([result] if source in self._gapped else [])
        self.nodes.append(replace(node, inputs=[source]))

    def _add_part(self, node: Node, starts: Shape) -> None:
        """It is read in place, unless it starts where a template's vectors cannot."""
        (source,), (result,), whole = node.inputs, node.outputs, self._view(node.inputs[0])
        if self._is_unaligned(whole.offset(starts), whole.dtype):
            self._add_generic(
                replace(node, operator=as_generic(replace(node, operator=Slice(starts, (1,) * len(starts)))))
            )
            return
        self._aliases[result] = source, whole.offset(starts)
        self._views[result] = replace(whole, shape=result.shape)
        self._gapped.add(result)
        self.nodes.append(node)

    def _is_unaligned(self, elements: int, dtype: str) -> bool:
        return elements * item_bytes(dtype) % backend_of(self._target).ALIGNMENT != 0

    def _add_generic(self, node: Node) -> None:
        """It takes any strides, and is fastest where it transposes nothing."""
        is_generic = not isinstance(node.operator, Elementwise)
        if (
            isinstance(node.operator, Generic) and node.operator.kind == "product"
        ):  # its vectors run along the last axes
            inputs = [t if self._view(t).strides[-1:] == (1,) else self._along(WIDTH, t, node) for t in node.inputs]
            node = replace(node, inputs=inputs)
        orders = [self._followed(node.inputs if is_generic else node.inputs[:1], result) for result in node.outputs]
        if isinstance(node.operator, GridSample) and self._view(node.inputs[0]).is_channels_last:
            orders = [self._by_channels(node.outputs[0])]
        elif isinstance(node.operator, Softmax | RowNorm):
            orders = [self._view(node.inputs[0]).order]
        (result, *_), alike = node.outputs, {tensor.shape[:2] for tensor in node.inputs}
        transposes = orders[0] == _along(CHANNELS, result) != _along(WIDTH, result) and result.shape[:2] in alike
        for number, tensor in enumerate(node.outputs):
            wanted = self._wanted.get(tensor)
            if wanted and wanted.innermost == _in_order(tensor, orders[number]).innermost:
                orders[number] = wanted.order
        self._write(node, orders, insist=is_generic and transposes)

    def _add_product(self, node: Node) -> None:
        """It takes its matrices in any order. Only what attention adds to its scores is loaded as it lies."""
        operands = [self._along(WIDTH, own, node) if own.shape[-1] != 1 else own for own in node.inputs[3:]]
        wanted = self._wanted.get(result := node.outputs[0])
        order = wanted.order if wanted else _along(WIDTH, result)
        self._write(replace(node, inputs=[*node.inputs[:3], *operands]), [order], insist=False)

    def _add_for_template(self, node: Node) -> None:
        """Templates take a volume planar or channels-last. They are asked which of the two is worth a copy."""
        operator, result = node.operator, node.outputs[0]
        names = ("source", "gradient") if isinstance(operator, WeightGradient) else ("source",)
        axes = {name: _nearest(self._view(tensor)) for name, tensor in zip(names, node.inputs)}
        orders = [self._followed(node.inputs[:1], tensor) for tensor in node.outputs]
        if isinstance(operator, Windowed):
            views = {name: _in_order(own, _along(axes[name], own)).in_5d() for name, own in zip(names, node.inputs)}
            free = _in_order(result, self._by_channels(result))
            own = (self._pinned.get(result) or free).in_5d()
            kernel = Kernel(operator, views["source"], own, gradient=views.get("gradient"), precision=node.precision)
            stays_planar = isinstance(operator, Convolution) and operator.filters <= self._planar_filters
            axes |= {"source": WIDTH, "result": WIDTH} if stays_planar else contiguous_axes(kernel, self._target)
            orders = [_along(axes.get("result", _nearest(own)), result)]
        inputs = [self._along(axes[name], tensor, node) for name, tensor in zip(names, node.inputs)]
        node = replace(node, inputs=[*inputs, *node.inputs[len(inputs) :]])
        self._write(node, orders, insist=isinstance(operator, Windowed))

    def _by_channels(self, tensor: Tensor) -> Order:
        """Channels-last, if the channels fill a vector."""
        fills = 3 <= len(tensor.shape) <= 5 and is_wide(self._view(tensor), self._target)
        return _along(CHANNELS if fills else WIDTH, tensor)

    def _followed(self, inputs: Sequence[Tensor], result: Tensor) -> Order:
        peers = [self._view(tensor) for tensor in inputs if len(tensor.shape) == len(result.shape)]
        volumes = [view for view in peers if math.prod(view.shape[2:]) not in (0, 1)] or peers
        if any(view.is_channels_last and len(view.shape) <= 5 for view in volumes):
            return self._by_channels(result)
        return next((view.order for view in peers if view.shape == result.shape), _along(WIDTH, result))

    def _write(self, node: Node, orders: Sequence[Order], insist: bool) -> None:
        """`insist` is for a node that cannot write a port in another order, or not as fast as a transposing copy."""
        outputs, copies = list(node.outputs), []
        for number, (tensor, order) in enumerate(zip(node.outputs, orders)):
            if tensor not in self._pinned:
                self._views[tensor] = _in_order(tensor, order)
            elif insist and not self._pinned[tensor].has_order(order):
                outputs[number] = Tensor(tensor.shape, tensor.dtype)
                self._views[outputs[number]] = _in_order(tensor, order)
                self._dense.update([outputs[number]] if _is_opaque(node) else [])
                copies.append(Node(COPY, [outputs[number]], [tensor], node.name))
        operands = tuple(self._copies.get((tensor, orders[0]), tensor) for tensor in node.epilogue.operands)
        epilogue = Fused(node.epilogue.expression, operands)
        if copies and any(
            own.shape == outputs[0].shape and not self._view(own).has_order(orders[0]) for own in operands
        ):
            # The copy reads that operand in the order in which it lies.
            copies[0] = Node(epilogue.expression, [outputs[0], *node.epilogue.operands], copies[0].outputs, node.name)
            epilogue = Fused()
        self.nodes += [replace(node, outputs=outputs, epilogue=epilogue), *copies]

    def _along(self, axis: int, tensor: Tensor, user: Node) -> Tensor:
        if self._view(tensor).has_order(order := _along(axis, tensor)):
            return tensor
        if (tensor, order) not in self._copies:
            copy = self._copies[tensor, order] = Tensor(tensor.shape, tensor.dtype)
            self._views[copy] = _in_order(copy, order)
            self._dense.add(copy)
            self.nodes.append(Node(COPY, [tensor], [copy], user.name))
        return self._copies[tensor, order]

    def _concatenate(self, node: Node, axis: int) -> None:
        (whole,), pinned = node.outputs, self._pinned.get(node.outputs[0])
        parts, start, starts = [], 0, []
        for part in node.inputs:
            # Slices of the volume would have uneven rows, which not every kernel reads.
            is_uneven = axis > 1 and not self._takes_any_place(part)
            is_unaligned = self._is_unaligned(start, whole.dtype)
            is_placed = part.data is not None or part in self._dense or part in self._slices or part in parts
            if is_uneven or is_unaligned or is_placed or part.dtype != whole.dtype:
                self.nodes.append(Node(COPY, [part], [part := Tensor(part.shape, whole.dtype)], node.name))
            parts.append(part)
            starts.append(start)
            start += part.shape[axis]
        has_channels_last = any(self._view(part).is_channels_last for part in node.inputs)
        order = self._by_channels(whole) if has_channels_last else _along(WIDTH, whole)
        if axis > 1 and axis == len(whole.shape) - 1 and len(parts) == whole.shape[axis] and whole in self._wanted:
            order = self._wanted[whole].order  # a stack of planes
        count = len(self.nodes)
        self._write(replace(node, inputs=parts), [_along(_nearest(pinned), whole) if pinned else order], insist=True)
        self._slices |= {part: (self.nodes[count].outputs[0], axis, start) for part, start in zip(parts, starts)}

    def _takes_any_place(self, part: Tensor) -> bool:
        producer = self._graph.producers.get(part)
        return bool(producer and isinstance(producer.operator, Generic)) and len(self._graph.users[part]) == 1

    def _new_place(self, tensor: Tensor) -> Place:
        size, view = item_bytes(tensor.dtype), self._view(tensor)
        if tensor in self._aliases:
            source, offset = self._aliases[tensor]
            pointer = self.place(source).pointer
            return Place(replace(pointer, offset=pointer.offset + offset * size), view)
        if tensor in self._slices:
            whole, axis, start = self._slices[tensor]
            outer = self.place(whole)
            pointer = replace(outer.pointer, offset=outer.pointer.offset + start * outer.view.strides[axis] * size)
            return Place(pointer, replace(outer.view, shape=tensor.shape))
        if tensor not in self._dense and tensor.data is None and view == View.planar(view.shape, view.dtype):
            view = _staggered(view)
        data = None if tensor.data is None else np.ascontiguousarray(tensor.data)
        return Place(Pointer(Buffer(view.span * size, data)), view)


def _along(axis: int, tensor: Tensor) -> Order:
    return order_along(axis, len(tensor.shape))


def _in_order(tensor: Tensor, order: Order) -> View:
    return View.in_order(tensor.shape, order, tensor.dtype)


def _nearest(view: View) -> int:
    return CHANNELS if view.is_channels_last else WIDTH


def _staggered(view: View) -> View:
    """Keep large planar channels from all falling on the same sets of the caches."""
    size = item_bytes(view.dtype)
    if not 3 <= len(view.shape) <= 5:
        return view
    channel = view.strides[1]
    is_aliased = 1 - smaller(channel * size % _ALIASING_BYTES, 1)  # at an open size, the call decides
    if not is_aliased or view.shape[1] == 1 and is_open(channel):
        return view
    channel += is_aliased * (_STAGGER_BYTES // size)
    return replace(view, strides=(channel * view.shape[1], channel, *view.strides[2:]))


def _is_opaque(node: Node) -> bool:
    own = node.operator
    return isinstance(own, External | Templated) or (isinstance(own, Generic) and own.kind == "opaque")
