"""The volume and the mean intensity of each label, as CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import Array
from .._files import whole_file
from .._formats.grid import Grid
from .legend import count_labels

# Where a spreadsheet would start a formula. In many countries it splits a line at semicolons.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
# What it would take for a number, a time, a date or a truth value: 007, 1-2, 3e5, 5 pm, SEPT2.
_MONTH = "(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_VALUE = re.compile(rf"(?=.*\d)([\W\d]|e|[ap]m|{_MONTH})+|\s*(true|false|#.*)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Volumes:
    """What is measured of one scan. For each channel, `means` has those of the labels that have a finite voxel."""

    counts: Mapping[int, int]
    voxel_millilitres: float
    means: Sequence[Mapping[int, float]]

    @classmethod
    def of(cls, labels: Array, channels: Array, grid: Grid) -> "Volumes":
        labels = labels.reshape(channels.shape[1:])
        return cls(count_labels(labels), grid.voxel_millilitres, [_means(labels, channel) for channel in channels])


def _means(labels: Array, channel: Array) -> dict[int, float]:
    size = int(labels.max()) + 1
    counts, sums = np.zeros((2, size))
    for plane, values in zip(labels.T, channel.T):  # NumPy counts a copy with 8 bytes for each voxel
        kept = (plane > 0) & np.isfinite(values)
        counts += np.bincount(plane[kept], minlength=size)
        sums += np.bincount(plane[kept], values[kept].astype(np.float64), size)
    return {label: float(sums[label] / counts[label]) for label in np.flatnonzero(counts).tolist()}


def write_report(path: Path, scans: Sequence[tuple[str, Volumes]], names: Mapping[int, str]) -> None:
    """A label that a scan lacks has a row too, so that every scan has the same rows."""
    text = io.StringIO()
    table = csv.writer(text)
    channels = len(scans[0][1].means)
    intensities = ["mean_intensity" + f"_{channel}" * (channels > 1) for channel in range(channels)]
    table.writerow(["scan", "label", "name", *intensities, "voxels", "volume_ml"])
    for scan, volumes in scans:
        for label in sorted({*names, *volumes.counts}):
            count = volumes.counts.get(label, 0)
            volume = f"{count * volumes.voxel_millilitres:.7g}"
            means = [f"{each[label]:.7g}" if label in each else "" for each in volumes.means]
            table.writerow([_as_text(scan), label, _as_text(names.get(label, "")), *means, count, volume])
    with whole_file(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark


def _as_text(name: str) -> str:
    guarded = _FORMULA.sub(r"\1'", name)
    return f"'{guarded}" if guarded == name and _VALUE.fullmatch(name) else guarded
