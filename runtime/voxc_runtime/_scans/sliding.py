"""Runs a module over a volume that is larger than its input."""

import functools
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from .._arrays import Array, as_array
from .._errors import ArgumentError
from .._module import Module, checked_threads
from .blend import Blender, Corner, sharing
from .ensemble import Certainty, Ensemble
from .fitting import checked_window
from .labels import Argmax, Regions, Scores
from .orientation import Turn, checked_orientation, turn_to
from .recipe_parts import HIGHEST_LABEL
from .score_kinds import SCORE_KINDS, score_kind, threshold
from .windows import CONVENTIONS, PAD_MODES

Progress = Callable[[int, int], None]


class Slider:
    """Checks the options once, for any number of volumes."""

    def __init__(
        self,
        modules: Sequence[Module],
        *,
        convention: str | None,
        overlap: float | None,
        blend: str | None,
        pad_mode: str | None,
        mirror: str | Sequence[int] | None,
        axes: str | None,
        orient: str | None,
        regions: str | Sequence[int] | None,
        scores: bool,
        threads: int | None,
        window: str | Sequence[int] | None,
        scores_are: str | None = None,
        paint_order: Sequence[int] = (),
        ensemble: str = "full",
    ) -> None:
        self._modules = modules
        convention = "monai" if convention is None else convention
        self._convention = CONVENTIONS[checked_choice("convention", convention, CONVENTIONS)]
        self._overlap = self._convention.overlap if overlap is None else checked_overlap(overlap)
        self._blend = (
            self._convention.blend if blend is None else checked_choice("blend", blend, ("gaussian", "constant"))
        )
        self._pad_mode = checked_choice("pad_mode", "constant" if pad_mode is None else pad_mode, PAD_MODES)
        self._mirror = checked_mirror(mirror)
        self._axes = None if axes is None else checked_choice("axes", axes, ("xyz", "zyx"))
        self._orient = None if orient is None else checked_orientation(orient)
        self._threads = None if threads is None else checked_threads(threads)
        self._scores, self._paint_order = scores, paint_order
        self._window = None if window is None else checked_window(window)
        plain = Ensemble(modules, (), None, window=self._window)
        self.channels, self._classes = plain.channels, plain.classes
        check_one_result(regions, scores)
        self._regions = [1] * (self._classes == 1) if regions is None else checked_regions(regions, self._classes)
        kind = None if scores_are is None else checked_choice("scores_are", scores_are, SCORE_KINDS)
        self._threshold = threshold(kind or score_kind(modules)) if self._regions and not scores else 0
        self._certainty = None
        if is_adaptive(ensemble):
            self._certainty = Certainty.of(kind or score_kind(modules), bool(self._regions))

    def __call__(self, volume: npt.ArrayLike, affine: npt.ArrayLike | None, progress: Progress | None) -> Array:
        array = with_every_axis(volume, self.channels)
        axes = self._axes or ("xyz" if affine is None else self._convention.axes)
        turn = self._turn(axes, affine)
        collector = self._collector((len(array), self._classes, *array.shape[2:]), turn)
        mirror = sorted({axes.index(axis) if axis in axes else int(axis) for axis in self._mirror})

        array = turn(array)
        shape = array.shape[2:]
        ensemble = Ensemble(
            self._modules, mirror, self._threads, window=self._window, volume=shape, certainty=self._certainty
        )
        window = ensemble.window
        starts = [self._convention.starts(length, size, self._overlap) for length, size in zip(shape, window)]
        weights = self._convention.gaussian(window) if self._blend == "gaussian" and not ensemble.is_whole else None
        blender = Blender(shape, window, starts, weights)
        with sharing(ensemble.most_threads) as share:
            for sample, number, scores in scored_windows(ensemble, array, blender.corners, self._pad_mode, progress):
                blender.add(number, scores, functools.partial(collector.put, sample), share)
        return collector.result()

    def _turn(self, axes: str, affine: npt.ArrayLike | None) -> Turn:
        turn = Turn()
        if self._orient:
            if affine is None:
                raise ArgumentError("orient needs to know how the scan lies; give its affine, or use a NIfTI file")
            turn = turn_to(self._orient, affine)
        return turn.reversed() if axes == "zyx" else turn

    def _collector(self, shape: Sequence[int], turn: Turn) -> Scores | Argmax | Regions:
        if self._scores:
            return Scores(shape, turn)
        return (
            Regions(shape, turn, self._regions, self._threshold, self._paint_order)
            if self._regions
            else Argmax(shape, turn)
        )


