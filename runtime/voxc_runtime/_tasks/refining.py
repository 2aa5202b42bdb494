"""Gives a model an earlier stage's labels as channels, as the second stage of an nnU-Net's cascade takes them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .._arrays import Array
from .._scans.blend import Share
from .._scans.intensities import without_holes
from .._scans.nnunet_grids import as_nnunet
from .._scans.preparation import Prepared
from .._scans.recipe import Recipe
from .._scans.splines import resampled_labels

_OUTSIDE = -1  # the background outside the nonzero region competes as a label of its own


def with_labels(
    prepared: Prepared,
    voxels: Array,
    affine: Array | None,
    recipe: Recipe,
    labels: Array,
    wanted: Sequence[int],
    share: Share,
) -> Prepared:
    """The labels lie on the grid of the voxels, which were prepared by the recipe."""
    box = kept_box(prepared)
    labels = prepared.turn(labels)[box]
    if recipe.spacing and affine is not None:
        labels = labels.astype(np.int32)
        labels[(labels == 0) & ~without_holes(prepared.turn(np.logical_or.reduce(voxels != 0))[box])] = _OUTSIDE
        as_scores = dataclasses.replace(recipe, image_resampling=recipe.score_resampling)
        turned = affine[:, [*prepared.turn.sources, 3]]
        labels = resampled_labels(labels, as_nnunet(labels.shape, turned, as_scores).image, share)
    channels = len(prepared.volume)
    volume = np.empty((channels + len(wanted), *labels.shape), np.float32)
    volume[:channels] = prepared.volume
    for channel, label in zip(volume[channels:], wanted):
        channel[...] = labels == label
    return dataclasses.replace(prepared, volume=volume)


def kept_box(prepared: Prepared) -> tuple[slice, ...]:
    """What the recipe's crop has kept of the turned scan."""
    kept = [np.flatnonzero(taps.weights.any(axis=0)) for taps in prepared.back]
    return tuple(slice(int(each[0]), int(each[-1]) + 1) for each in kept)
