"""Converters for operators that have no template, where TVM's own would be wrong, slow or fail."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from .input_shapes import DTYPES, FLOATS, dtype_name
from .site import Converter, Refusal, Site, Value, array_of, axis_of, constant, dtype_of, is_constant, shape_of


def cast(site: Site) -> Value:
    x = site.input(0)
    dtype = dtype_of(site.input(1)) if site.operator == "CastLike" else dtype_name(site.attributes["to"])
    if dtype not in DTYPES:
        raise Refusal(f"casts to the unsupported type {dtype}; export the model in float32")
    if dtype == "bool" and dtype_of(x) != "bool":
        return relax.op.logical_not(relax.op.equal(x, constant(0, dtype_of(x))))  # a NaN is true
    if dtype_of(x) in FLOATS and "int" in dtype:
        return None
    return site.cast(x, dtype)


def arg_extreme(site: Site) -> Value:
    """The place of the extreme, or of a NaN. TVM's skips NaN, and gives -1 for a row of infinities."""
    x = site.input(0)
    axis, last = axis_of(site.attributes.get("axis", 0), x), site.attributes.get("select_last_index", 0)
    keep = site.attributes.get("keepdims", 1)

    def place(source: Any) -> Any:
        size = source.shape[axis]
        shape = [size // size if number == axis else extent for number, extent in enumerate(source.shape)]
        shape = shape if keep else shape[:axis] + shape[axis + 1 :]

        def at(index: Any, along: Any) -> Any:
            return source(*index[:axis], along, *index[axis + bool(keep) :])

        def extreme(*index: Any) -> Any:
            along = te.reduce_axis((size - size, size), "along")
            return (te.max if site.operator == "ArgMax" else te.min)(at(index, along), along)

        extremes = te.compute(shape, extreme, name="extreme")

        def where(*index: Any) -> Any:
            along = te.reduce_axis((size - size, size), "along")
            found = at(index, along).equal(extremes(*index))
            if dtype_of(x) in FLOATS:
                found = tirx.any(found, tirx.isnan(at(index, along).astype("float64")))
            otherwise = size - size if last else size - 1
            return (te.max if last else te.min)(tirx.Select(found, along.var, otherwise), along)

        return te.compute(shape, where, name="place")

    return site.compute(place, x)


def cumulative_sum(site: Site) -> Value:
    x = site.input(0)
    axis = constant(axis_of(np.asarray(site.setting(1, "axis")).item(), x))
    wide = site.cast(x, "float64") if dtype_of(x) in FLOATS else x  # a long running sum loses too much in float32
    return site.cast(site.emit(site.stock(replace(site, inputs=[wide, axis]))), dtype_of(x))


def mean(site: Site) -> Value:
    terms = [site.widened(term) for term in site.inputs]
    result = functools.reduce(relax.op.add, terms) / constant(len(terms), dtype_of(terms[0]))
    return site.cast(site.emit(result), dtype_of(site.input(0)))


def power(site: Site) -> Value:
    x, exponent = site.inputs
    if is_constant(exponent) and not shape_of(exponent) and array_of(exponent).item() in (1, 2, 3, 4):
        return functools.reduce(relax.op.multiply, [x] * int(array_of(exponent)))  # pow is a call for each lane
    wide = "float32" if dtype_of(x) in ("float16", "float32") else "float64"
    shape = np.broadcast_shapes(shape_of(x), shape_of(exponent))
    # TVM prints a warning for a scalar exponent above 2.
    exponent = site.reshape(site.cast(exponent, wide), shape_of(exponent) or (1,))
    return site.reshape(site.cast(site.emit(relax.op.power(site.cast(x, wide), exponent)), dtype_of(x)), shape)


def global_power_pool(site: Site) -> Value:
    x, p = site.widened(site.input(0)), site.attributes.get("p", 2)
    powers = power(replace(site, inputs=[site.emit(relax.op.abs(x)), constant(p, dtype_of(x))]))
    total = relax.op.sum(powers, list(range(2, len(shape_of(x)))), keepdims=True)
    return site.cast(site.emit(relax.op.power(total, constant(1 / p, dtype_of(x)))), dtype_of(site.input(0)))


def is_infinite(site: Site) -> Value:
    x = site.input(0)
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    # Nothing equals a NaN.
    sought = [constant(value if site.attributes.get(name, 1) else math.nan, dtype_of(x)) for name, value in signs]
    return relax.op.logical_or(*(relax.op.equal(x, value) for value in sought))


def modulo(site: Site) -> None:
    if dtype_of(site.input(0)) in FLOATS and not site.attributes.get("fmod", 0):
        raise Refusal("takes floats with fmod=0, which is not supported; use fmod=1, or x - floor(x / y) * y")


def roi_align(site: Site) -> None:
    if site.text("mode", "avg") != "avg":  # TVM's simplifier does not finish on its loops
        raise Refusal("has mode=max, which is not supported; use mode=avg")


def bit_shift(site: Site) -> Value:
    """A processor takes the count modulo the width, where ONNX shifts every bit out."""
    x, count = site.inputs
    dtype, left = dtype_of(x), site.text("direction", "LEFT") == "LEFT"
    zero, most = constant(0, dtype), constant(np.iinfo(dtype).bits - 1, dtype)
    shift = relax.op.left_shift if left else relax.op.right_shift
    clamped = relax.op.minimum(relax.op.maximum(count, zero), most)
    return relax.op.where(relax.op.equal(count, clamped), shift(x, clamped), shift(shift(x, most), constant(1, dtype)))


def dynamic_quantize(site: Site) -> list[Value]:
    """TVM's converter divides by zero when the input is all zeros."""
    x, zero, top = site.input(0), constant(0, "float32"), constant(255, "float32")
    lowest = relax.op.minimum(relax.op.min(x), zero)
    spread = relax.op.maximum(relax.op.max(x), zero) - lowest
    scale = site.emit(relax.op.where(relax.op.equal(spread, zero), top, spread) / top)
    origin = site.emit(relax.op.astype(relax.op.round(relax.op.clip(zero - lowest / scale, 0, 255)), "uint8"))
    return [relax.op.quantize(x, scale, origin, axis=0, out_dtype="uint8"), scale, origin]


def fixed(setting: str) -> Converter:
    """Leaves a node to TVM once its second input, on which the output's shape depends, is known to be constant."""

    def convert(site: Site) -> None:
        site.setting(1, setting)

    return convert


def reshape(site: Site) -> Value:
    """One that undoes another is neither, so that the tensor keeps its layout."""
    site.setting(1, "sizes")
    result = site.emitter.builder.normalize(site.stock(site))
    source, *_ = site.emitter.inputs_of(site.input(0), "Reshape") or [site.input(0)]
    return source if shape_of(source) == shape_of(result) else result


def extreme(site: Site) -> Value:
    site.setting(1, "axes")
    if dtype_of(site.input(0)) != "bool":
        return None
    inputs = [site.cast(site.input(0), "uint8"), *site.inputs[1:]]
    return site.cast(site.emit(site.stock(replace(site, inputs=inputs))), "bool")


CONVERTERS: dict[str, Converter] = {
    "Cast": cast,
    "CastLike": cast,
    "ArgMax": arg_extreme,
    "ArgMin": arg_extreme,
    "CumSum": cumulative_sum,
    "Max": lambda site: functools.reduce(relax.op.maximum, site.inputs),
    "Min": lambda site: functools.reduce(relax.op.minimum, site.inputs),
    "Mean": mean,
    "ReduceMax": extreme,
    "ReduceMin": extreme,
    "Reshape": reshape,
    **dict.fromkeys(("Expand", "Tile", "Split"), fixed("sizes")),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum", "ReduceMean"), fixed("axes")),
    "Pow": power,
    "GlobalLpPool": global_power_pool,
    "RoiAlign": roi_align,
    "IsInf": is_infinite,
    "Mod": modulo,
    "BitShift": bit_shift,
    "DynamicQuantizeLinear": dynamic_quantize,
}
