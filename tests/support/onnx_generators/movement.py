"""Operators that only move elements."""

import math

import numpy as np
from onnx_comparison import with_arrays

from .common import by_order, draws


@draws("Reshape")
def reshape(d):
    shape = d.shape(0, 6)
    sizes = d.random.permutation(shape + [1] * d.between(0, 1)).astype(int).tolist()
    zeros = d.maybe(0, 1) if d.opset >= 14 else None
    if sizes and d.chance():
        sizes[d.axis(sizes)] = -1
    sizes = [0 if [size] == shape[n : n + 1] and not zeros and d.chance() else size for n, size in enumerate(sizes)]
    return d.make(d.tensor(shape), shape=sizes, allowzero=zeros)


@draws("Flatten")
def flatten(d):
    shape = d.shape(1, 5)
    return d.make(d.tensor(shape), axis=d.maybe(d.axis(shape), d.axis(shape), len(shape)))


@draws("Squeeze Unsqueeze")
def squeeze(d):
    shape = d.shape(1, 5)
    axes = d.axes(len(shape))
    kept = [size for axis, size in enumerate(shape) if axis not in np.mod(axes, len(shape))]
    if d.operator == "Unsqueeze":
        return d.make(d.tensor(kept), axes=axes)
    for axis in axes:
        shape[axis] = 1
    return d.make(d.tensor(shape), axes=d.maybe(axes))


@draws("Transpose")
def transpose(d):
    shape = d.shape(0, 6)
    return d.make(d.tensor(shape), perm=d.maybe(d.random.permutation(len(shape)).tolist()))


@draws("Expand")
def expand(d):
    shape = d.shape()
    return d.make(d.tensor(d.part_of(shape)), shape=d.part_of(shape))


@draws("Tile")
def tile(d):
    shape = d.shape(1)
    return d.make(d.tensor(shape), repeats=d.between(1, 3, len(shape)))


@draws("Concat")
def concat(d):
    shape = d.shape(1, 6)
    axis = d.axis(shape)
    parts = [d.tensor(shape)]
    for _ in range(d.between(0, 3)):
        shape[axis] = d.between(0, 3)
        parts.append(d.pick(parts[0], d.tensor(shape) if shape[axis] else d.constant(d.values(shape))))
    return d.make(*d.random.permutation(parts).tolist(), axis=axis)


@draws("Split")
def split(d):
    shape, sizes = d.shape(1), d.between(1, 3, d.between(1, 3))
    axis = d.maybe(d.axis(shape))
    if d.chance():
        shape[axis or 0] = sum(sizes)
        return d.make(d.tensor(shape), axis=axis, split=sizes, outputs=len(sizes))
    shape[axis or 0] = 3 * len(sizes) - (d.between(0, len(sizes) - 1) if d.opset >= 18 else 0)
    return d.make(d.tensor(shape), axis=axis, num_outputs=len(sizes), outputs=len(sizes))


@draws("Slice")
def slice_(d):
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape)))
    starts, ends, steps = [], [], []
    for size in [shape[axis] for axis in axes] if axes else shape[: d.between(1, len(shape))]:
        step = d.pick(1, 1, 2, 3, -1, -2) if d.opset >= 10 else 1
        first, last = sorted(d.between(0, size - 1, 2), reverse=step < 0)
        far, end = d.pick(100, 2**63 - 2) * (1 if step > 0 else -1), last + (1 if step > 0 else -1)
        starts.append(d.pick(first, first - size, -far))
        ends.append(d.pick(end, end - size, far) if 0 <= end < size else far)
        steps.append(step)
    return d.make(d.tensor(shape), starts=starts, ends=ends, axes=axes, steps=steps if set(steps) != {1} else None)


