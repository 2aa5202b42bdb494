"""The volume of each label, as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._files import whole_file

# Where a spreadsheet would start a formula. In many countries it splits a line at semicolons.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")
# What it would take for a number, a time, a date or a truth value: 007, 1-2, 3e5, 5 pm, SEPT2.
_MONTH = "(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_VALUE = re.compile(rf"(?=.*\d)([\W\d]|e|[ap]m|{_MONTH})+|\s*(true|false|#.*)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Volumes:
    """Of one scan."""

    counts: Mapping[int, int]
    voxel_millilitres: float


def write_report(path: Path, scans: Iterable[tuple[str, Volumes]], names: Mapping[int, str]) -> None:
    """A label that a scan lacks has a row too, so that every scan has the same rows."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["scan", "label", "name", "voxels", "volume_ml"])
    for scan, volumes in scans:
        for label in sorted({*names, *volumes.counts}):
            count = volumes.counts.get(label, 0)
            volume = f"{count * volumes.voxel_millilitres:.7g}"
            table.writerow([_as_text(scan), label, _as_text(names.get(label, "")), count, volume])
    with whole_file(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))  # Excel needs the mark


def _as_text(name: str) -> str:
    guarded = _FORMULA.sub(r"\1'", name)
    return f"'{guarded}" if guarded == name and _VALUE.fullmatch(name) else guarded
