"""Finds the operators of a graph, each with the nodes that belong to it, and drafts those that have a routine."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ..ir.formulas import Linear
from ..ir.graph import Graph, Node, Tensor, Viewing
from ..ir.operators import Concat, Convolution, Norm, Pooling
from ..ir.scalar import Elementwise
from . import layers, products
from .offers import Draft, Refusal

_FLOORS = {"relu": 0.0, "sigmoid": 0.0, "tanh": -1.0, "silu": -1.0}

Rewrite = Callable[[Draft], Tensor]


@dataclass
class Operator:
    nodes: list[Node]  # as the host would run it
    draft: Draft | None = None
    refusal: str = "the DPU has no routine for it"


def find_operators(graph: Graph) -> list[Operator]:
    """In an order in which they can run."""
    finder, by_last_node, taken = _Finder(graph), {}, set()
    for node in graph.nodes:
        if node in taken:
            continue
        nodes, rewrite = finder.starting_at(node)
        taken.update(nodes)
        operator = by_last_node[nodes[-1]] = Operator(nodes)
        if rewrite:
            draft, output = Draft(node.name), nodes[-1].outputs[0]
            try:
                draft.end(rewrite(draft), output)
                operator.draft = draft
            except Refusal as refusal:
                operator.refusal = str(refusal)
    return [by_last_node[node] for node in graph.nodes if node in by_last_node]


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._users = graph.users
        self._floors: dict[Tensor, float] = defaultdict(lambda: -math.inf)
        for node in graph.nodes:
            self._floors[node.outputs[0]] = self._floor(node)

    def starting_at(self, node: Node) -> tuple[list[Node], Rewrite | None]:
        own, inputs = node.operator, node.inputs
        if not all(tensor.size for tensor in (*inputs, *node.outputs)):
            return [node], None
        add = self._shift_after(node)
        nodes, shift = ([node, add], add.inputs[1]) if add else ([node], None)
        if isinstance(own, Convolution):
            return nodes, lambda draft: products.convolution(draft, own, inputs[0], inputs[1], shift)
        if isinstance(own, Pooling):
            return [node], lambda draft: layers.pooling(draft, own, inputs[0], self._floors[inputs[0]])
        if isinstance(own, Concat) and len(inputs) > 1:
            return [node], lambda draft: layers.concat(draft, inputs, own.axis)
        if isinstance(own, Elementwise) and own.function in layers.ACTIVATIONS:
            return [node], lambda draft: layers.activation(draft, own, inputs[0])
        if node.function == "multiply" and _is_by_channel(node) and shift:
            return nodes, lambda draft: layers.scale_and_shift(draft, inputs[0], inputs[1], shift)
        if {tensor.dtype for tensor in inputs} <= {node.outputs[0].dtype}:
            if isinstance(own, Linear):
                return [node], lambda draft: products.linear(draft, inputs[0], inputs[1], (*inputs, None)[2])
            if isinstance(own, Norm) and own.running:
                return [node], lambda draft: layers.batch_norm(draft, inputs[0], inputs[1:], own.epsilon)
        return [node], None

    def _shift_after(self, node: Node) -> Node | None:
        """The node that adds a number for each channel to this one's result, if nothing else reads that."""
        user, *others = self._users[node.outputs[0]] or [None]
        is_shift = user and user.function == "add" and user.inputs[0] is node.outputs[0] and _is_by_channel(user)
        return user if is_shift and not others else None

    def _floor(self, node: Node) -> float:
        """No number in the node's result is lower, but for rounding."""
        own = node.operator
        if isinstance(own, Elementwise) and own.function in ("clip", "elu"):
            first = float(own.steps[0].constants[0])
            return first if own.function == "clip" else -abs(first)
        if isinstance(own, Pooling) and max(own.dilation) > 1:  # a window may miss the input
            return -math.inf
        if not isinstance(own, Pooling | Concat | Viewing):
            return _FLOORS.get(node.function, -math.inf)
        lowest = min((self._floors[tensor] for tensor in node.inputs), default=0.0)
        # Padding pulls an average towards 0, and rounding can take it a little below its terms.
        return min(lowest, 0.0) * 1.001 if isinstance(own, Pooling) and own.kind == "average" else lowest


def _is_by_channel(node: Node) -> bool:
    """Whether its operand has one number for each channel."""
    x, operand = node.inputs
    return operand.shape[1:2] == x.shape[1:2] == (operand.size,)
