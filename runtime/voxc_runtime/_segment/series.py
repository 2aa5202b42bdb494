"""How folders of DICOM files nest: which hold one series, and which hold several."""

import os
from collections.abc import Iterator
from pathlib import Path

from .._errors import VoxcError
from .._formats.dicom import dicom_identity, holds_slices, is_multi_frame, is_slice


def is_series(path: Path) -> bool:
    return not path.name.startswith(".") and path.is_dir() and holds_slices(path)


def holds_several_scans(folder: Path) -> bool:
    """Whether its DICOM files are each a whole scan, and not all of one series."""
    numbers = set()
    for path in filter(is_slice, folder.iterdir()):
        if not is_multi_frame(path):
            return False
        numbers.add(_series_number(path))
    return len(numbers) > 1


def holds_another_series(folder: Path) -> bool:
    return any(_series_number(path) != _series_number(folder) for path in folder.iterdir() if is_series(path))


def inner_series(folder: Path) -> Iterator[Path]:
    """The folders of slices below it, at any depth. A file has none."""
    for parent, names, _ in os.walk(folder):
        names[:] = sorted(name for name in names if not name.startswith("."))
        yield from filter(holds_slices, (Path(parent, name) for name in names))


def check_series_is_in_one_folder(source: Path) -> None:
    """Slices that are missing from an end leave no gap by which to notice them."""
    for inner in inner_series(source):
        if (number := _series_number(inner)) and number == _series_number(source):
            raise VoxcError(
                f"{inner} holds slices of the same series as {source}; put them all in one folder, or if they are "
                "copies, move them out of it"
            )


def _series_number(path: Path) -> str | None:
    found = dicom_identity(path)
    return found[1] if found else None
