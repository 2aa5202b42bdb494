"""Translations of PyTorch's arithmetic, comparisons and activations."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import private
from .writer import RANDOM, Dtypes, Untranslatable, Value, Writer, translates

_SAME_IN_ONNX = {
    **{name: name.capitalize() for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin")},
    **{name: name.capitalize() for name in ("sinh", "tan", "tanh", "exp", "log", "sqrt", "erf", "reciprocal")},
    **{name: name.capitalize() for name in ("abs", "relu", "sigmoid", "mish")},
}
_ROUNDINGS = {"ceil": "Ceil", "floor": "Floor", "round": "Round"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _unary(name: str, formula: Callable[[Writer, Value], Value], dtypes: Dtypes = "widened") -> None:
    translates(f"{name} prims.{name}", dtypes)(formula)


def _node(onnx_name: str, g: Writer, x: Value) -> Value:
    return g.node(onnx_name, x)


def _rounded(onnx_name: str, g: Writer, x: Value) -> Value:
    return g.node(onnx_name, x) if x.dtype.is_floating_point else x


def is_exact(x: Value, *attributes: float) -> bool:
    """Whether ONNX's attributes, which are float32, are precise enough for x."""
    return x.dtype != torch.float64 or all(float(np.float32(number)) == number for number in attributes)


def _operands(g: Writer, *given: Any, dtype: torch.dtype | None = None) -> list[Value]:
    """In the result's dtype. A number may not fit float16, and ONNX has no arithmetic on booleans."""
    dtype = dtype or g.result.dtype
    if dtype == torch.float16 and not all(isinstance(each, Value) and each.rank for each in given):
        dtype = torch.float32
    values = [g.of_type(each, dtype) for each in given]
    return [value.to(torch.uint8) for value in values] if dtype == torch.bool else values


@translates("add prims.add")
def add(g: Writer, x: Any, other: Any, alpha: Any = 1) -> Value:
    x, other, *factor = _operands(g, x, other, *[alpha] * (alpha != 1))
    return g.Add(x, math.prod(factor, start=other))


@translates("sub prims.sub")
def subtract(g: Writer, x: Any, other: Any, alpha: Any = 1) -> Value:
    x, other, *factor = _operands(g, x, other, *[alpha] * (alpha != 1))
    return g.Sub(x, math.prod(factor, start=other))


@translates("mul prims.mul")
def multiply(g: Writer, x: Any, other: Any) -> Value:
    return g.Mul(*_operands(g, x, other))


@translates("div prims.div")
def divide(g: Writer, x: Any, other: Any, rounding_mode: str | None = None) -> Value:
    x, other = _operands(g, x, other)
    if rounding_mode != "floor":
        return truncate(g, x / other) if rounding_mode else x / other
    rest, is_short = _remainder(g, x, other)
    if not x.dtype.is_floating_point:
        return g.Sub(x / other, is_short.to(x.dtype))
    # Not floor(x / other), which is one too many where the quotient rounds up to a whole number.
    return g.Where(g.Equal(other, 0), x / other, g.Round((x - rest) / other) - is_short.to(x.dtype))


def _remainder(g: Writer, x: Value, other: Value) -> tuple[Value, Value]:
    """C's remainder, and where Python's differs from it."""
    rest = g.Mod(x, other, fmod=1)
    return rest, ((rest < 0) & (other > 0)) | ((rest > 0) & (other < 0))


@translates("remainder prims.remainder")
def remainder(g: Writer, x: Any, other: Any) -> Value:
    x, other = (g.of_type(each, g.result.dtype) for each in (x, other))
    rest, is_short = _remainder(g, x, other)
    return g.Where(is_short, rest + other, rest)


@translates("pow", "widened")
def power(g: Writer, x: Any, exponent: Any) -> Value:
    if not isinstance(x, Value):
        x = g.constant(x, exponent.dtype)
    if isinstance(exponent, Value):
        return g.Pow(x, exponent)
    if abs(exponent) == 0.5:
        return g.Sqrt(x) if exponent > 0 else g.Div(1, g.Sqrt(x))
    if x.dtype.is_floating_point or not 0 < exponent < 64:
        return g.Pow(x, exponent)
    product: Value = math.prod([x] * (exponent - 1), start=x)  # Pow would round a large integer
    return product


def _extreme(onnx_name: str, g: Writer, x: Any, other: Any) -> Value:
    return g.node(onnx_name, *_operands(g, x, other))


@translates("clamp clamp_min clamp_max", "promoted")
def clamp(g: Writer, x: Value, min: Any = None, max: Any = None) -> Value:
    if x.dtype.is_floating_point and not any(isinstance(each, Value) or each != each for each in (min, max)):
        # ONNX's own defaults are finite.
        return g.Clip(x, -math.inf if min is None else min, math.inf if max is None else max)
    x = x if min is None else g.Max(x, min)
    return x if max is None else g.Min(x, max)


