"""Which files make up each scan, and where its results go."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import VoxcError
from .._files import user_path
from .._formats.dicom import holds_slices, is_certainly_a_slice, is_multi_frame
from .._formats.nifti import PAIR_SUFFIX
from .._formats.volumes import OUTPUT_ENDINGS, RESULT_ENDINGS, ending_of, files_of, is_output, is_picture
from .._terminal.destinations import identity
from .ledger import is_entered
from .options import FORMATS
from .series import holds_another_series, holds_several_scans, inner_series, is_series

_CHANNEL = re.compile(r"(.+)_(\d{4})", re.DOTALL)  # as nnU-Net names them, before the ending
# What converters, nnU-Net, file managers and voxc leave beside scans. macOS leaves ._NAME on a shared drive.
_NO_SCAN = re.compile(
    r"\._.*|\.DS_Store|\.git.*|\.voxc-.*|Thumbs\.db|DICOMDIR|.*\.(json|txt|md|csv|tsv|bvals?|bvecs?|pkl|log)",
    re.IGNORECASE,
)
_DICOM_ENDING = re.compile(r"(?<=.)\.(dcm|dicom|ima)$", re.IGNORECASE)
_HEADERS = (".hdr", ".hdr.gz", ".nhdr", ".mhd")
_MOST_NAMED = 20  # a converted series leaves hundreds of slices


@dataclass(frozen=True)
class Output:
    """A file, or a folder of masks. Under the user's name it replaces what is there, and under voxc's its like."""

    path: Path
    has_voxcs_name: bool

    def absolute(self) -> "Output":
        return Output(self.path.absolute(), self.has_voxcs_name)


@dataclass(frozen=True)
class Scan:
    """Each source is a file, or the folder of a DICOM series."""

    sources: tuple[Path, ...]
    result: Output
    preview: Output | None = None

    @property
    def output(self) -> Path:
        return self.result.path

    def absolute(self) -> "Scan":
        sources = tuple(path.absolute() for path in self.sources)
        return Scan(sources, self.result.absolute(), self.preview and self.preview.absolute())


@dataclass(frozen=True)
class Habits:
    """What the model's training says about the files in a folder."""

    is_case: Callable[[int], bool]  # whether that many files CASE_0000, CASE_0001 and so on are one scan's channels
    takes_pictures: bool  # or else a TIFF or a PNG beside other scans is a screenshot


def is_cohort(sources: Sequence[Path], output: str) -> bool:
    """A folder of DICOM slices is one scan, unless there are more scans in it and `output` can take them all."""
    folders = [source for source in sources if source.is_dir()]
    if not all(map(holds_slices, folders)):
        return True
    return not _names_a_file(user_path(output)) and any(
        _holds_converted_scans(folder)
        or holds_several_scans(folder)
        or (len(sources) == 1 and holds_another_series(folder))
        for folder in folders
    )


def single_scan(sources: Sequence[Path], output: str, preview: str | None, format: str | None) -> Scan:
    result = _masks_folder(output) if format == "masks" else _result_file(sources[0], output, format)
    picture = None if preview is None else _in_folder(preview, _preview_name(result.path))
    if picture and picture.path.suffix.lower() != ".png":
        raise VoxcError(f"a preview is a PNG file; give it a name that ends in .png, not {picture.path}")
    return Scan(tuple(sources), result, picture)


def _masks_folder(output: str) -> Output:
    if _names_a_file(path := user_path(output)):
        raise VoxcError(f"masks are a file for each label, and {path} names one file; give -o a folder")
    return Output(Path(os.path.abspath(path)) if path.name in ("", "..") else path, True)


