"""Operators that take each element alone."""

import math

import numpy as np
import torch
from onnx_comparison import schema

from voxc.frontend.onnx.input_shapes import DTYPES

from .common import code, draws, extremes


@draws("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
def unary(d):
    d.pointwise = True
    numbers = {name: d.maybe(0.25, 1.0, 1.5, 3.0) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    if d.operator in ("LeakyRelu", "Elu", "Selu", "HardSigmoid", "ThresholdedRelu", "Swish") and d.chance(0.3):
        numbers["alpha"] = d.pick(0.0, -0.5)
    signs = {f"detect_{sign}": d.maybe(0, 1) for sign in ("negative", "positive")}
    smallest = 1 if d.operator in ("Celu", "Elu", "Selu") else 1e-4  # ONNX Runtime subtracts 1 from exp(x)
    values = d.values(d.shape(0, 6), scale=d.pick(smallest, 1, 1, 1, 4, 40))
    x, form = d.given(values), d.maybe("none", "tanh")
    if (d.operator, d.dtype) == ("Gelu", "float64"):  # ONNX Runtime rounds its constants to float32
        d.oracle = lambda *_: [torch.nn.functional.gelu(torch.from_numpy(values), approximate=form or "none").numpy()]
    return d.make(x, approximate=form, **numbers, **signs)


@draws("Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual")
def binary(d):
    d.pointwise, shape = True, d.shape(0, 6)
    a, b = (d.given(extremes(d, d.values(d.part_of(shape)))) for _ in range(2))
    return d.make(a, a if d.chance(0.15) else b)


@draws("Div Mod")
def division(d):
    d.pointwise, shape = True, d.shape()
    a, b = extremes(d, d.values(d.part_of(shape), scale=d.pick(1, 1000))), d.values(d.part_of(shape))
    if not d.is_float:  # ONNX Runtime fails on these
        b = np.where((b == 0) | (b == -1), 3, b).astype(d.dtype)
    return d.make(d.given(a), d.given(b), fmod=1 if d.is_float and d.opset < 28 else d.maybe(0, 1))


@draws("Pow")
def power(d):
    d.pointwise, shape, dtype = True, d.shape(), d.type_of(1) if d.opset >= 12 else d.dtype
    exponent = d.values(d.pick([], d.part_of(shape)), dtype, scale=2)
    if not d.is_float:
        exponent = np.array(d.between(0, 5, exponent.shape), dtype)
    return d.make(d.tensor(d.part_of(shape)), d.given(exponent))


@draws("BitShift")
def shift(d):
    shape, bits = d.shape(), np.iinfo(d.dtype).bits
    counts = np.array(d.between(-2 * (d.dtype[0] == "i"), bits + 2, d.part_of(shape)), d.dtype)
    return d.make(d.given(extremes(d, d.values(shape))), d.given(counts), direction=d.pick("LEFT", "RIGHT"))


@draws("Max Min Sum Mean")
def several(d):
    shape = d.shape()
    return d.make(*(d.tensor(d.part_of(shape) if d.opset > 7 else shape) for _ in range(d.between(1, 4))))


@draws("PRelu")
def prelu(d):
    d.pointwise, shape = True, d.shape(0, 6)
    return d.make(d.tensor(shape), d.tensor(d.part_of(shape)))


@draws("Clip")
def clip(d):
    d.pointwise = True
    if d.opset < 11:
        return d.make(d.tensor(d.shape()), min=d.maybe(-1.0, 0.0, 0.25), max=d.maybe(0.5, 6.0))
    return d.make(d.tensor(d.shape(0, 6)), *(d.tensor([]) if d.chance(0.7) else None for _ in range(2)))


@draws("Where")
def where(d):
    """Also after a chain of arithmetic and comparisons, which a compiler might simplify as if there were no NaN."""
    d.pointwise, shape = True, d.shape()
    if d.chance():
        d.dtype = d.type_of(1)
        return d.make(d.tensor(d.part_of(shape), "bool"), d.tensor(d.part_of(shape)), d.tensor(d.part_of(shape)))
    d.dtype, d.special = "float32", True
    terms = [d.tensor(shape), d.tensor(d.part_of(shape)), d.constant(d.pick(0.0, 1.0, -1.0, 3.0, math.inf, math.nan))]
    comparisons = [name for name in ("Less", "Greater", "LessOrEqual", "GreaterOrEqual") if schema(name, d.opset)]
    comparisons += ["Equal"] * (d.opset >= 11)

    def test():
        result = d.node(d.pick(*comparisons), d.pick(*terms), d.pick(*terms))
        return d.Not(result) if d.chance() else result

    for _ in range(d.between(0, 3)):
        terms.append(d.node(d.pick("Add", "Sub", "Mul", "Div", "Max", "Min"), d.pick(*terms), d.pick(*terms)))
    condition = d.node(d.pick("And", "Or", "Xor"), test(), test()) if d.chance() else test()
    return d.make(condition, terms[-1], d.pick(*terms))


@draws("Cast CastLike")
def cast(d):
    d.pointwise, to = True, d.pick(*DTYPES)
    if d.is_float and "int" in to:  # what does not fit is undefined
        values = np.clip(d.values(d.shape(), scale=30, special=False), -100 * (to[0] == "i"), 100)
    else:
        values = extremes(d, d.values(d.shape(), scale=d.pick(1, 1e4)))
    return d.make(d.given(values), *([d.tensor([2], to)] if d.operator == "CastLike" else []), to=code(to))


@draws("Dropout")
def dropout(d):
    settings = {"ratio": d.maybe(0.0, 0.5), "training_mode": d.maybe(False), "seed": d.maybe(1)}
    return d.make(d.tensor(d.shape()), outputs=d.pick(1, 2) if d.opset >= 12 else 1, **settings)
