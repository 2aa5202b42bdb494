"""Drops the stray pieces of a label."""

import numpy as np
from scipy import ndimage

from .._arrays import Array
from .._scans.components import bounding_box
from .task import Islands


def drop_islands(labels: Array, step: Islands, voxel_ml: float) -> None:
    """Changes the labels in place."""
    mask = labels == step.label
    if not (box := bounding_box(mask)):
        return
    pieces, _ = ndimage.label(mask[box])
    sizes = np.bincount(pieces[mask[box]])
    dropped = np.arange(len(sizes)) != sizes.argmax() if step.up_to_ml is None else sizes * voxel_ml <= step.up_to_ml
    labels[box][mask[box] & dropped[pieces]] = 0
