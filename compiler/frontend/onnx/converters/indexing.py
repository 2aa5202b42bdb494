"""Converters for the operators that move elements: padding, slices, gathers and scatters."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, tirx

from ....ir.formulas import Extend, InRange, Pad
from ....ir.limits import MAX_ELEMENTS
from ....ir.operators import Concat
from ....ir.sizes import is_open, larger, smaller
from ....ir.view import View
from ....te_ops.stages import index
from ...sizes.arithmetic import is_less
from ..conversion import (
    Converter,
    Site,
    Value,
    array_of,
    axis_of,
    compute,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    shape_text,
)
from ..input_shapes import DTYPES, dtype_name
from ..refusals import Limitation, Refusal


class _Run(NamedTuple):
    """The elements that a slice takes along one axis."""

    start: int
    length: int
    step: int = 1


def pad(site: Site) -> Value:
    x, mode = site.input(0), site.text("mode", "constant")
    shape = shape_of(x)
    pads, axes = site.sizes(1, "pads"), site.setting(3, "axes", range(len(shape)))
    if len(pads) != 2 * len(axes):
        raise Refusal(f"has {len(pads)} pads for {len(axes)} axes; check the model")
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise Refusal(f"has the unknown mode '{mode}'; use constant, reflect, edge or wrap")
    before, after = [0] * len(shape), [0] * len(shape)
    for axis, first, last in zip(axes, pads, pads[len(axes) :]):
        before[axis_of(axis, x)], after[axis_of(axis, x)] = first, last
    kept = [(larger(0, -first), size - larger(0, -last)) for size, first, last in zip(shape, before, after)]
    if any(not is_open(end - start) and start >= end for start, end in kept):
        raise Refusal(
            f"crops all of its input of shape {shape_text(shape)}; give --input-shape a larger size",
            Limitation.CROP_TO_NOTHING,
        )
    padded = tuple(size + first + last for size, first, last in zip(shape, before, after))
    if is_open((shape, pads)):
        for start, end in kept:
            site.require(end - start, "positive", "crop all of its input")
        x = _sliced(site, x, [_Run(start, end - start) for start, end in kept])
    elif min(pads, default=0) < 0:
        x = site.emit(relax.op.strided_slice(x, list(range(len(shape))), *map(list, zip(*kept))))
    margins = [(larger(0, first), larger(0, last)) for first, last in zip(before, after)]
    if not any(map(any, margins)):
        return x
    if mode != "constant":
        return _extended(site, x, margins, mode)
    fill = site.input(2)
    fill = constant(site.attributes.get("value", 0), dtype_of(x)) if fill is None else site.reshape(fill, ())
    return site.claim(Pad(tuple(first for first, _ in margins)), [x, fill], padded)


def _extended(site: Site, x: Value, margins: list[tuple[int, int]], mode: Any) -> Value:
    """With elements of its own."""
    for axis, (size, margin) in enumerate(zip(shape_of(x), margins) if mode == "reflect" else ()):
        if is_open((size, margin)):
            for own in margin:
                site.require(size - own, "positive", "reflect more elements than its input has")
        elif max(margin) >= size:  # more than once
            site.check_table(size + sum(margin))
            x = site.emit(relax.op.take(x, constant(np.pad(np.arange(size), margin, mode)), axis, mode="clip"))
            margins[axis] = (0, 0)
    padded = tuple(size + sum(margin) for size, margin in zip(shape_of(x), margins))
    return site.claim(Extend(tuple(first for first, _ in margins), mode), [x], padded)


def slice_(site: Site) -> Value:
    x = site.input(0)
    shape = shape_of(x)
    starts, ends = site.sizes(1, "starts"), site.sizes(2, "ends")
    axes, steps = site.setting(3, "axes", range(len(starts))), site.setting(4, "steps", [1] * len(starts))
    runs = [_Run(0, size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        runs[axis] = _run(shape[axis_of(axis, x)], start, end, step)
    return _sliced(site, x, runs)


def _run(size: int, start: int, end: int, step: int) -> _Run:
    if not is_open((size, start, end)):
        kept = range(size)[max(start, -size) : end : step]  # Python's slices clamp as ONNX's do
        return _Run(kept.start, len(kept), kept.step)

    def from_start(place: int) -> int:
        if not is_open(place) and abs(place) >= MAX_ELEMENTS:  # as exporters write an end that is left out
            return size if place > 0 else -1
        return place + size * is_less(place, 0)

    # An open axis is never empty, so the clamps that could only make it so are left out.
    start, end = larger(from_start(start), 0), from_start(end)
    start, end = (start, smaller(end, size)) if step > 0 else (smaller(start, size - 1), larger(end, -1))
    length = -((start - end) // step)
    return _Run(start, length if is_open(length) else max(length, 0), step)


def pieces(site: Site, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    whole = [_Run(0, size) for size in shape_of(x)]
    if is_open(excess := sum(sizes) - whole[axis].length):
        site.require(excess, "zero", "get an axis that is not as long as its pieces")
    elif excess or any(size < 0 for size in sizes if not is_open(size)):
        whole_shape, parts = shape_text(shape_of(x)), ", ".join(map(str, sizes))
        raise Refusal(f"cuts axis {axis} of {whole_shape} into [{parts}]; check the model and --input-shape")
    for size in filter(is_open, sizes):
        site.require(size, "positive", "have an empty piece")
    runs = map(_Run, [0, *itertools.accumulate(sizes)], sizes)
    return [_sliced(site, x, [*whole[:axis], run, *whole[axis + 1 :]]) for run in runs]


def _sliced(site: Site, x: Value, runs: list[_Run]) -> Value:
    shape, lengths = shape_of(x), [run.length for run in runs]
    if all(run == (0, size, 1) or run.length == size == 1 for run, size in zip(runs, shape)):
        return x
    if not all(lengths):
        return constant(np.zeros(lengths), dtype_of(x))
    if is_constant(x) and not is_open(list(map(tuple, runs))):
        return constant(array_of(x)[np.ix_(*(start + step * np.arange(length) for start, length, step in runs))])

    def sliced(source: Any) -> Any:
        def element(*at: Any) -> Any:
            steps = (run.step if run.length != 1 else 0 for run in runs)
            return source(*(index(run.start) + own * step for run, own, step in zip(runs, at, steps)))

        return compute("sliced", lengths, element)

    return site.compute(sliced, x)


def in_range(site: Site, indices: Value, sizes: int | Sequence[int], from_end: bool = True) -> Value:
    """The indices as int64 from 0 on. A constant one out of range is refused, and any other fails the call.

    Several sizes are for the places along their last axis. If `from_end`, a negative index counts from the end.
    """
    indices, each = site.cast(indices, "int64"), np.ravel(sizes).tolist()
    if 0 in shape_of(indices):
        return indices
    size_text = " by ".join(map(str, each))
    outside = Refusal(
        f"has an index outside its input, whose size there is {size_text}; check the model and --input-shape"
    )
    if 0 in each:
        raise outside
    if not is_constant(indices):
        return site.claim(InRange(tuple(each), from_end), [indices], shape_of(indices))
    places = array_of(indices)
    if places.min() < 0 and not from_end:
        raise outside
    for size, farthest in zip(each, np.maximum(places, -1 - places).reshape(-1, len(each)).max(0).tolist()):
        if is_open(size):
            site.require(size - farthest, "positive", "have an index outside its input")
        elif farthest >= size:
            raise outside
    if not is_open(each):
        return constant(places % sizes)
    return site.emit(indices + constant(places < 0, "int64") * site.number(sizes)) if places.min() < 0 else indices


def indexed(site: Site, from_end: bool = True) -> Value:
    x, indices, updates = _fitted(site, site.input(0), site.input(1), site.input(2))
    shape = shape_of(x)
    if site.operator.endswith("ND"):
        sizes: Any = list(shape[site.attributes.get("batch_dims", 0) :][: shape_of(indices)[-1]])
    else:
        sizes = shape[axis_of(site.attributes.get("axis", 0), x)]
    indices = in_range(site, indices, sizes, from_end)
    if site.operator == "Gather":  # in its default mode TVM prints a warning
        return relax.op.take(x, indices, site.attributes.get("axis", 0), mode="clip")
    if site.operator == "GatherND" and shape_of(indices)[-1] == 1 and not site.attributes.get("batch_dims"):
        return relax.op.take(x, site.reshape(indices, shape_of(indices)[:-1]), 0, mode="clip")
    if site.operator.startswith("Gather"):
        return site.stock(replace(site, inputs=[x, indices]))
    return _scatter(site, x, indices, updates)


def _fitted(site: Site, x: Value, indices: Value, updates: Value) -> list[Value]:
    """With the requirements under which their open sizes fit each other."""
    shape, own = shape_of(x), shape_of(indices)
    if site.operator == "Gather" or not is_open([shape, own, updates is not None and shape_of(updates)]):
        return [x, indices, updates]
    if site.operator.endswith("ND"):
        if is_open(own[-1]):
            raise site.cannot_be_open("the last axis of its indices")
        batch = {axis: site.common(shape[axis], own[axis]) for axis in range(site.attributes.get("batch_dims", 0))}
        x, indices, wanted = site.relabelled(x, batch), site.relabelled(indices, batch), own[:-1] + shape[own[-1] :]
    else:
        axis, wanted = axis_of(site.attributes.get("axis", 0), x), own
        for part, whole in (pair for number, pair in enumerate(zip(own, shape, strict=True)) if number != axis):
            site.require(whole - part + 1, "positive", "have more indices along an axis than its input has elements")
    if updates is not None:
        for size, other in zip(shape_of(updates), wanted, strict=True):
            site.require(size - other, "zero", "get updates that do not match its indices")
        updates = site.reshape(updates, wanted)
    return [x, indices, updates]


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
    if shape_of(updates) != own or any(part > whole for part, whole in others if not is_open(part - whole)):
        texts = map(shape_text, (own, shape_of(updates), shape))
        raise Refusal("has indices {} and updates {} for an input of {}; check the model".format(*texts))
    is_plane = own[axis] == 1 and all(part == whole for part, whole in others) and len(shape) <= 5
    is_plane &= not is_open(shape[axis])  # the part after it may be empty
    if is_plane and reduction == "update" and is_constant(indices) and not np.ptp(places := array_of(indices)):
        # As PyTorch exports `x[..., 2] = y`.
        before, _, after = pieces(site, x, axis, [place := int(places.flat[0]), 1, shape[axis] - place - 1])
        parts = [part for part in (before, updates, after) if 0 not in shape_of(part)]
        return site.cast(site.claim(Concat(axis), parts, shape), dtype)
    if any(part != whole for part, whole in others):  # TVM would take the strides of the indices for the input's

        def offsets(places: Any) -> Any:
            offset = View.planar(shape, dtype).offset
            return compute("offset", own, lambda *at: index(0) + offset((*at[:axis], places(*at), *at[axis + 1 :])))

        indices, axis = site.compute(offsets, indices), 0
        x, indices, updates = (site.reshape(each, [math.prod(shape_of(each))]) for each in (x, indices, updates))
    return site.cast(
        site.reshape(site.emit(relax.op.scatter_elements(x, indices, updates, axis, reduction)), shape), dtype
    )


def max_unpool(site: Site) -> Value:
    x, indices = site.matched(site.inputs[:2], range(-len(shape_of(site.input(0))), 0))
    shape, kernel = shape_of(x), site.attributes["kernel_shape"]
    strides, pads = site.attributes.get("strides", [1] * len(kernel)), site.attributes.get("pads", [0, 0] * len(kernel))
    axes = zip(shape[2:], strides, kernel, pads, pads[len(kernel) :])
    full = [*shape[:2], *((size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes)]
    if site.sizes(2, "output_shape", full) != full:
        raise Refusal(
            "has an output_shape, for which runtimes read its indices differently; pad its result instead",
            Limitation.UNPOOL_SHAPE,
        )
    zeros = site.emit(relax.op.zeros([index(math.prod(full))], dtype_of(x)))
    flat = [site.reshape(value, [math.prod(shape)]) for value in (indices, x)]
    scatter = replace(site, operator="ScatterElements", inputs=[zeros, *flat], attributes={})
    return site.reshape(site.emit(indexed(scatter, from_end=False)), full)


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
