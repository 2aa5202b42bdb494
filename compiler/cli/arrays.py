"""A module's inputs and outputs, in .npy, .npz and NIfTI files."""

import contextlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from voxc_runtime import Module, VoxcError
from voxc_runtime._toolchain import (
    Array,
    Grid,
    grid_difference,
    is_nifti,
    is_nifti_input,
    quoted,
    read_arrays,
    read_nifti,
    user_path,
    whole_file,
    write_nifti,
    write_npy,
)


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
            raise VoxcError(f"{text} is neither a file nor NAME=FILE for one of the inputs, which are {quoted(names)}")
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
            f"the module takes {len(names)} array(s), for {quoted(names)}, and got {len(named) + len(unnamed)}; "
            "give -i NAME=FILE.npy for each, or one .npz file with those names"
        )
    named.update(zip(left, unnamed))
    sized = module._at([port.with_every_axis(named[port.name]).shape for port in module._inputs])
    # Converted here, so that an original of another dtype is freed before the run.
    return {port.name: port.as_input(named[port.name]) for port in sized._inputs}, grids


def shared_grid(grids: Sequence[Grid]) -> Grid | None:
    """The grid of a NIfTI output."""
    for grid in grids[1:]:
        if difference := grid_difference(grids[0], grid):
            raise VoxcError(
                f"{grids[0].path} and {grid.path} are on different grids ({difference}), so a NIfTI output has "
                "no one affine; resample one onto the other, or write a .npy file"
            )
    return grids[0] if grids else None


def random_inputs(module: Module) -> dict[str, Array]:
    """Seeded. Integers are 0 or 1, as masks are. If any is an index they are 0, since a table may have one row."""
    choices = 1 if module._manifest.get("index_checks") else 2
    generator = np.random.default_rng(0)
    return {
        spec.name: np.asarray(
            generator.integers(choices, size=spec.shape)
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
            f"the module gives {len(names)} array(s), {quoted(names)}, and there are {len(files)} output file(s); "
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


def write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez, which cannot take an array named "file" or "allow_pickle"."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"
