"""Computes the nodes that read only constants and open sizes, as polynomials of those sizes."""

import functools
import math
import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx

from ...ir.sizes import Size, bounds, larger, smaller
from ..onnx.folding import Array, attributes_of, can_fold, fold
from ..onnx.input_shapes import dtype_name
from .forms import Trial, names_in

_MOST_ELEMENTS = 1024
_SAMPLES, _MOST_EXACT = 4096, 1 << 22  # float32 holds every half up to there
# These only move the elements of their first input, or of all. Their other inputs are settings.
_MOVES = "Expand Flatten Gather GatherElements Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
_MOVED_INPUTS = dict.fromkeys(_MOVES.split(), (0,)) | {"ScatterND": (0, 2), "ScatterElements": (0, 2)}


class Inexact(Exception):
    """No polynomial gives what the node would compute in floats."""


@dataclass(frozen=True, eq=False)
class Ratio:
    """A float that is computed from sizes."""

    above: int
    below: int  # positive
    rounded: Any  # what floats give for it, at each sample of the sizes
    source: Any  # a size, a number, or a function and the ratios that it took

    @classmethod
    def of(cls, value: Any, dtype: str) -> "Ratio":
        """A constant stands for the simplest fraction that rounds to it, as 0.7 does for 7/10."""
        if isinstance(value, Ratio):
            return cls(value.above, value.below, value.rounded.astype(dtype), (_same, value))
        if isinstance(value, Size):
            return cls(value, 1, _sampled(value).astype(dtype), value)
        if not math.isfinite(value):
            raise Inexact
        rounded, exact = np.asarray(value, dtype), Fraction(value)
        for simple in (exact.limit_denominator(10**digits) for digits in range(8)):
            if np.asarray(float(simple), dtype) == rounded and abs(simple) < _MOST_EXACT:
                return cls(simple.numerator, simple.denominator, rounded, float(rounded))
        raise Inexact

    def __add__(self, other: "Ratio") -> "Ratio":
        above = self.above * other.below + other.above * self.below
        return self._with(operator.add, other, above, self.below * other.below)

    def __neg__(self) -> "Ratio":
        return self * Ratio.of(-1, self.rounded.dtype.name)

    def __sub__(self, other: "Ratio") -> "Ratio":
        return self + -other

    def __mul__(self, other: "Ratio") -> "Ratio":
        return self._with(operator.mul, other, self.above * other.above, self.below * other.below)

    def __truediv__(self, other: "Ratio") -> "Ratio":
        sign = _sign(other.above)
        return self._with(operator.truediv, other, self.above * other.below * sign, self.below * other.above * sign)

    def _with(self, function: Callable[[Any, Any], Any], other: "Ratio", above: int, below: int) -> "Ratio":
        return Ratio(above, below, function(self.rounded, other.rounded), (function, self, other))

    def floor(self) -> int:
        return self._checked(self.above // self.below, np.floor(self.rounded))

    def truncated(self) -> int:
        return self._checked(_truncated(self.above, self.below), np.trunc(self.rounded))

    @staticmethod
    def _checked(size: int, rounded: Any) -> int:
        exact = _sampled(size)
        if ((exact != rounded) & (np.abs(exact) < _MOST_EXACT)).any():
            raise Inexact
        return size


@dataclass(frozen=True, eq=False)
class SizeArray:
    """A small tensor with some elements that are open. They are `Ratio`s for a float type, and else `Size`s."""

    elements: Array  # of objects
    dtype: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape


Known = Array | SizeArray


def of_sizes(sizes: Sequence[int] | int) -> Known:
    return _settled(np.array(sizes, object), "int64")


def evaluate(node: onnx.NodeProto, opset: int, values: Mapping[str, Known]) -> list[Known] | None:
    """None leaves the node to a kernel, which takes the sizes as data."""
    inputs = [values[name] for name in node.input if name]
    if any(math.prod(each.shape) > _MOST_ELEMENTS for each in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            if node.op_type == "Identity":
                return inputs
            if node.op_type == "Concat" or node.op_type in _MOVED_INPUTS:
                return _moved(node, opset, values)
            if node.op_type in ("Cast", "CastLike"):
                like = inputs[1:] and str(inputs[1].dtype)
                return [_cast(inputs[0], like or dtype_name(attributes_of(node)["to"]))]
            result = _reduced(node, *inputs) if node.op_type in _REDUCTIONS else _mapped(node, inputs)
            return None if result is None else [result]
    except Inexact:
        return None


def is_less(a: int, b: int) -> int:
    """1 or 0."""
    return smaller(larger(b - a, 0), 1)


def _same(value: Any) -> Any:
    return value


def _is_equal(a: int, b: int) -> int:
    return 1 - is_less(a, b) - is_less(b, a)


def _sign(divisor: int) -> int:
    least, most = bounds(divisor)
    if least <= 0 <= most:
        raise Inexact
    return 1 if least > 0 else -1


def _truncated(a: int, b: int) -> int:
    """The quotient, toward zero."""
    sign = _sign(b)
    return sign * (larger(a, 0) // (b * sign) - larger(-a, 0) // (b * sign))


def _floored_remainder(a: int, b: int) -> int:
    if _sign(b) < 0:
        return -_floored_remainder(-a, -b)
    for rest in (a, a + b):  # as in a roll, where a quotient by an open size would hide that it is so simple
        if bounds(rest)[0] >= 0 and bounds(b - rest)[0] > 0:
            return rest
    return a % b


def _power(a: int, b: int) -> int:
    if isinstance(b, Size) or not 0 <= b <= 8:
        raise Inexact
    return math.prod([a] * b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    "Div": operator.truediv,
    "Reciprocal": lambda a: Ratio.of(1, a.rounded.dtype.name) / a,
    "Floor": Ratio.floor,
    "Ceil": lambda a: -(-a).floor(),
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": _is_equal,
    "Less": is_less,
    "Greater": lambda a, b: is_less(b, a),
    "LessOrEqual": lambda a, b: 1 - is_less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - is_less(a, b),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_ARITHMETIC,
    **_COMPARISONS,
    "Div": _truncated,
    "Mod": _floored_remainder,
    "Pow": _power,
    "Abs": lambda a: larger(a, -a),
    "Sign": lambda a: is_less(0, a) - is_less(a, 0),
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Clip": lambda a, least, most=None: larger(a, least) if most is None else smaller(larger(a, least), most),
    "Not": lambda a: 1 - a,
    "And": smaller,
    "Or": larger,
    "Xor": lambda a, b: 1 - _is_equal(a, b),
    "Where": lambda chosen, a, b: b + chosen * (a - b),
}
_REDUCTIONS = {"ReduceProd": operator.mul, "ReduceSum": operator.add, "ReduceMin": smaller, "ReduceMax": larger}


def _mapped(node: onnx.NodeProto, inputs: Sequence[Known]) -> Known | None:
    name, dtypes = node.op_type, [str(each.dtype) for each in inputs]
    dtype = "bool" if name in _COMPARISONS else dtypes[name == "Where"]
    if name not in _ON_FLOATS and name not in _ON_INTEGERS:
        return None
    elements = list(map(_elements, inputs))
    if math.prod(np.broadcast_shapes(*(each.shape for each in inputs))) > _MOST_ELEMENTS:
        return None
    if all(map(_is_float, dtypes)) and name in _ON_FLOATS:
        ratios = [_each(functools.partial(Ratio.of, dtype=dtype), own) for own in elements]
        return _settled(_each(_ON_FLOATS[name], *ratios), dtype)
    if any(map(_is_float, dtypes)) or name not in _ON_INTEGERS or (name == "Clip" and "" in node.input[:-1]):
        return None
    if name == "Mod" and attributes_of(node).get("fmod"):
        return _settled(_each(lambda a, b: a - _truncated(a, b) * b, *elements), dtype)
    return inputs[0] if name == "Clip" and not inputs[1:] else _settled(_each(_ON_INTEGERS[name], *elements), dtype)


def _reduced(node: onnx.NodeProto, x: Known, axes: Known | None = None) -> Known | None:
    attributes = attributes_of(node)
    if len(x.shape) != 1 or _is_float(str(x.dtype)) or attributes.get("noop_with_empty_axes"):
        return None
    total = functools.reduce(_REDUCTIONS[node.op_type], _elements(x))
    return _settled(np.array([total] if attributes.get("keepdims", 1) else total, object), str(x.dtype))


def _cast(x: Known, dtype: str) -> Known:
    """A narrower type would wrap or round the sizes."""
    if dtype not in ("int32", "int64", "float32", "float64", "bool"):
        raise Inexact
    elements = _elements(x)
    if _is_float(dtype):
        return _settled(_each(functools.partial(Ratio.of, dtype=dtype), elements), dtype)
    if _is_float(str(x.dtype)):
        if dtype == "bool":
            raise Inexact
        elements = _each(lambda own: Ratio.of(own, str(x.dtype)).truncated(), elements)
    return _settled(_each(lambda own: 1 - _is_equal(own, 0), elements) if dtype == "bool" else elements, dtype)


def _moved(node: onnx.NodeProto, opset: int, values: Mapping[str, Known]) -> list[Known] | None:
    """The node runs on the elements' numbers in a table."""
    moved = _MOVED_INPUTS.get(node.op_type, range(len(node.input)))
    renamed, table, arrays = onnx.NodeProto.FromString(node.SerializeToString()), list[Any](), {}
    for position, name in enumerate(node.input):
        if not name:
            continue
        own = values[name]
        if position in moved:
            first = len(table)
            table += _elements(own).ravel().tolist()
            own = np.arange(first, len(table), dtype=np.int64).reshape(own.shape)
        if isinstance(own, SizeArray):
            return None
        renamed.input[position] = str(position)
        arrays[str(position)] = own
    grows = node.op_type in ("Expand", "Tile") and math.prod(arrays["1"].tolist()) > _MOST_ELEMENTS
    if grows or attributes_of(node).get("reduction", b"none") != b"none" or not can_fold(renamed, arrays):
        return None
    dtype, results = str(values[node.input[0]].dtype), fold(renamed, opset, arrays)
    return [_settled(_each(table.__getitem__, np.asarray([] if own is None else own)), dtype) for own in results]


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    result = np.empty(np.broadcast_shapes(*(each.shape for each in arrays)), object)
    for at in np.ndindex(result.shape):
        result[at] = function(*(np.broadcast_to(each, result.shape)[at] for each in arrays))
    return result


def _elements(value: Known) -> Array:
    if isinstance(value, SizeArray):
        return value.elements
    return (value.astype(np.int64) if value.dtype == bool else value).astype(object)


def _settled(elements: Array, dtype: str) -> Known:
    """An ordinary constant, if no element is open."""

    def plain(own: Any) -> Any:
        own = Ratio.of(own, dtype) if isinstance(own, Size) and _is_float(dtype) else own
        return own.rounded.item() if isinstance(own, Ratio) and not np.ndim(own.rounded) else own

    elements = _each(plain, elements)
    is_open = any(isinstance(own, Size | Ratio) for own in elements.flat)
    return SizeArray(elements, dtype) if is_open else elements.astype(dtype)


def _is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def _sampled(size: int) -> Any:
    """Each name takes every value up to a limit, in an order of its own."""
    return np.asarray(Trial({name: _samples(name) for name in names_in(size)}).value(size))


@functools.lru_cache(maxsize=64)
def _samples(name: str) -> Array:
    return np.random.default_rng(zlib.crc32(name.encode())).permutation(_SAMPLES) + 1
