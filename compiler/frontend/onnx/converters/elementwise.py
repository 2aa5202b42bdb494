"""Converters for the activations, the arithmetic that can fuse into a kernel, and concatenation."""

import functools
import math
from typing import Any

import numpy as np
from tvm import relax, tirx, topi

from ....ir.operators import Concat, Elementwise, InstanceNorm
from ..conversion import (
    Converter,
    Site,
    Value,
    array_of,
    axis_of,
    constant,
    dtype_of,
    fits_template,
    is_constant,
    shape_of,
)
from ..input_shapes import FLOATS
from ..refusals import Limitation, Refusal
from .gelu import gelu_argument

_RELAX = {"add": relax.op.add, "subtract": relax.op.subtract, "multiply": relax.op.multiply}


def activation(function: str, alpha: float | None = None) -> Converter:
    def convert(site: Site) -> Value:
        constants = () if alpha is None else (float(np.float32(site.attributes.get("alpha", alpha))),)
        return _unary(site, Elementwise(function, constants))

    return convert


def clip(site: Site) -> Value:
    """A missing bound is the largest finite number, and one that is NaN is ignored."""
    x, dtype = site.input(0), dtype_of(site.input(0))
    ends = np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)
    lowest, highest = (
        constant(site.attributes.get(name, end), dtype) if site.input(at) is None else site.reshape(site.input(at), ())
        for at, name, end in ((1, "min", ends.min), (2, "max", ends.max))
    )
    if dtype in FLOATS and is_constant(lowest) and is_constant(highest):
        low, high = float(np.fmax(array_of(lowest), -math.inf)), float(np.fmin(array_of(highest), math.inf))
        return _unary(site, Elementwise("clip", (min(low, high), high)))

    def clipped(x: Any, low: Any, high: Any) -> Any:
        raised = tirx.Select(x < low, low, x)
        return tirx.Select(raised > high, high, raised)

    return site.cast(site.pointwise(clipped, x, lowest, highest), dtype)


def swish(site: Site) -> Value:
    x, alpha = site.input(0), site.attributes.get("alpha", 1.0)
    if alpha == 1:
        return _unary(site, Elementwise("silu"))
    return site.cast(site.pointwise(lambda x, alpha: x * tirx.sigmoid(x * alpha), x, alpha), dtype_of(x))


def gelu(site: Site) -> Value:
    if site.text("approximate", "none") == "tanh":
        return _unary(site, Elementwise("gelu_tanh"))
    if dtype_of(site.input(0)) == "float64":  # its erf is a call for each lane, which a template cannot make
        return site.pointwise(lambda x, scale: x * (tirx.erf(x * scale) * 0.5 + 0.5), site.input(0), math.sqrt(0.5))
    return _unary(site, Elementwise("gelu"))


def prelu(site: Site) -> Value:
    x, slope = site.inputs
    if np.broadcast_shapes(shape_of(x), shape_of(slope)) != shape_of(x):
        raise Refusal(f"has a slope of shape {shape_of(slope)} for an input of {shape_of(x)}; check the model")
    if fits_template(x) and not is_constant(x):
        return _binary(site, "prelu", x, slope)
    return relax.op.where(relax.op.less(x, constant(0, dtype_of(x))), relax.op.multiply(x, slope), x)


def arithmetic(site: Site, function: str, a: Value, b: Value) -> Value:
    """Claimed only beside a kernel of voxc's, into which it may fuse. Elsewhere TVM fuses it better."""
    claimed = site.emitter.claimed
    try:
        shape = np.broadcast_shapes(shape_of(a), shape_of(b))
    except ValueError:
        raise Refusal(
            f"has inputs of shapes {shape_of(a)} and {shape_of(b)}, which do not match; "
            "give --input-shape a size that the model takes"
        ) from None
    for x, operand in [(a, b)] if function == "subtract" else [(a, b), (b, a)]:
        gate = claimed.get(operand)
        if function == "multiply" and gate and gate.operator == Elementwise("sigmoid") and gate.inputs[0].same_as(x):
            return site.claim(Elementwise("silu"), [x], shape)
    if function == "multiply" and (x := gelu_argument(site.emitter, a, b)) is not None and shape_of(x) == shape:
        return site.claim(Elementwise("gelu"), [x], shape)
    for x, operand in [(a, b)] if function == "subtract" else [(a, b), (b, a)]:
        if shape_of(x) == shape and (result := _absorbed(site, function, x, operand)) is not None:
            return result
    if a in claimed or b in claimed:
        for x, operand in [(a, b)] if function == "subtract" else [(a, b), (b, a)]:
            if shape_of(x) == shape and fits_template(x) and not is_constant(x):
                return _binary(site, function, x, operand)
    return site.emit(_RELAX[function](a, b))


