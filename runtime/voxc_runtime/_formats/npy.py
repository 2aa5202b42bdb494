"""NumPy's .npy and .npz files."""

import math
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, BinaryIO

import numpy as np

from .._arrays import Array
from .._errors import VoxcError

_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")


def read_arrays(path: Path, given: str | None, names: Sequence[str]) -> list[tuple[str | None, Array]]:
    """The arrays of a file that the module needs, each with its input if that is known."""
    try:
        with path.open("rb") as file:
            if not file.peek().startswith((np.lib.format.MAGIC_PREFIX, *_ZIP_STARTS)):
                problem = "is not a .npy or .npz file" if file.peek() else "is empty"
                raise VoxcError(f"{path} {problem}; save the array with numpy.save, or give a .nii or .nii.gz file")
            if not file.peek().startswith(_ZIP_STARTS):
                return [(given, _read_npy(file, os.fstat(file.fileno()).st_size))]
            archive, arrays = zipfile.ZipFile(file), []
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            for key, name in _members(path, list(members), given, names).items():
                with archive.open(members[key]) as member:
                    if not member.read(6).startswith(np.lib.format.MAGIC_PREFIX):
                        raise VoxcError(f"{path} is a zip archive, but not of arrays; save them with numpy.savez")
                    arrays.append((name, _read_npy(member, members[key].file_size)))
            return arrays
    except OSError as error:
        raise VoxcError(f"cannot read {path}: {error.strerror or error}; check the path of the input") from error
    except (VoxcError, MemoryError):
        raise
    except Exception as error:  # NumPy passes on whatever zipfile, zlib and its header's parser raise
        if "allow_pickle" in str(error):
            raise VoxcError(f"{path} holds pickled objects, which are unsafe to load; save plain arrays") from error
        raise VoxcError(f"{path} is damaged or incomplete ({error}); save or copy it again") from error


def _read_npy(file: IO[bytes], size: int) -> Array:
    """NumPy would allocate whatever the header asks for, before it finds that the file is too short."""
    npy = np.lib.format
    file.seek(0)
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    held = size - file.tell()
    if not dtype.hasobject and (min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > held):
        raise ValueError(f"its header gives {dtype} of shape {shape}, and {held:,} bytes follow")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _members(path: Path, keys: list[str], given: str | None, names: Sequence[str]) -> Mapping[str, str | None]:
    """Which input each member of a .npz file is for. Others, such as a scan's spacing, are left unread."""
    if matching := [name for name in ([given] if given else names) if name in keys]:
        return {name: name for name in matching}
    if len(keys) == 1:
        return {keys[0]: given}
    if keys and not given and all(re.fullmatch(r"arr_\d+", key) for key in keys):  # numpy.savez(file, a, b)
        return dict.fromkeys(sorted(keys, key=lambda key: int(key[4:])))
    raise VoxcError(
        f"{path} holds {quoted(keys)}, but the module takes {quoted(names)}; save the arrays by those names"
    )


def write_npy(file: BinaryIO, array: Array) -> None:
    # Given a real file, NumPy writes through C's stdio, and misses an error in the last few kilobytes.
    np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)


def quoted(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "nothing"
