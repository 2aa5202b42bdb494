"""Applies small rules to each node in turn, shares what is computed twice, and drops what nothing reads."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ..ir.graph import Fused, Graph, Node, Operator, Tensor
from ..ir.operators import Reshape, Shape
from ..ir.scalar import Elementwise

# Gives the tensor that stands for the node's only output, or None where it does not apply.
Rule = Callable[["Rewriter", Node], Tensor | None]


def rewritten(graph: Graph, rules: Sequence[Rule]) -> Graph:
    graph = _pruned(graph)
    rewriter = Rewriter(rules, graph)
    new: dict[Tensor, Tensor] = {}

    def moved(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new.get(tensor, tensor) for tensor in tensors)

    for node in graph.nodes:
        prologue, epilogue = (Fused(own.expression, moved(own.operands)) for own in (node.prologue, node.epilogue))
        node = replace(node, inputs=moved(node.inputs), prologue=prologue, epilogue=epilogue)
        new.update(zip(node.outputs, rewriter.add(node)))
    outputs = dict(zip(graph.outputs, moved(list(graph.outputs.values()))))
    return _pruned(replace(graph, outputs=outputs, nodes=list(dict.fromkeys(rewriter.producers.values()))))


class Rewriter:
    """The new graph so far. A rule is right however many read a tensor; it asks only so as not to add work."""

    def __init__(self, rules: Sequence[Rule], graph: Graph) -> None:
        self.producers: dict[Tensor, Node] = {}
        self._rules, self._name = rules, ""
        self._uses = Counter({tensor: len(users) for tensor, users in graph.users.items()})
        self._known: dict[Hashable, Sequence[Tensor]] = {}

    def add(self, node: Node) -> Sequence[Tensor]:
        kinds = [(tensor.shape, tensor.dtype) for tensor in node.outputs]
        key = (node.operator, *node.inputs, node.prologue, node.epilogue, *kinds)
        results = self._known[key] = self._known.get(key) or self._by_a_rule(node) or node.outputs
        if results is node.outputs:
            self.producers.update(dict.fromkeys(results, node))
            return results
        for old, result in zip(node.outputs, results):
            self._uses[result] += self._uses.pop(old, 0)
        self._release(node)
        return results

    def emit(
        self, operator: Operator, inputs: Sequence[Tensor], shape: Shape | None = None, dtype: str = "", name: str = ""
    ) -> Tensor:
        """By default its output is like its first input, and its name that of the node being rewritten."""
        self._uses.update(inputs)
        result = Tensor(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)
        return self.add(Node(operator, tuple(inputs), [result], name or self._name))[0]

    def apply(self, function: str, *inputs: Tensor) -> Tensor:
        return self.emit(Elementwise.of(function), inputs)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return self.emit(Reshape(), [tensor], shape)

    def private(self, tensor: Tensor) -> Node | None:
        """The node that gives it, if it has only one reader."""
        return self.producers.get(tensor) if self._uses[tensor] <= 1 else None

    def readers(self, tensor: Tensor) -> int:
        return self._uses[tensor]

    def inputs_of(self, tensor: Tensor | None, function: str) -> Sequence[Tensor]:
        """Those of the node that gives it, if that is this scalar function."""
        node = tensor and self.producers.get(tensor)
        return node.inputs if node and node.function == function else ()

    def _by_a_rule(self, node: Node) -> list[Tensor] | None:
        outer, self._name = self._name, node.name
        results = (rule(self, node) for rule in self._rules if len(node.outputs) == 1)
        result, self._name = next(filter(None, results), None), outer
        return [result] if result else None

    def _release(self, node: Node) -> None:
        for tensor in node.reads:
            self._uses[tensor] -= 1
            if (producer := self.producers.get(tensor)) and not any(self._uses[own] for own in producer.outputs):
                self._release(producer)


def _pruned(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if any(tensor in needed and tensor.size for tensor in node.outputs):
            needed.update(node.reads)
            nodes.append(node)
    return replace(graph, nodes=nodes[::-1])
