"""Normalises one channel in place, in float32 as nnU-Net and MONAI do. Statistics are summed in float64."""

import math

import numpy as np
from scipy import ndimage

from .._arrays import Array
from .._errors import ArgumentError
from .blend import Region, Share
from .recipe_parts import Channel
from .splines import in_chunks

_LEAST_DIVISOR = 1e-8  # nnU-Net's


def normalise(volume: Array, channel: Channel, mask: Array | None, convention: str, share: Share) -> None:
    """A z-score with a mask is of those voxels, and leaves the others as they are."""
    if channel.scheme == "none":
        return
    low, high = channel.bounds or (0, 0)
    shift, divisor = _shift_and_divisor(volume, channel, mask, share)
    if channel.scheme != "range":
        divisor = max(divisor, _LEAST_DIVISOR) if convention == "nnunet" else divisor or 1

    def apply(chunk: Region) -> None:
        part = volume[chunk]
        if channel.scheme == "ct":
            np.clip(part, low, high, out=part)
        scaled = (part - shift) / divisor
        if channel.scheme == "range":
            first, last = channel.to
            scaled = scaled * (last - first) + first
            if channel.clip:
                np.clip(scaled, min(first, last), max(first, last), out=scaled)
        np.copyto(part, scaled, where=True if mask is None else mask[chunk])

    in_chunks(volume, apply, share)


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


def _shift_and_divisor(volume: Array, channel: Channel, mask: Array | None, share: Share) -> tuple[float, float]:
    if channel.scheme == "ct":
        return channel.mean, channel.std
    if channel.scheme == "zscore":
        return _mean_and_deviation(volume, mask, share)
    low, high = channel.bounds if channel.scheme == "range" and channel.bounds else (volume.min(), volume.max())
    if channel.scheme != "rgb":
        return float(low), float(high) - float(low)
    if low < 0 or high > 255:
        raise ArgumentError(f"the model takes colours from 0 to 255, and the scan has values from {low:g} to {high:g}")
    return 0, 255


def _mean_and_deviation(volume: Array, mask: Array | None, share: Share) -> tuple[float, float]:
    moments: list[tuple[int, float, float]] = []

    def measure(chunk: Region) -> None:
        values = (volume[chunk] if mask is None else volume[chunk][mask[chunk]]).astype(np.float64)
        if values.size:
            moments.append((values.size, float(values.mean()), float(values.var())))

    in_chunks(volume, measure, share)
    if not moments:
        return 0, 1
    counts, means, variances = np.transpose(sorted(moments))  # sorted, so that the threads' order changes no bit
    mean = float(np.average(means, weights=counts))
    return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))
