"""Convolutions and linear layers as calls of Relax's 2D operators. What overflows a field is split."""

import functools
import math
from typing import Any

from tvm import relax

from ..ir.graph import Tensor
from ..ir.operators import Convolution, TransposedConvolution
from .images import Planes, from_images, sliding_tiles, to_images, transposed_tiles
from .limits import LONGEST_FLOAT32_PRODUCT, MOST_ELEMENTS, U8, U16
from .offers import Draft, spans


def convolution(draft: Draft, layer: Convolution, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    if _is_linear(layer):
        rows = draft.taken(draft.reshaped(x, (layer.batch, layer.channels, layer.volume[2])), order=(0, 2, 1))
        rows = draft.reshaped(rows, (layer.batch * layer.volume[2], layer.channels))
        features = linear(draft, rows, draft.reshaped(weights, layer.weight_shape[:2]), bias)
        return draft.taken(draft.reshaped(features, (layer.batch, layer.volume[2], layer.filters)), order=(0, 2, 1))

    transposed = isinstance(layer, TransposedConvolution)
    x, weights = draft.reshaped(x, layer.input_shape), draft.reshaped(weights, layer.weight_shape)
    phases = _transposed_phases(layer) if transposed else [(range(layer.kernel[0]), _sliding_planes(layer))]
    most_taps = max(len(taps) for taps, _ in phases)
    most_channels = min(U16 // most_taps, _longest_sum(x) // (most_taps * math.prod(layer.kernel[1:])))
    channel_spans = spans(layer.channels, most_channels if layer.groups == 1 else layer.channels)
    filter_spans = spans(layer.filters, (U8 if transposed and bias else U16) if layer.groups == 1 else layer.filters)
    most = max(len(channel_spans[0]) * most_taps, len(filter_spans[0]))
    tiles = transposed_tiles(layer, most) if transposed else sliding_tiles(layer, most)
    settings = {"strides": layer.stride[1:], "dilation": layer.dilation[1:], "groups": layer.groups}
    operator = relax.op.nn.conv2d_transpose if transposed else relax.op.nn.conv2d
    express = functools.partial(_with_bias, functools.partial(operator, padding=tiles.padding, **settings))
    images = functools.cache(lambda channels, planes: to_images(draft, x, channels, planes, tiles))

    def part(filters: range, channels: range, taps: range, planes: Planes) -> Tensor:
        outer, inner = (channels, filters) if transposed else (filters, channels)
        ranges = (outer, inner[: layer.weight_shape[1]], taps)  # the second axis holds one group
        if transposed:
            own = draft.taken(weights, ranges, (0, 2, 1, 3, 4))
            own = draft.reshaped(own, (own.shape[0] * len(taps), *own.shape[2:]))
        else:
            own = draft.taken(weights, ranges)
            own = draft.reshaped(own, (own.shape[0], own.shape[1] * len(taps), *own.shape[3:]))
        return draft.offer(express, [images(channels, planes), own, *_bias_part(draft, bias, filters, channels, 4)])

    results = []
    for filters in filter_spans:
        sums = [draft.summed([part(filters, channels, *phase) for channels in channel_spans]) for phase in phases]
        results.append(from_images(draft, sums, layer.batch, layer.out_volume, tiles))
    return draft.joined(results)


def linear(draft: Draft, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """Rows of features, by weights of (outputs, inputs)."""
    term_spans = spans(x.shape[1], min(U16, _longest_sum(x)))
    feature_spans = spans(weights.shape[0], min(U16, MOST_ELEMENTS // len(term_spans[0])))
    express = functools.partial(_with_bias, relax.op.linear)
    rows = functools.cache(lambda terms: draft.taken(x, (range(x.shape[0]), terms)))

    def part(features: range, terms: range) -> Tensor:
        own = draft.taken(weights, (features, terms))
        return draft.offer(express, [rows(terms), own, *_bias_part(draft, bias, features, terms, 2)])

    return draft.joined([draft.summed([part(features, terms) for terms in term_spans]) for features in feature_spans])


def _with_bias(product: Any, x: Any, weights: Any, bias: Any = None) -> Any:
    return product(x, weights) if bias is None else relax.op.add(product(x, weights), bias)


def _bias_part(draft: Draft, bias: Tensor | None, filters: range, channels: range, rank: int) -> list[Tensor]:
    """It goes with the first part of a sum."""
    if bias is None or channels.start:
        return []
    part = draft.taken(draft.reshaped(bias, (math.prod(bias.shape),)), [filters])
    return [draft.reshaped(part, (1, len(filters), 1, 1)[:rank])]


def _longest_sum(x: Tensor) -> int:
    return LONGEST_FLOAT32_PRODUCT if x.dtype == "float32" else MOST_ELEMENTS


def _is_linear(layer: Convolution) -> bool:
    """Pointwise on one row, which would make a poor square."""
    return layer.is_pointwise and layer.volume[:2] == (1, 1) and not isinstance(layer, TransposedConvolution)


def _sliding_planes(layer: Convolution) -> Planes:
    return Planes(layer.out_volume[0], -layer.before[0], layer.stride[0], layer.kernel[0], layer.dilation[0])


def _transposed_phases(layer: Convolution) -> list[tuple[range, Planes]]:
    """Every stride-th output plane hears from the same depth taps, so no inserted zero is multiplied."""
    stride, gap, depth = layer.stride[0], layer.dilation[0], layer.out_volume[0]
    count, tap_step, phases = -(-depth // stride), stride // math.gcd(stride, gap), []
    for phase in range(min(stride, depth)):
        position = phase + layer.before[0]
        first = next((tap for tap in range(layer.kernel[0]) if (position - tap * gap) % stride == 0), None)
        if first is None:  # only the bias lands here: read past the last plane
            phases.append((range(1), Planes(count, layer.volume[0])))
        else:
            taps = range(first, layer.kernel[0], tap_step)
            start = (position - first * gap) // stride
            phases.append((taps, Planes(count, start, 1, len(taps), -tap_step * gap // stride)))
    return phases