@draws("Pad")
def pad(d):
    shape, mode = d.shape(1), d.maybe("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    axes = d.maybe(d.axes(len(shape))) if d.opset >= 18 else None
    sizes = np.array([shape[axis] for axis in axes] if axes else shape)
    crops = (sizes - 1) // 2 * d.pick(0, 0, 1)
    pads = d.between(
        -np.tile(crops, 2), np.tile(np.minimum(sizes - 1 - 2 * crops, 3) if mode == "reflect" else 3 + 0 * sizes, 2)
    )
    fill = d.tensor([]) if d.opset >= 11 and d.chance() else None
    return d.make(d.tensor(shape), pads=pads, mode=mode, axes=axes, constant_value=fill, value=d.maybe(1.5, -math.inf))


@draws("DepthToSpace SpaceToDepth")
def blocks(d):
    size, (samples, channels, height, width) = d.between(1, 3), d.between(1, 3, 4)
    deep, wide = [channels * size * size, height, width], [channels, height * size, width * size]
    x = d.tensor([samples, *(deep if d.operator == "DepthToSpace" else wide)])
    return d.make(x, blocksize=size, mode=d.maybe("DCR", "CRD"))


@draws("Trilu")
def triangle(d):
    diagonal = d.given(np.int64(d.between(-4, 4))) if d.chance(0.7) else None
    return d.make(d.tensor(d.shape(2)), diagonal, upper=d.maybe(0, 1))


def indices(d, places, sizes):
    """Some count from the end."""
    from_end = d.random.random(np.shape(places)) < (0.3 if d.opset >= 11 else 0)
    return d.given(np.asarray(places - from_end * sizes, d.type_of(1)))


@draws("Gather")
def gather(d):
    shape = d.shape(1)
    axis = d.maybe(d.axis(shape))
    size = shape[axis or 0]
    return d.make(d.tensor(shape), indices(d, np.array(d.between(0, size - 1, d.shape(0, 2))), size), axis=axis)


def scatter_reduction(d):
    """Only with one may places repeat."""
    chosen = d.maybe("none", *["add", "mul"] * (d.opset >= 16), *["max", "min"] * (d.opset >= 18))
    if chosen in ("max", "min"):
        by_order(d, 2000 if chosen == "max" else -2000)
    return chosen, chosen not in (None, "none")


@draws("GatherElements Scatter ScatterElements")
def by_element(d):
    shape = d.shape(1)
    axis, sizes = d.maybe(d.axis(shape)), d.pick(shape, d.between(1, np.array(shape)))
    size, (reduction, repeats) = shape[axis or 0], scatter_reduction(d)
    places = np.argsort(d.random.random(shape), axis or 0)[tuple(map(slice, sizes))]
    if repeats or d.operator == "GatherElements":
        places = np.array(d.between(0, size - 1, sizes))
    updates = [] if d.operator == "GatherElements" else [d.tensor(sizes)]
    return d.make(d.tensor(shape), indices(d, places, size), *updates, axis=axis, reduction=reduction)


@draws("GatherND")
def gather_nd(d):
    shape = d.shape(1)
    batch = d.between(0, len(shape) - 1) if d.opset >= 12 else 0
    sizes = np.array(shape[batch : d.between(batch + 1, len(shape))])
    places = np.array(d.between(0, sizes - 1, [*shape[:batch], *d.shape(0, 2), len(sizes)]))
    return d.make(d.tensor(shape), indices(d, places, sizes), batch_dims=batch or None)


@draws("ScatterND")
def scatter_nd(d):
    shape, (reduction, repeats) = d.shape(1), scatter_reduction(d)
    sizes = shape[: d.between(1, len(shape))]
    count = d.between(1, min(math.prod(sizes), 6))
    outer = d.pick([count], [1, count], [count, 1], [])
    places = np.stack(np.unravel_index(d.random.choice(math.prod(sizes), outer, repeats), sizes), -1)
    updates = d.tensor(outer + shape[len(sizes) :])
    return d.make(d.tensor(shape), indices(d, places, np.array(sizes)), updates, reduction=reduction)


@draws("OneHot")
def one_hot(d):
    """ONNX Runtime has few mixtures of types, so it gets them all as float32."""
    shape, depth = d.shape(1, 3), d.between(1, 5)
    places = np.array(d.between(-7 if d.opset >= 11 and d.dtype[0] != "u" else 0, 7, shape), d.dtype)
    d.oracle = lambda run, model, feeds: run(*with_arrays(model, feeds, lambda x: x.astype(np.float32)))
    d.coarsest, values = "float32", d.tensor([2], d.type_of(2), special=False)
    return d.make(
        d.given(places), np.full(d.pick([], [1]), depth, d.type_of(1)), values, axis=d.maybe(d.axis([*shape, 1]))
    )