def _result_file(source: Path, output: str, format: str | None) -> Output:
    result = _in_folder(output, _in_format(_result_name(source), format))
    if not (_is_dcm(result.path) or (is_output(result.path) and not format)):
        problem = f"the format {format} does not fit" if format else "cannot tell the format of"
        raise VoxcError(
            f"{problem} the output {result.path}; give a name that ends in "
            f"{', '.join([*OUTPUT_ENDINGS * (not format), '.dcm'])}, or in {os.sep} for a folder"
        )
    if _is_dcm(result.path) and not result.has_voxcs_name and is_certainly_a_slice(result.path):
        raise VoxcError(f"{result.path} is part of a scan, so it is kept; choose another name")
    return result


def folder_scans(
    folders: Sequence[Path],
    output: Path,
    previews: Path | None,
    format: str | None,
    habits: Habits,
    warn: Callable[[str], None],
) -> list[Scan]:
    """Several folders hold the channels of each scan under one name."""
    _check_folders(folders, output, previews)
    entries = [path for folder in folders for path in sorted(folder.iterdir())]
    found = _scans_among(entries, habits)
    if previews and any(map(is_picture, found.values())) and identity(previews) in map(identity, folders):
        raise VoxcError(f"the next run would take the previews in {previews} for scans; give --preview another folder")
    cases = _cases(list(found.values()), habits.is_case) if len(folders) == 1 else []
    in_cases = {path.name for _, members in cases for path in members}
    groups = [
        *cases,
        *(
            (_result_name(path), tuple(folder / name for folder in folders))
            for name, path in found.items()
            if name not in in_cases
        ),
    ]
    if len(folders) == 1 and found and all(map(Path.is_dir, found.values())) and holds_slices(folders[0]):
        groups.append((_result_name(folders[0]), (folders[0],)))  # a series with others inside it
    scans: dict[str, Scan] = {}
    for name, sources in sorted((_in_format(name, format), sources) for name, sources in groups):
        preview = Output(previews / _preview_name(Path(name)), True) if previews else None
        scan = Scan(sources, Output(output / name, True), preview)
        if (other := scans.setdefault(name, scan)) is not scan:
            raise VoxcError(f"{other.sources[0]} and {scan.sources[0]} would both give {scan.output}; rename one")

    left_out = _left_out(entries, list(scans.values()), [*filter(None, (output, previews))])
    remedy = "convert scans to NIfTI, and give the folder that they are in"
    if not scans:
        others = f", only {left_out}" if left_out else ""
        raise VoxcError(
            f"{folders[0]} holds no .nii, .nii.gz, .nrrd, DICOM or other scan that voxc reads{others}; {remedy}"
        )
    if left_out:
        warn(f"left out {left_out}: other formats, hidden files and subfolders with no slices are not read; {remedy}")
    for folder in filter(None, (output, previews)):
        make_folder(folder)
    return list(scans.values())


def warn_of_inner_series(scans: Sequence[Scan], warn: Callable[[str], None]) -> None:
    sources = dict.fromkeys(source for scan in scans for source in scan.sources)
    if inner := dict.fromkeys(path for source in sources for path in inner_series(source) if path not in sources):
        warn(f"left out {listed(list(inner))}: DICOM slices inside a series' folder; give -i their own folder")


def listed(paths: Sequence[Path]) -> str:
    named = ", ".join(f"{path}{os.sep * path.is_dir()}" for path in paths[:_MOST_NAMED])
    return named + f" and {len(paths) - _MOST_NAMED} more" * (len(paths) > _MOST_NAMED)


def _scans_among(entries: Sequence[Path], habits: Habits) -> dict[str, Path]:
    """The first of each name."""
    found: dict[str, Path] = {}
    for path in entries:
        if _has_a_scans_name(path) or is_series(path) or is_multi_frame(path):
            found.setdefault(path.name, path)
    volumes = {name: path for name, path in found.items() if path.is_dir() or not is_picture(path)}
    if volumes and not habits.takes_pictures:
        found = volumes
    for name, path in list(found.items()):
        is_original = path.is_dir() or ending_of(name) in ("", *_HEADERS)
        if is_original and (twin := found.get(_result_name(path))) and twin.is_file():
            # A series, a pair or a header gives way to the file that it was converted to, but not to its labels.
            del found[twin.name if is_entered(twin) else name]
    return found


