"""Normalises the channels in place, in float32 as nnU-Net and MONAI do. Statistics are summed in float64."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from .._arrays import Array
from .._errors import ArgumentError
from .blend import Region, Share
from .recipe_parts import Channel
from .splines import in_chunks

_LEAST_DIVISOR = 1e-8  # nnU-Net's

Masked = Sequence[tuple[Array, Array | None]]  # channels, each with its mask


def normalise(
    volumes: Sequence[Array], rules: Sequence[Channel], masks: Sequence[Array | None], convention: str, share: Share
) -> None:
    """A channel with a mask has its z-score from those voxels, and keeps the others as they are."""
    everything = list(zip(volumes, masks))
    of_all = functools.cache(lambda rule: _shift_and_divisor(everything, rule, share))
    scales = [
        of_all(replace(rule, name="")) if rule.joint else _shift_and_divisor([each], rule, share)
        for each, rule in zip(everything, rules)
    ]
    for volume, rule, mask, (shift, divisor) in zip(volumes, rules, masks, scales):
        if rule.scheme == "none":
            continue
        if convention == "nnunet" and rule.scheme != "range":
            divisor = max(divisor, _LEAST_DIVISOR)
        in_chunks(volume, functools.partial(_scale, volume, rule, mask, shift, divisor), share)


def _scale(volume: Array, rule: Channel, mask: Array | None, shift: float, divisor: float, chunk: Region) -> None:
    part, (first, last) = volume[chunk], rule.to
    if rule.scheme == "ct" and rule.bounds:
        np.clip(part, *rule.bounds, out=part)
    scaled = (part - shift) / (divisor or 1)
    if rule.scheme in ("range", "percentiles", "rescale"):
        if divisor:
            scaled = scaled * (last - first) + first
        else:  # MONAI's results where all the values are one
            scaled = part * first if rule.scheme == "rescale" else scaled + first
        if divisor and rule.clip and rule.scheme != "rescale":
            np.clip(scaled, min(first, last), max(first, last), out=scaled)
    np.copyto(part, scaled, where=True if mask is None else mask[chunk])


def without_holes(mask: Array) -> Array:
    """One pass of labelling. SciPy's `binary_fill_holes` grows the outside voxel by voxel."""
    if mask.all():
        return mask
    order = np.argsort(np.abs(mask.strides))[::-1]
    parts, count = ndimage.label(~mask.transpose(order))
    is_inside = np.ones(count + 1, bool)
    for axis in range(3):
        is_inside[parts.take([0, -1], axis)] = False
    is_inside[0] = True
    filled: Array = is_inside[parts].transpose(np.argsort(order))
    return filled


def _shift_and_divisor(channels: Masked, rule: Channel, share: Share) -> tuple[float, float]:
    if rule.scheme in ("none", "ct"):
        return rule.mean, rule.std
    if rule.scheme == "zscore":
        return _mean_and_deviation(channels, share)
    if rule.scheme == "percentiles" and rule.bounds:
        values = np.concatenate([volume.ravel("K") for volume, _ in channels])
        low, high = np.percentile(values, rule.bounds, overwrite_input=True)
    elif rule.scheme == "range" and rule.bounds:
        low, high = rule.bounds
    else:
        low, high = min(volume.min() for volume, _ in channels), max(volume.max() for volume, _ in channels)
    if rule.scheme != "rgb":
        return float(low), float(high) - float(low)
    if low < 0 or high > 255:
        raise ArgumentError(f"the model takes colours from 0 to 255, and the scan has values from {low:g} to {high:g}")
    return 0, 255


def _mean_and_deviation(channels: Masked, share: Share) -> tuple[float, float]:
    moments: list[tuple[int, float, float]] = []

    def measure(volume: Array, mask: Array | None, chunk: Region) -> None:
        values = (volume[chunk] if mask is None else volume[chunk][mask[chunk]]).astype(np.float64)
        if values.size:
            moments.append((values.size, float(values.mean()), float(values.var())))

    for volume, mask in channels:
        in_chunks(volume, functools.partial(measure, volume, mask), share)
    if not moments:
        return 0, 1
    counts, means, variances = np.transpose(sorted(moments))  # sorted, so that the threads' order changes no bit
    mean = float(np.average(means, weights=counts))
    return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