def with_every_axis(volume: npt.ArrayLike, channels: int) -> Array:
    array = as_array(volume, "the volume")
    whole = array[(np.newaxis,) * (5 - array.ndim)]
    if not 3 <= array.ndim <= 5 or whole.shape[1] != channels or not array.size:
        raise ArgumentError(
            f"the volume has shape {array.shape}, and the module takes {channels} channel(s); "
            f"give an array of shape (1, {channels}, D, H, W)"
        )
    return whole


def scored_windows(
    ensemble: Ensemble, array: Array, corners: Sequence[Corner], pad_mode: str, progress: Progress | None
) -> Iterator[tuple[int, int, Array]]:
    """The sample, the corner's number and the scores of each window, which last until the next."""
    jobs = [(sample, number) for sample in range(len(array)) for number in range(len(corners))]
    report = progress or (lambda done, total: None)
    report(0, len(jobs))
    for first in range(0, len(jobs), ensemble.batch):
        batch = jobs[first : first + ensemble.batch]
        windows = [_cut(array[sample], corners[number], ensemble.window, pad_mode) for sample, number in batch]
        windows += windows[-1:] * (ensemble.batch - len(batch))
        all_scores = ensemble(np.stack(windows) if ensemble.batch > 1 else windows[0][np.newaxis])
        for (sample, number), scores in zip(batch, all_scores):
            yield sample, number, scores
        report(first + len(batch), len(jobs))


def _cut(sample: Array, corner: Corner, window: Sequence[int], pad_mode: str) -> Array:
    sides = [slice(max(start, 0), start + size) for start, size in zip(corner, window)]
    part = sample[(slice(None), *sides)]
    before = [max(-start, 0) for start in corner]
    padding = [(first, size - length - first) for first, size, length in zip(before, window, part.shape[1:])]
    return np.pad(part, [(0, 0), *padding], PAD_MODES[pad_mode]) if any(map(any, padding)) else part


def is_adaptive(ensemble: object) -> bool:
    return checked_choice("ensemble", ensemble, ("full", "adaptive")) == "adaptive"


def check_one_result(regions: object, scores: bool) -> None:
    if scores and regions is not None:
        raise ArgumentError("regions gives labels, and scores gives scores; ask for one of them")


def checked_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()


def checked_overlap(overlap: object) -> float:
    if not isinstance(overlap, numbers.Real) or not 0 <= float(overlap) < 1:
        raise ArgumentError(f"overlap must be a fraction from 0 to below 1, such as 0.25, not {overlap!r}")
    return float(overlap)


def words_of(value: object) -> list[str]:
    """The items of a list, or of one as people type it."""
    text = value if isinstance(value, str) else " ".join(map(str, np.ravel(np.array(value, object))))
    return re.findall(r"[^\s,()\[\]]+", text.lower())


def checked_mirror(mirror: object) -> set[str]:
    words = [] if mirror is None or words_of(mirror) == ["none"] else words_of(mirror)
    axes = set("".join(words) if isinstance(mirror, str) else words)
    if not (axes <= set("012") or axes <= set("xyz")):
        raise ArgumentError(f"mirror must list the window's axes, as 0,1,2, or the scan's, as xyz, not {mirror!r}")
    return axes


def checked_regions(regions: object, classes: int) -> list[int]:
    words = words_of(regions)
    if not all(word.isdecimal() and len(word) < 9 and int(word) <= HIGHEST_LABEL for word in words):
        raise ArgumentError(f"regions must be whole numbers from 0 to {HIGHEST_LABEL}, as in 1,2,3, not {regions!r}")
    if len(words) != classes:
        raise ArgumentError(
            f"regions has {len(words)} label(s), and the module gives {classes} channel(s); give one each"
        )
    return list(map(int, words))