@translates("where")
def where(g: Writer, condition: Value, x: Any, other: Any) -> Value:
    return g.Where(condition.to(torch.bool), g.of_type(x, g.result.dtype), g.of_type(other, g.result.dtype))


def _compared(onnx_name: str, g: Writer, x: Any, other: Any) -> Value:
    examples = (each.example if isinstance(each, Value) and each.example is not None else each for each in (x, other))
    dtype = torch.result_type(*(0.0 if isinstance(each, Value) else each for each in examples))
    return g.node(onnx_name, *_operands(g, g.of_type(x, dtype), g.of_type(other, dtype), dtype=_comparable(dtype)))


def _comparable(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def _bitwise(onnx_name: str, g: Writer, x: Any, other: Any) -> Value:
    operands = (g.of_type(each, g.result.dtype) for each in (x, other))
    return g.node(onnx_name if g.result.dtype == torch.bool else f"Bitwise{onnx_name}", *operands)


def _shift(is_left: bool, g: Writer, x: Any, other: Any) -> Value:
    """ONNX shifts only unsigned integers, so a negative one is complemented around a shift to the right."""
    x, other = _operands(g, x, other)
    sign = 0 if is_left else 0 - (x < 0).to(x.dtype)
    bits = g.BitwiseXor(x, sign).to(torch.uint64)
    shifted = g.BitShift(bits, other.to(torch.uint64), direction="LEFT" if is_left else "RIGHT")
    return g.BitwiseXor(shifted.to(x.dtype), sign)


def truncate(g: Writer, x: Value) -> Value:
    return g.Where(x < 0, g.Ceil(x), g.Floor(x)) if x.dtype.is_floating_point else x


def sign_bit(g: Writer, x: Value) -> Value:
    x = x if x.dtype == torch.float64 else x.to(torch.float32)
    return (x < 0) | (1 / x < 0)  # the second for -0.0


def log_one_plus(g: Writer, x: Value) -> Value:
    """Near 0, where 1 + x would round x away, by the series of 2 atanh(x / (x + 2))."""
    ratio = x / (x + 2)
    series = _polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(_terms(x))])
    return g.Where(g.Abs(x) < 0.125, ratio * series, g.Log(x + 1))


def exp_minus_one(g: Writer, x: Value) -> Value:
    series = _polynomial(x, [1 / math.factorial(k + 1) for k in range(2 * _terms(x))])
    return g.Where(g.Abs(x) < 0.25, x * series, g.Exp(x) - 1)


def _terms(x: Value) -> int:
    return 7 if x.dtype == torch.float64 else 3


def _polynomial(x: Value, coefficients: list[Any]) -> Any:
    return functools.reduce(lambda total, each: x * total + each, reversed(coefficients))


def _complementary_error(scaled: bool, g: Writer, x: Value) -> Value:
    """From 2.5 on, where 1 - erf cancels even in float64, by Laplace's continued fraction."""
    depth, x = 4 * _terms(x) + 4, x.to(torch.float64)
    tail = 1 / math.sqrt(math.pi) / functools.reduce(lambda rest, k: x + k / 2 / rest, range(depth, 0, -1), x)
    near = 1 - g.Erf(x)
    return g.Where(x > 2.5, *((tail, near * g.Exp(x * x)) if scaled else (tail * g.Exp(-(x * x)), near)))


@translates("atan2 prims.atan2", "widened")
def angle(g: Writer, y: Value, other: Value) -> Value:
    rise, run = g.Abs(y), g.Abs(other)
    slope = g.Where(g.Equal(rise, run), (rise > 0).to(y.dtype), rise / run)  # 0 / 0 and inf / inf have angles too
    turned = g.Where(sign_bit(g, other), math.pi - g.Atan(slope), g.Atan(slope))
    return g.Where(sign_bit(g, y), -turned, turned)


@translates("hypot prims.hypot", "widened")
def hypotenuse(g: Writer, x: Value, other: Value) -> Value:
    long, short = (g.node(name, g.Abs(x), g.Abs(other)) for name in ("Max", "Min"))
    ratio = g.Where(long > 0, short / long, 0)
    return g.Where(g.IsInf(x) | g.IsInf(other), math.inf, long * g.Sqrt(ratio * ratio + 1))


@translates("leaky_relu", "promoted")
def leaky_relu(g: Writer, x: Value, negative_slope: float) -> Value:
    is_plain = is_exact(x, negative_slope)
    return g.LeakyRelu(x, alpha=float(negative_slope)) if is_plain else g.PRelu(x, negative_slope)


