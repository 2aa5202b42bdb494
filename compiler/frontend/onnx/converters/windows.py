"""Converters for convolution and pooling."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from ....ir.formulas import Col2Vol, MaxIndices
from ....ir.operators import Convolution, Pooling, Shape, TransposedConvolution, Window, in_3d
from ....ir.sizes import is_open, larger
from ....te_ops.stages import index
from ...sizes.refusals import OpenSizeRefusal
from ..conversion import (
    Converter,
    Site,
    Value,
    array_of,
    compute,
    constant,
    dtype_of,
    is_constant,
    shape_of,
    shape_text,
)
from ..input_shapes import FLOATS
from ..refusals import Limitation, Refusal

_CHECK = "check the model and --input-shape"


def open_channels(x: Value) -> Refusal:
    return OpenSizeRefusal(
        f"has an input of shape {shape_text(shape_of(x))}, whose channels are open, and channels must be fixed"
    )


def convolution(site: Site) -> Value:
    x, weights = site.input(0), site.input(1)
    window = _window(site, shape_of(weights)[2:])
    operator = Convolution(**window, filters=shape_of(weights)[0], groups=site.attributes.get("group", 1))
    return _with_bias(site, operator, x, weights)


def transposed_convolution(site: Site) -> Value:
    x, weights = site.input(0), site.input(1)
    window = _window(site, shape_of(weights)[2:])
    rank, mode = len(shape_of(x)) - 2, site.text("auto_pad", "NOTSET")
    extra = _per_axis(site, "output_padding", rank, 0)
    axes = zip(window["volume"], window["stride"], window["kernel"], window["dilation"], extra)
    uncropped = [(size - 1) * stride + (taps - 1) * gap + 1 + more for size, stride, taps, gap, more in axes]
    wanted = None
    if "output_shape" in site.attributes:
        if is_open(window["volume"]):
            raise site.cannot_be_open("its input, since it has an output_shape")
        wanted = in_3d(site.attributes["output_shape"][-rank:])
    elif mode.startswith("SAME"):
        wanted = tuple(size * stride for size, stride in zip(window["volume"], window["stride"]))
    if wanted:
        crops = [whole - size for whole, size in zip(uncropped, wanted)]
        window["before"] = tuple(_leading(crop, upper=mode == "SAME_UPPER") for crop in crops)
        window["after"] = tuple(crop - before for crop, before in zip(crops, window["before"]))
    window["after"] = tuple(after - more for after, more in zip(window["after"], extra))
    groups = site.attributes.get("group", 1)
    operator = TransposedConvolution(**window, filters=shape_of(weights)[1] * groups, groups=groups)
    return _with_bias(site, operator, x, weights)


def pooling(site: Site) -> Value:
    x = site.input(0)
    operator = Pooling(
        **_window(site, site.attributes.get("kernel_shape", ())),
        kind="max" if site.operator == "MaxPool" else "average",
        ceil_mode=bool(site.attributes.get("ceil_mode", 0)),
        count_padding=bool(site.attributes.get("count_include_pad", 0)),
    )
    margins = zip((*operator.before, *operator.after), operator.reach * 2)
    if any(not is_open(margin) and margin >= reach for margin, reach in margins):  # those of auto_pad are smaller
        raise Refusal(
            "has padding as large as its kernel, so that a window would hold no input; use less padding",
            Limitation.WINDOW_IN_PADDING,
        )
    # ONNX pools only 8-bit integers, which float32 holds exactly.
    source = x if dtype_of(x) in FLOATS else site.cast(x, "float32")
    pooled = site.claim(operator, [source], _output_shape(operator, x))
    result = site.cast(pooled, dtype_of(x))
    return [result, _indices(site, operator, source, pooled)] if any(site.used[1:]) else result


def _indices(site: Site, operator: Pooling, x: Value, maxima: Value) -> Value:
    """ONNX counts through the whole tensor, and with `storage_order` takes the volume's first axis as the fastest."""
    samples, channels, *volume = shape_of(x)
    places = site.claim(MaxIndices(operator), [x, maxima], shape_of(maxima), "int64")
    if site.attributes.get("storage_order", 0):
        strides = [site.number(math.prod(volume[axis + 1 :])) for axis in range(len(volume))]
        along = [relax.op.floor_divide(places, stride) for stride in strides]
        moved = [
            relax.op.floor_mod(at, site.number(volume[axis])) * site.number(math.prod(volume[:axis]))
            for axis, at in enumerate(along)
        ]
        places = functools.reduce(relax.op.add, moved)
    shape = (samples, channels, *[1] * len(volume))
    if is_open(shape_of(x)):

        def start(sample: Any, channel: Any, *_: Any) -> Any:
            return (sample * channels + channel) * index(math.prod(volume))

        return relax.op.add(places, site.compute(lambda: compute("starts", shape, start)))
    site.check_table(samples * channels)
    return relax.op.add(places, constant(np.arange(samples * channels).reshape(shape) * math.prod(volume)))


