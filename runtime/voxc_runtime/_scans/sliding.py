"""Runs a module over a volume that is larger than its input."""

import functools
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt

from .._arrays import Array, as_array
from .._errors import ArgumentError
from .._module import Module, checked_threads
from .blend import Blender, Corner, sharing
from .ensemble import Ensemble
from .fitting import checked_window
from .labels import Argmax, Regions, Scores
from .orientation import Turn, checked_orientation, turn_to
from .windows import CONVENTIONS

Progress = Callable[[int, int], None]

# PyTorch's names, and NumPy's.
PAD_MODES: dict[str, Literal["constant", "reflect", "edge", "wrap"]] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
_HIGHEST_LABEL = 65535


def sliding_window(
    module: Module | Sequence[Module],
    volume: npt.ArrayLike,
    convention: str = "monai",
    *,
    overlap: float | None = None,
    blend: str | None = None,
    pad_mode: str = "constant",
    mirror: str | Sequence[int] | None = None,
    axes: str | None = None,
    orient: str | None = None,
    affine: npt.ArrayLike | None = None,
    regions: str | Sequence[int] | None = None,
    scores: bool | None = None,
    window: str | Sequence[int] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Array:
    """The blended float32 scores (N, classes, D, H, W) of a volume, or its labels (N, D, H, W).

    Args:
        module: Its input's size is the window. A list is an ensemble, whose scores are averaged.
        volume: (N, C, D, H, W). A batch or channel axis of size 1 may be left out.
        convention: "monai" or "nnunet". It places and weighs the windows, and sets the defaults.
        overlap: The share of a window that the next one repeats.
        blend: "gaussian" or "constant".
        pad_mode: "constant" (zeros), "reflect", "replicate" or "circular", for an axis shorter than the window.
        mirror: Averages over every subset of these axes, flipped: the window's (0, 1, 2), or the scan's "xyz".
        axes: "zyx" shows the model the volume's axes in reverse. It is "xyz" by default if there is no `affine`.
        orient: Shows the model the scan in this orientation, such as "RAS". It needs `affine`.
        affine: From voxels to the world, as in NIfTI. It says that the volume's axes are in a file's order.
        regions: Gives labels: one for each channel of a sigmoid model, painted in order where its probability is
            over 0.5.
        scores: False gives labels, with no need of memory for all the scores.
        window: For a module with open sizes, such as (96, 96, 96). By default it takes the volume whole, padded to the
            nearest size that works.
        threads: In place of each module's own.
        progress: Called with the windows done, and their total.
    """
    scores = regions is None if scores is None else scores
    slider = Slider(
        module, convention, overlap, blend, pad_mode, mirror, axes, orient, regions, scores, threads, window
    )
    return slider(volume, affine, progress)


class Slider:
    """Checks the options once, for any number of volumes."""

    def __init__(
        self,
        modules: Module | Sequence[Module],
        convention: str,
        overlap: float | None,
        blend: str | None,
        pad_mode: str,
        mirror: str | Sequence[int] | None,
        axes: str | None,
        orient: str | None,
        regions: str | Sequence[int] | None,
        scores: bool,
        threads: int | None,
        window: str | Sequence[int] | None,
    ) -> None:
        self._modules = modules
        self._convention = CONVENTIONS[checked_choice("convention", convention, CONVENTIONS)]
        self._overlap = self._convention.overlap if overlap is None else checked_overlap(overlap)
        self._blend = (
            self._convention.blend if blend is None else checked_choice("blend", blend, ("gaussian", "constant"))
        )
        self._pad_mode = checked_choice("pad_mode", pad_mode, PAD_MODES)
        self._mirror = checked_mirror(mirror)
        self._axes = None if axes is None else checked_choice("axes", axes, ("xyz", "zyx"))
        self._orient = None if orient is None else checked_orientation(orient)
        self._threads = None if threads is None else checked_threads(threads)
        self._scores = scores
        self._window = None if window is None else checked_window(window)
        ensemble = Ensemble(modules, (), None, window=self._window)
        self.channels, self._classes = ensemble.channels, ensemble.classes
        self._regions = [1] if self._classes == 1 else []
        if regions is not None:
            if scores:
                raise ArgumentError("regions gives labels, and scores gives scores; ask for one of them")
            self._regions = checked_regions(regions, self._classes)

    def __call__(self, volume: npt.ArrayLike, affine: npt.ArrayLike | None, progress: Progress | None) -> Array:
        array = self._with_every_axis(as_array(volume, "the volume"))
        axes = self._axes or ("xyz" if affine is None else self._convention.axes)
        turn = self._turn(axes, affine)
        collector = self._collector((len(array), self._classes, *array.shape[2:]), turn)
        mirror = sorted({axes.index(axis) if axis in axes else int(axis) for axis in self._mirror})

        array = turn(array)
        shape = array.shape[2:]
        ensemble = Ensemble(self._modules, mirror, self._threads, window=self._window, volume=shape)
        window = ensemble.window
        starts = [self._convention.starts(length, size, self._overlap) for length, size in zip(shape, window)]
        weights = self._convention.gaussian(window) if self._blend == "gaussian" and not ensemble.is_whole else None
        blender = Blender(shape, window, starts, weights)
        with sharing(ensemble.most_threads) as share:
            for sample, number, scores in scored_windows(ensemble, array, blender.corners, self._pad_mode, progress):
                blender.add(number, scores, functools.partial(collector.put, sample), share)
        return collector.result()

    def _with_every_axis(self, array: Array) -> Array:
        whole = array[(np.newaxis,) * (5 - array.ndim)]
        if not 3 <= array.ndim <= 5 or whole.shape[1] != self.channels or not array.size:
            raise ArgumentError(
                f"the volume has shape {array.shape}, and the module takes {self.channels} channel(s); "
                f"give an array of shape (1, {self.channels}, D, H, W)"
            )
        return whole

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
        return Regions(shape, turn, self._regions) if self._regions else Argmax(shape, turn)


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
    words = [] if mirror is None else words_of(mirror)
    axes = set("".join(words) if isinstance(mirror, str) else words)
    if not (axes <= set("012") or axes <= set("xyz")):
        raise ArgumentError(f"mirror must list the window's axes, as 0,1,2, or the scan's, as xyz, not {mirror!r}")
    return axes


def checked_regions(regions: object, classes: int) -> list[int]:
    words = words_of(regions)
    if not all(word.isdecimal() and len(word) < 9 and int(word) <= _HIGHEST_LABEL for word in words):
        raise ArgumentError(f"regions must be whole numbers from 0 to {_HIGHEST_LABEL}, as in 1,2,3, not {regions!r}")
    if len(words) != classes:
        raise ArgumentError(
            f"regions has {len(words)} label(s), and the module gives {classes} channel(s); give one each"
        )
    return list(map(int, words))
