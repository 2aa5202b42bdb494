"""Checks on where a result will go, made before the work starts."""

import contextlib
import os
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._errors import VoxcError
from .._files import whole_file


class _Rehearsal(Exception):
    """Abandons a file that was opened only to see whether it could be."""


def check_destinations(paths: Sequence[Path], sources: Iterable[Path]) -> None:
    """Each path can be written, and is neither a source nor another of the paths."""
    taken = {_identity(source): f"{source}, which this command reads" for source in sources}
    for path in paths:
        if (identity := _identity(path)) in taken:
            raise VoxcError(f"the output {path} would overwrite {taken[identity]}; give -o another name")
        taken[identity] = "another output"
        if not path.is_fifo():  # its reader would take the rehearsal for the end
            with contextlib.suppress(_Rehearsal), whole_file(path):
                raise _Rehearsal


def check_module_destination(path: Path, model: Path) -> None:
    check_destinations([path], [model])
    # A slip of tab completion must not cost the model's external weights, or a target file.
    if path.suffix.lower() != ".voxc" and path.is_file() and path.stat().st_size and not zipfile.is_zipfile(path):
        raise VoxcError(f"{path} exists and is not a module, so it is kept; give -o a name that ends in .voxc")


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
