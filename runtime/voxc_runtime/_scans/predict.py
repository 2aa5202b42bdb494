"""From a raw scan to labels on its own grid, by a recipe."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .._arrays import Array, as_array
from .._errors import ArgumentError, VoxcError
from .._module import Module, checked_threads
from .blend import Blender, sharing
from .compiled.job import Windows, run_job
from .compiled.networks import takes_ensemble
from .compiled.resampling import resampled_on_host
from .compiled.workers import has_kernels
from .components import keep_largest
from .ensemble import Certainty, Ensemble
from .fitting import checked_window, has_open_window
from .grids import Taps
from .labels import Argmax, Collector, Regions, Scores
from .orientation import Turn
from .preparation import Prepared, StageProgress, prepare
from .recipe import Recipe
from .restoration import Restorer
from .score_kinds import SCORE_KINDS, threshold
from .sliding import (
    Progress,
    check_one_result,
    checked_choice,
    checked_mirror,
    checked_overlap,
    checked_regions,
    is_adaptive,
    scored_windows,
)
from .windows import CONVENTIONS, PAD_MODES


class Predictor:
    """Checks the options once, for any number of scans. One scan may be prepared while another is labelled.

    The options are `sliding_window`'s, and None is the recipe's. `convention` changes the windows alone.
    """

    def __init__(
        self,
        folds: Sequence[Module],
        recipe: Recipe,
        *,
        convention: str | None = None,
        overlap: float | None = None,
        blend: str | None = None,
        pad_mode: str | None = None,
        mirror: str | Sequence[int] | None = None,
        axes: str | None = None,
        orient: str | None = None,
        regions: str | Sequence[int] | None = None,
        scores: bool = False,
        scores_are: str | None = None,
        postprocessing: bool = True,
        ensemble: str = "full",
        window: str | Sequence[int] | None = None,
        threads: int | None = None,
    ) -> None:
        self._folds = folds
        recipes = recipe.window if any(map(has_open_window, folds)) else None
        self._window = recipes if window is None else checked_window(window)
        plain = Ensemble(folds, (), None if threads is None else checked_threads(threads), True, self._window)
        self.channels, self._classes, self._threads = plain.channels, plain.classes, threads
        self._most_threads = plain.most_threads
        recipe.check_fits(folds[0].inputs[0].shape, self._classes)
        self._reads_nan_as_zero = recipe.reads_nan_as_zero
        if axes is not None:
            recipe = dataclasses.replace(recipe, axes=checked_choice("axes", axes, ("xyz", "zyx")))
        if orient is not None:
            recipe = (
                dataclasses.replace(recipe, orientation=orient) if recipe.orientation else recipe.trained_in(orient)
            )
        if regions is not None:
            check_one_result(regions, scores)
            recipe = _painting(recipe, checked_regions(regions, self._classes))
        if scores_are is not None:
            recipe = dataclasses.replace(recipe, scores_are=checked_choice("scores_are", scores_are, SCORE_KINDS))
        if not postprocessing:
            recipe = dataclasses.replace(recipe, postprocessing=())
        kind = recipe.score_kind(folds)
        # A second sigmoid would put every voxel over 0.5.
        self._activation = recipe.activation if kind == "logits" else None
        self._regions, self._gives_scores = recipe.regions or (1,) * (self._classes == 1), scores
        painted_by = "probabilities" if self._activation else kind
        self._threshold = threshold(painted_by) if self._regions and not scores else 0
        are_regions = bool(self._regions) or recipe.activation == "sigmoid"
        self._certainty = Certainty.of(kind, are_regions) if is_adaptive(ensemble) else None
        convention = recipe.convention if convention is None else convention
        self._convention = CONVENTIONS[checked_choice("convention", convention, CONVENTIONS)]
        self._recipe = recipe = dataclasses.replace(recipe, axes=recipe.axes or self._convention.axes)
        overlap, blend = recipe.overlap if overlap is None else overlap, recipe.blend if blend is None else blend
        self._overlap = self._convention.overlap if overlap is None else checked_overlap(overlap)
        self._blend = (
            self._convention.blend if blend is None else checked_choice("blend", blend, ("gaussian", "constant"))
        )
        self._pad_mode = checked_choice("pad_mode", recipe.pad_mode if pad_mode is None else pad_mode, PAD_MODES)
        self._mirror = _mirrored_axes(recipe.mirror if mirror is None else mirror, recipe, plain.is_flat)

    def prepare(
        self, voxels: npt.ArrayLike, affine: npt.ArrayLike | None, progress: StageProgress | None = None
    ) -> Prepared:
        """The voxels are (C, X, Y, Z), and the affine takes X, Y and Z to RAS millimetres."""
        array = as_array(voxels, "the scan")
        if array.ndim == 4 and len(array) != self.channels:
            names = ", ".join(channel.name for channel in self._recipe.channels if channel.name)
            raise ArgumentError(
                f"the scan has {len(array)} channel(s), and the model takes {self.channels}"
                + f" ({names})" * bool(names)
            )
        if self._reads_nan_as_zero and array.dtype.kind == "f" and not np.isfinite(array).all():
            array = np.nan_to_num(array, nan=0, posinf=0, neginf=0)
        first, settings = self._folds[0], (array, affine, self._recipe, self._most_threads, progress)
        if has_kernels(first) and first._manifest["device"] == "cpu":
            return prepare(*settings, functools.partial(resampled_on_host, first, self._most_threads))
        return prepare(*settings, leaves_passes=has_kernels(first))

    def predict(self, prepared: Prepared, progress: StageProgress | None = None) -> Array:
        """The labels, or the scores if the options ask for those."""
        return (self.scores if self._gives_scores else self.labels)(prepared, progress)

    def labels(self, prepared: Prepared, progress: StageProgress | None = None) -> Array:
        """(X, Y, Z), in Fortran's order as files have it. What was cropped away is 0."""
        recipe = self._recipe
        is_early = recipe.labels_first
        layout = self._layout(target := _staying(prepared) if is_early else prepared)
        collector = (
            Regions(*layout, self._regions, self._threshold, recipe.paint_order) if self._regions else Argmax(*layout)
        )
        labels = self._collect(collector, target, progress)
        keep_largest(labels, recipe.postprocessing)
        return _brought_back(labels.T, prepared) if is_early else labels.T

    def scores(self, prepared: Prepared, progress: StageProgress | None = None) -> Array:
        """(classes, X, Y, Z) in float32. What was cropped away is 0."""
        return self._collect(Scores(*self._layout(prepared)), prepared, progress).transpose(0, 3, 2, 1)

    def _layout(self, prepared: Prepared) -> tuple[tuple[int, ...], Turn]:
        return (1, self._classes, *prepared.shape[::-1]), Turn().reversed().then(prepared.turn)

    def _collect(self, collector: Collector, prepared: Prepared, progress: StageProgress | None) -> Array:
        """Scores are resampled and dropped as soon as their last window is done."""
        shape = prepared.grid
        ensemble = Ensemble(self._folds, self._mirror, self._threads, True, self._window, shape, self._certainty)
        window = ensemble.window
        starts = [
            list(range(length)) if size == 1 else self._convention.starts(length, size, self._overlap)
            for length, size in zip(shape, window)
        ]
        weights = self._convention.gaussian(window) if self._blend == "gaussian" and not ensemble.is_whole else None
        report = functools.partial(progress or (lambda stage, done, total: None), "windows")
        job = ensemble, prepared, Windows(starts, weights, self._pad_mode), self._activation, collector, report
        try:
            is_in_turn = not (isinstance(collector, Regions) and collector.order)  # as the kernel paints
            if not (is_in_turn and takes_ensemble(ensemble) and run_job(*job)):
                _run_in_numpy(*job)
        except MemoryError as error:
            raise VoxcError(f"out of memory while blending the windows: {error}") from error
        result: Array = collector.result()[0]
        return result


