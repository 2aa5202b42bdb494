"""Converters for the operators that move elements: padding, slices, gathers and scatters."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from .site import Converter, Refusal, Site, Value, array_of, axis_of, constant, dtype_of, is_constant, shape_of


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
                places = np.pad(np.arange(size), margin, mode)  # type: ignore[call-overload]
                x = site.emit(relax.op.take(x, constant(places), axis, mode="clip"))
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
        site.emitter.zero_padded[result] = (x, tuple(m[0] for m in margins), tuple(m[1] for m in margins))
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


def indexed(site: Site) -> Value:
    """Keeps indices inside the tensor: constant ones are checked, and those from the data are clamped."""
    x, indices = site.input(0), site.cast(site.input(1), "int64")
    shape = shape_of(x)
    if site.operator.endswith("ND"):
        sizes = np.array(shape[site.attributes.get("batch_dims", 0) :][: shape_of(indices)[-1]])
    else:
        sizes = np.array(shape[axis_of(site.attributes.get("axis", 0), x)])
    if not is_constant(indices):
        forward = relax.op.where(relax.op.less(indices, constant(0)), indices + constant(sizes), indices)
        indices = site.emit(relax.op.minimum(relax.op.maximum(forward, constant(0)), constant(sizes - 1)))
    elif ((-sizes <= array_of(indices)) & (array_of(indices) < sizes)).all():
        indices = constant(array_of(indices) % sizes)
    else:
        raise Refusal(f"has an index outside its input of shape {shape}; check the model and --input-shape")
    if site.operator == "Gather":  # in its default mode TVM prints a warning
        return relax.op.take(x, indices, site.attributes.get("axis", 0), mode="clip")
    return site.stock(replace(site, inputs=[x, indices, *site.inputs[2:]]))


def max_unpool(site: Site) -> Value:
    x, indices = site.inputs[:2]
    shape, kernel = shape_of(x), site.attributes["kernel_shape"]
    strides, pads = site.attributes.get("strides", [1] * len(kernel)), site.attributes.get("pads", [0, 0] * len(kernel))
    axes = zip(shape[2:], strides, kernel, pads, pads[len(kernel) :])
    full = [*shape[:2], *((size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes)]
    if site.setting(2, "output_shape", full) != full:
        raise Refusal("has an output_shape, for which runtimes read its indices differently; pad its result instead")
    zeros = site.emit(relax.op.zeros([math.prod(full)], dtype_of(x)))
    flat = [site.reshape(value, [math.prod(shape)]) for value in (indices, x)]
    scatter = replace(site, operator="ScatterElements", inputs=[zeros, *flat], attributes={})
    return site.reshape(site.emit(indexed(scatter)), full)


def one_hot(site: Site) -> Value:
    indices, values = site.cast(site.input(0), "int64"), site.input(2)
    depth, shape = int(np.asarray(site.setting(1, "depth")).item()), shape_of(indices)
    axis = site.attributes.get("axis", -1) % (len(shape) + 1)
    indices = site.reshape(indices, (*shape[:axis], 1, *shape[axis:]))
    classes = np.arange(depth).reshape(depth, *[1] * len(shape[axis:]))
    hot = relax.op.logical_or(*(relax.op.equal(indices, constant(classes - shift)) for shift in (0, depth)))
    return relax.op.where(hot, *(relax.op.take(values, constant([which]), 0, mode="clip") for which in (1, 0)))


CONVERTERS: dict[str, Converter] = {
    "Pad": pad,
    "Slice": slice_,
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), indexed),
    "MaxUnpool": max_unpool,
    "OneHot": one_hot,
}
