"""Finds attention in the products, the softmax and the masks that a model writes it as."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ..codegen.formulas import Axis
from ..ir.formulas import Slice
from ..ir.graph import Node, Tensor, Viewing
from ..ir.kernel import arithmetic_dtype
from ..ir.layers import Attention
from ..ir.operators import Part, Permute, Reshape, Shape
from ..ir.scalar import COPY, Composer, Elementwise, Step
from ..ir.sizes import is_open, typical
from .meanings import Labels, contraction, number, reduced_axes, softmax_axis
from .products import arranged
from .rewriter import Rewriter

_FEWEST_QUERIES = 8  # fewer would leave most of the lanes idle
_MOST_TERMS = 1024  # of a head, which are summed in float32
_MOST_STEPS = 32
_LARGE_SIDE, _LANES = 32, 16

Zeroed = Literal["none", "masked", "nan"]


@dataclass(frozen=True)
class _Matrix:
    """A tensor whose last two axes are the queries and the keys, or else the keys and the queries."""

    tensor: Tensor
    keys_last: bool

    @property
    def key_axis(self) -> int:
        return len(self.tensor.shape) - (1 if self.keys_last else 2)

    def labels(self, labels: Labels) -> tuple[Labels, Axis, Axis]:
        """Those of the batch, the queries and the keys."""
        return (labels[:-2], *(labels[-2:] if self.keys_last else labels[:-3:-1]))  # type: ignore[return-value]


@dataclass(frozen=True)
class _Scores:
    queries: tuple[Tensor, Labels, Labels]  # with the labels that it has, and those that it needs
    keys: tuple[Tensor, Labels, Labels]
    batch: Shape
    scale: float = 1
    adjustments: tuple[tuple[Node, _Matrix], ...] = ()  # each scalar operator, and the input of it that is the scores


def attention(graph: Rewriter, node: Node, lists_rows: bool = False) -> Tensor | None:
    """With `lists_rows` the template takes a constant mask as a list of its distinct rows."""
    if not (product := contraction(node)) or "float" not in node.outputs[0].dtype:
        return None
    for (weights, labels), (values, own) in (product.factors, product.factors[::-1]):
        if len(labels) < 2 or product.summed not in labels[-2:] or not _are_alike(values, node.outputs[0]):
            continue
        matrix = _Matrix(weights, labels[-1] is product.summed)
        batch, query, key = matrix.labels(labels)
        channels = [label for label in own if label and label not in labels]
        if not query or query in own or len(channels) != 1 or is_open(count := values.shape[own.index(channels[0])]):
            continue
        queries = weights.shape[labels.index(query)]
        if typical(queries) < _FEWEST_QUERIES or not (found := _before_softmax(graph, matrix)):
            continue
        if (scores := _scores(graph, found[0], 2 if found[1] == "masked" else 1)) and _are_alike(
            scores.keys[0], values
        ):
            values = arranged(graph, values, own, (*batch, key, channels[0]))
            like = Tensor((*weights.shape[:-2], queries, count), node.outputs[0].dtype)
            result = _emit(graph, scores, values, like, found[1], lists_rows)
            return arranged(graph, result, (*batch, query, channels[0]), product.result)
    return None


def _emit(graph: Rewriter, scores: _Scores, values: Tensor, like: Tensor, zeroed: Zeroed, lists_rows: bool) -> Tensor:
    inputs, scale, batches = [], scores.scale, [scores.batch, scores.batch, like.shape[:-2]]
    for tensor, *labels in (scores.queries, scores.keys):
        tensor, factor = _unscaled(graph, tensor)
        inputs.append(_in_place(graph, arranged(graph, tensor, *labels)))
        scale *= factor
    inputs.append(_in_place(graph, values))
    others = [[own for own in node.inputs if own is not matrix.tensor] for node, matrix in scores.adjustments]
    composer, value = Composer(1 + sum(map(len, others))), 0
    for (node, matrix), operands in zip(scores.adjustments, others):
        assert isinstance(node.operator, Elementwise)
        numbers = {matrix.tensor: value} | {own: len(inputs) - 2 + n for n, own in enumerate(operands)}
        value = composer.add(node.operator, [numbers[own] for own in node.inputs])
        swap = _swap(len(matrix.tensor.shape))
        inputs += [graph.emit(swap, [own], swap.of(own.shape)) if matrix.keys_last else own for own in operands]
        batches += [matrix.tensor.shape[:-2]] * len(operands)
    listed: list[int] = []
    for at, operand in list(enumerate(inputs))[3:]:
        if operand.data is not None and min(operand.shape[-2:]) >= _LARGE_SIDE:
            inputs[at], picks = _compacted(operand.data.reshape(operand.shape), operand.dtype, lists_rows)
            if picks:
                listed, inputs, batches = [*listed, at], [*inputs, picks], [*batches, batches[at]]
    layer = Attention(scale, composer.finished(), tuple(batches), zeroed, tuple(listed))
    return graph.emit(layer, inputs, like.shape, like.dtype)


def _compacted(operand: npt.NDArray[Any], dtype: str, lists_rows: bool) -> tuple[Tensor, Tensor | None]:
    """With rows of whole vectors. Matrices or rows that repeat, as in the masks of shifted windows, are kept once."""

    def padded(values: npt.NDArray[Any]) -> Tensor:
        return Tensor.constant(np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -queries % _LANES)]), dtype)

    *batch, keys, queries = operand.shape
    for rows, most in [(1, keys // 2)] * lists_rows + [(keys, math.prod(batch) // 2)]:
        parts, places = operand.reshape(-1, rows, queries), dict[bytes, int]()
        picks = [places.setdefault(hashlib.sha256(part.tobytes()).digest(), len(places)) for part in parts]
        if len(places) <= most:
            kept = parts[np.unique(picks, return_index=True)[1]]
            return padded(kept), Tensor.constant(np.reshape(picks, (*batch, keys // rows, 1)), "int64")
    return padded(operand), None


def _in_place(graph: Rewriter, tensor: Tensor) -> Tensor:
    """Queries, keys and values are often slices of one layer's result."""
    if not (node := graph.producers.get(tensor)):
        return tensor
    if isinstance(node.operator, Slice) and set(node.operator.steps) == {1}:
        return graph.emit(Part(node.operator.starts), node.inputs, tensor.shape)
    if isinstance(node.operator, Viewing) and (source := _in_place(graph, node.inputs[0])) is not node.inputs[0]:
        return graph.emit(node.operator, [source], tensor.shape)
    return tensor