def _run_in_numpy(
    ensemble: Ensemble,
    prepared: Prepared,
    windows: Windows,
    activation: str | None,
    collector: Collector,
    report: Progress,
) -> None:
    """As `run_job`, for modules that lack its kernels and for scores that are not finite."""
    volume = prepared.resampled(ensemble.most_threads).volume
    blender = Blender(volume.shape[1:], ensemble.window, windows.starts, windows.weights, margins=True)
    restorer = Restorer(prepared.back, activation, collector)
    with sharing(ensemble.most_threads) as share:
        for _, number, scores in scored_windows(
            ensemble, volume[np.newaxis], blender.corners, windows.pad_mode, report
        ):
            restorer.put(blender.finished(number, scores, share), share)


def _staying(prepared: Prepared) -> Prepared:
    """The same volume, whose result stays on the model's grid."""
    back = tuple(Taps.at(np.arange(size), 0, size) for size in prepared.grid)
    return dataclasses.replace(prepared, shape=prepared.grid, turn=Turn(), back=back)


def _brought_back(labels: Array, prepared: Prepared) -> Array:
    """From the model's grid to the scan's. MONAI interpolates the labels' numbers, which are rounded here."""
    result = np.empty(prepared.shape, labels.dtype, order="F")
    for axis, (indices, weights) in enumerate(prepared.back):
        low, high = weights.astype(np.float32).reshape(2, -1, *[1] * (2 - axis))
        labels = labels.take(indices[0], axis) * low + labels.take(indices[1], axis) * high
    prepared.turn(result)[...] = np.rint(labels)
    return result


def _painting(recipe: Recipe, regions: Sequence[int]) -> Recipe:
    """The recipe with another label for each channel. Its postprocessing follows the channels."""
    before = recipe.regions or ([1] if len(regions) == 1 else range(len(regions)))
    new = dict(zip(before, regions)) | {0: 0}
    steps = tuple(
        dataclasses.replace(
            step, labels=tuple(new[label] for label in step.labels if label in new), background=new[step.background]
        )
        for step in recipe.postprocessing
    )
    return dataclasses.replace(recipe, regions=tuple(regions), postprocessing=steps)


def _mirrored_axes(mirror: str | Sequence[int], recipe: Recipe, is_flat: bool) -> list[int]:
    """Among the three axes of a window. A slice is its own mirror image across the slices."""
    named = checked_mirror(mirror)
    if is_flat and "2" in named:
        raise ArgumentError("a 2D model's window has the axes 0 and 1, so it cannot mirror axis 2")
    axes = {int(axis) + is_flat if axis.isdigit() else recipe.model_axes.index(axis) for axis in named}
    return sorted(axes - {0} if is_flat else axes)
