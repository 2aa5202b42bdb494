"""Which files make up each scan, and where its results go."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import VoxcError
from .._files import user_path
from .._formats.dicom import holds_slices
from .._formats.nifti import PAIR_SUFFIX, half_of_pair
from .._formats.volumes import is_output

_SUFFIX = r"\.(?:(?:nii|hdr)(?:\.gz)?|np[yz]|nrrd|nhdr|mh[ad])"
_SCAN_FILE = re.compile(rf"[^.].*{_SUFFIX}", re.IGNORECASE | re.DOTALL)
_CHANNEL_FILE = re.compile(rf"(.+)_(\d{{4}})((?!\.npz){_SUFFIX}|)", re.IGNORECASE)  # as nnU-Net names them
# What converters, nnU-Net and file managers leave beside scans. macOS leaves ._NAME on a shared drive.
_NO_SCAN = re.compile(
    r"\._.*|\.DS_Store|\.git.*|Thumbs\.db|DICOMDIR|.*\.(json|txt|md|csv|tsv|bvals?|bvecs?|pkl|log)", re.IGNORECASE
)
_DETACHED = re.compile(r"\.z?raw(\.gz)?$", re.IGNORECASE)  # the voxels of a .mhd or a .nhdr
_MOST_NAMED = 20  # a converted series leaves hundreds of slices
_WRITTEN_AS = {".npz": ".npy", ".nhdr": ".nrrd", ".mhd": ".mha"}


@dataclass(frozen=True)
class Scan:
    """Each source is a file, or the folder of a DICOM series."""

    sources: tuple[Path, ...]
    output: Path
    preview: Path | None = None

    @property
    def is_labelled(self) -> bool:
        """A result is written whole or not at all, so one that exists is finished."""
        return _exists(self.output)

    @property
    def lacks_preview(self) -> bool:
        return self.preview is not None and not _exists(self.preview)


def is_cohort(source: Path, output: str) -> bool:
    """A folder of DICOM slices is one scan. Where a converter has left its files among them, those are the scans."""
    if not source.is_dir():
        return False
    if not holds_slices(source):
        return True
    return not _names_a_file(user_path(output)) and any(_is_scan_name(path.name) for path in source.iterdir())


def single_scan(sources: Sequence[Path], output: str, preview: str | None) -> Scan:
    path = _in_folder(output, _result_name(sources[0].name or sources[0].resolve().name, sources[0].is_dir()))
    if not is_output(path):
        raise VoxcError(
            f"cannot tell the format of the output {path}; give a name that ends in .nii.gz, .nii, .nrrd, .mha or "
            f".npy, or in {os.sep} for a folder"
        )
    picture = None if preview is None else _in_folder(preview, _preview_name(path))
    if picture and picture.suffix.lower() != ".png":
        raise VoxcError(f"a preview is a PNG file; give it a name that ends in .png, not {picture}")
    return Scan(tuple(sources), path, picture)


def folder_scans(
    folders: Sequence[Path],
    output: Path,
    previews: Path | None,
    is_case: Callable[[int], bool],
    warn: Callable[[str], None],
) -> list[Scan]:
    """Several folders hold the channels of each scan under one name.

    `is_case` says whether that many files CASE_0000, CASE_0001 and so on are the channels of one scan.
    """
    _check_folders(folders, output, previews)
    entries = [path for folder in folders for path in sorted(folder.iterdir())]
    series = {path.name for path in entries if path.is_dir() and path.name[0] != "." and holds_slices(path)}
    found = series | {path.name for path in entries if _is_scan_name(path.name)}
    results = {name: _result_name(name, name in series) for name in found}
    # A pair, a header or a series gives way to the file that it was converted to.
    names = sorted(name for name, result in results.items() if not _is_converted(name, result, found))
    taken = set(names)
    own = {os.path.realpath(path) for path in (output, previews) if path}
    unread = [f"{path}{os.sep * path.is_dir()}" for path in entries if _is_left_out(path, taken, own)]
    left_out = ", ".join(unread[:_MOST_NAMED]) + f" and {len(unread) - _MOST_NAMED} more" * (len(unread) > _MOST_NAMED)
    remedy = "convert scans to NIfTI, and give the folder that they are in"
    if not names:
        others = f", only {left_out}" if left_out else ""
        raise VoxcError(f"{folders[0]} holds no .nii, .nii.gz, .hdr, .nrrd, .mha, .npy or DICOM scan{others}; {remedy}")
    if left_out:
        warn(f"left out {left_out}: other formats, hidden files and subfolders with no slices are not read; {remedy}")
    cases = _cases(names, is_case) if len(folders) == 1 else {}
    in_cases = {name for members in cases.values() for name in members}
    groups = [*cases.items(), *((name, [name]) for name in names if name not in in_cases)]
    scans: dict[str, Scan] = {}
    for name, members in sorted(groups):
        result = output / _result_name(name, members[0] in series)
        sources = tuple(folder / member for folder in folders for member in members)
        scan = Scan(sources, result, previews and previews / _preview_name(result))
        if (other := scans.setdefault(result.name, scan)) is not scan:
            raise VoxcError(f"{other.sources[0]} and {scan.sources[0]} would both give {scan.output}; rename one")
    for folder in filter(None, (output, previews)):
        _make_folder(folder)
    return list(scans.values())


def _check_folders(folders: Sequence[Path], output: Path, previews: Path | None) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise VoxcError(f"{folder} is not a folder, and another input is; give only files or only folders")
        if output.exists() and output.samefile(folder):
            raise VoxcError(f"the results would overwrite the scans in {folder}; give -o another folder")
    if _names_a_file(output):
        raise VoxcError(
            f"{folders[0]} holds no DICOM slices, so it is a folder of scans and gives a folder of results, "
            f"but {output} names a file; give -o a folder"
        )
    if previews and not previews.is_dir() and previews.suffix.lower() == ".png":
        raise VoxcError(f"each scan of a folder has a preview, and {previews} names a file; give --preview a folder")


def _in_folder(text: str, name: str) -> Path:
    path = user_path(text)
    if path.is_dir() or text.endswith(os.sep):
        _make_folder(path)
        path /= name
    return path


def _make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VoxcError(f"cannot make the folder {path}: {error.strerror}; choose another") from error


def _cases(names: Sequence[str], is_case: Callable[[int], bool]) -> dict[str, list[str]]:
    found: dict[str, dict[int, str]] = {}
    for match in filter(None, map(_CHANNEL_FILE.fullmatch, names)):
        found.setdefault(match[1] + match[3], {})[int(match[2])] = match[0]
    return {
        case: list(members.values())
        for case, members in found.items()
        if list(members) == list(range(len(members))) and is_case(len(members))
    }


def _exists(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _names_a_file(output: Path) -> bool:
    return not output.is_dir() and bool(_SCAN_FILE.fullmatch(output.name))


def _is_scan_name(name: str) -> bool:
    return bool(_SCAN_FILE.fullmatch(name)) and not name.lower().endswith(".seg.nrrd")


def _is_converted(name: str, result: str, found: set[str]) -> bool:
    return result != name and result in found and not name.lower().endswith(".npz")


def _is_left_out(path: Path, taken: set[str], own: set[str]) -> bool:
    names = [half_of_pair(path, "hdr").name if PAIR_SUFFIX.search(path.name) else path.name]
    names += [_DETACHED.sub(suffix, path.name) for suffix in (".mhd", ".nhdr")]
    return not (taken.intersection(names) or _NO_SCAN.fullmatch(path.name) or os.path.realpath(path) in own)


def _result_name(name: str, is_series: bool) -> str:
    if is_series:
        return f"{name}.nii.gz"
    stem, suffix = os.path.splitext(PAIR_SUFFIX.sub(".nii.gz", name))
    return stem + _WRITTEN_AS.get(suffix.lower(), suffix)


def _preview_name(result: Path) -> str:
    """With the result's ending, since a.nii and a.nrrd are two scans."""
    return f"{result.name}.png"
