"""Lets the readers of a concatenation normalise a part of it, so that a U-Net's skip needs no pass of its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..ir.graph import Fused, Graph, Node, Tensor
from ..ir.operators import Concat, Convolution
from ..ir.scalar import COPY, Composer, Elementwise, Step
from ..ir.sizes import is_open, typical
from .fuse import may_be_prologue

_LARGE = 1 << 19  # elements; a smaller part stays in the caches, where its pass costs less than a longer prologue
_WHERE_POSITIVE = Elementwise(
    3, (Step("literal", (), ("0", "float32")), Step(">", (0, 3)), Step("select", (4, 1, 2)))
)  # of a flag, and two values


def fuse_skips(graph: Graph, which: str) -> Graph:
    """The concatenation takes the part as it was before its expression, which `fuse_prologues` gives to the others."""
    changed: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node.operator, Concat) or node.operator.axis != 1 or not _only_convolved(graph, node):
            continue
        pending = [producer for part in node.inputs if (producer := _pending(graph, part, node, which))]
        alike = {each.outputs[0]: each for each in pending if each.operator == pending[0].operator}
        if not alike or any(reader in changed for reader in graph.users[node.outputs[0]]):
            continue
        before, prologue = _prologue(node, alike)
        whole = Tensor(node.outputs[0].shape, node.outputs[0].dtype)
        parts = [alike[part].inputs[0] if part in alike else part for part in node.inputs]
        changed[node] = [*before, replace(node, inputs=parts, outputs=[whole])]
        changed |= {each: [] for part, each in alike.items() if len(graph.users[part]) == 1}
        for reader in filter(None, graph.users[node.outputs[0]]):
            changed[reader] = [replace(reader, inputs=[whole, *reader.inputs[1:]], prologue=prologue)]
    return replace(graph, nodes=[new for node in graph.nodes for new in changed.get(node, [node])])


def _only_convolved(graph: Graph, node: Node, besides: Node | None = None) -> bool:
    (tensor,) = node.outputs
    others = list(graph.users[tensor])
    if besides:
        others.remove(besides)
    return all(user and isinstance(user.operator, Convolution) and tensor not in user.reads[1:] for user in others)


def _pending(graph: Graph, part: Tensor, concat: Node, which: str) -> Node | None:
    """The expression that gives the part, if it need not be stored."""
    node = graph.producers.get(part)
    if not node or not isinstance(node.operator, Elementwise) or not may_be_prologue(node, node.operator, which):
        return None
    source, *operands = node.inputs
    are_terms = all(each.data is not None or each.shape[:2] == part.shape[:2] for each in operands)
    are_plain = {each.dtype for each in node.inputs} == {"float32"} and not is_open(concat.outputs[0].shape[1])
    # A port, or a tensor that is a part elsewhere too, would be copied.
    is_movable = source in graph.producers and all(
        user and not isinstance(user.operator, Concat) for user in graph.users[source]
    )
    is_worth_it = typical(part.size) >= _LARGE and _only_convolved(graph, node, besides=concat)
    return node if are_terms and are_plain and is_movable and is_worth_it and not is_open(part.shape[0]) else None


def _prologue(concat: Node, pending: dict[Tensor, Node]) -> tuple[list[Node], Fused]:
    """The nodes that give each operand for all the channels, and the expression, which leaves other parts alone."""
    expression, nodes = next(iter(pending.values())).operator, list[Node]()
    assert isinstance(expression, Elementwise)
    shapes = [(*part.shape[:2], *[1] * len(part.shape[2:])) for part in concat.inputs]

    def for_all_channels(given: Sequence[Tensor | float]) -> Tensor:
        values = [each.data if isinstance(each, Tensor) else np.float32(each) for each in given]
        known = [None if each is None else np.broadcast_to(each, shape) for each, shape in zip(values, shapes)]
        if all(each is not None for each in known):
            return Tensor.constant(np.concatenate([each for each in known if each is not None], 1), "float32")
        parts = [Tensor(shape, "float32") for shape in shapes]
        for part, data, tensor in zip(parts, known, given):
            source = tensor if data is None else Tensor.constant(data, "float32")
            assert isinstance(source, Tensor)
            nodes.append(Node(COPY, [source], [part], concat.name))  # statistics are written with no gaps
        whole = Tensor((shapes[0][0], concat.outputs[0].shape[1], *shapes[0][2:]), "float32")
        nodes.append(Node(Concat(1), parts, [whole], concat.name))
        return whole

    operands = [
        for_all_channels([pending[part].inputs[number] if part in pending else 0 for part in concat.inputs])
        for number in range(1, expression.inputs)
    ]
    if set(concat.inputs) <= pending.keys():
        return nodes, Fused(expression, tuple(operands))
    flags = for_all_channels([float(part in pending) for part in concat.inputs])
    composer = Composer(expression.inputs + 1)
    composer.add(_WHERE_POSITIVE, [expression.inputs, composer.add(expression, range(expression.inputs)), 0])
    return nodes, Fused(composer.finished(), (*operands, flags))
