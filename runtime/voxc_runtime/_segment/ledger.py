"""Knows which files voxc wrote under names of its own choice, and from what. It replaces no others.

A hidden folder beside the files has a page for each name, with a line of JSON for each file that was written under it.
A line is on the disk before its file is, and none is removed. So whenever a run is killed, the file is on its page.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from .._errors import VoxcError
from .._files import whole_file
from .._formats.dicom_files import is_whole_object
from .._formats.packing import unpacked
from .._formats.volumes import read_volume
from .._system.files import lock_until_closed, write_remedy
from .origin import Origin, digest_of
from .report import Volumes

LEDGER = ".voxc-ledger"
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Fingerprint:
    size: int
    digest: str
    starts: str  # short digests of the first 1, 2, 4, 8 and so on bytes, by which a file that was cut short is known

    @classmethod
    def of(cls, file: BinaryIO) -> "Fingerprint":
        file.seek(0)
        size, digest, starts = 0, hashlib.sha256(), ""
        while chunk := file.read(min((1 << size.bit_length()) - size, _CHUNK_BYTES)):
            digest.update(chunk)
            size += len(chunk)
            starts += digest.hexdigest()[:8] * (size.bit_count() == 1)
        return cls(size, digest.hexdigest(), starts)

    def may_be_the_start_of(self, whole: "Fingerprint") -> bool:
        return self.size < whole.size and whole.starts.startswith(self.starts)


@dataclass(frozen=True)
class Entry:
    origin: Origin
    file: Fingerprint
    volumes: Volumes | None  # if they were measured, so that a later report need not read the scan

    @classmethod
    def parse(cls, line: bytes) -> "Entry":
        fields = json.loads(line)
        if volumes := fields["volumes"]:
            volumes = Volumes(
                _by_label(volumes["counts"]), volumes["voxel_millilitres"], list(map(_by_label, volumes["means"]))
            )
        return cls(Origin(**fields["origin"]), Fingerprint(**fields["file"]), volumes)


@dataclass(frozen=True)
class Slot:
    """A name that voxc chose, and the origin of the file that belongs there. `kind` is as `_kind_of` gives it."""

    path: Path
    origin: Origin
    kind: str = "u"

    def current(self) -> Entry | None:
        """The file's entry if it is whole and of this origin, and None if it is yet to be made."""
        entries, found = _read_entries(self.path), self._fingerprint()
        if found and not self._is_ours(found, entries):
            # With no entry of this origin, only writing will show whether it is the very file that voxc would write.
            is_made = any(entry.origin.gives_the_result_of(self.origin) for entry in entries)
            if is_made or _kind_of(self.path) not in (None, self.kind):
                raise self._foreign(entries)
        return self._entry_of(found, entries)

    @contextlib.contextmanager
    def writing(self, volumes: Volumes | None = None) -> Iterator[BinaryIO]:
        """A file to write, which is entered on the page and then takes the name."""
        with contextlib.ExitStack() as until_named, whole_file(self.path) as file:
            yield file
            self._check_replaceable(file, _read_entries(self.path))  # so that a refusal leaves no page
            page = until_named.enter_context(self._locked_page())
            self._check_replaceable(file, _parse_entries(page))  # another run may have come first
            _append(page, Entry(self.origin, Fingerprint.of(file), volumes))

    def renew(self, entry: Entry, volumes: Volumes | None) -> None:
        """Notes a scan's new place, or its volumes. A folder that is read-only does without."""
        if (renewed := replace(entry, origin=self.origin, volumes=volumes or entry.volumes)) != entry:
            with contextlib.suppress(VoxcError, OSError), self._locked_page() as page:
                _append(page, renewed)

    def is_overtaken(self) -> bool:
        """Whether another run has put its own file here."""
        entries = _read_entries(self.path)
        if all(entry.origin.gives_the_result_of(self.origin) for entry in entries):
            return False
        found = self._fingerprint()
        return any(entry.file == found for entry in entries) and not self._entry_of(found, entries)

    def _fingerprint(self) -> Fingerprint | None:
        """None if there is nothing to lose."""
        if not self.path.exists():
            return None
        if not self.path.is_file():
            raise self._foreign([])
        with self.path.open("rb") as file:
            return found if (found := Fingerprint.of(file)).size else None

    def _entry_of(self, found: Fingerprint | None, entries: list[Entry]) -> Entry | None:
        same = (entry for entry in reversed(entries) if entry.origin.gives_the_result_of(self.origin))
        return next((entry for entry in same if entry.file == found), None)

    def _is_ours(self, found: Fingerprint, entries: list[Entry]) -> bool:
        """Whether voxc wrote it for this scan, or for one that this has replaced. It refuses another scan's."""
        owners = [entry for entry in entries if entry.file == found]
        longer = [entry for entry in entries if found.may_be_the_start_of(entry.file)]
        if not owners and longer and _kind_of(self.path) is None:  # an edit can shorten a file too, but not break it
            owners = longer
        if owners and not any(entry.origin.has_the_subject_of(self.origin) for entry in owners):
            raise VoxcError(
                f"{self.path} was made from another scan of that name, so it is kept; give this one another folder"
            )
        return bool(owners)

    def _check_replaceable(self, file: BinaryIO, entries: list[Entry]) -> None:
        found = self._fingerprint()
        if not found or self._is_ours(found, entries):
            return
        if not (_starts_with(file, self.path) or _unpacks_alike(file, self.path)):
            raise self._foreign(entries)

    def _foreign(self, entries: list[Entry]) -> VoxcError:
        cause = "has changed since voxc wrote it" if entries else "exists, and is not what this run would write"
        return VoxcError(f"{self.path} {cause}, so it is kept; move or delete it, or choose another folder")

    @contextlib.contextmanager
    def _locked_page(self) -> Iterator[BinaryIO]:
        path = _page_of(self.path)
        try:
            path.parent.mkdir(exist_ok=True)
            page = path.open("a+b")
        except OSError as error:
            raise VoxcError(f"cannot write {path}: {error.strerror}; {write_remedy(error)}") from error
        with page:
            lock_until_closed(page)
            yield page


