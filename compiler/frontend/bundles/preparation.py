"""From a bundle's preprocessing and its inferer to a recipe."""

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from voxc_runtime import ArgumentError
from voxc_runtime._toolchain import STEPS, Channel, Recipe, Resampling, Resize

from .config import Component
from .transforms import Transform, transforms_of

_ORDERS = {"nearest": 0, "linear": 1, "bilinear": 1, "trilinear": 1}
_READERS = (None, "NibabelReader", "ITKReader", "NrrdReader")
_FOREGROUNDS = {"lambda x: x > 0": "positive", "lambda x: x != 0": "nonzero"}
_OF_SLICES = ((0, 1, 2), (1, 0, 2), (2, 0, 1))  # the model's axes, for each axis that slices are taken across


def with_preprocessing(chain: Any) -> Recipe:
    recipe, steps, intensities = Recipe(), list[str](), list[tuple[Channel, ...]]()
    for transform in transforms_of(chain, "image", (*_GEOMETRY, *_INTENSITIES, *_LOADING)):
        with transform.checking():
            if transform.kind in _INTENSITIES:
                steps.append("intensity")
                intensities.append(_INTENSITIES[transform.kind](transform))
            elif transform.kind in _GEOMETRY:
                step, settings = _GEOMETRY[transform.kind]
                if step in steps:
                    raise transform.unsupported("after another step of its kind")
                steps.append(step)
                recipe = replace(recipe, **settings(transform))
            else:
                recipe = replace(recipe, **_LOADING[transform.kind](transform))
    channels, *later = intensities or [()]
    steps += [step for step in STEPS if step not in steps]
    return replace(recipe, steps=tuple(steps), channels=channels, later_channels=tuple(later))


def with_inferer(recipe: Recipe, inferer: Component | None) -> Recipe:
    """The window is None where the network takes each scan whole, whatever its size."""
    if inferer is None or inferer.name == "SimpleInferer":
        later = recipe.steps[recipe.steps.index("spacing") :]
        is_reshaped = (recipe.crop and "crop" in later) or (recipe.orientation and "orientation" in later)
        is_fixed = recipe.resize and min(recipe.resize.size) > 0 and not is_reshaped
        return replace(recipe, window=recipe.resize.size) if recipe.resize and is_fixed else recipe
    if inferer.name not in ("SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer"):
        raise inferer.unsupported()
    is_flat = inferer.name == "SliceInferer"
    inferer.takes(
        *("roi_size", "overlap", "mode", "padding_mode", *["spatial_dim"] * is_flat),
        *("sw_batch_size", "sw_device", "device", "progress", "cache_roi_weight_map", "cpu_thresh"),
        *("buffer_steps", "buffer_dim"),
        sigma_scale=0.125,
        cval=0,
    )
    size, overlap, across = inferer.get("roi_size"), inferer.get("overlap", 0.25), inferer.get("spatial_dim", 0)
    if isinstance(size, list) and len(size) != 3 - is_flat:
        raise inferer.unsupported(f"with a roi_size of {len(size)} numbers")
    if across not in range(3):
        raise inferer.error("must have a spatial_dim of 0, 1 or 2")
    is_alike = isinstance(overlap, list) and overlap and overlap.count(overlap[0]) == len(overlap)
    try:
        return replace(
            recipe,
            window=tuple(size) if isinstance(size, list) else (size,) * (3 - is_flat),
            overlap=overlap[0] if is_alike else overlap,
            blend=inferer.get("mode", "constant"),
            pad_mode=inferer.get("padding_mode", "constant"),
            transpose=_OF_SLICES[int(across)],
        )
    except ArgumentError as error:
        raise inferer.error(f"cannot be used: {error}") from None


def _load(transform: Transform) -> dict[str, Any]:
    transform.takes(
        *("reader", "image_only", "ensure_channel_first", "simple_keys", "expanduser"),
        *("meta_keys", "meta_key_postfix", "overwriting"),
    )
    if isinstance(reader := transform.get("reader", None), Component):
        reader.takes()
        reader = reader.name
    if not (found := [name for name in _READERS if str(name).lower() == str(reader).lower()]):
        raise transform.unsupported(f"with the reader {str(reader)[:60]}")
    return {"reader": found[0]}


def _channels_first(transform: Transform) -> dict[str, Any]:
    """The file says where its channels are."""
    transform.takes("strict_check", "meta_keys", "meta_key_postfix", "channel_dim")
    if transform.get("channel_dim", None) not in (None, "no_channel", -1, 3):
        raise transform.unsupported("with channels that are not the file's last axis")
    return {}


def _orientation(transform: Transform) -> dict[str, Any]:
    transform.takes("axcodes", "as_closest_canonical", lazy=False, labels=None)
    return {"orientation": "RAS" if transform.get("as_closest_canonical", False) else transform.get("axcodes")}


