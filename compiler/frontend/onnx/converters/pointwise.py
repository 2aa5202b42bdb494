"""Converters for functions of one element that have no template."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper
from tvm import relax, tirx

from ....te_ops.functions import like
from ..conversion import Converter, Site, Value, array_of, constant, dtype_of, is_constant, shape_of
from ..input_shapes import DTYPES, FLOATS, dtype_name
from ..refusals import Limitation, Refusal

Expr = Any


def function(formula: Callable[..., Expr], **defaults: float) -> Converter:
    """The formula takes an element, and then the attributes."""

    def convert(site: Site) -> Value:
        x, numbers = site.input(0), [site.attributes.get(name, default) for name, default in defaults.items()]
        wide = site.cast(x, "float64") if numbers and dtype_of(x) not in FLOATS else x
        return site.cast(site.pointwise(formula, wide, *numbers), dtype_of(x))

    return convert


def _expm1(x: Expr) -> Expr:
    return tirx.tanh(x * like(x, 0.5)) * (tirx.exp(x) + like(x, 1))


def _celu(x: Expr, alpha: Expr) -> Expr:
    return tirx.Select(x < like(x, 0), _expm1(x / alpha) * alpha, x)


def _selu(x: Expr, alpha: Expr, gamma: Expr) -> Expr:
    return tirx.Select(x < like(x, 0), _expm1(x) * alpha, x) * gamma


def _hard_sigmoid(x: Expr, alpha: Expr, beta: Expr) -> Expr:
    return tirx.max(tirx.min(x * alpha + beta, like(x, 1)), like(x, 0))


def _softplus(x: Expr) -> Expr:
    return tirx.max(x, like(x, 0)) + tirx.log1p(tirx.exp(-tirx.abs(x)))


def _mish(x: Expr) -> Expr:
    """tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2). Beyond 20 that is 1 even in float64."""
    e = tirx.exp(tirx.min(x, like(x, 20)))
    return x / (like(x, 1) + like(x, 2) / (e * (e + like(x, 2))))


def _shrink(x: Expr, bias: Expr, limit: Expr) -> Expr:
    return tirx.Select(x < -limit, x + bias, tirx.Select(x > limit, x - bias, like(x, 0)))


def _sign(x: Expr) -> Expr:
    negative = x if str(x.ty.dtype).startswith("u") else tirx.Select(x < like(x, 0), like(x, -1), x)
    return tirx.Select(x > like(x, 0), like(x, 1), negative)


def cast(site: Site) -> Value:
    x = site.input(0)
    dtype = dtype_of(site.input(1)) if site.operator == "CastLike" else dtype_name(site.attributes["to"])
    if dtype not in DTYPES:
        raise Refusal(f"casts to the unsupported type {dtype}; export the model in float32", Limitation.TYPE)
    if dtype == "bool" and dtype_of(x) != "bool":
        return relax.op.logical_not(relax.op.equal(x, constant(0, dtype_of(x))))  # a NaN is true
    if dtype_of(x) in FLOATS and "int" in dtype:
        return site.as_operator("Cast", [x], to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return site.cast(x, dtype)


def equal(site: Site) -> Value:
    """TVM would compare booleans as floats."""
    return relax.op.equal(*(site.cast(x, "uint8") if dtype_of(x) == "bool" else x for x in site.inputs))


def mean(site: Site) -> Value:
    terms = [site.widened(term) for term in site.inputs]
    result = functools.reduce(relax.op.add, terms) / constant(len(terms), dtype_of(terms[0]))
    return site.cast(site.emit(result), dtype_of(site.input(0)))


def power(site: Site) -> Value:
    x, exponent = site.inputs
    if is_constant(exponent) and not shape_of(exponent) and array_of(exponent).item() in (1, 2, 3, 4):
        factors = [site.widened(x)] * int(array_of(exponent))  # pow is a call for each lane
        return site.cast(site.emit(functools.reduce(relax.op.multiply, factors)), dtype_of(x))
    wide = "float32" if dtype_of(x) in ("float16", "float32") else "float64"
    return site.cast(site.pointwise(tirx.power, site.cast(x, wide), site.cast(exponent, wide)), dtype_of(x))


def is_infinite(site: Site) -> Value:
    x = site.input(0)
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    # Nothing equals a NaN.
    sought = [constant(value if site.attributes.get(name, 1) else math.nan, dtype_of(x)) for name, value in signs]
    return relax.op.logical_or(*(relax.op.equal(x, value) for value in sought))


def modulo(site: Site) -> Value:
    def floored(a: Expr, b: Expr) -> Expr:
        rest, zero = tirx.truncmod(a, b), like(a, 0)
        return tirx.Select(tirx.any(tirx.all(rest < zero, b > zero), tirx.all(rest > zero, b < zero)), rest + b, rest)

    dtype = dtype_of(site.input(0))
    formula = tirx.truncmod if site.attributes.get("fmod", 0) else floored if dtype in FLOATS else tirx.floormod
    return site.cast(site.pointwise(formula, *site.inputs), dtype)


def bit_shift(site: Site) -> Value:
    """A processor takes the count modulo the width, where ONNX shifts every bit out."""
    x, count = site.inputs
    dtype, left = dtype_of(x), site.text("direction", "LEFT") == "LEFT"
    zero, most = constant(0, dtype), constant(np.iinfo(dtype).bits - 1, dtype)
    shift = relax.op.left_shift if left else relax.op.right_shift
    clamped = relax.op.minimum(relax.op.maximum(count, zero), most)
    return relax.op.where(relax.op.equal(count, clamped), shift(x, clamped), shift(shift(x, most), constant(1, dtype)))


CONVERTERS: dict[str, Converter] = {
    "Celu": function(_celu, alpha=1.0),
    "Selu": function(_selu, alpha=1.67326319217681884765625, gamma=1.05070102214813232421875),
    "HardSigmoid": function(_hard_sigmoid, alpha=float(np.float32(0.2)), beta=0.5),
    "ThresholdedRelu": function(lambda x, alpha: tirx.Select(x > alpha, x, like(x, 0)), alpha=1.0),
    "Softplus": function(_softplus),
    "Mish": function(_mish),
    "Shrink": function(_shrink, bias=0.0, lambd=0.5),
    "Sign": function(_sign),
    "Cast": cast,
    "CastLike": cast,
    "Equal": equal,
    "Xor": lambda site: site.pointwise(lambda a, b: tirx.Select(a, tirx.Not(b), b), *site.inputs),
    "Div": lambda site: relax.op.divide(*site.inputs),
    "Max": lambda site: functools.reduce(relax.op.maximum, site.inputs),
    "Min": lambda site: functools.reduce(relax.op.minimum, site.inputs),
    "Mean": mean,
    "Pow": power,
    "IsInf": is_infinite,
    "Mod": modulo,
    "BitShift": bit_shift,
}