def _absorbed(site: Site, function: str, x: Value, operand: Value) -> Value:
    """The kernel that gave `x` again, with the arithmetic in it, if it is of a kind that has no epilogue."""
    shape, dtype = shape_of(x), dtype_of(x)
    if function == "add" and x in site.emitter.resized and (shape_of(operand), dtype_of(operand)) == (shape, dtype):
        formula, inputs = site.emitter.resized[x]  # and a skip connection
        return site.compute(lambda skip, *own: topi.add(formula(*own), skip), operand, *inputs)
    claim = site.emitter.claimed.get(x)
    if not claim or not isinstance(claim.operator, InstanceNorm) or function == "subtract":
        return None
    source, *parameters = claim.inputs
    sizes = (1,) * (len(shape) - len(shape_of(operand))) + shape_of(operand)
    if not all(map(is_constant, [*parameters, operand])) or math.prod(sizes) != sizes[1] or dtype_of(operand) != dtype:
        return None
    (scale, bias), values = map(array_of, parameters), array_of(operand).ravel()
    # Only where the norm has no such parameter of its own, so that nothing is rounded twice.
    if bias.any() or (function == "multiply" and (scale != 1).any()):
        return None
    parameters[function == "add"] = constant(np.broadcast_to(values, shape[1:2]))
    return site.claim(claim.operator, [source, *parameters], shape)


def total(site: Site) -> Value:
    return functools.reduce(functools.partial(arithmetic, site, "add"), site.inputs)


def concat(site: Site) -> Value:
    parts = [part for part in site.inputs if 0 not in shape_of(part)]
    axis = axis_of(site.attributes["axis"], parts[0])
    shapes = [shape_of(part) for part in parts]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Refusal(
            f"joins the shapes {', '.join(map(str, shapes))}, which differ on an axis other than {axis}; "
            "give --input-shape a size that the model takes, such as a multiple of its total stride"
        )
    if len(parts) == 1:
        return parts[0]
    if not all(fits_template(part) and not is_constant(part) for part in parts):
        return relax.op.concat(parts, axis)
    joined = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
    return site.claim(Concat(axis), parts, joined)


def dropout(site: Site) -> list[Value]:
    training = site.input(2)
    if training is not None and (not is_constant(training) or array_of(training).any()):
        raise Refusal("is in training mode, where it is random; call model.eval() before exporting", Limitation.RANDOM)
    x = site.input(0)
    return [x, relax.op.ones(shape_of(x), "bool" if site.opset >= 10 else dtype_of(x))] if any(site.used[1:]) else [x]


def _unary(site: Site, operator: Elementwise) -> Value:
    x, shape = site.input(0), shape_of(site.input(0))
    if dtype_of(x) not in FLOATS:
        return None
    x = x if len(shape) <= 5 else site.reshape(x, (math.prod(shape),))
    return site.reshape(site.claim(operator, [x], shape_of(x)), shape)


def _binary(site: Site, function: str, x: Value, operand: Value) -> Value:
    shape = shape_of(x)
    operand = site.reshape(operand, (1,) * (len(shape) - len(shape_of(operand))) + shape_of(operand))
    return site.claim(Elementwise(function), [x, operand], shape)


CONVERTERS: dict[str, Converter] = {
    "Relu": activation("relu"),
    "LeakyRelu": activation("leaky_relu", alpha=0.01),
    "Elu": activation("elu", alpha=1.0),
    "Sigmoid": activation("sigmoid"),
    "Tanh": activation("tanh"),
    "Swish": swish,
    "Gelu": gelu,
    "Clip": clip,
    "PRelu": prelu,
    "Add": lambda site: arithmetic(site, "add", *site.inputs),
    "Sub": lambda site: arithmetic(site, "subtract", *site.inputs),
    "Mul": lambda site: arithmetic(site, "multiply", *site.inputs),
    "Sum": total,
    "Concat": concat,
    "Identity": lambda site: site.input(0),
    "Dropout": dropout,
}
