"""Finds a network's head: the pointwise layer that turns its last features into the scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from ..graph.layout import Place
from ..ir.graph import Fused, Graph, Node, Tensor
from ..ir.operators import Convolution
from ..ir.program import Buffer, Features, Head, Pointer
from ..ir.scalar import COPY
from ..ir.sizes import typical
from ..ir.view import View
from .rows import MOST_FEATURES

_PADDING = 16  # classes, the widest vector


def find_head(graph: Graph, places: Mapping[Tensor, Place]) -> Head | None:
    """The graph is fused and placed. Its last nodes must be the head, and any copies of what that reads or writes."""
    if len(graph.outputs) != 1:
        return None
    nodes, (scores,) = list(graph.nodes), graph.outputs.values()
    scores = _before_copy(nodes, scores)
    if not nodes or list((node := nodes.pop()).outputs) != [scores] or (matrix := _matrix(node)) is None:
        return None
    source = _before_copy(nodes, node.inputs[0])
    view, operands = places[source].view, node.prologue.operands
    channels = source.shape[1]
    if not view.same_order(View.channels_last(view.shape, view.dtype)) or not 1 < channels <= MOST_FEATURES:
        return None
    strides = [places[operand].view.broadcast_to(source.shape).strides for operand in operands]
    steps = [each[1] for each in strides]
    if "float" not in source.dtype or source.dtype == "float64" or not set(steps) <= {0, 1}:
        return None
    if not all(operand.dtype == "float32" and set(operand.shape[2:]) == {1} for operand in operands):
        return None
    reads = (Pointer(Buffer(matrix.nbytes, matrix)), *(places[tensor].pointer for tensor in (source, *operands)))
    features = Features(channels, source.dtype, node.prologue.expression, tuple(steps))
    return Head(
        features, reads, len(graph.nodes) - len(nodes), matrix.shape[1], tuple(typical(each[0]) for each in strides)
    )


def _before_copy(nodes: list[Node], tensor: Tensor) -> Tensor:
    """Takes the last node off, if all that it does is copy something to this tensor."""
    if nodes and (nodes[-1].operator, list(nodes[-1].outputs), nodes[-1].epilogue) == (COPY, [tensor], Fused()):
        return nodes.pop().inputs[0]
    return tensor


def _matrix(node: Node) -> npt.NDArray[Any] | None:
    """A row for each feature, and one for the bias. Columns past the last class repeat the first."""
    layer = node.operator
    if type(layer) is not Convolution or (weights := node.inputs[1].data) is None:
        return None
    if layer != Convolution(
        batch=layer.batch, channels=layer.channels, volume=layer.volume, kernel=(1, 1, 1), filters=layer.filters
    ):
        return None
    bias = np.zeros(layer.filters)
    if node.epilogue != Fused():
        if node.epilogue.expression.function != "add" or (added := node.epilogue.operands[0].data) is None:
            return None
        if added.shape[:2] != (1, added.size):
            return None
        bias += added.ravel()
    matrix = np.vstack([weights.reshape(layer.filters, -1).T, bias]).astype(np.float32)
    return np.ascontiguousarray(matrix[:, [*range(layer.filters), *[0] * (-layer.filters % _PADDING)]])
