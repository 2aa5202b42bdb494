"""The fuser. Scalar operators join the kernel before them, or each other, or the convolutions after them. What is
left of them, and of the generic functions, is joined into as few functions as can be.
"""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..codegen.formulas import joined_function
from ..ir.graph import Fused, Generic, Graph, Host, Node, Tensor, Viewing
from ..ir.operators import Concat, Convolution, Permute, Reshape
from ..ir.scalar import Composer, Elementwise
from ..ir.sizes import typical
from ..ir.view import View
from .expand import as_generic, generic
from .rewriter import rewritten
from .rules import fewer_views

_MOST_STEPS = 64  # more would be unrolled into more code than the instruction cache holds
_MOST_FUNCTIONS = 64  # in one generic kernel, whose intermediates are all held at once
# A prologue runs again for each tile that reads a voxel, so it pays only for a few of these.
_CHEAP, _MOST_CHEAP = ("add", "subtract", "multiply", "prelu", "relu", "leaky_relu", "clip"), 8

Path = tuple[Node, ...]  # the views that lead from a kernel's own result to a tensor


@dataclass
class _Epilogue:
    host: Node
    paths: dict[Tensor, Path]
    nodes: list[Node] = field(default_factory=list)


def fuse_epilogues(graph: Graph) -> Graph:
    """An epilogue reaches through views, so that what follows a linear layer on tokens joins it."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    hosts = (node for node in graph.nodes if isinstance(node.operator, Host))
    ends = {node.outputs[0]: _Epilogue(node, {node.outputs[0]: ()}) for node in hosts}
    taken: set[Node] = set()
    for node in graph.nodes:
        for tensor in (own for own in node.inputs if own in ends and node not in taken):
            epilogue = ends[tensor]
            if (span := _span(graph, order, epilogue, tensor)) and taken.isdisjoint(span):
                epilogue.nodes += span
                taken.update([epilogue.host, *span])
                ends[span[-1].outputs[0]] = ends.pop(tensor)
    # Each host moves to the end of its epilogue, where the operands are sure to be ready.
    fused = {own.nodes[-1]: _with_epilogue(own) for own in ends.values() if own.nodes}
    nodes = [new for node in graph.nodes for new in fused.get(node, [] if node in taken else [node])]
    return rewritten(replace(graph, nodes=nodes), [fewer_views])


def _span(graph: Graph, order: dict[Node, int], epilogue: _Epilogue, start: Tensor) -> list[Node] | None:
    """The nodes after `start`, as far as the next scalar operator whose result is all that is needed of them."""
    pending: list[tuple[int, Node]] = []
    span: list[Node] = []
    tensor, paths = start, epilogue.paths
    while _steps(epilogue.nodes + span) <= _MOST_STEPS:
        for user in graph.users[tensor]:
            if user is None or not isinstance(user.operator, Elementwise | Viewing):
                return None
            if (order[user], user) not in pending:
                heapq.heappush(pending, (order[user], user))
        _, node = heapq.heappop(pending)
        inside = [own for own in node.inputs if own is start or any(own in other.outputs for other in span)]
        path, (tensor,) = paths[inside[0]], node.outputs
        if isinstance(node.operator, Viewing):
            path += (node,)
        elif any(own.shape != tensor.shape or paths[own] != path for own in inside) or any(
            _unviewed(own, path) is None for own in node.inputs
        ):
            return None
        paths[tensor] = path
        span.append(node)
        if not pending and isinstance(node.operator, Elementwise) and tensor.dtype == start.dtype:
            return span if _steps(epilogue.nodes + span) <= _MOST_STEPS else None
    return None


def _unviewed(operand: Tensor, path: Path) -> list[Node] | None:
    """The views that take an operand back along the path. A reshape may not cut across what it broadcasts over."""
    nodes = []
    for view in reversed(path):
        if isinstance(view.operator, Permute):
            operator: Viewing = view.operator.inverse
            shape = view.operator.inverse.of(operand.shape)
        else:
            operator, spread = Reshape(), View.planar(operand.shape, "").broadcast_to(view.outputs[0].shape)
            if (before := spread.seen_through(operator, view.inputs[0].shape)) is None:
                return None
            shape = tuple(size if stride else 1 for size, stride in zip(before.shape, before.strides))
        nodes.append(Node(operator, [operand], [operand := Tensor(shape, operand.dtype)], view.name))
    return nodes


def _with_epilogue(epilogue: _Epilogue) -> list[Node]:
    host, own = epilogue.host, epilogue.host.outputs[0]
    same, before, scalars = {own: own}, [], []  # `same` has each tensor of the epilogue as the host sees it
    for node in epilogue.nodes:
        (result,) = node.outputs
        if isinstance(node.operator, Viewing):
            same[result] = same[node.inputs[0]]
            continue
        views = {tensor: _unviewed(tensor, epilogue.paths[result]) for tensor in node.inputs if tensor not in same}
        before += [view for chain in views.values() for view in chain or ()]
        seen = same | {operand: chain[-1].outputs[0] for operand, chain in views.items() if chain}
        scalars.append(replace(node, inputs=[seen.get(tensor, tensor) for tensor in node.inputs]))
        same[result] = result
    expression, (_, *operands) = _composed(scalars, own)
    (end,) = epilogue.nodes[-1].outputs
    path = epilogue.paths[end]
    results = [*(Tensor(view.inputs[0].shape, end.dtype) for view in path), end]
    after = [
        replace(view, inputs=[source], outputs=[result]) for view, source, result in zip(path, results, results[1:])
    ]
    return [*before, replace(host, outputs=results[:1], epilogue=Fused(expression, tuple(operands))), *after]


def fuse_scalars(graph: Graph) -> Graph:
    """Afterwards the first input of an elementwise node has the shape of its output."""

    def joins(node: Node, group: Sequence[Node]) -> bool:
        are_scalar = all(isinstance(own.operator, Elementwise) for own in (node, group[0]))
        return (
            are_scalar and node.outputs[0].shape == group[0].outputs[0].shape and _steps([node, *group]) <= _MOST_STEPS
        )

    nodes = []
    for group in _groups(graph, joins):
        if isinstance((node := group[-1]).operator, Elementwise):
            main = next(tensor for tensor in _from_outside(group) if tensor.shape == node.outputs[0].shape)
            expression, inputs = _composed(group, main)
            node = Node(expression, inputs, node.outputs, group[0].name)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def fuse_prologues(graph: Graph, which: str = "cheap") -> Graph:
    """Convolutions apply a short expression, such as a norm and its activation, as they read, if all readers can."""
    changed: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if not isinstance(expression := node.operator, Elementwise) or not may_be_prologue(node, expression, which):
            continue
        (source, *operands), (result,) = node.inputs, node.outputs
        readers = [user for user in graph.users[result] if user and isinstance(user.operator, Convolution)]
        if len(readers) == len(graph.users[result]) and not any(result in reader.reads[1:] for reader in readers):
            prologue, changed[node] = Fused(expression, tuple(operands)), None
            changed |= {own: replace(own, inputs=[source, *own.inputs[1:]], prologue=prologue) for own in readers}
    return replace(graph, nodes=[new for node in graph.nodes if (new := changed.get(node, node))])


def may_be_prologue(node: Node, expression: Elementwise, which: str) -> bool:
    steps, source = expression.steps, node.inputs[0]
    by_channel = all(set(operand.shape[2:]) <= {1} for operand in node.inputs[1:])
    are_cheap = len(steps) <= _MOST_CHEAP and all(step.function in _CHEAP for step in steps)
    is_wanted = {"none": False, "cheap": are_cheap, "all": True}[which]
    return is_wanted and by_channel and source.dtype == node.outputs[0].dtype


def fuse_generic(graph: Graph) -> Graph:
    """The schedule decides which of a group's tensors are worth storing."""

    def is_plain(node: Node) -> bool:
        own = node.operator
        return isinstance(own, Elementwise) or (isinstance(own, Generic) and own.kind in ("map", "reduction"))

    def is_stacked(node: Node) -> bool:
        """Whether it only adds unit axes, for a concatenation that would copy it."""
        if not isinstance(node.operator, Reshape):
            return False
        (user, *others), shapes = graph.users[node.outputs[0]], (node.inputs[0].shape, node.outputs[0].shape)
        is_copied = user and not others and isinstance(user.operator, Concat) and user.operator.axis > 1
        return bool(is_copied) and len({tuple(size for size in shape if size != 1) for shape in shapes}) == 1

    def joins(node: Node, group: Sequence[Node]) -> bool:
        if not (is_plain(group[0]) or is_stacked(group[0])) or len(group) >= _MOST_FUNCTIONS or len(node.outputs) > 1:
            return False
        if isinstance(node.operator, Generic) and node.operator.kind == "reduction":  # it is stored in any case
            return typical(4 * node.outputs[0].size - sum(tensor.size for tensor in node.inputs)) <= 0
        return is_plain(node) or isinstance(node.operator, Viewing)

    nodes: list[Node] = []
    for group in _groups(graph, joins):
        inner: list[Node] = []
        for node in group[:-1]:  # a view of what is in memory anyway costs nothing
            is_free = isinstance(node.operator, Viewing) and graph.producers.get(node.inputs[0]) not in inner
            (nodes if is_free else inner).append(node)
        nodes.append(_as_one([*inner, group[-1]]) if inner else group[-1])
    return replace(graph, nodes=nodes)


