"""Indices that come from the data: each gets a kernel that says whether any is out of range."""

import math
from dataclasses import replace

from ..ir.formulas import AnyOutside, InRange, Unpool
from ..ir.graph import Graph, Node, Tensor


def with_index_checks(graph: Graph) -> Graph:
    """The answers are outputs to the passes, which therefore keep them, and no ports of the module."""
    nodes, outputs = [], dict(graph.outputs)
    checks: dict[str, str] = {}
    for node in graph.nodes:
        nodes.append(node)
        if (found := _indices_of(node)) and found[0].size:
            indices, limits = found
            name = f"\0{len(checks)}"  # no port's name holds a null
            outputs[name] = Tensor((1,), "int32")
            nodes.append(Node(AnyOutside(limits), [indices], [outputs[name]], node.name))
            sizes = " by ".join(map(str, limits.sizes))
            checks[name] = f"{node.name or 'the operator'!r} got an index that is out of range for a size of {sizes}"
    return replace(graph, nodes=nodes, outputs=outputs, checks=checks) if checks else graph


def _indices_of(node: Node) -> tuple[Tensor, InRange] | None:
    operator = node.operator
    if isinstance(operator, Unpool) and operator.is_checked:
        return node.inputs[1], InRange((node.outputs[0].size // math.prod(operator.planes),), from_end=False)
    return (node.inputs[0], operator) if isinstance(operator, InRange) else None
