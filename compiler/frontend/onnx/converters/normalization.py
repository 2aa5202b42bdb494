"""Converters for the normalisations."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from ....failures import REMEDY
from ....ir.operators import Norm
from ....ir.sizes import is_open
from ....te_ops.formulas import or_zero
from ....te_ops.stages import index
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
from ..refusals import Limitation, Refusal
from .windows import open_channels


def instance_norm(site: Site) -> Value:
    x, scale, bias = map(site.input, range(3))
    _check_channels(x, [scale, bias])
    return _in_groups(site, x, shape_of(x)[1], scale, bias)


def group_norm(site: Site) -> Value:
    x, scale, bias = site.inputs
    channels, groups = shape_of(x)[1], site.attributes["num_groups"]
    _check_channels(x, [])
    if groups < 1 or channels % groups:
        raise Refusal(f"has {groups} groups, which do not divide its {channels} channels; check the model")
    if not (site.opset < 21 and shape_of(scale) == shape_of(bias) == (groups,)):  # one scale for each group
        _check_channels(x, [scale, bias])
    return _in_groups(site, x, groups, scale, bias)


def _in_groups(site: Site, x: Value, groups: int, *parameters: Value) -> Value:
    """The scale and the bias have a value for each group, or for each channel."""
    shape = shape_of(x)
    if not 3 <= len(shape) <= 5:
        x = site.reshape(x, (*shape[:2], math.prod(shape[2:])))

    def for_each_channel(values: Value) -> Value:
        copies = shape[1] // shape_of(values)[0]
        if is_constant(values):
            return constant(np.repeat(array_of(values), copies))
        return values if copies == 1 else site.emit(relax.op.repeat(values, copies, 0))

    norm = Norm(_epsilon(site), None if groups == shape[1] else groups)
    return site.reshape(site.claim(norm, [x, *map(for_each_channel, parameters)], shape_of(x)), shape)


def batch_norm(site: Site) -> list[Value]:
    x, *parameters = site.inputs
    if len(whole := shape_of(x)) == 1 or (not site.attributes.get("spatial", 1) and len(whole) > 2):
        # Each element of a sample is a channel.
        flat = [site.reshape(value, [math.prod(shape_of(value))]) for value in parameters]
        y, *rest = batch_norm(replace(site, inputs=[site.reshape(x, (whole[0], math.prod(whole[1:]))), *flat]))
        return [site.reshape(y, whole), *(site.reshape(value, shape_of(parameters[2])) for value in rest)]
    _check_channels(x, parameters)
    # Before operator set 14, only the number of outputs tells training from inference.
    if site.attributes.get("training_mode", site.opset < 14 and len(site.used) > 1):
        return _by_batch_statistics(site, x, parameters)
    return [_by_running_statistics(site, x, parameters)]


def _by_batch_statistics(site: Site, x: Value, parameters: Sequence[Value]) -> list[Value]:
    """The result, and the running mean and variance after this batch."""
    if any(site.used[3:]):
        raise Refusal(
            f"has its saved statistics in use, which runtimes define differently; {REMEDY}", Limitation.SAVED_STATISTICS
        )
    wide, axes = site.widened(x), [0, *range(2, len(shape_of(x)))]
    scale, bias, *running = (_by_channel(site, site.cast(value, dtype_of(wide)), x) for value in parameters)
    mean = site.emit(relax.op.mean(wide, axes, keepdims=True))
    variance = site.emit(relax.op.mean(relax.op.square(wide - mean), axes, keepdims=True))
    factor = scale / relax.op.sqrt(variance + constant(_epsilon(site), dtype_of(wide)))
    results = [site.cast(site.emit((wide - mean) * factor + bias), dtype_of(x))]
    momentum = float(np.float32(site.attributes.get("momentum", 0.9)))
    for old, new, given in zip(running, (mean, variance), parameters[2:]):
        moved = site.pointwise(lambda old, new, kept, taken: old * kept + new * taken, old, new, momentum, 1 - momentum)
        results.append(site.cast(site.reshape(moved, shape_of(given)), dtype_of(given)))
    return results


def _by_running_statistics(site: Site, x: Value, parameters: Sequence[Value]) -> Value:
    dtype = dtype_of(x)
    if dtype != "float16" and all(is_constant(value) for value in parameters):
        scale, bias, mean, variance = (array_of(value).astype(np.float64) for value in parameters)
        factor = scale / np.sqrt(variance + _epsilon(site))
        scaled, shift = (_by_channel(site, constant(own, dtype), x) for own in (factor, bias - mean * factor))
        return site.emit(x * scaled + shift)
    # In float16 the shift would be too coarse to cancel a large mean.
    wide = "float64" if dtype == "float64" else "float32"
    scale, bias, mean, variance = (_by_channel(site, site.cast(value, wide), x) for value in parameters)
    factor = scale / relax.op.sqrt(variance + constant(_epsilon(site), wide))
    return site.cast(site.emit((site.cast(x, wide) - mean) * factor + bias), dtype)


def layer_norm(site: Site) -> list[Value]:
    """TVM's converter gives zeros for the statistics, and takes its axes from the shape of the scale."""
    site = replace(site, inputs=site.broadcastable([value for value in site.inputs if value is not None]))
    x = site.widened(site.input(0))
    dtype, wide = dtype_of(site.input(0)), dtype_of(x)
    axes = list(range(axis_of(site.attributes.get("axis", -1), x), len(shape_of(x))))
    mean = site.emit(relax.op.mean(x, axes, keepdims=True))
    variance = relax.op.mean(relax.op.square(x - mean), axes, keepdims=True)
    inverse = site.emit(relax.op.rsqrt(variance + constant(_epsilon(site), wide)))
    result = (x - mean) * inverse * site.cast(site.input(1), wide)
    if site.input(2) is not None:
        result = result + site.cast(site.input(2), wide)
    return [site.cast(site.emit(result), dtype), site.cast(mean, "float32"), site.cast(inverse, "float32")]