def _before_softmax(graph: Rewriter, weights: _Matrix) -> tuple[_Matrix, Zeroed] | None:
    """The scores. Weights that are needed elsewhere too must be stored in any case."""
    while (node := graph.private(weights.tensor)) and (
        earlier := _before_view(node, weights) or _before_cast(node, weights)
    ):
        weights = earlier
    if not node:
        return None
    zeroed: Zeroed = "none"
    if node.function == "select" and number(node.inputs[1]) == 0:
        condition, _, plain = node.inputs
        if plain.shape != weights.tensor.shape or not (node := graph.producers.get(plain)):
            return None
        if plain in graph.inputs_of(condition, "isnan") and graph.readers(plain) <= 2:
            zeroed = "nan"
        elif _is_wholly_masked(graph, condition, node.inputs[:1], weights.key_axis) and graph.private(plain):
            zeroed = "masked"
        else:
            return None
    return (replace(weights, tensor=node.inputs[0]), zeroed) if softmax_axis(node) == weights.key_axis else None


def _is_wholly_masked(graph: Rewriter, condition: Tensor, scores: Sequence[Tensor], axis: int) -> bool:
    """Whether it is `max(scores) == -inf`."""
    if not (node := graph.producers.get(condition)) or not isinstance(node.operator, Elementwise):
        return False
    top = graph.producers.get(node.inputs[0])
    by_literal = (Step("literal", (), ("-inf", node.inputs[0].dtype)), Step("==", (0, 1)))
    compares = number(node.inputs[1]) == -math.inf if node.function == "==" else node.operator.steps == by_literal
    if not compares or not top or reduced_axes(top, "max") != [axis] or [*top.inputs] != [*scores]:
        return False
    return condition.shape == (*scores[0].shape[:axis], 1, *scores[0].shape[axis + 1 :])


