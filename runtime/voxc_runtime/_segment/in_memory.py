"""One scan whose result goes back to the caller, and into no file."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._arrays import Array
from .._errors import ArgumentError, VoxcError
from .._files import user_path
from .._formats.grid import Grid, as_channels
from .._formats.images import is_pair, read_image
from .intake import check_measurable
from .legend import count_labels
from .segmenter import Segmenter
from .series import check_series_is_in_one_folder


class Result:
    """What `segment` returns where it is given no output.

    Attributes:
        affine: The 4x4 matrix from a voxel's X, Y and Z to RAS, as nibabel has it. A `.npy` file has none.
        names: The name of each label that the model can give, but 0, by its number.
    """

    def __init__(self, voxels: Array, gives: str, grid: Grid | None, names: Mapping[int, str]) -> None:
        self._voxels, self._gives, self._grid = voxels, gives, grid
        self.affine: Array | None = grid.affine.copy() if grid else None
        self.names = dict(names)

    @property
    def labels(self) -> Array:
        """(X, Y, Z), on the scan's own grid."""
        if self._gives != "labels":
            raise ArgumentError(f"this result has {self._gives} and no labels; take its `scores`")
        return self._voxels

    @property
    def scores(self) -> Array:
        """(classes, X, Y, Z), where the call asked for scores or probabilities."""
        if self._gives == "labels":
            raise ArgumentError("this result has only labels; call `segment` with scores=True or probabilities=True")
        return self._voxels

    @functools.cached_property
    def volumes_ml(self) -> dict[int, float]:
        """The volume of each label in `names`. As a report does, it refuses a scan whose spacing is open."""
        if not self._grid:
            raise VoxcError("a bare array has no spacing, so its labels have no volume; give its spacing")
        check_measurable(self._grid)
        counts = dict.fromkeys(self.names, 0) | count_labels(self.labels)
        return {label: count * self._grid.voxel_millilitres for label, count in counts.items()}


def label_in_memory(segmenter: Segmenter, scan: Any, warn: Callable[[str], None]) -> Result:
    parts: Sequence[Any] = scan if isinstance(scan, list | tuple) and not is_pair(scan) else [scan]
    if not parts:
        raise ArgumentError("the list of channels is empty; give at least one")
    if all(isinstance(part, str | os.PathLike) for part in parts):
        sources = list(map(user_path, parts))
        for source in sources:
            check_series_is_in_one_folder(source)
        reading = segmenter.intake.read(sources, warn, segmenter.threads)
    else:
        images = [read_image(part, segmenter.channels // len(parts)) for part in parts]
        reading = segmenter.intake.take(*as_channels(images), warn)
    grid, prepared = reading.grid, segmenter.labeller.prepare(reading, _silent)
    del reading
    return Result(segmenter.label(prepared, _silent), segmenter.options.gives, grid, segmenter.names)


def _silent(name: str, done: int, total: int) -> None:
    pass
