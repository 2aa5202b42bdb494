"""Takes a raw scan through a recipe's steps, and keeps the way back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from .._arrays import Array, as_array
from .._errors import ArgumentError, VoxcError
from .._system.host import default_threads
from .blend import Region, Share, sharing
from .components import bounding_box
from .grids import Taps
from .intensities import normalise, without_holes
from .monai_grids import as_monai
from .nnunet_grids import as_nnunet
from .orientation import Turn, turn_to
from .recipe import Recipe
from .recipe_parts import Channel, Resize
from .resizing import resizing
from .splines import Pass, applied, in_chunks, passes_of, resampled_labels, shape_after

StageProgress = Callable[[str, int, int], None]
Resampler = Callable[[Array, Sequence[Pass], Share], Array]


@dataclass(frozen=True)
class Prepared:
    volume: Array  # (C, D, H, W) in float32, as the model takes it
    shape: tuple[int, ...]  # the scan's
    turn: Turn  # from the scan's axes to the model's
    back: tuple[Taps, ...]  # for each axis of the turned scan, into `volume`; what was cropped away has no weight
    passes: tuple[Sequence[Pass], ...] = ()  # for each channel, a last resampling that is left to the module's device

    @property
    def grid(self) -> tuple[int, ...]:
        """The volume's shape after the passes."""
        return shape_after(self.volume.shape[1:], self.passes[0] if self.passes else ())

    def resampled(self, threads: int) -> "Prepared":
        """With no passes left."""
        if not self.passes:
            return self
        with sharing(threads) as share:
            volume = np.stack([applied(channel, passes, share) for channel, passes in zip(self.volume, self.passes)])
        return replace(self, volume=volume, passes=())


def prepare(
    voxels: npt.ArrayLike,
    affine: npt.ArrayLike | None,
    recipe: Recipe,
    threads: int | None = None,
    progress: StageProgress | None = None,
    resampler: Resampler = applied,
    leaves_passes: bool = False,
) -> Prepared:
    """The voxels are (C, X, Y, Z), and the affine takes X, Y and Z to RAS millimetres. Neither is changed or kept.

    With `leaves_passes`, a resampling that nothing follows is only planned.
    """
    array = as_array(voxels, "the scan")
    if array.ndim != 4 or not array.size or array.dtype.kind not in "biuf":
        raise ArgumentError(f"a scan must be real numbers of shape (C, X, Y, Z), not {array.dtype} of {array.shape}")
    if len(recipe.channels) not in (0, 1, len(array)):
        raise ArgumentError(f"the scan has {len(array)} channel(s), and the recipe has {len(recipe.channels)}")
    report = progress or (lambda stage, done, total: None)
    try:
        with sharing(threads or default_threads()) as share, np.errstate(all="ignore"):
            scan = _Scan(array, _checked_affine(affine, recipe), recipe, share, resampler, leaves_passes)
            for done, step in enumerate(recipe.steps):
                report("preparing", done, len(recipe.steps))
                getattr(scan, step)()
            prepared = scan.prepared()
    except MemoryError as error:
        raise VoxcError(f"out of memory while preparing the scan: {error}") from error
    report("preparing", len(recipe.steps), len(recipe.steps))
    return prepared