@translates("rrelu_with_noise_functional")
def random_relu(g: Writer, x: Value, noise: Value, lower: float, upper: float, training: bool, generator: Any) -> Any:
    if training:
        raise Untranslatable(RANDOM)
    return leaky_relu(g, x, (lower + upper) / 2), noise


@translates("elu", "promoted")
def elu(g: Writer, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if scale == input_scale == 1 and is_exact(x, alpha):
        return g.Elu(x, alpha=float(alpha))
    x = x.to(_comparable(x.dtype))
    return g.Where(x > 0, x * scale, exp_minus_one(g, x * input_scale) * (alpha * scale))


def _hard_sigmoid(g: Writer, x: Value) -> Value:
    return g.Min(g.Max(x + 3, 0), 6) / 6


def _tested(onnx_name: str, g: Writer, x: Value) -> Value:
    return g.node(onnx_name, x.to(torch.float64 if x.dtype == torch.float64 else torch.float32))


for _name, _onnx_name in _SAME_IN_ONNX.items():
    _unary(_name, functools.partial(_node, _onnx_name), "promoted")
for _name, _onnx_name in _ROUNDINGS.items():
    _unary(_name, functools.partial(_rounded, _onnx_name), "promoted")
for _name, _onnx_name in _COMPARISONS.items():
    translates(f"{_name} prims.{_name}")(functools.partial(_compared, _onnx_name))
for _name in ("and", "or", "xor"):
    translates(f"logical_{_name} bitwise_{_name} prims.bitwise_{_name}")(functools.partial(_bitwise, _name.title()))
_unary("neg", lambda g, x: -x, "promoted")
_unary("trunc", truncate)
_unary("log1p", log_one_plus)
_unary("expm1", exp_minus_one)
_unary("erfc", functools.partial(_complementary_error, False))
_unary("special_erfcx", functools.partial(_complementary_error, True))
_unary("signbit", sign_bit, "kept")
_unary("isnan", functools.partial(_tested, "IsNaN"), "kept")
_unary("isinf", functools.partial(_tested, "IsInf"), "kept")
_unary("rsqrt", lambda g, x: 1 / g.Sqrt(x))
_unary("log2", lambda g, x: g.Log(x) / math.log(2))
_unary("log10", lambda g, x: g.Log(x) / math.log(10))
_unary("exp2", lambda g, x: g.Pow(g.constant(2, x.dtype), x))
_unary("sign", lambda g, x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
_unary("logical_not", lambda g, x: ~x)
_unary("bitwise_not", lambda g, x: ~x if x.dtype == torch.bool else g.BitwiseNot(x))
_unary("silu", lambda g, x: x * g.Sigmoid(x), "promoted")
_unary("hardsigmoid", _hard_sigmoid)
_unary("hardswish", lambda g, x: x * _hard_sigmoid(g, x))
translates("ne prims.ne")(lambda g, x, other: ~_compared("Equal", g, x, other))
translates("prims.where")(lambda g, pred, a, b: where(g, pred, a, b))
translates("prims.pow", "widened")(lambda g, x, other: power(g, x, other))
translates("rsub")(lambda g, x, other, alpha: subtract(g, other, x, alpha))
translates("floor_divide")(lambda g, x, other: divide(g, x, other, "floor"))
translates("fmod prims.fmod")(lambda g, x, other: g.Mod(*(g.of_type(a, g.result.dtype) for a in (x, other)), fmod=1))
translates("maximum prims.maximum")(functools.partial(_extreme, "Max"))
translates("minimum prims.minimum")(functools.partial(_extreme, "Min"))
translates("bitwise_left_shift __lshift__")(functools.partial(_shift, True))
translates("bitwise_right_shift __rshift__")(functools.partial(_shift, False))
translates("hardtanh")(lambda g, x, min_val, max_val: clamp(g, x, min_val, max_val))
translates("gelu")(lambda g, x, approximate: g.Gelu(x, approximate=approximate))
translates("_prelu_kernel")(lambda g, x, weight: g.PRelu(x, weight))
translates("_local_scalar_dense")(lambda g, x: x.reshape([]).to(torch.float64))

# Python's arithmetic on what `.item()` gives, and on open sizes as floats.
ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    operator.pow: lambda x, exponent: x.writer.Pow(x, exponent),
    torch.sym_float: lambda x: x,
    private.sym_sqrt: lambda x: x.writer.Sqrt(x),
}


def on_numbers(g: Writer, function: Any, *numbers: Any) -> Any:
    return ON_NUMBERS[function](*(g.of_type(number, torch.float64) for number in numbers))
