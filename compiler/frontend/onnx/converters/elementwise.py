"""Converters for the activations, arithmetic, and concatenation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from ....ir.operators import Concat
from ....ir.scalar import Elementwise
from ..conversion import (
    Converter,
    Site,
    Value,
    array_of,
    axis_of,
    broadcast_shape,
    constant,
    dtype_of,
    fits_template,
    is_constant,
    shape_of,
    shape_text,
)
from ..input_shapes import FLOATS
from ..refusals import Limitation, Refusal


def activation(function: str, alpha: float | None = None) -> Converter:
    def convert(site: Site) -> Value:
        constants = () if alpha is None else (float(np.float32(site.attributes.get("alpha", alpha))),)
        return _unary(site, Elementwise.of(function, constants))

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
        return _unary(site, Elementwise.of("clip", (min(low, high), high)))

    def clipped(x: Any, low: Any, high: Any) -> Any:
        raised = tirx.Select(x < low, low, x)
        return tirx.Select(raised > high, high, raised)

    return site.cast(site.pointwise(clipped, x, lowest, highest), dtype)


def swish(site: Site) -> Value:
    x, alpha = site.input(0), site.attributes.get("alpha", 1.0)
    if alpha == 1:
        return _unary(site, Elementwise.of("silu"))
    return site.cast(site.pointwise(lambda x, alpha: x * tirx.sigmoid(x * alpha), x, alpha), dtype_of(x))


def gelu(site: Site) -> Value:
    if site.text("approximate", "none") == "tanh":
        return _unary(site, Elementwise.of("gelu_tanh"))
    return _unary(site, Elementwise.of("gelu"))


def prelu(site: Site) -> Value:
    x, slope = site.inputs
    if broadcast_shape(shape_of(x), shape_of(slope)) != shape_of(x):
        shapes = f"{shape_text(shape_of(slope))} for an input of {shape_text(shape_of(x))}"
        raise Refusal(f"has a slope of shape {shapes}; check the model")
    if dtype_of(x) in FLOATS:
        return site.claim(Elementwise.of("prelu"), [x, slope], shape_of(x))
    return relax.op.where(relax.op.less(x, constant(0, dtype_of(x))), relax.op.multiply(x, slope), x)


def arithmetic(operator: Callable[[Value, Value], Value]) -> Converter:
    def convert(site: Site) -> Value:
        try:
            broadcast_shape(*map(shape_of, site.inputs))
        except ValueError:
            raise Refusal(
                f"has inputs of shapes {' and '.join(shape_text(shape_of(x)) for x in site.inputs)}, which do not "
                "match; give --input-shape a size that the model takes"
            ) from None
        return functools.reduce(operator, site.inputs)

    return convert


def concat(site: Site) -> Value:
    parts = [part for part in site.inputs if 0 not in shape_of(part)]
    axis = axis_of(site.attributes["axis"], parts[0])
    rank = len(shape_of(parts[0]))
    parts = site.matched(parts, [other - rank for other in range(rank) if other != axis])
    shapes = [shape_of(part) for part in parts]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise Refusal(
            f"joins the shapes {', '.join(map(shape_text, shapes))}, which differ on an axis other than {axis}; "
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
    if not any(site.used[1:]):
        return [x]
    return [x, relax.op.ones(x.ty.shape, "bool" if site.opset >= 10 else dtype_of(x))]


def _unary(site: Site, operator: Elementwise) -> Value:
    x = site.input(0)
    return site.claim(operator, [x], shape_of(x)) if dtype_of(x) in FLOATS else None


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
    **dict.fromkeys(("Add", "Sum"), arithmetic(relax.op.add)),
    "Sub": arithmetic(relax.op.subtract),
    "Mul": arithmetic(relax.op.multiply),
    "Concat": concat,
    "Identity": lambda site: site.input(0),
    "Dropout": dropout,
}
