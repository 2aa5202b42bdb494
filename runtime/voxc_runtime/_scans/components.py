"""Keeps the largest connected parts of a label map, as nnU-Net's postprocessing does."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .._arrays import Array
from .blend import Region
from .recipe_parts import KeepLargest


def keep_largest(labels: Array, steps: Sequence[KeepLargest]) -> None:
    """Changes the labels in place. Parts of equal size all stay."""
    for step in steps:
        mask = labels == step.labels[0] if len(step.labels) == 1 else np.isin(labels, step.labels, kind="table")
        if not (box := bounding_box(mask)):
            continue
        parts, _ = ndimage.label(mask[box], ndimage.generate_binary_structure(3, step.connectivity))
        sizes = np.bincount(parts[mask[box]])
        labels[box][mask[box] & (sizes < np.sort(sizes)[-step.count :][0])[parts]] = step.background


def bounding_box(mask: Array) -> Region | None:
    found = [np.flatnonzero(mask.any(others)) for others in ((1, 2), (0, 2), (0, 1))]
    return tuple(slice(int(each[0]), int(each[-1]) + 1) for each in found) if found[0].size else None
