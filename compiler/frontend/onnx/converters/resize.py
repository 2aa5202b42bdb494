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

from ....ir.sizes import is_open, typical
from ....te_ops.stages import index
from ...sizes.arithmetic import Inexact, Ratio
from ...sizes.resize import OpenAxis
from ..conversion import Converter, Site, Value, axis_of, constant, dtype_of, shape_of, shape_text
from ..input_shapes import FLOATS
from ..refusals import Limitation, Refusal

Array = npt.NDArray[Any]

_MODES = [
    "asymmetric",
    "tf_half_pixel_for_nn",
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
]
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
    scale: float  # at the typical sizes, if it varies
    varies: bool = False

    @property
    def is_open(self) -> bool:
        return is_open((self.size, self.resized))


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
    fixed = {number: axis for number, axis in axes.items() if not axis.is_open}
    if any(axis.resized < 1 for axis in axes.values() if not is_open(axis.resized)):
        raise Refusal(
            f"shrinks its input of shape {shape_text(shape_of(x))} to nothing; give --input-shape a larger size",
            Limitation.CROP_TO_NOTHING,
        )
    site.check_table(
        sum(
            axis.resized
            if mode == "nearest"
            else 8 * max(axis.resized, axis.size * site.attributes.get("antialias", 0))
            for axis in fixed.values()
        )
    )
    opened = {number: _as_open(site, axis) for number, axis in axes.items() if axis.is_open}
    if mode == "nearest":

        def pick(source: Any, *tables: Any) -> Any:
            positions = dict(zip(fixed, tables))
            for number, axis in opened.items():
                rounding = _rounding(site, axes[number])
                repeats = axis.repeats(rounding)
                positions[number] = (lambda at, repeats=repeats: at // repeats) if repeats else axis.nearest(rounding)
            return _pick(source, positions, {number: axis.resized for number, axis in axes.items()})

        return site.compute(pick, x, *(constant(_nearest(site, axis), "int64") for axis in fixed.values()))

    # The last axis is the dearest to interpolate, so it goes while the tensor is smallest.
    shrinks = math.prod(axis.scale for axis in axes.values()) < 1
    order = sorted(axes, reverse=not shrinks)
    wide = "float64" if dtype_of(x) == "float64" else "float32"
    cubic = site.attributes.get("cubic_coeff_a", -0.75) if mode == "cubic" else None
    exclude_outside, y = bool(site.attributes.get("exclude_outside", 0)), site.cast(x, wide)
    if site.attributes.get("antialias", 0):
        for number in [number for number in order if number in opened]:
            y = site.compute(functools.partial(opened.pop(number).antialiased, number, cubic, exclude_outside), y)
            order.remove(number)
    tables, stored = [], [number for number in order if number in fixed]
    for number in stored:
        positions, weights = _taps(site, axes[number], cubic=mode == "cubic")
        tables += [constant(positions, "int64"), constant(weights, wide)]

    def interpolate(source: Any, *taps: Any) -> Any:
        pairs = {number: pair for number, *pair in zip(stored, taps[::2], taps[1::2])}
        for number, axis in opened.items():
            pairs[number] = axis.taps(wide, cubic, exclude_outside)
        passes = [{number: pairs[number]} for number in order]
        if mode == "linear" and len(passes) > 2 and min(axis.scale for axis in axes.values()) > 1:
            passes[-2:] = [passes[-2] | passes[-1]]  # four taps from the cache cost less than a large tensor in between
        return functools.reduce(_blend, passes, source)

    return site.cast(site.compute(interpolate, y, *tables) if order else y, dtype_of(x))


def _is_early(site: Site) -> bool:
    """Before operator set 11 the coordinates were always asymmetric."""
    return site.operator == "Upsample" or site.opset < 11


def _mode(site: Site) -> str:
    mode = "asymmetric" if _is_early(site) else site.text("coordinate_transformation_mode", "half_pixel")
    if mode not in _MODES:
        raise Refusal(f"has the unknown coordinate_transformation_mode '{mode}'; use half_pixel")
    return mode


def _as_open(site: Site, axis: _Axis) -> OpenAxis:
    return OpenAxis(axis.size, axis.resized, None if axis.varies else axis.scale, _mode(site))


def _scaled(site: Site, size: int, scale: float) -> int:
    """In float32, where 0.7 times 10 is 7."""
    if not is_open(size):
        return int(np.float32(scale) * np.float32(size))
    try:
        return (Ratio.of(size, "float32") * Ratio.of(scale, "float32")).floor()
    except Inexact:
        raise site.cannot_be_open(f"an axis that it scales by {scale:.7g}, which floats round unevenly") from None


def _resized_axes(site: Site) -> dict[int, _Axis]:
    x = site.input(0)
    shape = shape_of(x)
    numbers = [axis_of(axis, x) for axis in site.attributes.get("axes", range(len(shape)))]
    scales, sizes = site.setting(1 if _is_early(site) else 2, "scales"), site.sizes(3, "sizes")
    if site.text("coordinate_transformation_mode", "") == "tf_crop_and_resize":
        raise Refusal(
            "uses tf_crop_and_resize, which is not supported; crop with Slice, then resize", Limitation.CROP_AND_RESIZE
        )
    if len(sizes or scales or ()) != len(numbers):
        raise Refusal(f"needs one scale or size for each of {len(numbers)} axes; check the model")
    varying = set()
    if sizes:
        scales = [typical(size) / max(typical(shape[number]), 1) for size, number in zip(sizes, numbers)]
        varying = {number for size, number in zip(sizes, numbers) if not _is_in_proportion(size, shape[number])}
        policy = site.text("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            if is_open((sizes, [shape[number] for number in numbers])):
                raise site.cannot_be_open("an axis whose aspect ratio it keeps")
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(numbers)
            sizes = [int(scale * shape[number] + 0.5) for scale, number in zip(scales, numbers)]
    else:
        sizes = [_scaled(site, shape[number], scale) for scale, number in zip(scales, numbers)]
    axes = {n: _Axis(shape[n], size, scale, n in varying) for n, size, scale in zip(numbers, sizes, scales)}
    return {number: axis for number, axis in axes.items() if axis.scale != 1 or axis.varies}


def _is_in_proportion(a: int, b: int) -> bool:
    return min(typical(a), typical(b)) > 0 and a * typical(b) == b * typical(a) or not is_open((a, b))


def _coordinates(site: Site, axis: _Axis, real: type[np.floating[Any]]) -> Array:
    """Where each output element lies in the input."""
    at: Array = np.arange(axis.resized, dtype=real)
    scale = axis.scale  # NumPy rounds a Python float to the array's type
    match _mode(site):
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
    # The corners of the whole size, as the specification says, though ONNX's own tests keep a fraction.
    return np.asarray(at * (axis.size - 1) / max(1, axis.resized - 1))


def _rounding(site: Site, axis: _Axis) -> str:
    rounding = site.text("nearest_mode", "round_prefer_floor")
    if _is_early(site):
        rounding = "ceil" if axis.scale < 1 else "floor"
    if rounding not in _ROUNDINGS:
        raise Refusal(f"has the unknown nearest_mode '{rounding}'; use one of {', '.join(_ROUNDINGS)}")
    return rounding


def _nearest(site: Site, axis: _Axis) -> Array:
    """A coordinate on a boundary falls to the side on which ONNX Runtime's float32 puts it."""
    places = _ROUNDINGS[_rounding(site, axis)](_coordinates(site, axis, np.float32))
    return np.asarray(np.clip(places, 0, axis.size - 1))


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


def _pick(source: Any, positions: dict[int, Any], sizes: dict[int, int]) -> Any:
    def element(*index: Any) -> Any:
        return source(*(positions[axis](at) if axis in positions else at for axis, at in enumerate(index)))

    shape = [index(sizes[axis]) if axis in sizes else size for axis, size in enumerate(source.shape)]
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
