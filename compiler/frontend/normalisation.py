"""Converters for the normalisations."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from ..te_ops.operators import Elementwise, InstanceNorm
from .elementwise import arithmetic
from .site import (
    Converter,
    Refusal,
    Site,
    Value,
    array_of,
    axis_of,
    constant,
    dtype_of,
    fits_template,
    is_constant,
    shape_of,
)


def instance_norm(site: Site) -> Value:
    x, scale, bias = map(site.input, range(3))
    _check_channels(x, [scale, bias])
    samples, groups = shape_of(x)[:2]
    # PyTorch exports a group normalisation as this one, on a reshape that makes each group a channel.
    source, *_ = site.emitter.inputs_of(x, "Reshape") or [x]
    if 3 <= len(shape := shape_of(source)) <= 5 and shape[0] == samples and shape[1] % groups == 0:
        x = source
    result = _in_groups(site, x, groups, scale, bias)
    return result if x.same_as(site.input(0)) else _reshaped_from(site, result, shape_of(site.input(0)))


def group_norm(site: Site) -> Value:
    x, scale, bias = site.inputs
    channels, groups = shape_of(x)[1], site.attributes["num_groups"]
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

    norm = InstanceNorm(_epsilon(site), None if groups == shape[1] else groups)
    return site.reshape(site.claim(norm, [x, *map(for_each_channel, parameters)], shape_of(x)), shape)


def _reshaped_from(site: Site, source: Value, shape: Sequence[int]) -> Value:
    """So that the model's reshape back gives `source` itself."""
    result = site.reshape(source, shape)
    if not result.same_as(source):
        site.emitter.origins[result] = ("Reshape", [source])
    return result


def batch_norm(site: Site) -> Value:
    # Before operator set 14, only the number of outputs tells training from inference.
    if site.attributes.get("training_mode", 0) or len(site.used) > 1:
        raise Refusal("is in training mode, which is not supported; call model.eval() before exporting")
    x, *parameters = site.inputs
    _check_channels(x, parameters)
    shape, dtype = shape_of(x), dtype_of(x)
    if fits_template(x) and dtype != "float16" and all(is_constant(value) for value in parameters):
        scale, bias, mean, variance = (array_of(value).astype(np.float64) for value in parameters)
        factor = scale / np.sqrt(variance + _epsilon(site))
        scaled = site.claim(Elementwise("multiply"), [x, _by_channel(site, constant(factor, dtype), x)], shape)
        return arithmetic(site, "add", scaled, _by_channel(site, constant(bias - mean * factor, dtype), x))
    # In float16 the shift would be too coarse to cancel a large mean.
    wide = "float64" if dtype == "float64" else "float32"
    scale, bias, mean, variance = (_by_channel(site, site.cast(value, wide), x) for value in parameters)
    factor = scale / relax.op.sqrt(variance + constant(_epsilon(site), wide))
    return site.cast(site.emit((site.cast(x, wide) - mean) * factor + bias), dtype)


def layer_norm(site: Site) -> list[Value]:
    """TVM's converter gives zeros for the statistics, and takes its axes from the shape of the scale."""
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
    x, scale = map(site.widened, site.inputs)
    axes = list(range(axis_of(site.attributes.get("axis", -1), x), len(shape_of(x))))
    power = relax.op.mean(relax.op.square(x), axes, keepdims=True) + constant(_epsilon(site), dtype_of(x))
    return site.cast(site.emit(x * relax.op.rsqrt(power) * site.cast(scale, dtype_of(x))), dtype_of(site.input(1)))


def mean_variance_norm(site: Site) -> Value:
    """TVM's converter leaves out the epsilon, and its variance cancels when the mean is large."""
    x, axes = site.widened(site.input(0)), list(site.attributes.get("axes", (0, 2, 3)))
    centred = site.emit(x - relax.op.mean(x, axes, keepdims=True))
    deviation = relax.op.sqrt(relax.op.mean(relax.op.square(centred), axes, keepdims=True))
    epsilon = constant(site.attributes.get("epsilon", 1e-9), dtype_of(x))
    return site.cast(site.emit(centred / (deviation + epsilon)), dtype_of(site.input(0)))


def _epsilon(site: Site) -> float:
    return float(site.attributes.get("epsilon", 1e-5))


def _by_channel(site: Site, values: Value, x: Value) -> Value:
    return site.reshape(values, (1, *shape_of(values)) + (1,) * len(shape_of(x)[2:]))


def _check_channels(x: Value, parameters: Sequence[Value]) -> None:
    for values in parameters:
        if len(shape_of(x)) < 2 or shape_of(values) != shape_of(x)[1:2]:
            raise Refusal(
                f"has parameters of shape {shape_of(values)}, which do not fit the channels of its input "
                f"{shape_of(x)}; check the model and --input-shape"
            )


CONVERTERS: dict[str, Converter] = {
    "InstanceNormalization": instance_norm,
    "GroupNormalization": group_norm,
    "BatchNormalization": batch_norm,
    "RMSNormalization": rms_norm,
    "MeanVarianceNormalization": mean_variance_norm,
    "LayerNormalization": layer_norm,
}
