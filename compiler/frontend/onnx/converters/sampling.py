"""Converters for the operators that read a tensor at coordinates, and for the grids that give those."""

import functools
import math
import operator
from typing import Any, Final

from tvm import relax, tirx

from ....ir.formulas import GridSample
from ....ir.operators import Concat
from ....ir.sizes import is_open
from ....te_ops.functions import like
from ....te_ops.stages import index
from ..conversion import Converter, Site, Value, compute, dtype_of, shape_of, shape_text
from ..input_shapes import FLOATS
from ..refusals import Limitation, Refusal
from .indexing import in_range, pieces

_PADDINGS: Final = ("zeros", "border", "reflection")


def affine_grid(site: Site) -> Value:
    theta, (samples, _, *volume) = site.widened(site.input(0)), site.sizes(1, "size")
    samples = site.common(samples, shape_of(theta)[0])
    theta = site.relabelled(theta, {0: samples})
    rank, aligned = len(volume), site.attributes.get("align_corners", 0)
    if shape_of(theta) != (samples, rank, rank + 1):
        if is_open(shape_of(theta)[1:]):
            raise site.cannot_be_open("its matrices")
        shapes = f"{shape_text(shape_of(theta))} for {samples} grid(s) of {shape_text(volume)}"
        raise Refusal(f"has matrices of shape {shapes}; check the model")
    if aligned and 1 in volume:
        raise Refusal(
            "aligns the corners of an axis of size 1, where runtimes differ; use align_corners=0", Limitation.UNIT_GRID
        )

    for size in filter(is_open, volume if aligned else ()):
        site.require(size - 1, "positive", "align the corners of an axis of size 1")

    def coordinate(at: Any, size: int) -> Any:
        return (2 * at + (1 - size)).astype(dtype_of(theta)) / index(size - bool(aligned)).astype(dtype_of(theta))

    def grid(matrices: Any) -> Any:
        def element(sample: Any, *rest: Any) -> Any:
            *place, row = rest
            point = [coordinate(*axis) for axis in zip(place, volume)][::-1]
            terms = (matrices[sample, row, index(column)] * along for column, along in enumerate(point))
            return functools.reduce(operator.add, terms) + matrices[sample, row, index(rank)]

        return compute("grid", (samples, *volume, rank), element)

    return site.cast(site.compute(grid, theta), dtype_of(site.input(0)))


def grid_sample(site: Site) -> Value:
    x, mode, shape = site.input(0), site.text("mode", "linear"), shape_of(site.input(0))
    if len(shape) != 4 and (len(shape) != 5 or "cubic" in mode):
        raise Refusal(
            f"samples {shape_text(shape)} in the mode {mode}; use 2D, or 3D that is not cubic", Limitation.CUBIC_VOLUME
        )
    if dtype_of(x) not in FLOATS and mode != "nearest":
        raise Refusal(f"interpolates {dtype_of(x)}; cast to float32 first", Limitation.INTEGER_INTERPOLATION)
    x, grid = site.widened(x) if dtype_of(x) in FLOATS else site.cast(x, "float64"), site.widened(site.input(1))
    x, grid = site.matched([x, grid], [-len(shape)])
    grid = site.relabelled(grid, {-1: site.common(shape_of(grid)[-1], len(shape) - 2)})
    padding, aligned = site.text("padding_mode", "zeros"), bool(site.attributes.get("align_corners"))
    (samples, *volume, axes), modes = shape_of(grid), ("linear", "bilinear", "nearest")
    if (
        mode in modes
        and padding in _PADDINGS
        and (samples, len(volume), axes) == (shape_of(x)[0], *[len(shape) - 2] * 2)
    ):
        points = site.reshape(site.cast(grid, dtype_of(x)), (samples, math.prod(volume), axes))
        operator = GridSample(mode == "nearest", _PADDINGS[_PADDINGS.index(padding)], aligned)
        result = site.claim(operator, [x, points], (samples, shape[1], math.prod(volume)))
        return site.cast(site.reshape(result, (samples, shape[1], *volume)), dtype_of(site.input(0)))
    if aligned and padding == "reflection" and 1 in shape[2:]:
        # TVM would divide by the distance between the corners.
        wider = (*shape_of(x)[:2], *(2 if size == 1 else size for size in shape[2:]))
        x = site.emit(relax.op.broadcast_to(x, list(map(index, wider))))
    result = site.as_operator("GridSample", [x, site.cast(grid, dtype_of(x))], **site.attributes)
    return site.cast(result, dtype_of(site.input(0)))


def roi_align(site: Site) -> Value:
    """TVM's converter moves the boxes by half a pixel before it scales them, not after."""
    if site.text("mode", "avg") != "avg":  # TVM's simplifier does not finish on its loops
        raise Refusal("has mode=max, which is not supported; use mode=avg", Limitation.REGION_MAXIMUM)
    x, scale = site.widened(site.input(0)), site.attributes.get("spatial_scale", 1.0)
    boxes = site.pointwise(lambda at, scale: _finite(at * scale), site.input(1), scale)
    samples = in_range(site, site.input(2), shape_of(x)[0], from_end=False)
    result = site.as_operator("RoiAlign", [x, boxes, samples], **site.attributes | {"spatial_scale": 1.0})
    return site.cast(result, dtype_of(site.input(0)))


def max_roi_pool(site: Site) -> Value:
    x, boxes = site.widened(site.input(0)), site.pointwise(_finite, site.input(1))
    samples, corners = pieces(site, boxes, 1, [1, 4])
    samples = site.emit(relax.op.clip(samples, -1, shape_of(x)[0]))  # so that an integer can hold it
    samples = site.cast(in_range(site, samples, shape_of(x)[0], from_end=False), dtype_of(boxes))
    boxes = site.claim(Concat(1), [samples, corners], shape_of(boxes))
    return site.cast(site.as_operator("MaxRoiPool", [x, boxes], **site.attributes), dtype_of(site.input(0)))


def _finite(coordinate: Any) -> Any:
    """It becomes an index, so it must be a number."""
    return tirx.Select(tirx.abs(coordinate) < like(coordinate, math.inf), coordinate, like(coordinate, 0))


CONVERTERS: dict[str, Converter] = {
    "AffineGrid": affine_grid,
    "GridSample": grid_sample,
    "RoiAlign": roi_align,
    "MaxRoiPool": max_roi_pool,
}