def _as_one(group: Sequence[Node]) -> Node:
    inputs, parts = _from_outside(group), [as_generic(node) for node in group]
    calls = [(part.function, [*node.inputs, *node.outputs]) for part, node in zip(parts, group)]
    name = " + ".join(dict.fromkeys(word for part in parts for word in part.name.split(" + ")))
    function = joined_function(calls, [*inputs, *group[-1].outputs])
    return Node(generic(name, function), inputs, group[-1].outputs, group[-1].name)


def _groups(graph: Graph, joins: Callable[[Node, Sequence[Node]], bool]) -> list[list[Node]]:
    """A node may join the group that holds all its readers. `joins` sees that group from its last node backwards."""
    groups: dict[Node | None, list[Node]] = {}
    for node in reversed(graph.nodes):
        first, *others = (groups.get(user) for tensor in node.outputs for user in graph.users[tensor])
        groups[node] = first if first and all(first is other for other in others) and joins(node, first) else []
        groups[node].append(node)
    return [groups[node][::-1] for node in graph.nodes if groups[node][0] is node]


def _from_outside(group: Sequence[Node]) -> list[Tensor]:
    inner = {tensor for node in group for tensor in node.outputs}
    return list(dict.fromkeys(tensor for node in group for tensor in node.inputs if tensor not in inner))


def _composed(group: Sequence[Node], main: Tensor) -> tuple[Elementwise, list[Tensor]]:
    inputs = list(dict.fromkeys([main, *_from_outside(group)]))
    composer, numbers = Composer(len(inputs)), {tensor: number for number, tensor in enumerate(inputs)}
    for node in group:
        assert isinstance(node.operator, Elementwise)
        numbers[node.outputs[0]] = composer.add(node.operator, [numbers[tensor] for tensor in node.inputs])
    return composer.finished(), inputs


def _steps(nodes: Sequence[Node]) -> int:
    """A view counts as one, so that no search is long."""
    return sum(len(node.operator.steps) or 1 if isinstance(node.operator, Elementwise) else 1 for node in nodes)
