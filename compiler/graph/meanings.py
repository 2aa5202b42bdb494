"""What a generic function computes, where that is something which the passes know."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import tvm
from tvm import tirx

from ..codegen.formulas import Axis, Formula, find, intrinsic, is_guard, read_formulas
from ..ir.graph import Generic, Node, Tensor
from ..ir.layers import Softmax
from ..te_ops.stages import Expr

Labels = tuple[Axis | None, ...]  # one for each axis, as in an einsum. A unit axis has none


@dataclass(frozen=True)
class Contraction:
    """A product of two tensors that is summed over one label."""

    factors: tuple[tuple[Tensor, Labels], ...]
    result: Labels
    summed: Axis


def contraction(node: Node | None) -> Contraction | None:
    if not node or not isinstance(operator := node.operator, Generic) or len(formulas := _formulas(operator)) != 1:
        return None
    (formula,), value = formulas, formulas[0].value
    if formula.reducer is not tirx.Add or len(formula.reduced) != 1 or not isinstance(value, tirx.Mul):
        return None
    factors = []
    for load in (value.a, value.b):
        if (own := loaded(node, load)) is None or (labels := _labels(formula, load.indices, own)) is None:
            return None
        factors.append((own, labels))
    result, summed = _labels(formula, formula.indices, node.outputs[0]), formula.reduced[0]
    if result is None or not all(summed in labels for _, labels in factors):
        return None
    return Contraction(tuple(factors), result, summed)


def softmax_axis(node: Node | None) -> int | None:
    if node and isinstance(node.operator, Softmax):
        return node.operator.axis
    axes = reduced_axes(node, "softmax")
    return axes[0] if len(axes) == 1 else None


def reduced_axes(node: Node | None, name: str) -> list[int]:
    """If it is TVM's function of that name: the axes of its input that it first reduces, but for unit ones."""
    if not node or not isinstance(operator := node.operator, Generic) or operator.name != name:
        return []
    for formula in _formulas(operator)[:1]:
        if (own := loaded(node, formula.value)) and (labels := _labels(formula, formula.value.indices, own)):
            return [axis for axis, label in enumerate(labels) if label in formula.reduced]
    return []


def only_formula(node: Node) -> Formula | None:
    formulas = _formulas(node.operator) if isinstance(node.operator, Generic) else []
    return formulas[0] if len(formulas) == 1 else None


def is_reducing(operator: Generic) -> bool:
    return any(formula.reducer for formula in _formulas(operator))


def reduces_last(operator: Generic) -> bool:
    """Whether its result is the accumulator of a reduction."""
    return any(formula.reducer for formula in _formulas(operator)[-1:])


def is_move(operator: Generic) -> bool:
    """Whether each result is an element of an input or a number, as in a slice, a gather or a padding."""

    def is_element(value: Expr) -> bool:
        if isinstance(value, tirx.Select):
            return is_element(value.true_value) and is_element(value.false_value)
        if isinstance(value, tvm.ir.Call) and is_guard(value):
            return all(map(is_element, list(value.args)[1:]))
        return isinstance(value, tvm.ir.TensorLoad | tirx.FloatImm)

    formulas = _formulas(operator)
    return bool(formulas) and all(not formula.reducer and is_element(formula.value) for formula in formulas)


def called_functions(operator: Generic) -> set[str]:
    return {intrinsic(call) for formula in _formulas(operator) for call in find(formula.value, tvm.ir.Call)}


def literals(operator: Generic) -> list[float]:
    return [literal.value for formula in _formulas(operator) for literal in find(formula.value, tirx.FloatImm)]


def loaded(node: Node, expression: object) -> Tensor | None:
    """The input that an expression of the node's function is an element of."""
    if not isinstance(expression, tvm.ir.TensorLoad) or not isinstance(node.operator, Generic):
        return None
    pairs = zip(node.operator.function.params, node.inputs)
    return next((tensor for buffer, tensor in pairs if buffer.same_as(expression.source)), None)


def lookup(node: Node, at: Expr) -> tuple[npt.NDArray[Any], Expr | None] | None:
    """If an index is an entry of a constant list, and its clamps change none: the list, and which entry."""
    low, high = -math.inf, math.inf
    while isinstance(at, tirx.Min | tirx.Max):
        limit, rest = (at.a, at.b) if isinstance(at.a, tirx.IntImm) else (at.b, at.a)
        if not isinstance(limit, tirx.IntImm):
            return None
        low, high = (low, min(high, limit.value)) if isinstance(at, tirx.Min) else (max(low, limit.value), high)
        at = rest
    if not (table := loaded(node, at)) or table.data is None or table.dtype != "int64" or not table.size:
        return None
    counters = [own for own, size in zip(at.indices, table.shape) if size != 1]
    is_kept = low <= table.data.min() and table.data.max() <= high
    return (table.data.ravel(), next(iter(counters), None)) if is_kept and len(counters) < 2 else None


def number(tensor: Tensor) -> float:
    """NaN unless it is a constant of one element."""
    return float(tensor.data.item()) if tensor.data is not None and tensor.size == 1 else math.nan


def _formulas(operator: Generic) -> list[Formula]:
    return _read(operator.function) if operator.kind != "opaque" else []


@functools.lru_cache(maxsize=1024)
def _read(function: object) -> list[Formula]:
    return read_formulas(function) or []


def _labels(formula: Formula, indices: "tuple[object, ...]", tensor: Tensor) -> Labels | None:
    """None unless each index runs over the whole of its axis, and over no other."""
    axes, labels = formula.spatial + formula.reduced, []
    for at, size in zip(indices, tensor.shape, strict=True):
        label = next((axis for axis in axes if axis.variable.same_as(at) and axis.extent == size), None)
        if size != 1 and (label is None or label in labels):
            return None
        labels.append(label)
    return tuple(labels)
