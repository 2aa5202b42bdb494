"""Moves elementwise operators and normalisation into the kernels beside them.

Afterwards a node with no operator is an epilogue alone, and an `InstanceNorm` node gives only its three terms.
"""

import math
from collections import Counter

from ..ir.graph import Fused, Graph, Node, Tensor
from ..ir.operators import Convolution, Elementwise, InstanceNorm, Pooling, WeightGradient
from ..te_ops.functions import arithmetic_dtype

_LONGEST_CHAIN = 8  # a longer one is unrolled into more code than the instruction cache holds
# A prologue runs again for each tile that reads a voxel, so it pays only for these.
_CHEAP = ("add", "subtract", "multiply", "prelu", "relu", "leaky_relu", "clip")


def fuse_epilogues(graph: Graph) -> None:
    uses = _uses(graph)
    nodes: dict[Node, None] = {}  # an ordered set
    producers: dict[Tensor, Node] = {}

    def open_producer(tensor: Tensor) -> Node | None:
        node = producers.get(tensor)
        if not node or uses[tensor] > 1 or len(node.epilogue) >= _LONGEST_CHAIN:
            return None
        return (
            node if node.operator is None or isinstance(node.operator, Convolution | WeightGradient | Pooling) else None
        )

    def add(node: Node) -> None:
        nodes[node] = None
        producers.update(dict.fromkeys(node.outputs, node))

    for node in graph.nodes:
        if isinstance(node.operator, InstanceNorm):
            if not node.operator.groups and (producer := open_producer(node.inputs[0])):
                _drop_bias(producer)
            for part in _split_norm(node):
                add(part)
        elif isinstance(node.operator, Elementwise):
            main, operand = node.inputs[0], node.inputs[1] if len(node.inputs) > 1 else None
            commutes = node.operator.function in ("add", "multiply")
            if operand and commutes and operand.shape == main.shape and not open_producer(main):
                main, operand = (operand, main) if open_producer(operand) else (main, operand)
            # The host moves here, where the operand is sure to be ready.
            host = open_producer(main) or Node(None, [main], [], node.name)
            nodes.pop(host, None)
            host.epilogue.append(Fused(node.operator, operand))
            host.outputs = node.outputs
            add(host)
        else:
            add(node)
    graph.nodes = list(nodes)


def fuse_prologues(graph: Graph) -> None:
    """Let a convolution apply a chain, such as a norm and its activation, as it reads."""
    uses = _uses(graph)
    chains = {node.outputs[0]: node for node in graph.nodes if node.operator is None and _is_cheap(node)}
    absorbed = set()
    for node in graph.nodes:
        if (
            isinstance(node.operator, Convolution)
            and (chain := chains.get(node.inputs[0]))
            and uses[node.inputs[0]] == 1
        ):
            node.inputs[0], node.prologue = chain.inputs[0], chain.epilogue
            absorbed.add(chain)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]


def _uses(graph: Graph) -> Counter[Tensor]:
    return Counter([*graph.outputs.values(), *(tensor for node in graph.nodes for tensor in node.reads)])


def _is_per_channel(step: Fused) -> bool:
    return step.operand is None or math.prod(step.operand.shape[2:]) == 1


def _is_cheap(node: Node) -> bool:
    return all(step.operator.function in _CHEAP and _is_per_channel(step) for step in node.epilogue)


def _drop_bias(node: Node) -> None:
    """An instance norm cancels it, but would amplify its rounding error, which is all that a blank volume has."""
    while node.epilogue and (last := node.epilogue[-1]).operator.function == "add" and _is_per_channel(last):
        assert last.operand
        if last.operand.data is None or not math.isfinite(last.operand.data.sum(dtype=float)):
            return
        node.epilogue.pop()


def _split_norm(node: Node) -> tuple[Node, Node]:
    source = node.inputs[0]
    shape = (*source.shape[:2], *(1,) * (len(source.shape) - 2))
    terms = [Tensor(shape, arithmetic_dtype(source.dtype)) for _ in range(3)]
    steps = [Fused(Elementwise(function), term) for function, term in zip(("subtract", "multiply", "add"), terms)]
    return Node(node.operator, node.inputs, terms, node.name), Node(None, [source], node.outputs, node.name, [], steps)
