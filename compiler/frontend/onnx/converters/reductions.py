"""Converters for the operators that combine the elements along an axis."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ....te_ops.functions import like
from ..conversion import Converter, Site, Value, axis_of, constant, dtype_of, shape_of
from ..input_shapes import FLOATS
from .indexing import marked
from .pointwise import power

_PLAIN = {"Sum": relax.op.sum, "Prod": relax.op.prod, "Max": relax.op.max, "Min": relax.op.min, "Mean": relax.op.mean}


def reduction(site: Site) -> Value:
    """Over no axes, only the sum is left out: `ReduceL2` is then the absolute value."""
    x, kind = site.widened(site.input(0)), site.operator.removeprefix("Reduce")
    shape, is_float = shape_of(x), dtype_of(x) in FLOATS
    axes = site.setting(1, "axes") or ([] if site.attributes.get("noop_with_empty_axes") else range(len(shape)))
    axes = sorted({axis_of(axis, x) for axis in axes})
    keep = bool(site.attributes.get("keepdims", 1))

    def over_axes(combine: Any, terms: Value, keep: bool = keep) -> Value:
        return site.emit(combine(terms, axes, keep) if axes else terms)

    if not is_float and kind in ("L2", "LogSum", "LogSumExp"):
        x = site.cast(x, "float64")
    match kind:
        case "L1":
            result = over_axes(relax.op.sum, relax.op.abs(x))
        case "SumSquare" | "L2":
            result = over_axes(relax.op.sum, x * x)
            result = relax.op.sqrt(result) if kind == "L2" else result
        case "LogSum":
            result = relax.op.log(over_axes(relax.op.sum, x))
        case "LogSumExp":
            largest = over_axes(relax.op.max, x, keep=True)
            shift = site.pointwise(lambda m: tirx.Select(tirx.abs(m) < like(m, math.inf), m, like(m, 0)), largest)
            total = over_axes(relax.op.sum, relax.op.exp(x - shift))
            result = relax.op.log(total) + site.reshape(shift, shape_of(total))
        case "Mean" if not is_float:
            x = site.cast(x, "uint64" if dtype_of(x).startswith("u") else "int64")
            result = over_axes(relax.op.sum, x) / site.number(math.prod(shape[axis] for axis in axes), dtype_of(x))
        case _:
            result = over_axes(_PLAIN[kind], site.cast(x, "uint8") if dtype_of(x) == "bool" else x)
    return site.cast(site.emit(result), dtype_of(site.input(0)))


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


def hardmax(site: Site) -> Value:
    """Before operator set 13, over all the axes from the given one on."""
    x, shape = site.input(0), shape_of(site.input(0))
    axis = axis_of(site.attributes.get("axis", 1 if site.opset < 13 else -1), x)
    if site.opset < 13:
        x = site.reshape(x, (*shape[:axis], math.prod(shape[axis:])))
    places = arg_extreme(replace(site, operator="ArgMax", inputs=[x], attributes={"axis": axis, "keepdims": 0}))
    return site.reshape(marked(site, places, axis, shape_of(x)[axis], constant([0, 1], dtype_of(x))), shape)


def cumulative_sum(site: Site) -> Value:
    x = site.input(0)
    axis = constant(axis_of(np.asarray(site.setting(1, "axis")).item(), x))
    wide = site.cast(x, "float64") if dtype_of(x) in FLOATS else x  # a long running sum loses too much in float32
    return site.cast(site.emit(site.stock(replace(site, inputs=[wide, axis]))), dtype_of(x))


def global_power_pool(site: Site) -> Value:
    x, p = site.widened(site.input(0)), site.attributes.get("p", 2)
    powers = power(replace(site, inputs=[site.emit(relax.op.abs(x)), constant(p, dtype_of(x))]))
    total = relax.op.sum(powers, list(range(2, len(shape_of(x)))), keepdims=True)
    return site.cast(site.emit(relax.op.power(total, constant(1 / p, dtype_of(x)))), dtype_of(site.input(0)))


CONVERTERS: dict[str, Converter] = {
    **{f"Reduce{kind}": reduction for kind in (*_PLAIN, "L1", "L2", "SumSquare", "LogSum", "LogSumExp")},
    "ArgMax": arg_extreme,
    "ArgMin": arg_extreme,
    "Hardmax": hardmax,
    "CumSum": cumulative_sum,
    "GlobalLpPool": global_power_pool,
}
