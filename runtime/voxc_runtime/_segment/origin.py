"""What a result is made from, as digests, which name neither a patient nor a path."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import VoxcError
from .._formats.dicom import dicom_identity
from .._formats.volumes import ending_of, files_of
from .._module import Module
from .options import Options

_REVISION = 1  # raise it when the same module, options and scan come to give another result


@dataclass(frozen=True)
class Origin:
    """Equal methods and equal scans give equal results. A scan that was replaced is still known by its place."""

    method: str
    scan: str
    places: Sequence[str]

    def gives_the_result_of(self, other: "Origin") -> bool:
        return (self.method, self.scan) == (other.method, other.scan)

    def has_the_subject_of(self, other: "Origin") -> bool:
        return self.scan == other.scan or not set(self.places).isdisjoint(other.places)


class ScanFiles:
    """The files of one scan, as they were before it was read."""

    def __init__(self, sources: Sequence[Path]) -> None:
        self._sources, self._files = sources, [files_of(source) for source in sources]
        self.paths = [path for files in self._files for path in files]
        self._stamps = list(map(_stamp, self.paths))

    def content_digest(self) -> str:
        """Of every byte, since a copy changes a file's date and a replacement need not. Slices may have any names."""
        contents = [list(map(_content, files)) for files in self._files]
        return digest_of([sorted(each) if source.is_dir() else each for source, each in zip(self._sources, contents)])

    def check_unchanged(self) -> None:
        for path, stamp in zip(self.paths, self._stamps):
            if _stamp(path) != stamp:
                raise VoxcError(f"{path} changed while it was read; run this again when it is complete")


def method_digest(modules: Sequence[Module], options: Options) -> str:
    """A manifest holds the recipe, and the checksums of the code and the weights. Threads change no result."""
    given = {
        field.name: repr(getattr(options, field.name))
        for field in dataclasses.fields(options)
        if field.name != "threads" and repr(getattr(options, field.name)) != repr(field.default)
    }
    if options.format != "masks":  # the others show in a file's name
        given.pop("format", None)
    return digest_of([_REVISION, [module._contents.manifest for module in modules], given])


def places_of(paths: Sequence[Path], folder: Path) -> list[str]:
    """Where the paths lie: on the machine, and as seen from the folder, which may move along with them.

    A disc or an inbox holds one patient after another under the same path, so DICOM's patient is part of a place.
    """
    patients = list(map(_patient, paths))
    whole = [os.path.join(os.path.realpath(path.absolute().parent), path.name) for path in paths]
    spellings = [whole]
    with contextlib.suppress(ValueError):  # Windows has no way from one drive to another
        spellings.append([os.path.relpath(path, os.path.realpath(folder)) for path in whole])
    return [digest_of([patients, [Path(path).as_posix() for path in each]]) for each in spellings]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _patient(path: Path) -> str | None:
    found = dicom_identity(path) if path.is_dir() or not ending_of(path.name) else None
    return found[0] if found else None


def _content(path: Path) -> str:
    """A pipe can be read only once, so it is like no other. So is a file that its reader will complain of."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return os.urandom(16).hex()


def _stamp(path: Path) -> tuple[int, int] | None:
    return ((status := path.stat()).st_size, status.st_mtime_ns) if os.path.isfile(path) else None
