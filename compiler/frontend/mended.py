"""Converters for operators that have no template, where TVM's own would be wrong, slow or fail."""

import functools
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


def pad(site: Site) -> Value:
    x, mode = site.input(0), site.text("mode", "constant")
    shape = shape_of(x)
    pads, axes = site.setting(1, "pads"), site.setting(3, "axes", range(len(shape)))
    if len(pads) != 2 * len(axes):
        raise Refusal(f"has {len(pads)} pads for {len(axes)} axes; check the model")
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise Refusal(f"has the unknown mode '{mode}'; use constant, reflect, edge or wrap")
    before, after = [0] * len(shape), [0] * len(shape)
    for axis, first, last in zip(axes, pads, pads[len(axes) :]):
        before[axis_of(axis, x)], after[axis_of(axis, x)] = first, last
    kept = [(max(0, -first), size - max(0, -last)) for size, first, last in zip(shape, before, after)]
    if any(start >= end for start, end in kept):
        raise Refusal(f"crops all of its input of shape {shape}; give --input-shape a larger size")
    if min(pads, default=0) < 0:
        x = site.emit(relax.op.strided_slice(x, list(range(len(shape))), *map(list, zip(*kept))))
    margins = [(max(0, first), max(0, last)) for first, last in zip(before, after)]
    if mode != "constant":
        for axis, (size, margin) in enumerate(zip(shape_of(x), margins)):
            if any(margin):
                x = site.emit(relax.op.take(x, constant(np.pad(np.arange(size), margin, mode)), axis))  # type: ignore[call-overload]
        return x
    if max(pads, default=0) <= 0:
        return x
    fill = site.input(2)
    fill = constant(site.attributes.get("value", 0), dtype_of(x)) if fill is None else site.reshape(fill, ())

    def padded(source: Any, outside: Any) -> Any:
        def element(*index: Any) -> Any:
            moved = [at - first for at, (first, _) in zip(index, margins)]
            axes = zip(moved, source.shape, margins)
            inside = tirx.all(*(tirx.all(at >= 0, at < size) for at, size, margin in axes if any(margin)))
            return tirx.if_then_else(inside, source(*moved), outside())

        return te.compute([size + sum(margin) for size, margin in zip(source.shape, margins)], element, name="padded")

    result = site.compute(padded, x, fill)
    if is_constant(fill) and array_of(fill) == 0:
        site.emitter.zero_padded[result] = (x, *zip(*margins))
    return result


def slice_(site: Site) -> Value:
    """Python's slices clamp as ONNX's do."""
    x = site.input(0)
    shape = shape_of(x)
    starts, ends = site.setting(1, "starts"), site.setting(2, "ends")
    axes, steps = site.setting(3, "axes", range(len(starts))), site.setting(4, "steps", [1] * len(starts))
    ranges = [range(size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = shape[axis_of(axis, x)]
        ranges[axis] = range(size)[max(start, -size) : end : step]
    if ranges == [range(size) for size in shape]:
        return x
    if not all(ranges):
        return constant(np.zeros([len(kept) for kept in ranges]), dtype_of(x))

    def sliced(source: Any) -> Any:
        def element(*index: Any) -> Any:
            return source(*(kept.start + at * (kept.step if len(kept) > 1 else 0) for kept, at in zip(ranges, index)))

        return te.compute([tirx.const(len(kept), "int64") for kept in ranges], element, name="sliced")

    return site.compute(sliced, x)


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


def indexed(site: Site) -> None:
    """Checks constant indices, which TVM would follow outside the tensor."""
    x, indices = site.inputs[:2]
    if is_constant(indices):
        size, values = shape_of(x)[axis_of(site.attributes.get("axis", 0), x)], array_of(indices)
        if values.size and not -size <= values.min() <= values.max() < size:
            raise Refusal(f"has an index outside its input of shape {shape_of(x)}; check the model and --input-shape")


def cumulative_sum(site: Site) -> Value:
    x = site.input(0)
    axis = constant(axis_of(np.asarray(site.setting(1, "axis")).item(), x))
    wide = site.cast(x, "float64") if dtype_of(x) in FLOATS else x  # a long running sum loses too much in float32
    return site.cast(site.emit(site.stock(replace(site, inputs=[wide, axis]))), dtype_of(x))


def mean(site: Site) -> Value:
    return functools.reduce(relax.op.add, site.inputs) / constant(len(site.inputs), dtype_of(site.input(0)))


CONVERTERS: dict[str, Converter] = {
    "Cast": cast,
    "CastLike": cast,
    "Pad": pad,
    "Slice": slice_,
    "ArgMax": arg_extreme,
    "ArgMin": arg_extreme,
    "Gather": indexed,
    "GatherElements": indexed,
    "ScatterElements": indexed,
    "CumSum": cumulative_sum,
    "Max": lambda site: functools.reduce(relax.op.maximum, site.inputs),
    "Min": lambda site: functools.reduce(relax.op.minimum, site.inputs),
    "Mean": mean,
}