def rms_norm(site: Site) -> Value:
    x, scale = map(site.widened, site.broadcastable(site.inputs))
    axes = list(range(axis_of(site.attributes.get("axis", -1), x), len(shape_of(x))))
    power = relax.op.mean(relax.op.square(x), axes, keepdims=True) + constant(_epsilon(site), dtype_of(x))
    return site.cast(site.emit(x * relax.op.rsqrt(power) * site.cast(scale, dtype_of(x))), dtype_of(site.input(1)))


def mean_variance_norm(site: Site) -> Value:
    """TVM's converter leaves out the epsilon, and its variance cancels when the mean is large."""
    x, axes = site.widened(site.input(0)), list(site.attributes.get("axes", (0, 2, 3))) or None
    centred = site.emit(x - relax.op.mean(x, axes, keepdims=True))
    deviation = relax.op.sqrt(relax.op.mean(relax.op.square(centred), axes, keepdims=True))
    epsilon = constant(site.attributes.get("epsilon", 1e-9), dtype_of(x))
    return site.cast(site.emit(centred / (deviation + epsilon)), dtype_of(site.input(0)))


def local_response_norm(site: Site) -> Value:
    x, size = site.widened(site.input(0)), site.attributes["size"]
    shape = shape_of(x)

    def neighbours(source: Any) -> Any:
        step = te.reduce_axis((index(0), index(size)), "step")

        def total(sample: Any, channel: Any, *voxel: Any) -> Any:
            other = channel + step - (size - 1) // 2
            value = source(sample, tirx.max(tirx.min(other, index(shape[1] - 1)), index(0)), *voxel)
            return te.sum(or_zero([other >= 0, other < shape[1]], value * value), step)

        return compute("squares", shape, total)

    def scaled(x: Any, squares: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        return x / tirx.power(bias + alpha * squares, beta)

    alpha, beta, bias = (site.attributes.get(*each) for each in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0)))
    result = site.pointwise(scaled, x, site.compute(neighbours, x), alpha / size, beta, bias)
    return site.cast(result, dtype_of(site.input(0)))


def _epsilon(site: Site) -> float:
    return float(site.attributes.get("epsilon", 1e-5))


def _by_channel(site: Site, values: Value, x: Value) -> Value:
    return site.reshape(values, (1, *shape_of(values)) + (1,) * len(shape_of(x)[2:]))


def _check_channels(x: Value, parameters: Sequence[Value]) -> None:
    if is_open(shape_of(x)[1:2]):
        raise open_channels(x)
    for values in parameters:
        if len(shape_of(x)) < 2 or shape_of(values) != shape_of(x)[1:2]:
            raise Refusal(
                f"has parameters of shape {shape_text(shape_of(values))}, which do not fit the channels of its input "
                f"{shape_text(shape_of(x))}; check the model and --input-shape"
            )


CONVERTERS: dict[str, Converter] = {
    "InstanceNormalization": instance_norm,
    "GroupNormalization": group_norm,
    "BatchNormalization": batch_norm,
    "RMSNormalization": rms_norm,
    "MeanVarianceNormalization": mean_variance_norm,
    "LayerNormalization": layer_norm,
    "LRN": local_response_norm,
}