class _Scan:
    """It has a method for each step. Its channels are views of the caller's voxels until a step must change them."""

    def __init__(
        self, voxels: Array, affine: Array, recipe: Recipe, share: Share, resampler: Resampler, leaves_passes: bool
    ) -> None:
        self._voxels, self._affine, self._recipe, self._share = voxels, affine, recipe, share
        self._resampler, self._passes = resampler, list[Sequence[Pass]]()
        self._leaves_passes = leaves_passes and recipe.convention == "nnunet" and recipe.steps[-1] == "spacing"
        self._channels = list(voxels)
        self._intensities = iter(recipe.intensities)
        self._resampled_body: Array | None = None
        self._turn = Turn()
        self._back = [Taps.at(np.arange(size), 0, size) for size in self._shape]
        self._to_model = Turn(tuple(map("xyz".index, recipe.model_axes)))

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self._channels[0].shape)

    def orientation(self) -> None:
        if self._recipe.orientation:
            self._apply(turn_to(self._recipe.orientation, self._affine))
        if self._recipe.convention == "nnunet":
            self._apply(self._to_model)

    def crop(self) -> None:
        if not self._recipe.crop:
            return
        mask = self._anywhere(np.not_equal if self._recipe.crop == "nonzero" else np.greater)
        if not (found := bounding_box(mask)):
            return
        box = [(side.start - self._recipe.margin, side.stop + self._recipe.margin) for side in found]
        padding = [(max(-start, 0), max(stop - size, 0)) for (start, stop), size in zip(box, self._shape)]
        self._channels = [each[tuple(slice(max(start, 0), stop) for start, stop in box)] for each in self._channels]
        if any(map(any, padding)):
            self._channels = [np.pad(each, padding) for each in self._channels]
        for axis, (start, stop) in enumerate(box):
            indices, weights = self._back[axis]
            kept = np.clip(indices, start, stop - 1)
            self._back[axis] = Taps(kept - start, weights * (kept == indices))
        shift = np.eye(4)
        shift[:3, 3] = [start for start, _ in box]
        self._affine = self._affine @ shift

    def intensity(self) -> None:
        rules = next(self._intensities) or (Channel(),)
        rules *= len(self._channels) // len(rules)
        self._channels = list(map(self._own, self._channels))
        # nnU-Net has one mask for all the channels, and MONAI one for each.
        shared = self._body() if self._resampled_body is None else self._resampled_body
        masks = [
            (each != 0 if shared is None else shared) if rule.masked else None
            for each, rule in zip(self._channels, rules)
        ]
        normalise(self._channels, rules, masks, self._recipe.convention, self._share)
        for channel, mask in zip(self._channels, masks):
            if mask is not None and self._resampled_body is not None:  # a spline reaches beyond it
                channel[~mask] = 0

    def spacing(self) -> None:
        if self._recipe.resize:
            self._resize(self._recipe.resize)
        if not self._recipe.spacing:
            return
        regridding = as_nnunet if self._recipe.convention == "nnunet" else as_monai
        image, scores, self._affine = regridding(self._shape, self._affine, self._recipe)
        if self._recipe.steps[-2:] == ("spacing", "intensity") and (body := self._body()) is not None:  # nnU-Net v1
            linear = image._replace(orders=[min(order, 1) for order in image.orders])
            self._resampled_body = resampled_labels(body.view(np.uint8), linear, self._share) > 0
        for index in range(len(self._channels)):
            passes = passes_of(self._channels[index], image, self._share)
            if passes and self._leaves_passes:
                self._passes.append(passes)
            elif passes:
                self._channels[index] = self._resampler(self._channels[index], passes, self._share)
        self._come_back_by(list(map(Taps.at, scores.places, scores.orders, map(len, image.places))))

    def _resize(self, resize: Resize) -> None:
        shape = self._shape
        passes, back = resizing(shape, resize, self._recipe.score_resampling.order)
        if passes:
            self._channels = [self._resampler(each, passes, self._share) for each in self._channels]
        self._affine = self._affine @ np.diag([*np.divide(shape, self._shape), 1])
        self._come_back_by(back)

    def _come_back_by(self, resampling: Sequence[Taps]) -> None:
        for axis, ((indices, weights), taps) in enumerate(zip(self._back, resampling)):  # so far, each has one tap
            self._back[axis] = Taps(taps.indices[:, indices[0]], taps.weights[:, indices[0]] * weights.sum(axis=0))

    def _body(self) -> Array | None:
        """nnU-Net's mask, if a channel needs it."""
        is_needed = self._recipe.convention == "nnunet" and any(rule.masked for rule in self._recipe.channels)
        return without_holes(self._anywhere(np.not_equal)) if is_needed else None

    def prepared(self) -> Prepared:
        if self._recipe.convention != "nnunet":
            self._apply(self._to_model)
        volume = np.empty((len(self._channels), *self._shape), np.float32)
        for target, channel in zip(volume, self._channels):
            self._copy(target, channel)
        if not np.isfinite([volume.min(), volume.max()]).all():
            raise VoxcError(
                "the scan holds NaN or infinity, or gets them from the recipe's normalisation; "
                "replace such voxels with the background's value"
            )
        return Prepared(volume, self._voxels.shape[1:], self._turn, tuple(self._back), tuple(self._passes))

    def _apply(self, turn: Turn) -> None:
        to_old, back = np.diag([0.0, 0, 0, 1]), []
        for axis, (source, step) in enumerate(zip(turn.sources, turn.steps)):
            taps, last = self._back[source], self._shape[source] - 1
            back.append(taps if step > 0 else Taps(last - np.flip(taps.indices), np.flip(taps.weights)))
            to_old[source, [axis, 3]] = step, last * (step < 0)
        self._channels = [turn(each) for each in self._channels]
        self._affine, self._turn, self._back = self._affine @ to_old, self._turn.then(turn), back

    def _anywhere(self, compare: np.ufunc) -> Array:
        """Where any channel compares so with zero."""
        mask: Array = functools.reduce(np.logical_or, (compare(each, 0) for each in self._channels))
        return mask

    def _own(self, channel: Array) -> Array:
        if channel.dtype == np.float32 and not np.may_share_memory(channel, self._voxels):
            return channel
        return self._copy(np.empty_like(channel, np.float32), channel)

    def _copy(self, target: Array, source: Array) -> Array:
        def copy(chunk: Region) -> None:
            target[chunk] = source[chunk]

        in_chunks(source, copy, self._share)
        return target


def _checked_affine(affine: npt.ArrayLike | None, recipe: Recipe) -> Array:
    if not recipe.orientation and not recipe.spacing:
        return np.eye(4)
    if affine is None:
        raise ArgumentError(
            "the model's recipe needs to know the scan's spacing and how it lies, and a bare array does not say; "
            "give the scan as NIfTI, NRRD, MHA or DICOM"
        )
    matrix = as_array(affine, "the affine").astype(np.float64)
    if matrix.shape != (4, 4) or not (np.abs(matrix) < 1e30).all() or np.linalg.cond(matrix[:3, :3]) > 1e7:
        raise ArgumentError("the scan's affine does not give each axis a direction and a spacing; mend its header")
    # MONAI's rounding depends on every bit, so each format gets those of NIfTI's float32.
    return matrix.astype(np.float32).astype(np.float64) if recipe.convention == "monai" else matrix
