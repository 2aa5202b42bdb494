"""Converters for the operators that only give a tensor another shape, or take it apart."""

import math
from collections.abc import Callable
from typing import Any

from tvm import relax

from ....ir.sizes import is_open
from ....te_ops.stages import index
from ..conversion import Converter, Site, Value, axis_of, compute, shape_of, shape_text
from ..refusals import Refusal
from .indexing import pieces


def where_open(converter: Callable[[Site, Value, Any], Value], setting: str) -> Converter:
    """Leaves a node to TVM if its shape is fixed, and its second input, on which the output's depends, is constant."""

    def convert(site: Site) -> Value:
        x, own = site.input(0), (site.sizes if setting == "sizes" else site.setting)(1, setting)
        return converter(site, x, own) if is_open((shape_of(x), own)) else None

    return convert


def reshape(site: Site, x: Value, sizes: list[int]) -> Value:
    shape, copies_zeros = shape_of(x), not site.attributes.get("allowzero")
    sizes = [shape[axis] if size == 0 and copies_zeros else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = math.prod(shape) // math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) or 0 in sizes:
        raise Refusal(f"cannot make {shape_text(sizes)} of {shape_text(shape)}; check the model")
    # Axes that differ one for one give requirements on one name each, which the import can solve.
    lost, gained = ([size for size in own if size not in other] for own, other in ((shape, sizes), (sizes, shape)))
    if len(lost) == len(gained) == 1 and math.prod(shape) // lost[0] == math.prod(sizes) // gained[0]:
        difference = lost[0] - gained[0]
    else:
        difference = math.prod(shape) - math.prod(sizes)
    site.require(difference, "zero", "get a number of elements that does not fit its shape")
    return site.reshape(x, sizes)


def flatten(site: Site, x: Value, axis: int | None) -> Value:
    shape, axis = shape_of(x), 1 if axis is None else axis
    return site.reshape(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


def squeeze(site: Site, x: Value, axes: list[int] | None) -> Value:
    if not axes:
        raise site.cannot_be_open("its input, since it names no axes and an open one may be 1")
    shape, axes = shape_of(x), [axis_of(axis, x) for axis in axes]
    for axis in axes:
        site.require(shape[axis] - 1, "zero", "remove an axis that is longer than 1")
    return site.reshape(x, [size for axis, size in enumerate(shape) if axis not in axes])


def unsqueeze(site: Site, x: Value, axes: list[int]) -> Value:
    shape = list(shape_of(x))
    for axis in sorted(range(len(shape) + len(axes))[axis] for axis in axes):
        shape.insert(axis, 1)
    return site.reshape(x, shape)


def expand(site: Site, x: Value, sizes: list[int]) -> Value:
    rank = max(len(sizes), len(shape_of(x)))
    shape, sizes = ([1] * (rank - len(own)) + list(own) for own in (shape_of(x), sizes))
    pairs = [[size for size in pair if size != 1] for pair in zip(shape, sizes)]
    if any(len(set(pair)) > 1 and not is_open(pair) for pair in pairs):
        raise Refusal(f"cannot expand {shape_text(shape)} to {shape_text(sizes)}; check the model")
    whole = [site.common(*pair or [1]) for pair in pairs]
    x = site.relabelled(site.reshape(x, shape), dict(enumerate(whole)))
    return x if list(shape_of(x)) == whole else relax.op.broadcast_to(x, list(map(index, whole)))


def tile(site: Site, x: Value, repeats: list[int]) -> Value:
    axes = list(zip(shape_of(x), repeats, strict=True))

    def tiled(source: Any) -> Any:
        def element(*at: Any) -> Any:
            return source(*(own if count == 1 else own % index(size) for own, (size, count) in zip(at, axes)))

        return compute("tiled", [size * count for size, count in axes], element)

    return site.compute(tiled, x)


def split(site: Site) -> list[Value]:
    x, count = site.input(0), len(site.used)
    axis = axis_of(site.attributes.get("axis", 0), x)
    size = shape_of(x)[axis]
    most = -(-size // site.attributes.get("num_outputs", count))
    if is_open(size):  # no piece is empty, so only the last is shorter
        even = [*[most] * (count - 1), size - most * (count - 1)]
    else:
        even = [min(most, max(size - most * number, 0)) for number in range(count)]
    sizes = site.sizes(1, "split") or even
    return pieces(site, x, axis, sizes)


def space_to_depth(site: Site) -> Value:
    x, block, mode = site.input(0), site.attributes["blocksize"], site.text("mode", "DCR")
    if mode not in ("DCR", "CRD"):
        raise Refusal(f"has the unknown mode '{mode}'; use DCR or CRD")
    samples, channels, height, width = shape_of(x)
    for size in filter(is_open, (height, width)):
        site.require(size % block, "zero", "get an axis that its blocks do not divide")
    blocks = site.reshape(x, (samples, channels, height // block, block, width // block, block))
    moved = relax.op.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return site.reshape(site.emit(moved), (samples, channels * block * block, height // block, width // block))


def depth_to_space(site: Site) -> Value:
    if is_open(shape_of(site.input(0))[1]):
        raise site.cannot_be_open("its channels")


CONVERTERS: dict[str, Converter] = {
    "Reshape": where_open(reshape, "sizes"),
    "Expand": where_open(expand, "sizes"),
    "Tile": where_open(tile, "sizes"),
    "Squeeze": where_open(squeeze, "axes"),
    "Unsqueeze": where_open(unsqueeze, "axes"),
    "Flatten": where_open(flatten, "axis"),
    "DepthToSpace": depth_to_space,
    "Split": split,
    "SpaceToDepth": space_to_depth,
}
