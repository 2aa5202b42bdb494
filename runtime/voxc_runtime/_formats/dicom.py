"""One DICOM series, in a folder or in a multi-frame file. Its frames' own positions give their order."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .dicom_files import CONVERT, DicomFile, Frame, is_dicom, is_scan_class, read_attributes, read_file
from .dicom_pixels import read_pixels
from .dicom_series import Series
from .dicom_stack import SAME_PLACE, interpolated, stacking
from .grid import LEAST_TILT, Grid, tilt
from .reading import damaged, scan_bytes

_SCREENSHOTS = "1.2.840.10008.5.1.4.1.1.7."  # secondary captures
_MOST_SCOUTS = 3  # one in each plane


def is_slice(path: Path) -> bool:
    """Whether a file is part of a scan. One that is too damaged to tell is, so that reading it names the damage."""
    if not is_dicom(path):
        return False
    try:
        stored, stated, rows = read_attributes(path, ["MediaStorageSOPClassUID", "SOPClassUID", "Rows"])
    except VoxcError:
        return True
    return not (stored or stated) or is_scan_class(stored or stated, bool(rows))


def is_certainly_a_slice(path: Path) -> bool:
    """An empty or a damaged file is not."""
    try:
        return is_slice(path) and any(read_attributes(path, ["Rows"]))
    except VoxcError:
        return False


def holds_slices(folder: Path) -> bool:
    try:
        return any(map(is_slice, folder.iterdir()))
    except OSError:
        return False


def is_multi_frame(path: Path) -> bool:
    """Whether a file is a whole scan: it has several frames, and is no part of a concatenation."""
    try:
        frames, whole = read_attributes(path, ["NumberOfFrames", "ConcatenationUID"]) if is_slice(path) else ("", "")
    except VoxcError:
        return False
    return frames.isdigit() and int(frames) > 1 and not whole


def dicom_identity(path: Path) -> tuple[str, str] | None:
    """The Patient ID and the Series Instance UID of a file, or of a folder's first slice."""
    try:
        for file in filter(is_slice, sorted(path.iterdir()) if path.is_dir() else [path]):
            patient, series = read_attributes(file, ["PatientID", "SeriesInstanceUID"])
            return patient, series
    except (OSError, VoxcError):
        pass
    return None


