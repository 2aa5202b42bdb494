"""Finds the operators of a graph, each with the nodes that belong to it, and drafts those that have a routine."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..graph.fold import fold_affine
from ..ir.graph import Fused, Generic, Graph, Node, Tensor
from ..ir.operators import Concat, Convolution, Elementwise, InstanceNorm, Pooling, Reshape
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
                draft.end(rewrite(draft), output, output in graph.channels_last)
                operator.draft = draft
            except Refusal as refusal:
                operator.refusal = str(refusal)
    return [by_last_node[node] for node in graph.nodes if node in by_last_node]


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._users: dict[Tensor, list[Node | None]] = defaultdict(list)
        self._floors: dict[Tensor, float] = defaultdict(lambda: -math.inf)
        for tensor in graph.outputs.values():
            self._users[tensor].append(None)
        for node in graph.nodes:
            for tensor in node.reads:
                self._users[tensor].append(node)
            self._floors[node.outputs[0]] = self._floor(node)

    def starting_at(self, node: Node) -> tuple[list[Node], Rewrite | None]:
        own, inputs = node.operator, node.inputs
        if node.prologue or node.epilogue or not all(math.prod(tensor.shape) for tensor in inputs + node.outputs):
            return [node], None
        if isinstance(own, Convolution):
            nodes, weights, bias = self._with_bias(node)
            return nodes, lambda draft: products.convolution(draft, own, inputs[0], weights, bias)
        if isinstance(own, Pooling):
            return [node], lambda draft: layers.pooling(draft, own, inputs[0], self._floors[inputs[0]])
        if isinstance(own, Concat) and len(inputs) > 1:
            return [node], lambda draft: layers.concat(draft, inputs, own.axis)
        if isinstance(own, Elementwise) and own.function in layers.ACTIVATIONS:
            return [node], lambda draft: layers.activation(draft, own, inputs[0])
        if own == Elementwise("multiply") and _is_by_channel(node):
            shift = next(self._steps_by_channel(node), None)
            if shift and shift.operator.function == "add":
                return [node, shift], lambda draft: layers.scale_and_shift(draft, inputs[0], inputs[1], shift.inputs[1])
        if isinstance(own, Generic) and {tensor.dtype for tensor in inputs} <= {node.outputs[0].dtype}:
            if own.formula == "formulas.linear":
                addend = inputs[2] if len(inputs) > 2 else None
                return [node], lambda draft: products.linear(draft, inputs[0], inputs[1], addend)
            if own.formula == "norm.plain.batch_norm":
                return [node], lambda draft: layers.batch_norm(draft, inputs[0], inputs[1:], *own.settings)
        return [node], None

    def _with_bias(self, node: Node) -> tuple[list[Node], Tensor, Tensor | None]:
        """A convolution's nodes, weights and bias, with the batch normalisation after it folded in."""
        steps = list(self._steps_by_channel(node))
        epilogue = [Fused(step.operator, step.inputs[1]) for step in steps]
        folded = Node(node.operator, list(node.inputs), node.outputs, epilogue=epilogue)
        fold_affine(Graph({}, {}, [folded]))
        if not folded.epilogue or folded.epilogue[0].operator.function != "add":
            return [node], node.inputs[1], None
        nodes, bias = [node, *steps[: len(steps) - len(folded.epilogue) + 1]], folded.epilogue[0].operand
        user = self._only_user(nodes[-1])
        cancels = user and isinstance(user.operator, InstanceNorm) and not user.operator.groups
        if cancels and bias and bias.data is not None:
            bias = None if np.isfinite(bias.data).all() else bias  # the norm would cancel it, and amplify its rounding
        return nodes, folded.inputs[1], bias

    def _only_user(self, node: Node) -> Node | None:
        """The node that takes this one's result as its first input, if nothing else reads that."""
        user, *others = self._users[node.outputs[0]] or [None]
        return user if user and not others and user.inputs[0] is node.outputs[0] else None

    def _steps_by_channel(self, node: Node) -> Iterator[Node]:
        while (user := self._only_user(node)) and _is_by_channel(user):
            yield (node := user)

    def _floor(self, node: Node) -> float:
        """No number in the node's result is lower, but for rounding."""
        own = node.operator
        if isinstance(own, Elementwise):
            if own.function == "clip":
                return own.constants[0]
            return -abs(own.constants[0]) if own.function == "elu" else _FLOORS.get(own.function, -math.inf)
        if isinstance(own, Pooling) and max(own.dilation) > 1:  # a window may miss the input
            return -math.inf
        if not isinstance(own, Pooling | Concat | Reshape):
            return -math.inf
        lowest = min((self._floors[tensor] for tensor in node.inputs), default=0.0)
        # Padding pulls an average towards 0, and rounding can take it a little below its terms.
        return min(lowest, 0.0) * 1.001 if isinstance(own, Pooling) and own.kind == "average" else lowest


def _is_by_channel(node: Node) -> bool:
    """Whether it adds, subtracts or multiplies by one number for each channel."""
    if not isinstance(node.operator, Elementwise) or node.operator.function not in ("add", "subtract", "multiply"):
        return False
    x, operand = node.inputs
    return len(x.shape) > 1 and math.prod(operand.shape) == operand.shape[1] == x.shape[1]