def _scores(graph: Rewriter, matrix: _Matrix, readers: int = 1, steps: int = 0) -> _Scores | None:
    tensor, node = matrix.tensor, graph.producers.get(matrix.tensor)
    if not node or graph.readers(tensor) > readers or steps > _MOST_STEPS:
        return None
    if earlier := _before_view(node, matrix):
        return _scores(graph, earlier, steps=steps)
    if not isinstance(node.operator, Elementwise):
        return _product(node, matrix)
    for source in (own for own in node.inputs if own.shape == tensor.shape and _are_alike(own, tensor)):
        earlier = replace(matrix, tensor=source)
        if found := _scores(graph, earlier, node.inputs.count(source), steps + len(node.operator.steps)):
            if not found.adjustments and (factor := _factor(node)):
                return replace(found, scale=found.scale * factor)
            return found if node.operator == COPY else replace(found, adjustments=(*found.adjustments, (node, earlier)))
    return None


def _product(node: Node, matrix: _Matrix) -> _Scores | None:
    if not (product := contraction(node)) or is_open(terms := product.summed.extent) or terms > _MOST_TERMS:
        return None
    batch, query, key = matrix.labels(product.result)
    for first, second in (product.factors, product.factors[::-1]):
        is_plain = query in first[1] and query not in second[1] and key in second[1] and key not in first[1]
        if is_plain and first[0].dtype == second[0].dtype:
            wanted = [(*batch, own, product.summed) for own in (query, key)]
            return _Scores((*first, wanted[0]), (*second, wanted[1]), matrix.tensor.shape[:-2])
    return None


def _before_view(node: Node, matrix: _Matrix) -> _Matrix | None:
    """If the node only reshapes the batch, or only transposes each matrix."""
    if isinstance(node.operator, Reshape) and node.inputs[0].shape[-2:] == matrix.tensor.shape[-2:]:
        return _Matrix(node.inputs[0], matrix.keys_last)
    return _Matrix(node.inputs[0], not matrix.keys_last) if node.operator == _swap(len(matrix.tensor.shape)) else None


def _before_cast(node: Node, matrix: _Matrix) -> _Matrix | None:
    """Weights that are never stored need not be rounded to half floats."""
    is_rounding = node.function == "cast" and _are_alike(node.inputs[0], matrix.tensor)
    return replace(matrix, tensor=node.inputs[0]) if is_rounding else None


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return arithmetic_dtype(a.dtype) == arithmetic_dtype(b.dtype)


def _swap(rank: int) -> Permute:
    return Permute((*range(rank - 2), rank - 1, rank - 2))


def _factor(node: Node) -> float | None:
    """If it scales by a constant that is far from overflow and underflow."""
    value = number(node.inputs[1]) if node.function in ("multiply", "divide") else math.nan
    return (value if node.function == "multiply" else 1 / value) if 1e-6 < abs(value) < 1e6 else None


def _unscaled(graph: Rewriter, tensor: Tensor) -> tuple[Tensor, float]:
    if (node := graph.producers.get(tensor)) and isinstance(node.operator, Viewing):
        source, scale = _unscaled(graph, node.inputs[0])
        return (tensor if source is node.inputs[0] else graph.emit(node.operator, [source], tensor.shape)), scale
    return (node.inputs[0], factor) if node and (factor := _factor(node)) else (tensor, 1)