def series_files(folder: Path) -> list[Path]:
    """The DICOM files of a folder, and what is left of any slice whose copying stopped before its signature."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file())
    whole = set(filter(is_dicom, paths))
    patterns, lengths = set(map(_numberless, whole)), {(len(path.name), _ending(path)) for path in whole}
    return [
        path
        for path in paths
        if path in whole
        or _numberless(path) in patterns
        or ((len(path.name), _ending(path)) in lengths and re.search(r"\d", path.name) and _is_blank(path))
    ]


def read_series(source: Path, warn: Callable[[str], None], threads: int = 1) -> tuple[Array, Grid]:
    """As (channels, X, Y, Z), with each slice's own rescaling. Z grows along the slices' normal, as in ITK."""
    frames = _scan_frames(source, [read_file(path) for path in (series_files(source) if source.is_dir() else [source])])
    _check_one_series(source, frames)
    frames, plane = _in_one_plane(frames)
    normal = np.cross(*plane.T) / np.linalg.norm(np.cross(*plane.T))
    slices = _one_at_each_place(frames, normal)
    if len(slices) == 1 and source.is_dir():
        raise VoxcError(f"{source} holds only one slice, {slices[0].name}; give a folder with the whole series")
    if len(slices) == 1:
        raise VoxcError(f"{source} is one DICOM file; give the folder that holds its series")
    step, places = stacking(source, slices, normal)
    axes = np.column_stack([plane, step])
    planes = read_pixels(slices, threads)
    if odd := [each for each, pixels in zip(slices, planes) if len(pixels) != len(planes[0])]:
        raise VoxcError(f"only one of {slices[0]} and {odd[0].name} is in colour; move the odd one out of the folder")
    voxels = (np.stack(planes, axis=1) if places is None else interpolated(planes, places)).transpose(0, 3, 2, 1)
    if tilt(axes) >= LEAST_TILT:
        warn(
            f"the slices of {source} are sheared by {tilt(axes):.1f} degrees, as by a tilted gantry; the result has "
            "the same shear, and lies on them voxel for voxel"
        )
    grid = Grid.from_lps(source, "DICOM", voxels.shape[1:], axes, slices[0].position)
    modalities = (slices[0].text("Modality").upper(),) * len(voxels)
    return voxels, dataclasses.replace(grid, modalities=modalities, series=Series.of(slices, axes, places))


def _numberless(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)


def _ending(path: Path) -> str:
    return path.suffix if path.suffix[1:].isalpha() else ""


def _is_blank(path: Path) -> bool:
    try:
        return not scan_bytes(path, 132).rstrip(b"\0DIC")
    except VoxcError:
        return True


def _scan_frames(source: Path, files: Sequence[DicomFile]) -> list[Frame]:
    """Without the screenshots and the localisers, unless there is nothing else."""
    scans = {(file.storage_class, file.series) for file in files if file.frames}
    for file in files:
        if not file.frames and any(file.storage_class == kind and uid.startswith(file.series) for kind, uid in scans):
            raise damaged(file.path, "DICOM", "it has no pixels, and the other slices of its series do")
    frames = [(file, frame) for file in files for frame in file.frames]
    if not frames and (cut := [file for file in files if is_scan_class(file.storage_class, False)]):
        raise damaged(cut[0].path, "DICOM", "it has no pixels")
    if not frames:
        raise VoxcError(f"{source} holds no DICOM slices; give the folder that they are in")
    _check_concatenations([frame for _, frame in frames])
    kept = [
        frame
        for file, frame in frames
        if "LOCALIZER" not in frame.kind
        and (frame.values["ImagePositionPatient"] or not f"{file.storage_class}.".startswith(_SCREENSHOTS))
    ]
    return kept or [frame for _, frame in frames]


def _check_concatenations(frames: Sequence[Frame]) -> None:
    """A large multi-frame object may be split among files, which are numbered from 1."""
    for parts in _grouped([frame for frame in frames if frame.values["ConcatenationUID"]], "ConcatenationUID"):
        found = {frame.number("InConcatenationNumber") for frame in parts}
        total = np.nanmax([0, *found, parts[0].number("InConcatenationTotalNumber")])
        if len(found) < total:
            raise VoxcError(
                f"{parts[0].path} is one of {total:.0f} files that make up a scan, and {total - len(found):.0f} "
                "of them are missing; give a folder that holds them all"
            )


def _grouped(frames: Sequence[Frame], keyword: str) -> list[list[Frame]]:
    groups: dict[str, list[Frame]] = {}
    for frame in frames:
        groups.setdefault(frame.text(keyword), []).append(frame)
    return list(groups.values())


def _check_one_series(source: Path, frames: Sequence[Frame]) -> None:
    series = _grouped(frames, "SeriesInstanceUID")
    if len(series) > 1:
        listed = ", ".join(
            f"'{first.text('SeriesDescription') or first.text('SeriesInstanceUID')}' in "
            f"{len({frame.path for frame in (first, *others)})} file(s) such as {first.path.name}"
            for first, *others in series[:6]
        )
        raise VoxcError(f"{source} holds {len(series)} DICOM series ({listed}); give each a folder of its own")
    for frame in frames:
        if "MOSAIC" in frame.values["ImageType"]:
            raise VoxcError(f"{frame} is a mosaic of many slices; {CONVERT}")


def _in_one_plane(frames: Sequence[Frame]) -> tuple[list[Frame], Array]:
    """The frames in the commonest plane, and that plane. Only the scouts that show where they lie may be in others."""
    planes = [frame.plane for frame in frames]
    keys = [(frame.size, *plane.round(2).ravel().tolist()) for frame, plane in zip(frames, planes)]
    chosen = keys.index(Counter(keys).most_common(1)[0][0])
    usual, plane = frames[chosen], planes[chosen]
    normal, limit = np.cross(*plane.T), 2e-4 * np.abs(plane).max()
    fits = [frame.size == usual.size and np.abs(other - plane).max() <= limit for frame, other in zip(frames, planes)]
    has_few_others = fits.count(False) <= min(_MOST_SCOUTS, fits.count(True) - 1)
    for frame, other, is_fitting in zip(frames, planes, fits):
        is_across = np.linalg.norm(normal @ other) > 0.5 * np.linalg.norm(normal) * np.linalg.norm(other, axis=0).min()
        is_apart = frame.kind != usual.kind or frame.text("StackID") != usual.text("StackID")
        if is_fitting or (has_few_others and is_across and is_apart):
            continue
        sizes = f"{format_shape(frame.size)} pixels, not {format_shape(usual.size)}"
        remedy = "if it is a localizer or of another stack, move it out of the folder"
        raise VoxcError(
            f"{frame} does not fit {usual.name} of its series: it has "
            f"{sizes if frame.size != usual.size else 'another orientation or pixel spacing'}; "
            + (f"the file has several stacks, so {CONVERT}" if frame.path == usual.path else remedy)
        )
    return [frame for frame, is_fitting in zip(frames, fits) if is_fitting], plane


def _one_at_each_place(frames: Sequence[Frame], normal: Array) -> list[Frame]:
    """In order along the normal. A slice that was sent twice has the same values, whatever else its files say."""
    heights = np.array([frame.position @ normal for frame in frames])
    order = np.argsort(heights, kind="stable")
    places = np.cumsum(np.diff(heights[order], prepend=heights.min()) > SAME_PLACE)
    is_shared = np.bincount(places)[places] > 1
    shared, seen = [frames[index] for index in order[is_shared]], dict[int, tuple[Frame, bytes]]()
    for number, pixels in enumerate(read_pixels(shared) if shared else ()):
        frame, digest = shared[number], hashlib.sha256(pixels.astype(np.float64).tobytes()).digest()
        first, first_digest = seen.setdefault(places[is_shared][number], (frame, digest))
        if digest != first_digest:
            remedy = "give each volume a folder of its own" if frame.path != first.path else CONVERT
            raise VoxcError(
                f"{first} and {frame.name} are different slices at the same position, as of several echoes, phases "
                f"or times; {remedy}"
            )
    return [frames[index] for index in order[np.unique(places, return_index=True)[1]]]
