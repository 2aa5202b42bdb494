"""Finds the softmaxes and the norms whose rows fit in cache."""

import math

from ..ir.graph import Node, Tensor
from ..ir.layers import RowNorm, Softmax
from ..ir.scalar import Elementwise, Step
from ..ir.sizes import is_open
from .meanings import number, reduced_axes, softmax_axis
from .rewriter import Rewriter

_LONGEST = 4096
_SQUARE = Elementwise(1, (Step("multiply", (0, 0)),))


def softmax(graph: Rewriter, node: Node) -> Tensor | None:
    if isinstance(node.operator, Softmax) or (axis := softmax_axis(node)) is None:
        return None
    return graph.emit(Softmax(axis), node.inputs) if _fits(node.inputs[0], [axis]) else None


def row_norm(graph: Rewriter, node: Node) -> Tensor | None:
    """A layer norm or an RMS norm, as ONNX defines them and as models write them by hand."""
    if not (root := {"multiply": "rsqrt", "divide": "sqrt"}.get(node.function)):
        return None
    x, deviation = node.inputs
    padded = graph.inputs_of(next(iter(graph.inputs_of(deviation, root)), None), "add")
    if not padded or not 0 <= (epsilon := number(padded[1])) < math.inf:
        return None
    squares, axes = _averaged(graph, padded[0])
    if not (square := squares and graph.producers.get(squares)) or set(square.inputs) != {x} or not _fits(x, axes):
        return None
    if square.operator != _SQUARE and square.function != "multiply":
        return None
    difference = graph.inputs_of(x, "subtract")
    is_centred = bool(difference) and _averaged(graph, difference[1]) == (difference[0], axes)
    first, last = axes[0], axes[-1] + 1
    shape = (*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:])
    rows = graph.reshape(difference[0] if is_centred else x, shape)
    return graph.reshape(graph.emit(RowNorm(first, epsilon, is_centred), [rows]), x.shape)


def _averaged(graph: Rewriter, mean: Tensor) -> tuple[Tensor | None, list[int]]:
    """What it is the mean of, and over which axes, if it keeps them."""
    node = graph.producers.get(mean)
    if not node or not (axes := reduced_axes(node, "mean")):
        return None, []
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(node.inputs[0].shape))
    return (node.inputs[0], axes) if kept == mean.shape else (None, [])


def _fits(x: Tensor, axes: list[int]) -> bool:
    length = math.prod(x.shape[axis] for axis in axes)
    is_one_run = bool(axes) and length == math.prod(x.shape[axes[0] : axes[-1] + 1])
    return is_one_run and "float" in x.dtype and not is_open(length) and 0 < length <= _LONGEST
