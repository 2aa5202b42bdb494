"""Collects blended scores, region by region, as they are or as a label map. Volumes are (N, C, D, H, W)."""

from collections.abc import Sequence

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .._system.memory import out_of_memory
from .blend import Region
from .orientation import Turn

_ROUNDING = 1e-3  # how far a blended probability may stray outside [0, 1]


class Scores:
    """The result has the caller's orientation, and is written through a view with the model's."""

    def __init__(self, shape: Sequence[int], turn: Turn) -> None:
        self._scores = _zeros(shape, np.dtype(np.float32), "the scores of the whole volume")
        self._view = turn(self._scores)

    def put(self, sample: int, region: Region, scores: Array) -> None:
        self._view[sample][(slice(None), *region)] = scores

    def result(self) -> Array:
        return self._scores


class Argmax:
    def __init__(self, shape: Sequence[int], turn: Turn) -> None:
        self._labels = _zeros([shape[0], *shape[2:]], np.min_scalar_type(shape[1] - 1), "the label map")
        self._view = turn(self._labels)

    def put(self, sample: int, region: Region, scores: Array, classes: Array | None = None) -> None:
        """`classes` says, in rising order, whose scores these are, if not everyone's."""
        # NumPy's argmax would first copy the scores, to bring the channels last.
        best = scores.max(axis=0)
        _refuse_nan(best.max())
        top = np.iinfo(self._labels.dtype).max
        ranks = (top - (np.arange(len(scores)) if classes is None else classes)).astype(self._labels.dtype)
        wins = (scores == best).view(np.uint8) * ranks[:, None, None, None]  # so that the first of equals wins
        self._view[sample][region] = top - wins.max(axis=0)

    def fill(self, sample: int, region: Region, label: int) -> None:
        self._view[sample][region] = label

    def result(self) -> Array:
        return self._labels


class Regions:
    """Any score outside [0, 1] shows that all are logits. It may come last, so both readings are painted."""

    def __init__(self, shape: Sequence[int], turn: Turn, labels: Sequence[int], logits: bool = False) -> None:
        self._labels = labels
        self._maps = _zeros([2, shape[0], *shape[2:]], np.min_scalar_type(max(labels)), "the label map")
        self._views = turn(self._maps)
        self._logits = logits

    def put(self, sample: int, region: Region, scores: Array) -> None:
        lowest, highest = scores.min(), scores.max()
        _refuse_nan(highest)
        if lowest < -_ROUNDING or highest > 1 + _ROUNDING:
            self._logits = True
        for view, threshold in zip(self._views, (0.5, 0)):
            for label, channel in zip(self._labels, scores):
                np.copyto(view[sample][region], label, where=channel > threshold)

    def result(self) -> Array:
        return np.array(self._maps[int(self._logits)])


def _zeros(shape: Sequence[int], dtype: np.dtype[np.generic], purpose: str) -> Array:
    try:
        return np.zeros(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise out_of_memory(
            int(np.prod(shape, dtype=object)) * dtype.itemsize, purpose, "use a smaller scan"
        ) from error


def _refuse_nan(highest: float) -> None:
    if np.isnan(highest):
        raise VoxcError(
            "the model's scores hold NaN, which has no label; replace any NaN or infinity in the scan, "
            "and normalise its intensities as the model expects"
        )
