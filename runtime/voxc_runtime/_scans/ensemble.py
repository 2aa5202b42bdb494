"""Scores windows with one or more modules, mirrored or not."""

import itertools
from collections.abc import Sequence

import numpy as np

from .._arrays import Array, Port
from .._errors import ArgumentError, VoxcError
from .._module import Module
from .fitting import Window, at_window, scores_port


class Ensemble:
    """Windows have three axes. With `slices`, a 2D module serves too, and its window is one slice deep.

    Where its sizes are open and `window` gives none, the window holds the `volume`.
    """

    def __init__(
        self,
        modules: Sequence[Module],
        mirror: Sequence[int],
        threads: int | None,
        slices: bool = False,
        window: Window | None = None,
        volume: Sequence[int] | None = None,
    ) -> None:
        self._modules = list(modules)
        for module in self._modules:
            scores_port(module, slices)
        self.is_whole = not isinstance(window, tuple) and all(
            isinstance(size, str) for module in self._modules for size in module._inputs[0].open_shape[2:]
        )
        if window or any(module._is_open for module in self._modules):
            self._modules = at_window(self._modules, window, volume)
        self._outputs = [scores_port(module, slices) for module in self._modules]
        shapes = [(module.inputs[0].shape, output.shape) for module, output in zip(self._modules, self._outputs)]
        if len(set(shapes)) > 1:
            listed = ", ".join(f"{given} -> {result}" for given, result in shapes)
            raise ArgumentError(f"the modules of an ensemble need one window and one set of classes, and map {listed}")
        (self.batch, self.channels, *self.window), (_, self.classes, *_) = shapes[0]
        self.is_flat = len(self.window) == 2
        self.window = [1] * self.is_flat + self.window
        self._threads = threads
        self.most_threads = threads or max(module.threads for module in self._modules)
        self._flips = [
            tuple(axis - 3 for axis in axes)
            for count in range(len(mirror) + 1)
            for axes in itertools.combinations(mirror, count)
        ]
        self._buffers: dict[tuple[str, tuple[int, ...], str], Array] = {}

    @np.errstate(all="ignore")  # NaNs and infinities are the model's, and are passed on
    def __call__(self, windows: Array) -> Array:
        """The mean of the scores, in float32. The next call overwrites it."""
        windows = windows[:, :, 0] if self.is_flat else windows
        turns = list(itertools.product(zip(self._modules, self._outputs), self._flips))
        for number, ((module, port), flip) in enumerate(turns):
            scores = self._buffer("first" if number == 0 else "other", port)
            module._execute([np.flip(windows, flip)], {port.name: scores}, threads=self._threads)
            _refuse_overflow(module, windows, scores)
            if number == 0:
                total = scores.astype(np.float32, copy=False)
            else:
                total += np.flip(scores, flip)
        if len(turns) > 1:
            total /= len(turns)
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
