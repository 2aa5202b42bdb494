"""Resize and Upsample, as a table of input positions and weights for each axis.

TVM's converter derives the scale from the rounded output size, and ignores several attributes.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from tvm import te, tirx

from ..conversion import Converter, Site, Value, axis_of, constant, dtype_of, shape_of
from ..input_shapes import FLOATS
from ..refusals import Limitation, Refusal

Array = npt.NDArray[Any]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    size: int
    resized: int
    scale: float


def resize(site: Site) -> Value:
    x, mode = site.input(0), site.text("mode", "nearest")
    if mode not in ("nearest", "linear", "cubic"):
        raise Refusal(f"has the unknown mode '{mode}'; use nearest, linear or cubic")
    if mode != "nearest" and dtype_of(x) not in FLOATS:
        raise Refusal(
            f"interpolates {dtype_of(x)}, for which ONNX defines no rounding; cast to float32 first",
            Limitation.INTEGER_INTERPOLATION,
        )
    axes = _resized_axes(site)
    if not axes:
        return x
    if min(axis.resized for axis in axes.values()) < 1:
        raise Refusal(
            f"shrinks its input of shape {shape_of(x)} to nothing; give --input-shape a larger size",
            Limitation.CROP_TO_NOTHING,
        )
    site.check_table(
        sum(
            axis.resized
            if mode == "nearest"
            else 8 * max(axis.resized, axis.size * site.attributes.get("antialias", 0))
            for axis in axes.values()
        )
    )
    if mode == "nearest":
        tables = [constant(_nearest(site, axis), "int64") for axis in axes.values()]
        return site.compute(lambda source, *positions: _pick(source, dict(zip(axes, positions))), x, *tables)

    # The last axis is the dearest to interpolate, so it goes while the tensor is smallest.
    shrinks = math.prod(axis.scale for axis in axes.values()) < 1
    order = sorted(axes, reverse=not shrinks)
    wide = "float64" if dtype_of(x) == "float64" else "float32"
    tables = []
    for number in order:
        positions, weights = _taps(site, axes[number], cubic=mode == "cubic")
        tables += [constant(positions, "int64"), constant(weights, wide)]

    def interpolate(source: Any, *taps: Any) -> Any:
        passes = [{number: pair} for number, *pair in zip(order, taps[::2], taps[1::2])]
        if mode == "linear" and len(passes) > 2 and min(axis.scale for axis in axes.values()) > 1:
            passes[-2:] = [passes[-2] | passes[-1]]  # four taps from the cache cost less than a large tensor in between
        return functools.reduce(_blend, passes, source)

    return site.cast(site.compute(interpolate, site.cast(x, wide), *tables), dtype_of(x))


def _is_early(site: Site) -> bool:
    """Before operator set 11 the coordinates were always asymmetric."""
    return site.operator == "Upsample" or site.opset < 11


def _resized_axes(site: Site) -> dict[int, _Axis]:
    x = site.input(0)
    shape = shape_of(x)
    numbers = [axis_of(axis, x) for axis in site.attributes.get("axes", range(len(shape)))]
    scales, sizes = site.setting(1 if _is_early(site) else 2, "scales"), site.setting(3, "sizes")
    if site.text("coordinate_transformation_mode", "") == "tf_crop_and_resize":
        raise Refusal(
            "uses tf_crop_and_resize, which is not supported; crop with Slice, then resize", Limitation.CROP_AND_RESIZE
        )
    if len(sizes or scales or ()) != len(numbers):
        raise Refusal(f"needs one scale or size for each of {len(numbers)} axes; check the model")
    if sizes:
        scales = [size / shape[number] for size, number in zip(sizes, numbers)]
        policy = site.text("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(numbers)
            sizes = [int(scale * shape[number] + 0.5) for scale, number in zip(scales, numbers)]
    else:
        # In float32, where 0.7 times 10 is 7.
        sizes = [int(np.float32(scale) * np.float32(shape[number])) for scale, number in zip(scales, numbers)]
    axes = {number: _Axis(shape[number], size, scale) for number, size, scale in zip(numbers, sizes, scales)}
    return {number: axis for number, axis in axes.items() if axis.scale != 1}


def _coordinates(site: Site, axis: _Axis, real: type[np.floating[Any]]) -> Array:
    """Where each output element lies in the input."""
    mode = "asymmetric" if _is_early(site) else site.text("coordinate_transformation_mode", "half_pixel")
    at: Array = np.arange(axis.resized, dtype=real)
    scale = axis.scale  # NumPy rounds a Python float to the array's type
    match mode:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "pytorch_half_pixel" if axis.resized == 1:
            return at
        case "half_pixel" | "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return axis.size / 2 * (1 - axis.resized / (axis.scale * axis.size)) + (at + 0.5) / scale - 0.5
        case "align_corners":  # of the whole size, as the specification says, though ONNX's own tests keep a fraction
            return np.asarray(at * (axis.size - 1) / max(1, axis.resized - 1))
    raise Refusal(f"has the unknown coordinate_transformation_mode '{mode}'; use half_pixel")


def _nearest(site: Site, axis: _Axis) -> Array:
    rounding = site.text("nearest_mode", "round_prefer_floor")
    if _is_early(site):
        rounding = "ceil" if axis.scale < 1 else "floor"
    if rounding not in _ROUNDINGS:
        raise Refusal(f"has the unknown nearest_mode '{rounding}'; use one of {', '.join(_ROUNDINGS)}")
    # A coordinate on a boundary falls to the side on which ONNX Runtime's float32 puts it.
    return np.asarray(np.clip(_ROUNDINGS[rounding](_coordinates(site, axis, np.float32)), 0, axis.size - 1))


def _taps(site: Site, axis: _Axis, *, cubic: bool) -> tuple[Array, Array]:
    """Positions and weights, each of shape (taps, resized)."""
    at = _coordinates(site, axis, np.float64)
    squeeze = min(axis.scale, 1.0) if site.attributes.get("antialias", 0) else 1.0
    radius = math.ceil((2 if cubic else 1) / squeeze)
    positions = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(positions - at) * squeeze
    if cubic:
        a = site.attributes.get("cubic_coeff_a", -0.75)
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    else:
        weights = np.maximum(1 - distance, 0)
    if site.attributes.get("exclude_outside", 0):
        weights = weights * ((positions >= 0) & (positions < axis.size))
    return np.clip(positions, 0, axis.size - 1), weights / weights.sum(axis=0)


def _pick(source: Any, positions: dict[int, Any]) -> Any:
    def element(*index: Any) -> Any:
        return source(*(positions[axis][at] if axis in positions else at for axis, at in enumerate(index)))

    shape = [positions[axis].shape[0] if axis in positions else size for axis, size in enumerate(source.shape)]
    return te.compute(shape, element, name="nearest")


def _blend(source: Any, tables: dict[int, list[Any]]) -> Any:
    """`tables` has the positions and the weights of each axis to interpolate."""

    def element(index: Sequence[Any], axes: list[int]) -> Any:
        if not axes:
            return source(*index)
        axis, (positions, weights) = axes[-1], tables[axes[-1]]
        before, at, after = index[:axis], index[axis], index[axis + 1 :]
        taps = range(int(positions.shape[0]))
        values = [element((*before, positions[tap, at], *after), axes[:-1]) for tap in taps]
        total = functools.reduce(operator.add, (weights[tap, at] * value for tap, value in enumerate(values)))
        # The sum would leave a ripple on a blank region, and a norm would scale that up.
        return tirx.Select(tirx.all(*(value.equal(values[0]) for value in values[1:])), values[0], total)

    shape = [tables[axis][0].shape[1] if axis in tables else size for axis, size in enumerate(source.shape)]
    return te.compute(shape, lambda *index: element(index, list(tables)), name=f"along_{min(tables)}")


CONVERTERS: dict[str, Converter] = {"Resize": resize, "Upsample": resize}
