"""A module's inputs and outputs, in .npy, .npz and NIfTI files."""

import contextlib
import math
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, BinaryIO

import numpy as np

from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import Array, user_path, whole_file

from .nifti import Grid, grid_difference, is_nifti, is_nifti_input, read_nifti, write_nifti

_ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")


def split_name(text: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """NAME=FILE, or a file alone. Both a name and a path may hold '='."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(name + "="):
            return name, user_path(text.removeprefix(name + "="))
    return None, user_path(text)


def read_inputs(texts: Sequence[str], module: Module) -> dict[str, Array]:
    return read_inputs_and_grids(texts, module)[0]


def read_inputs_and_grids(texts: Sequence[str], module: Module) -> tuple[dict[str, Array], list[Grid]]:
    """Arrays with no name go to the inputs that are left, in order. NIfTI files for one input are its channels."""
    names = [spec.name for spec in module.inputs]
    channels: dict[str, list[Path]] = {}
    grids: list[Grid] = []
    named: dict[str, Array] = {}
    unnamed: list[Array] = []

    def take(name: str | None, array: Array) -> None:
        if name is None:
            unnamed.append(array)
        elif named.setdefault(name, array) is not array:
            raise VoxcError(f"the input '{name}' is given twice; give each input once")

    def take_nifti(name: str | None, paths: Sequence[Path]) -> None:
        array, grid = read_nifti(paths)
        grids.append(grid)
        take(name, array[0] if len(array) == 1 else array)

    for text in texts:
        given, path = split_name(text, names)
        if not given and "=" in text and not path.exists():
            raise VoxcError(f"{text} is neither a file nor NAME=FILE for one of the inputs, which are {_list(names)}")
        if not is_nifti_input(path):
            for name, array in read_arrays(path, given, names):
                take(name, array)
        elif given or len(names) == 1:
            channels.setdefault(given or names[0], []).append(path)
        else:
            take_nifti(None, [path])
    for name, paths in channels.items():
        take_nifti(name, paths)
    left = [name for name in names if name not in named]
    if len(unnamed) != len(left):
        raise VoxcError(
            f"the module takes {len(names)} array(s), for {_list(names)}, and got {len(named) + len(unnamed)}; "
            "give -i NAME=FILE.npy for each, or one .npz file with those names"
        )
    named.update(zip(left, unnamed))
    # Converted here, so that an original of another dtype is freed before the run.
    return {port.name: port.as_input(named[port.name]) for port in module._inputs}, grids


def shared_grid(grids: Sequence[Grid]) -> Grid | None:
    """The grid of a NIfTI output."""
    for grid in grids[1:]:
        if difference := grid_difference(grids[0], grid):
            raise VoxcError(
                f"{grids[0].path} and {grid.path} are on different grids ({difference}), so a NIfTI output has "
                "no one affine; resample one onto the other, or write a .npy file"
            )
    return grids[0] if grids else None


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
    raise VoxcError(f"{path} holds {_list(keys)}, but the module takes {_list(names)}; save the arrays by those names")


def random_inputs(module: Module) -> dict[str, Array]:
    """Seeded. Integers are 0 or 1, which are valid as masks and as most indices."""
    generator = np.random.default_rng(0)
    return {
        spec.name: np.asarray(
            generator.integers(2, size=spec.shape)
            if np.dtype(spec.dtype).kind in "biu"
            else generator.standard_normal(spec.shape, np.float64 if spec.dtype == "float64" else np.float32),
            spec.dtype,
        )
        for spec in module.inputs
    }


def plan_outputs(texts: Sequence[str], module: Module) -> list[tuple[Path, list[str]]]:
    """Each file, with the outputs that it will hold."""
    names = [spec.name for spec in module.outputs]
    files = [split_name(text, names) for text in texts]
    for _, path in files:
        if path.suffix.lower() not in (".npy", ".npz") and not is_nifti(path):
            raise VoxcError(
                f"cannot tell the format of the output {path}; give a name that ends in .npy, .npz, .nii or .nii.gz"
            )
    left = [name for name in names if name not in dict(files)]
    unnamed = [path for name, path in files if name is None]
    plan = [(path, [name]) for name, path in files if name is not None]
    if len(unnamed) == 1 and left and _is_npz(unnamed[0]):
        return [*plan, (unnamed[0], left)]
    if unnamed and len(unnamed) != len(left):
        raise VoxcError(
            f"the module gives {len(names)} array(s), {_list(names)}, and there are {len(files)} output file(s); "
            "give -o NAME=FILE.npy for each that you want, or one .npz file for all"
        )
    return plan + [(path, [name]) for path, name in zip(unnamed, left)]


def write_outputs(plan: Sequence[tuple[Path, list[str]]], outputs: Mapping[str, Array], grid: Grid | None) -> None:
    """No file is replaced until all have been written."""
    with contextlib.ExitStack() as stack:
        for path, names in plan:
            file = stack.enter_context(whole_file(path))
            if _is_npz(path):
                write_npz(file, {name: outputs[name] for name in names})
            elif is_nifti(path):
                write_nifti(file, path, outputs[names[0]], grid)
            else:
                write_npy(file, outputs[names[0]])
            file.flush()


def write_npy(file: BinaryIO, array: Array) -> None:
    # Given a real file, NumPy writes through C's stdio, and misses an error in the last few kilobytes.
    np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)


def write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez, which cannot take an array named "file" or "allow_pickle"."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _list(names: Sequence[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "nothing"
