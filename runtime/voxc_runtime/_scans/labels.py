"""Collects blended scores, region by region, as they are or as a label map. Volumes are (N, C, D, H, W)."""

from collections.abc import Sequence

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .._system.memory import out_of_memory
from .blend import Region
from .orientation import Turn


class Scores:
    """The result has the caller's orientation, and is written through a view with the model's."""

    def __init__(self, shape: Sequence[int], turn: Turn) -> None:
        self._scores = _zeros(shape, np.dtype(np.float32), "the scores of the whole volume")
        self.view = turn(self._scores)

    def put(self, sample: int, region: Region, scores: Array) -> None:
        self.view[sample][(slice(None), *region)] = scores

    def result(self) -> Array:
        return self._scores


class Argmax:
    def __init__(self, shape: Sequence[int], turn: Turn) -> None:
        self._labels = _zeros([shape[0], *shape[2:]], np.min_scalar_type(shape[1] - 1), "the label map")
        self.view = turn(self._labels)

    def put(self, sample: int, region: Region, scores: Array, classes: Array | None = None) -> None:
        """`classes` says, in rising order, whose scores these are, if not everyone's."""
        # NumPy's argmax would first copy the scores, to bring the channels last.
        best = scores.max(axis=0)
        _refuse_nan(best.max())
        top = np.iinfo(self._labels.dtype).max
        ranks = (top - (np.arange(len(scores)) if classes is None else classes)).astype(self._labels.dtype)
        wins = (scores == best).view(np.uint8) * ranks[:, None, None, None]  # so that the first of equals wins
        self.view[sample][region] = top - wins.max(axis=0)

    def fill(self, sample: int, region: Region, label: int) -> None:
        self.view[sample][region] = label

    def result(self) -> Array:
        return self._labels


class Regions:
    """Each channel paints its label, where its score is above the threshold: in turn, or else in `order`."""

    def __init__(
        self, shape: Sequence[int], turn: Turn, labels: Sequence[int], threshold: float, order: Sequence[int] = ()
    ) -> None:
        self.painted, self.threshold, self.order = labels, threshold, order
        self._labels = _zeros([shape[0], *shape[2:]], np.min_scalar_type(max(labels)), "the label map")
        self.view = turn(self._labels)

    def put(self, sample: int, region: Region, scores: Array) -> None:
        _refuse_nan(scores.max())
        self.view[sample][region] = 0
        for channel in self.order or range(len(scores)):
            np.copyto(self.view[sample][region], self.painted[channel], where=scores[channel] > self.threshold)

    def result(self) -> Array:
        return self._labels


Collector = Scores | Argmax | Regions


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
