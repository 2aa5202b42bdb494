"""Converters for the operators that move elements: padding, slices, gathers and scatters."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ....ir.formulas import Pad
from ....ir.view import View
from ....te_ops.stages import index
from ..conversion import Converter, Site, Value, array_of, axis_of, compute, constant, dtype_of, is_constant, shape_of
from ..input_shapes import DTYPES, dtype_name
from ..refusals import Limitation, Refusal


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
        raise Refusal(
            f"crops all of its input of shape {shape}; give --input-shape a larger size", Limitation.CROP_TO_NOTHING
        )
    if min(pads, default=0) < 0:
        x = site.emit(relax.op.strided_slice(x, list(range(len(shape))), *map(list, zip(*kept))))
    margins = [(max(0, first), max(0, last)) for first, last in zip(before, after)]
    if mode != "constant":
        for axis, (size, margin) in enumerate(zip(shape_of(x), margins)):
            if any(margin):
                site.check_table(size + sum(margin))
                places = np.pad(np.arange(size), margin, mode)  # type: ignore[call-overload]
                x = site.emit(relax.op.take(x, constant(places), axis, mode="clip"))
        return x
    if max(pads, default=0) <= 0:
        return x
    fill = site.input(2)
    fill = constant(site.attributes.get("value", 0), dtype_of(x)) if fill is None else site.reshape(fill, ())

    padded = tuple(size + sum(margin) for size, margin in zip(shape_of(x), margins))
    return site.claim(Pad(tuple(first for first, _ in margins)), [x, fill], padded)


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
    return _sliced(site, x, ranges)


def pieces(site: Site, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    whole = list(map(range, shape_of(x)))
    if sum(sizes) != len(whole[axis]) or min(sizes) < 0:
        raise Refusal(f"cuts axis {axis} of {shape_of(x)} into {list(sizes)}; check the model and --input-shape")
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_sliced(site, x, [*whole[:axis], range(*pair), *whole[axis + 1 :]]) for pair in ends]


def _sliced(site: Site, x: Value, ranges: list[range]) -> Value:
    shape = shape_of(x)
    if ranges == [range(size) for size in shape]:
        return x
    if not all(ranges):
        return constant(np.zeros([len(kept) for kept in ranges]), dtype_of(x))
    if is_constant(x):
        return constant(array_of(x)[np.ix_(*ranges)])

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
    if site.operator.startswith("Gather"):
        return site.stock(replace(site, inputs=[x, indices]))
    return _scatter(site, x, indices, site.input(2))


def _scatter(site: Site, x: Value, indices: Value, updates: Value) -> Value:
    shape, dtype, reduction = shape_of(x), dtype_of(x), site.text("reduction", "none")
    if reduction == "mean":
        raise Refusal("has reduction=mean, which is not supported; add, and then divide", Limitation.SCATTER_MEAN)
    if dtype == "bool":
        x, updates, reduction = site.cast(x, "uint8"), site.cast(updates, "uint8"), reduction.replace("add", "max")
    reduction = reduction.replace("none", "update")
    x, updates = site.widened(x), site.widened(updates)
    if site.operator == "ScatterND":
        return site.cast(site.emit(relax.op.scatter_nd(x, indices, updates, reduction)), dtype)
    axis, own = axis_of(site.attributes.get("axis", 0), x), shape_of(indices)
    others = [(part, whole) for number, (part, whole) in enumerate(zip(own, shape, strict=True)) if number != axis]
    if shape_of(updates) != own or any(part > whole for part, whole in others):
        raise Refusal(f"has indices {own} and updates {shape_of(updates)} for an input of {shape}; check the model")
    if any(part < whole for part, whole in others):  # TVM would take the strides of the indices for the input's

        def offsets(places: Any) -> Any:
            offset = View.planar(shape, dtype).offset
            return compute("offset", own, lambda *at: index(0) + offset((*at[:axis], places(*at), *at[axis + 1 :])))

        indices, axis = site.compute(offsets, indices), 0
        x, indices, updates = (site.reshape(each, [math.prod(shape_of(each))]) for each in (x, indices, updates))
    return site.cast(
        site.reshape(site.emit(relax.op.scatter_elements(x, indices, updates, axis, reduction)), shape), dtype
    )


def max_unpool(site: Site) -> Value:
    x, indices = site.inputs[:2]
    shape, kernel = shape_of(x), site.attributes["kernel_shape"]
    strides, pads = site.attributes.get("strides", [1] * len(kernel)), site.attributes.get("pads", [0, 0] * len(kernel))
    axes = zip(shape[2:], strides, kernel, pads, pads[len(kernel) :])
    full = [*shape[:2], *((size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes)]
    if site.setting(2, "output_shape", full) != full:
        raise Refusal(
            "has an output_shape, for which runtimes read its indices differently; pad its result instead",
            Limitation.UNPOOL_SHAPE,
        )
    zeros = site.emit(relax.op.zeros([math.prod(full)], dtype_of(x)))
    flat = [site.reshape(value, [math.prod(shape)]) for value in (indices, x)]
    scatter = replace(site, operator="ScatterElements", inputs=[zeros, *flat], attributes={})
    return site.reshape(site.emit(indexed(scatter)), full)


def one_hot(site: Site) -> Value:
    indices, depth = site.cast(site.input(0), "int64"), int(np.asarray(site.setting(1, "depth")).item())
    axis = range(len(shape_of(indices)) + 1)[site.attributes.get("axis", -1)]
    return marked(site, indices, axis, depth, site.input(2))


def marked(site: Site, indices: Value, axis: int, depth: int, values: Value) -> Value:
    """A new axis, which has the second of two values at each index, and the first elsewhere."""
    shape = shape_of(indices)

    def hot(places: Any, pair: Any) -> Any:
        def element(*at: Any) -> Any:
            place = places(*at[:axis], *at[axis + 1 :])
            return tirx.Select(tirx.any(place.equal(at[axis]), place.equal(at[axis] - depth)), pair[1], pair[0])

        return compute("hot", (*shape[:axis], depth, *shape[axis:]), element)

    return site.compute(hot, indices, values)


def eye(site: Site) -> Value:
    x, diagonal = site.input(0), site.attributes.get("k", 0)
    dtype = dtype_name(site.attributes["dtype"]) if "dtype" in site.attributes else dtype_of(x)
    if dtype not in DTYPES:
        raise Refusal(f"gives the unsupported type {dtype}; export the model in float32", Limitation.TYPE)
    return site.compute(lambda: compute("eye", shape_of(x), lambda row, at: at.equal(row + diagonal).astype(dtype)))


CONVERTERS: dict[str, Converter] = {
    "Pad": pad,
    "Slice": slice_,
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), indexed),
    "MaxUnpool": max_unpool,
    "OneHot": one_hot,
    "EyeLike": eye,
}