def columns_to_image(site: Site) -> Value:
    x, volume, kernel = site.input(0), site.setting(1, "image_shape"), site.setting(2, "block_shape")
    samples, rows, _ = shape_of(x)
    shape = (samples, max(rows // math.prod(kernel), 1), *volume)
    window = Window(**_window(site, kernel, shape))
    columns = (*shape[:2], *kernel, *window.out_volume[-len(volume) :])
    if shape_of(x) != (samples, shape[1] * math.prod(kernel), math.prod(window.out_volume)):
        raise Refusal(f"has an input of shape {shape_of(x)}, which is not the blocks {kernel} of {volume}; {_CHECK}")
    if dtype_of(x) == "bool":
        raise Refusal("sums booleans; cast them to a number first", Limitation.BOOLEAN_COLUMNS)
    signed = site.cast(x, dtype_of(x).removeprefix("u"))  # its masks are -1, and the sums wrap alike
    result = site.claim(Col2Vol(window), [site.reshape(signed, columns)], shape)
    return site.cast(result, dtype_of(x))


def power_pooling(site: Site) -> Value:
    """On voxc's average, since TVM's is wrong with dilations and auto_pad."""
    if site.attributes.get("ceil_mode", 0):
        raise Refusal("uses ceil_mode, which is not supported; pad its input instead", Limitation.LP_POOL_CEILING)
    x, p = site.widened(site.input(0)), site.attributes.get("p", 2)
    powers = site.emit(functools.reduce(relax.op.multiply, [site.emit(relax.op.abs(x))] * p))
    average = pooling(replace(site, inputs=[powers], attributes=site.attributes | {"count_include_pad": 1}))
    total = average * constant(math.prod(site.attributes["kernel_shape"]), dtype_of(x))
    return site.cast(site.emit(relax.op.power(total, constant(1 / p, dtype_of(x)))), dtype_of(site.input(0)))


def _window(site: Site, kernel: Shape, shape: Shape | None = None) -> dict[str, Any]:
    """The fields of a `Window`, by default over the first input."""
    shape = shape or shape_of(site.input(0))
    rank = len(shape) - 2
    if not 1 <= rank <= 3:
        raise Refusal(
            f"has an input of shape {shape_text(shape)}, but only 1D, 2D and 3D are supported; {_CHECK}",
            Limitation.WINDOW_RANK,
        )
    if is_open(shape[1]):
        raise open_channels(site.input(0))
    if is_open([shape_of(value) for value in site.inputs[1:] if value is not None]):
        raise site.cannot_be_open("its weights")
    if len(kernel) != rank or tuple(site.attributes.get("kernel_shape", kernel)) != tuple(kernel):
        raise Refusal(
            f"has a kernel of {kernel}, which does not fit its input {shape_text(shape)} or its kernel_shape; {_CHECK}"
        )
    volume, kernel = in_3d(shape[2:]), in_3d(kernel)
    stride, dilation = _per_axis(site, "strides", rank, 1), _per_axis(site, "dilations", rank, 1)
    mode = site.text("auto_pad", "NOTSET") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Refusal(f"has the unknown auto_pad '{mode}'; export the model again")
    pads = site.attributes.get("pads") if mode == "NOTSET" else None
    pads = pads or (0,) * 2 * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise Refusal(f"has the pads {pads}, but needs {2 * rank} that are not negative; export the model again")
    before, after = in_3d(pads[:rank], 0), in_3d(pads[rank:], 0)
    if mode.startswith("SAME") and min(stride) > 0:
        axes = zip(volume, stride, kernel, dilation)
        totals = [larger(0, (size - 1) // step * step + (taps - 1) * gap + 1 - size) for size, step, taps, gap in axes]
        before = tuple(_leading(total, upper=mode == "SAME_UPPER") for total in totals)
        after = tuple(total - first for total, first in zip(totals, before))
    return {
        "batch": shape[0],
        "channels": shape[1],
        "volume": volume,
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "before": before,
        "after": after,
    }


def _per_axis(site: Site, name: str, rank: int, default: int) -> Shape:
    values = site.attributes.get(name) or (default,) * rank
    if len(values) != rank:
        raise Refusal(f"has the {name} {values}, but its input has {rank} spatial axes; {_CHECK}")
    return in_3d(values, default)


def _leading(total: int, *, upper: bool) -> int:
    """The part of the padding that comes first. `upper` puts an odd element at the end."""
    return larger(0, total // 2 if upper else total - total // 2)


def _output_shape(operator: Window, x: Value) -> Shape:
    return operator.output_shape[:2] + operator.out_volume[5 - len(shape_of(x)) :]


def _with_bias(site: Site, operator: Convolution, x: Value, weights: Value) -> Value:
    if dtype_of(x) not in FLOATS:
        raise Refusal(f"has an input of type {dtype_of(x)}, but ONNX convolves only floats; export it in float32")
    if shape_of(weights)[:2] != operator.weight_shape[:2]:
        raise Refusal(
            f"has weights of shape {shape_of(weights)} in {operator.groups} group(s), which do not fit the "
            f"{operator.channels} channels of its input {shape_text(shape_of(x))}; {_CHECK}"
        )
    shape = _output_shape(operator, x)
    result, bias = site.claim(operator, [x, weights], shape), site.input(2)
    if bias is None:
        return result
    if shape_of(bias) != (operator.filters,):
        if is_constant(bias) and not array_of(bias).any():  # PyTorch's unoptimised export of a 3D layer with no bias
            return result
        raise Refusal(f"has a bias of shape {shape_of(bias)} for {operator.filters} channels; export the model again")
    return result + site.reshape(bias, (1, shape[1]) + (1,) * len(shape[2:]))


CONVERTERS: dict[str, Converter] = {
    "Conv": convolution,
    "ConvTranspose": transposed_convolution,
    "MaxPool": pooling,
    "AveragePool": pooling,
    "LpPool": power_pooling,
    "Col2Im": columns_to_image,
}
