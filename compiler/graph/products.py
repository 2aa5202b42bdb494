"""Finds the products of matrices that fill a register tile, however their axes are named and ordered."""

from ..codegen.formulas import Axis
from ..ir.graph import Node, Tensor
from ..ir.layers import MatMul
from ..ir.operators import Permute
from ..ir.sizes import is_open, typical
from .meanings import Labels, contraction
from .rewriter import Rewriter

_SHORTEST_SIDE = 16
_MOST_TERMS = 4096  # the generic schedule shares a longer sum among tasks, and keeps it in float64


def matmul(graph: Rewriter, node: Node) -> Tensor | None:
    if not (product := contraction(node)) or is_open(terms := product.summed.extent) or terms > _MOST_TERMS:
        return None
    (left, in_left), (right, in_right) = product.factors
    labels = [label for label in product.result if label]
    rows, columns = ([label for label in labels if label not in other] for other in (in_right, in_left))
    if not rows or not columns or set(rows) & set(columns) or "float" not in left.dtype or not node.outputs[0].size:
        return None
    row, column = (max(own, key=lambda label: typical(label.extent)) for own in (rows, columns))
    if min(typical(row.extent), typical(column.extent)) < _SHORTEST_SIDE or not terms:
        return None
    batch = [label for label in labels if label not in (row, column)]
    left = arranged(graph, left, in_left, (*batch, row, product.summed))
    right = arranged(graph, right, in_right, (*batch, product.summed, column))
    result = graph.emit(MatMul(), [left, right], tuple(label.extent for label in (*batch, row, column)))
    return arranged(graph, result, (*batch, row, column), product.result)


def arranged(graph: Rewriter, tensor: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """With its axes in the wanted order, and a unit axis for each label that it lacks."""
    sizes: dict[Axis | None, int] = {label: size for label, size in zip(labels, tensor.shape) if label}
    order = Permute(tuple(list(sizes).index(label) for label in wanted if label in sizes))
    squeezed = tuple(sizes.values())
    if list(order.axes) != sorted(order.axes):
        tensor = graph.emit(order, [graph.reshape(tensor, squeezed)], order.of(squeezed))
    return graph.reshape(tensor, tuple(sizes.get(label, 1) for label in wanted))
