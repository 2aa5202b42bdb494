"""Scores windows with one or more modules, mirrored or not."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Port
from .._errors import ArgumentError, VoxcError
from .._module import Module
from .fitting import Window, at_window, scores_port

_DOUBT = 0.05  # the most that a class may have, against the background, in a window that needs no second pass


class Certainty(NamedTuple):
    """A voxel is surely background if each class is below `limit`, after the first has been taken off if that is it."""

    limit: float
    has_background: bool

    @classmethod
    def of(cls, kind: str | None, are_regions: bool) -> "Certainty":
        if kind != "probabilities":  # probabilities that are taken for logits are never sure
            return cls(math.log(_DOUBT / (1 - _DOUBT)), not are_regions)
        return cls(_DOUBT if are_regions else 2 * _DOUBT - 1, not are_regions)

    def holds(self, scores: Array) -> bool:
        """For every voxel of a window."""
        lead = scores[1:].max(axis=0) - scores[0] if self.has_background else scores
        return bool(lead.max() < self.limit)


def blank_values(window: Array) -> bytes | None:
    """Each channel's value, if the window has only one. Such windows, as of air, all get the same scores."""
    first = window[..., :1, :1, :1]
    return (
        first.tobytes()
        if all((window[..., [plane], :, :] == first).all() for plane in range(window.shape[-3]))
        else None
    )


class Ensemble:
    """Windows have three axes. With `slices`, a 2D module serves too, and its window is one slice deep.

    Where its sizes are open and `window` gives none, the window holds the `volume`. With a `certainty`, a window for
    which it holds after the first pass gets no other, and blank windows share their scores.
    """

    def __init__(
        self,
        modules: Sequence[Module],
        mirror: Sequence[int],
        threads: int | None,
        slices: bool = False,
        window: Window | None = None,
        volume: Sequence[int] | None = None,
        certainty: Certainty | None = None,
    ) -> None:
        self.modules = list(modules)
        for module in self.modules:
            scores_port(module, slices)
        self.is_whole = not isinstance(window, tuple) and all(
            isinstance(size, str) for module in self.modules for size in module._inputs[0].open_shape[2:]
        )
        if window or any(module._is_open for module in self.modules):
            self.modules = at_window(self.modules, window, volume)
        self.outputs = [scores_port(module, slices) for module in self.modules]
        shapes = [(module.inputs[0].shape, output.shape) for module, output in zip(self.modules, self.outputs)]
        if len(set(shapes)) > 1:
            listed = ", ".join(f"{given} -> {result}" for given, result in shapes)
            raise ArgumentError(f"the modules of an ensemble need one window and one set of classes, and map {listed}")
        (self.batch, self.channels, *self.window), (_, self.classes, *_) = shapes[0]
        self.is_flat = len(self.window) == 2
        self.window = [1] * self.is_flat + self.window
        self._threads = threads
        self.most_threads = threads or max(module.threads for module in self.modules)
        self.flips = [
            tuple(axis - 3 for axis in axes)
            for count in range(len(mirror) + 1)
            for axes in itertools.combinations(mirror, count)
        ]
        self.certainty = certainty if len(self.modules) * len(self.flips) > 1 else None
        self._blank: tuple[bytes, Array] | None = None  # the values of the last blank windows, and their scores
        self._buffers: dict[tuple[str, tuple[int, ...], str], Array] = {}

    def __call__(self, windows: Array) -> Array:
        """The mean of the scores, in float32. The next call overwrites it."""
        if not self.certainty or (values := blank_values(windows)) is None:
            return self._mean(windows)
        if self._blank is None or self._blank[0] != values:
            self._blank = values, self._mean(windows).copy()
        return self._blank[1].copy()

    @np.errstate(all="ignore")  # NaNs and infinities are the model's, and are passed on
    def _mean(self, windows: Array) -> Array:
        windows = windows[:, :, 0] if self.is_flat else windows
        turns = list(itertools.product(zip(self.modules, self.outputs), self.flips))
        for number, ((module, port), flip) in enumerate(turns):
            scores = self._buffer("first" if number == 0 else "other", port)
            module._execute([np.flip(windows, flip)], {port.name: scores}, threads=self._threads)
            _refuse_overflow(module, windows, scores)
            if number == 0:
                total = scores.astype(np.float32, copy=False)
                unsure = [at for at, each in enumerate(total) if not (self.certainty and self.certainty.holds(each))]
            for sample in unsure if number else ():
                total[sample] += np.flip(scores[sample], flip)
            if not unsure:
                break
        for sample in unsure if len(turns) > 1 else ():
            total[sample] /= len(turns)
        return total[:, :, np.newaxis] if self.is_flat else total

    def _buffer(self, role: str, port: Port) -> Array:
        key = role, port.strides, port.dtype.name
        if key not in self._buffers:
            self._buffers[key] = port.allocate()
        return self._buffers[key]


def _refuse_overflow(module: Module, windows: Array, scores: Array) -> None:
    """An infinite score would win, or lose, like any other. The compiler sees to it that an overflow gets this far."""
    if module._manifest.get("precision") == "float16" and not _is_finite(scores) and _is_finite(windows):
        raise VoxcError(
            "a value in the network outgrew float16, whose largest is 65504, so the scores are not finite; "
            "compile the model with --precision bfloat16, which has float32's range"
        )


def _is_finite(values: Array) -> bool:
    return bool(np.isfinite([values.min(), values.max()]).all())
