"""Checks on where a result will go, made before the work starts."""

import contextlib
import os
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._errors import VoxcError
from .._files import MODULE_MEMBERS, whole_file


class _Rehearsal(Exception):
    """Abandons a file that was opened only to see whether it could be."""


def check_destinations(paths: Sequence[Path], sources: Iterable[Path]) -> None:
    """Each path can be written, and is neither a source, nor another of the paths, nor an archive of something else."""
    check_apart(paths, sources)
    for path in paths:
        members = _zip_members(path)
        if not (members >= MODULE_MEMBERS or all(name.endswith(".npy") for name in members)):
            raise VoxcError(
                f"{path} is a zip archive, such as a checkpoint, and not a module, so it is kept; choose another name"
            )
        if not path.is_fifo():  # its reader would take the rehearsal for the end
            with contextlib.suppress(_Rehearsal), whole_file(path):
                raise _Rehearsal


def check_apart(paths: Sequence[Path], sources: Iterable[Path]) -> None:
    """No path is a source, or another of the paths. Sources may be slow to list, so that waits for a path to exist."""
    at_risk = sources if any(map(os.path.exists, paths)) else ()
    taken = {identity(source): f"{source}, which this command reads" for source in at_risk}
    for path in paths:
        if (key := identity(path)) in taken:
            raise VoxcError(f"the output {path} would overwrite {taken[key]}; choose another name")
        taken[key] = "another output"


def check_module_destination(path: Path, sources: Iterable[Path]) -> None:
    """A slip of tab completion must cost nothing. So only a module is replaced, or a damaged one by its ending."""
    members = _zip_members(path)
    is_module = members >= MODULE_MEMBERS
    check_destinations([path], () if is_module else sources)
    if not is_module and path.is_file() and path.stat().st_size and (members or path.suffix.lower() != ".voxc"):
        raise VoxcError(f"{path} exists and is not a module, so it is kept; give -o a new name that ends in .voxc")


def identity(path: Path) -> object:
    """Equal for two paths of one file. Some network drives number no file, and give 0 for each."""
    with contextlib.suppress(OSError):
        if (status := os.stat(path)).st_ino:
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def _zip_members(path: Path) -> set[str]:
    with contextlib.suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                return set(archive.namelist())
    return set()
