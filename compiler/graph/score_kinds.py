"""Tells logits from probabilities, by the range of values that a graph's outputs can have."""

import math
from collections.abc import Sequence

import numpy as np

from ..ir.formulas import AdaptiveAverage, Extend, GridSample, Linear, Pad, Roll, Slice
from ..ir.graph import Generic, Graph, Node, Tensor
from ..ir.operators import Concat, Convolution, Norm, Part, Permute, Pooling, Reshape, TransposedConvolution
from ..ir.scalar import Elementwise, Step

Range = tuple[float, float] | None  # the lowest and the highest value; None where nothing is known

_ANY, _UNIT = (-math.inf, math.inf), (0.0, 1.0)
_ROUNDING = 1e-3
_LARGEST_EXPONENT = 88.0  # float32's
# These select or average the values of their first input.
_MOVES = (AdaptiveAverage, Extend, GridSample, Part, Permute, Pooling, Reshape, Roll, Slice)
_GENERIC_MOVES = (
    *("broadcast_to", "expand", "flip", "gather", "index_select", "max", "mean", "min", "pad", "repeat", "reshape"),
    *("resize", "roll", "slice", "split", "take", "tile", "transpose"),
)
_TESTS = ("==", "!=", "<", "<=", ">", ">=", "and", "or", "not", "isnan")
_RECTIFIERS = ("prelu", "leaky_relu", "elu", "silu", "gelu", "gelu_tanh")


def score_kinds(graph: Graph) -> dict[str, str]:
    """By name, those outputs that are plainly "logits" or "probabilities"."""
    ranges: dict[Tensor, Range] = dict.fromkeys(graph.inputs.values(), _ANY)
    for node in graph.nodes:
        ranges |= dict.fromkeys(node.outputs, _of_node(node, ranges))
    return {name: kind for name, tensor in graph.outputs.items() if (kind := _kind(ranges.get(tensor)))}


def _kind(values: Range) -> str | None:
    """Scores that take both signs are logits. So are those of a final ReLU, which keeps the positive ones."""
    if values is None:
        return None
    low, high = values
    if low > -_ROUNDING and high < 1 + _ROUNDING:
        return "probabilities"
    return "logits" if low < 0 < high or values == (0, math.inf) else None


def _of_node(node: Node, ranges: dict[Tensor, Range]) -> Range:
    def of(tensor: Tensor) -> Range:
        if tensor.data is None:
            return ranges.get(tensor)
        return (float(tensor.data.min()), float(tensor.data.max())) if tensor.size else None

    operator = node.operator
    name = operator.name if isinstance(operator, Generic) else ""
    if isinstance(operator, Elementwise):
        values = list(map(of, node.inputs))
        for step in operator.steps:
            values.append(_of_step(step, [values[number] for number in step.arguments]))
        return values[-1]
    if isinstance(operator, Convolution):
        return _of_filter(operator, of(node.inputs[0]), node.inputs[1])
    if isinstance(operator, Linear | Norm) or (isinstance(operator, Generic) and operator.kind == "product"):
        return _ANY
    if isinstance(operator, Concat | Pad) or name == "concatenate":
        return _hull(list(map(of, node.inputs)))
    if isinstance(operator, _MOVES) or (name in _GENERIC_MOVES and node.inputs):
        return of(node.inputs[0])
    if name in ("sum", "einsum"):
        return _ANY if _ANY in map(of, node.inputs) else None
    return _UNIT if name == "softmax" else None


def _of_filter(layer: Convolution, values: Range, weights: Tensor) -> Range:
    """A filter with no negative weight may only smooth probabilities."""
    if values is None or _kind(values) != "probabilities" or weights.data is None or weights.data.min() < 0:
        return _ANY
    if isinstance(layer, TransposedConvolution):
        return None
    return 0, values[1] * float(weights.data.reshape(layer.filters, -1).sum(axis=1, dtype=np.float64).max())


def _of_step(step: Step, arguments: Sequence[Range]) -> Range:
    function = step.function
    if function == "literal":
        return float(step.constants[0]), float(step.constants[0])
    if function == "sigmoid" or function in _TESTS:
        return _UNIT
    if function == "select":  # its condition may bound what looks unbounded
        hull = _hull(arguments[1:])
        return hull if _kind(hull) == "probabilities" else None
    if function == "clip":
        (low, high), (least, most) = arguments[0] or _ANY, map(float, step.constants)
        return min(max(low, least), most), min(max(high, least), most)
    known = [each for each in arguments if each]
    if len(known) < len(arguments):
        return None
    return _of_one(function, *known[0]) if len(known) == 1 or function == "prelu" else _of_two(function, *known[:2])


def _of_one(function: str, low: float, high: float) -> Range:
    if function in _RECTIFIERS:
        return _ANY if (low, high) == _ANY else None
    if function == "exp":  # a finite limit, so that it is not taken for a ReLU
        return math.exp(min(low, _LARGEST_EXPONENT)), math.exp(min(high, _LARGEST_EXPONENT))
    if function in ("tanh", "erf"):
        return getattr(math, function)(low), getattr(math, function)(high)
    return {"cast": (low, high), "relu": (max(low, 0), max(high, 0))}.get(function)


def _of_two(function: str, first: tuple[float, float], second: tuple[float, float]) -> Range:
    if function == "divide":
        # An unbounded quotient of two tensors may be bounded in truth, as x / (1 + |x|) is.
        is_bounded = second[0] == second[1] or all(map(math.isfinite, first))
        if second[0] <= 0 <= second[1] or not is_bounded:
            return None
        function, second = "multiply", (1 / second[1], 1 / second[0])
    if function == "multiply":
        products = [a * b if a and b else 0 for a in first for b in second]
        return min(products), max(products)
    (low, high), (other_low, other_high) = first, second
    return {
        "add": (low + other_low, high + other_high),
        "subtract": (low - other_high, high - other_low),
        "maximum": (max(low, other_low), max(high, other_high)),
        "minimum": (min(low, other_low), min(high, other_high)),
    }.get(function)


def _hull(ranges: Sequence[Range]) -> Range:
    """Channels of both kinds side by side have no one threshold."""
    known = [each for each in ranges if each]
    kinds = {_kind(each) for each in known if each[0] != each[1]}
    if len(known) < len(ranges) or len(kinds) > 1:
        return None
    return min(low for low, _ in known), max(high for _, high in known)
