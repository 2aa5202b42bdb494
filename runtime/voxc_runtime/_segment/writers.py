"""The files that one result becomes: a volume, a DICOM object, or a mask for each label."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .._formats.dicom_rtstruct import write_rtstruct
from .._formats.dicom_seg import write_seg
from .._formats.dicom_series import Segment
from .._formats.grid import Grid
from .._formats.volumes import check_output, write_volume
from .._terminal.console import printable
from .legend import colour, count_labels, slicer_fields
from .options import Options

_NO_FILE_NAME = re.compile(r'[<>:"/\\|?*]|^[. ~-]|[. ]$')  # on some system, or as a hidden file or an option
_DEVICE = re.compile(
    r"^(?=(con|prn|aux|nul|conin\$|conout\$|com[\d¹²³]|lpt[\d¹²³]) *(\.|$))", re.IGNORECASE
)  # Windows'
_LONGEST_NAME_BYTES = 120


class Writer(Protocol):
    """`kind` is what the ledger finds a whole file to be. `is_a_volume` says that it reads back as the result."""

    paths: Sequence[Path]
    kind: str
    is_a_volume: bool

    def check(self, shape: Sequence[int], grid: Grid | None, warn: Callable[[str], None]) -> None:
        """Refuses a scan of this shape whose result could not be written, before the network runs."""

    def write(self, file: BinaryIO, path: Path, result: Array, grid: Grid | None) -> None: ...


def writer_for(output: Path, options: Options, names: Mapping[int, str], threads: int) -> Writer:
    if options.format == "masks":
        return _Masks(output, names, threads)
    if output.suffix.lower() == ".dcm":
        options.check_gives_labels("a DICOM result")
        return _Dicom(output, options.format == "rtstruct", names)
    return _Volume(output, options.gives == "labels", names, threads)


class _Volume:
    is_a_volume = True

    def __init__(self, path: Path, is_labels: bool, names: Mapping[int, str], threads: int) -> None:
        self.paths: Sequence[Path] = [path]
        self.kind, self._names, self._threads = "u" if is_labels else "f", names, threads

    def check(self, shape: Sequence[int], grid: Grid | None, warn: Callable[[str], None]) -> None:
        check_output(self.paths[0], shape, grid)

    def write(self, file: BinaryIO, path: Path, result: Array, grid: Grid | None) -> None:
        has_segments = path.suffix.lower() == ".nrrd" and self.kind == "u"
        fields = slicer_fields(count_labels(result), self._names, result.shape) if has_segments else {}
        write_volume(file, path, result, grid, fields, self._threads)


class _Masks:
    kind, is_a_volume = "u", False

    def __init__(self, folder: Path, names: Mapping[int, str], threads: int) -> None:
        self._labels = {folder / f"{stem}.nii.gz": label for label, stem in file_stems(names).items()}
        self.paths: Sequence[Path] = list(self._labels)
        self._threads = threads

    def check(self, shape: Sequence[int], grid: Grid | None, warn: Callable[[str], None]) -> None:
        check_output(self.paths[0], shape, grid)

    def write(self, file: BinaryIO, path: Path, result: Array, grid: Grid | None) -> None:
        write_volume(file, path, (result == self._labels[path]).view(np.uint8), grid, {}, self._threads)


class _Dicom:
    kind, is_a_volume = "DICOM", False

    def __init__(self, path: Path, has_contours: bool, names: Mapping[int, str]) -> None:
        self.paths: Sequence[Path] = [path]
        self._write = write_rtstruct if has_contours else write_seg
        self._segments = [
            Segment(label, printable(name.strip() or f"label {label}"), tuple(round(255 * c) for c in colour(label)))
            for label, name in sorted(names.items())
        ]

    def check(self, shape: Sequence[int], grid: Grid | None, warn: Callable[[str], None]) -> None:
        if not (grid and grid.series):
            raise VoxcError(
                f"{self.paths[0]} must refer to a DICOM series, and {grid.path if grid else 'an array'} is none; "
                "give the series as the first input, or write another format, such as .nii.gz"
            )
        grid.series.check_referable(warn)

    def write(self, file: BinaryIO, path: Path, result: Array, grid: Grid | None) -> None:
        assert grid and grid.series
        self._write(file, result, grid.series, self._segments)


def file_stems(names: Mapping[int, str]) -> dict[int, str]:
    """The labels' names, as every system takes them. Those that a file system could confuse get their numbers."""
    stems = {label: _file_stem(name) or f"label_{label}" for label, name in names.items()}
    while True:
        keys = [unicodedata.normalize("NFKC", stem).casefold() for stem in stems.values()]
        if not (alike := [label for label, key in zip(stems, keys) if keys.count(key) > 1]):
            return stems
        stems |= {label: f"{stems[label]}_{label}" for label in alike}


def _file_stem(name: str) -> str:
    plain = "".join(each if each.isprintable() else "_" for each in name.strip())
    short = plain.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    return _DEVICE.sub("_", _NO_FILE_NAME.sub("_", short))