def is_entered(path: Path) -> bool:
    """Whether voxc wrote this very file."""
    with contextlib.suppress(OSError):
        if (entries := _read_entries(path)) and path.is_file():
            with path.open("rb") as file:
                return Fingerprint.of(file) in [entry.file for entry in entries]
    return False


def made_otherwise(paths: Iterable[Path], method: str) -> list[Path]:
    """Those of the files that voxc last wrote by another method."""
    return [path for path in paths if any(entry.origin.method != method for entry in _read_entries(path)[-1:])]


def _by_label(values: dict[str, Any]) -> dict[int, Any]:
    return {int(label): value for label, value in values.items()}


def _page_of(path: Path) -> Path:
    """With no ending, so that no search for scans or results finds it."""
    return path.parent / LEDGER / digest_of(path.name)


def _read_entries(path: Path) -> list[Entry]:
    try:
        with _page_of(path).open("rb") as page:
            return _parse_entries(page)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _parse_entries(page: BinaryIO) -> list[Entry]:
    page.seek(0)
    entries = []
    for line in page.read().split():
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):  # a kill may have torn it
            entries.append(Entry.parse(line))
    return entries


def _append(page: BinaryIO, entry: Entry) -> None:
    page.write(b"\n" + json.dumps(asdict(entry), separators=(",", ":")).encode())
    page.flush()
    os.fsync(page.fileno())


def _starts_with(file: BinaryIO, start: Path) -> bool:
    file.seek(0)
    with start.open("rb") as other:
        return all(chunk == file.read(len(chunk)) for chunk in iter(lambda: other.read(_CHUNK_BYTES), b""))


def _unpacks_alike(file: BinaryIO, other: Path) -> bool:
    """gzip packs the same content differently from one library or processor to the next."""
    file.seek(0)
    with contextlib.suppress(ValueError):
        return other.suffix.lower() in (".gz", ".mgz") and unpacked(other.read_bytes()) == unpacked(file.read())
    return False


def _kind_of(path: Path) -> str | None:
    """The kind of its dtype, "DICOM" for a DICOM result, or None if it cannot be read."""
    if path.suffix.lower() == ".dcm":
        return "DICOM" if is_whole_object(path) else None
    try:
        return str(read_volume([path], "", lambda problem: None)[0].dtype.kind)
    except VoxcError:
        return None
