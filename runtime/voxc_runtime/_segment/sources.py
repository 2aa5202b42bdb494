"""Which files make up each scan of `voxc segment`, and where its result goes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .._files import user_path
from .._formats.nifti import PAIR_SUFFIX, Grid, half_of_pair, is_nifti, is_nifti_input, read_nifti
from .._formats.npy import read_arrays
from .._terminal.console import print_warning

_CHANNEL_FILE = re.compile(r"(.+)_(\d{4})(\.(?:nii|hdr)(?:\.gz)?|\.npy)", re.IGNORECASE)  # as nnU-Net names them
# What converters, nnU-Net and file managers leave beside scans. macOS leaves ._NAME on a shared drive.
_NO_SCAN = re.compile(r"\._.*|\.DS_Store|\.git.*|Thumbs\.db|.*\.(json|txt|md|csv|tsv|bvals?|bvecs?|pkl|log)", re.I)


@dataclass(frozen=True)
class Scan:
    sources: tuple[Path, ...]
    output: Path

    def read(self, input_name: str) -> tuple[Array, Grid | None]:
        if all(map(is_nifti_input, self.sources)):
            return read_nifti(self.sources)
        if any(map(is_nifti_input, self.sources)):
            raise VoxcError("an array has no grid to compare with a NIfTI file's; give all the channels in one format")
        arrays = [array for path in self.sources for _, array in read_arrays(path, input_name, [input_name])]
        if len(arrays) == 1:
            return arrays[0], None
        if len({array.shape[-3:] for array in arrays}) > 1 or any(not _is_one_volume(array) for array in arrays):
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise VoxcError(f"the channels have shapes {shapes}; give volumes of one size")
        return np.concatenate([array.reshape(-1, *array.shape[-3:]) for array in arrays]), None


def single_scan(sources: Sequence[Path], output: str) -> Scan:
    path = user_path(output)
    if path.is_dir() or output.endswith(os.sep):
        make_folder(path)
        path /= _result_name(sources[0].name)
    if not is_nifti(path) and path.suffix.lower() != ".npy":
        raise VoxcError(f"cannot tell the format of the output {path}; give a name that ends in .nii.gz, .nii or .npy")
    return Scan(tuple(sources), path)


def folder_scans(folders: Sequence[Path], output: Path, channels: int) -> list[Scan]:
    """Several folders hold the channels of each scan under one name."""
    for folder in folders:
        if not folder.is_dir():
            raise VoxcError(f"{folder} is not a folder, and another input is; give only files or only folders")
        if output.exists() and output.samefile(folder):
            raise VoxcError(f"the results would overwrite the scans in {folder}; give -o another folder")
    if not output.is_dir() and _is_scan_name(output.name):
        raise VoxcError(f"a folder of scans gives a folder of results, and {output} names a file; give -o a folder")
    entries = [path for folder in folders for path in sorted(folder.iterdir())]
    found = {path.name for path in entries if _is_scan_name(path.name)}
    # A pair gives way to the file that it was converted to.
    names = sorted(name for name in found if not (PAIR_SUFFIX.search(name) and _result_name(name) in found))
    taken = set(names)
    left_out = ", ".join(f"{path}{os.sep * path.is_dir()}" for path in entries if _is_left_out(path, taken, output))
    remedy = "convert scans to NIfTI, and give the folder that they are in"
    if not names:
        others = f", only {left_out}" if left_out else ""
        raise VoxcError(f"{folders[0]} holds no .nii, .nii.gz, .hdr, .npy or .npz file{others}; {remedy}")
    if left_out:
        print_warning(f"left out {left_out}: other formats, hidden files and subfolders are not read; {remedy}")
    cases = _cases(names, channels) if len(folders) == 1 and channels > 1 else {}
    in_cases = {name for members in cases.values() for name in members}
    groups = [*cases.items(), *((name, [name]) for name in names if name not in in_cases)]
    scans: dict[str, Scan] = {}
    for name, members in sorted(groups):
        scan = Scan(tuple(folder / member for folder in folders for member in members), output / _result_name(name))
        if (other := scans.setdefault(scan.output.name, scan)) is not scan:
            raise VoxcError(f"{other.sources[0]} and {scan.sources[0]} would both give {scan.output}; rename one")
    make_folder(output)
    return list(scans.values())


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VoxcError(f"cannot make the folder {path}: {error.strerror}; choose another") from error


def _cases(names: Sequence[str], channels: int) -> dict[str, list[str]]:
    """CASE_0000.nii.gz, CASE_0001.nii.gz and so on, where there is exactly one for each channel."""
    found: dict[str, dict[int, str]] = {}
    for match in filter(None, map(_CHANNEL_FILE.fullmatch, names)):
        found.setdefault(match[1] + match[3], {})[int(match[2])] = match[0]
    return {case: list(members.values()) for case, members in found.items() if list(members) == list(range(channels))}


def _is_scan_name(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith((".nii", ".nii.gz", ".hdr", ".hdr.gz", ".npy", ".npz"))


def _is_left_out(path: Path, taken: set[str], output: Path) -> bool:
    name = half_of_pair(path, "hdr").name if PAIR_SUFFIX.search(path.name) else path.name
    return not (name in taken or _NO_SCAN.fullmatch(name) or os.path.realpath(path) == os.path.realpath(output))


def _result_name(name: str) -> str:
    name = PAIR_SUFFIX.sub(".nii.gz", name)
    return re.sub(r"\.npz$", ".npy", name, flags=re.IGNORECASE)


def _is_one_volume(array: Array) -> bool:
    return array.ndim in (3, 4) or (array.ndim == 5 and len(array) == 1)