def _spacing(transform: Transform) -> dict[str, Any]:
    unchanged = dict.fromkeys(("diagonal", "align_corners", "scale_extent", "recompute_affine", "lazy"), False)
    transform.takes("pixdim", "mode", "ensure_same_shape", padding_mode="border", **unchanged)
    mode, spacing = transform.for_key("mode", "bilinear"), transform.get("pixdim")
    if str(mode) not in _ORDERS:
        raise transform.unsupported(f"with the mode {str(mode)[:60]}")
    if not isinstance(spacing, list) or len(spacing) != 3:
        raise transform.unsupported("with a pixdim that is not three numbers")
    return {"spacing": spacing, "image_resampling": Resampling(_ORDERS[mode])}


def _resize(transform: Transform) -> dict[str, Any]:
    transform.takes("spatial_size", "mode", "align_corners", size_mode="all", anti_aliasing=False, lazy=False)
    mode = transform.for_key("mode", "area")
    corners = bool(transform.for_key("align_corners", None))
    return {"resize": Resize(transform.get("spatial_size"), "linear" if _ORDERS.get(mode) else mode, corners)}


def _crop(transform: Transform) -> dict[str, Any]:
    margin = transform.get("margin", 0)
    transform.takes(
        *("select_fn", "margin", "start_coord_key", "end_coord_key", *["allow_smaller"] * (margin == 0)),
        **{"source_key": "image", "allow_smaller": False, "k_divisible": 1, "mode": "constant", "lazy": False},
    )
    if "select_fn" not in transform.component.arguments:
        return {"crop": "positive", "margin": margin}
    if not (function := transform.component.syntax("select_fn")) or ast.unparse(function) not in _FOREGROUNDS:
        raise transform.unsupported(f"with a select_fn other than {' or '.join(_FOREGROUNDS)}")
    return {"crop": _FOREGROUNDS[ast.unparse(function)], "margin": margin}


def _range(transform: Transform) -> tuple[Channel, ...]:
    transform.takes("a_min", "a_max", "b_min", "b_max", "clip")
    to, clip = _target(transform)
    return (Channel("", "range", (transform.get("a_min"), transform.get("a_max")), to=to, clip=clip),)


def _percentiles(transform: Transform) -> tuple[Channel, ...]:
    transform.takes("lower", "upper", "b_min", "b_max", "clip", "relative", "channel_wise")
    bounds, (to, clip) = (transform.get("lower"), transform.get("upper")), _target(transform)
    if transform.get("relative", False):
        to = tuple(to[0] + (to[1] - to[0]) * percent / 100 for percent in bounds)
    return (Channel("", "percentiles", bounds, to=to, clip=clip, joint=not transform.get("channel_wise", False)),)


def _target(transform: Transform) -> tuple[tuple[float, ...], bool]:
    to, clip = (transform.get("b_min", None), transform.get("b_max", None)), bool(transform.get("clip", False))
    if None in to and clip:
        raise transform.unsupported("with clip, and without both b_min and b_max")
    return (0, 1) if None in to else to, clip


def _rescale(transform: Transform) -> tuple[Channel, ...]:
    transform.takes("minv", "maxv", "factor", "channel_wise")
    to = transform.get("minv", 0), transform.get("maxv", 1)
    if to == (None, None):
        return (Channel("", "range", (0, 1), to=(0, 1 + (transform.get("factor", None) or 0)), clip=False),)
    return (Channel("", "rescale", to=(0, 1) if None in to else to, joint=not transform.get("channel_wise", False)),)


def _normalize(transform: Transform) -> tuple[Channel, ...]:
    transform.takes("subtrahend", "divisor", "nonzero", "channel_wise")
    masked, joint = bool(transform.get("nonzero", False)), not transform.get("channel_wise", False)
    shifts, divisors = transform.get("subtrahend", None), transform.get("divisor", None)
    if shifts is None and divisors is None:
        return (Channel("", "zscore", masked=masked, joint=joint),)
    shifts, divisors = ([each] if joint else each for each in (shifts, divisors))
    if None in (shifts, divisors) or None in shifts + divisors or len(shifts) != len(divisors):
        raise transform.unsupported("with only one of subtrahend and divisor")
    return tuple(
        Channel("", "range", (shift, shift + (divisor or 1)), clip=False, masked=masked)
        for shift, divisor in zip(shifts, divisors)
    )


_Settings = Callable[[Transform], dict[str, Any]]
_LOADING: dict[str, _Settings] = {
    "LoadImage": _load,
    **dict.fromkeys(("EnsureChannelFirst", "AddChannel", "AsChannelFirst"), _channels_first),
}
_GEOMETRY: dict[str, tuple[str, _Settings]] = {
    "Orientation": ("orientation", _orientation),
    "Spacing": ("spacing", _spacing),
    "Resize": ("spacing", _resize),
    "CropForeground": ("crop", _crop),
}
_INTENSITIES = {
    "ScaleIntensityRange": _range,
    "ScaleIntensityRangePercentiles": _percentiles,
    "ScaleIntensity": _rescale,
    "NormalizeIntensity": _normalize,
}