def _holds_converted_scans(folder: Path) -> bool:
    return any(_has_a_scans_name(path) and not is_picture(path) and not is_entered(path) for path in folder.iterdir())


def _left_out(entries: Sequence[Path], scans: Sequence[Scan], results: Sequence[Path]) -> str:
    sources = [source for scan in scans for source in scan.sources]
    folders = {path.parent for path in entries}
    read = {file for source in sources if source in folders or not source.is_dir() for file in files_of(source)}
    used, written = read.union(sources), set(map(identity, results))
    return listed(
        [path for path in entries if not (path in used or _NO_SCAN.fullmatch(path.name) or identity(path) in written)]
    )


def _check_folders(folders: Sequence[Path], output: Path, previews: Path | None) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise VoxcError(f"{folder} is not a folder, and another input is; give only files or only folders")
        if identity(output) == identity(folder):
            raise VoxcError(f"the results would overwrite the scans in {folder}; give -o another folder")
    if _names_a_file(output):
        raise VoxcError(
            f"{folders[0]} holds no DICOM slices, so it is a folder of scans and gives a folder of results, "
            f"but {output} names a file; give -o a folder"
        )
    if previews and not previews.is_dir() and previews.suffix.lower() == ".png":
        raise VoxcError(f"each scan of a folder has a preview, and {previews} names a file; give --preview a folder")


def _in_folder(text: str, name: str) -> Output:
    path = user_path(text)
    if not (path.is_dir() or text.endswith((os.sep, "/"))):
        return Output(path, False)
    make_folder(path)
    return Output(path / name, True)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VoxcError(f"cannot make the folder {path}: {error.strerror}; choose another") from error


def _cases(paths: Sequence[Path], is_case: Callable[[int], bool]) -> list[tuple[str, tuple[Path, ...]]]:
    """The name of each case's result, and its channels."""
    found: dict[tuple[str, str], dict[int, Path]] = {}
    for path in paths:
        stem, ending = _stem_and_ending(path)
        if (match := _CHANNEL.fullmatch(stem)) and ending.lower() != ".npz":
            found.setdefault((match[1], ending), {})[int(match[2])] = path
    return [
        (case + _result_ending(ending), tuple(members[number] for number in sorted(members)))
        for (case, ending), members in found.items()
        if sorted(members) == list(range(len(members))) and is_case(len(members))
    ]


def _names_a_file(output: Path) -> bool:
    return not output.is_dir() and (bool(ending_of(output.name)) or _is_dcm(output))


def _is_dcm(path: Path) -> bool:
    return path.suffix.lower() == ".dcm"


def _has_a_scans_name(path: Path) -> bool:
    name = path.name.lower()
    return bool(ending_of(name)) and not name.startswith(".") and not name.endswith(".seg.nrrd")


def _stem_and_ending(path: Path) -> tuple[str, str]:
    """DICOM, in a folder or a file, has no ending that matters."""
    name = Path(os.path.abspath(path)).name
    if path.is_dir():
        return name, ""
    name = PAIR_SUFFIX.sub(".hdr", name)
    if length := len(ending_of(name)):
        return name[:-length], name[-length:]
    return _DICOM_ENDING.sub("", name), ""


def _result_ending(ending: str) -> str:
    written = RESULT_ENDINGS.get(ending.lower(), ".nii.gz")
    return ending if written == ending.lower() else written


def _result_name(source: Path) -> str:
    stem, ending = _stem_and_ending(source)
    return stem + _result_ending(ending)


def _in_format(name: str, format: str | None) -> str:
    return name if format is None else name[: -len(ending_of(name))] + FORMATS[format]


def _preview_name(result: Path) -> str:
    """With the result's ending, since a.nii and a.nrrd are two scans."""
    return f"{result.name}.png"
