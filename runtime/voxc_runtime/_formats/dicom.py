"""A folder with one DICOM series. SimpleITK reads each file, and the slices' own positions give their order.

ITK's reader of series is not used: it spreads the slices evenly over any gap, and gives all the first one's type.
"""

import filecmp
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .grid import LEAST_TILT, Grid, tilt
from .itk import itk_reader, unreadable
from .nifti import scan_bytes

_SUFFIXES = (".dcm", ".dicom", ".ima")
_BARE_STARTS = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")  # the first tag of a file with no preamble
# The storage classes that lie beside a series and are no slice: a DICOMDIR, presentation states, raw data and
# segmentations, reports, documents, and radiotherapy's doses, structures and plans.
_NO_SLICE = re.compile(
    rb"\x02\0\x02\0UI..1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(11|66|88|104|481\.[2-9]))(?!\d)", re.DOTALL
)
_PIXEL_DATA = re.compile(rb"\xe0\x7f\x10\0(?:O[BW]\0\0)?(....)", re.DOTALL)
_SAME_PLACE = 1e-3  # mm
_UNEVEN = 0.02  # of the spacing: how far a slice may lie from its place on the grid, for the rounding of positions
_CONVERT = "convert it to NIfTI, as with dcm2niix"


@dataclass(frozen=True)
class _Slice:
    path: Path
    size: tuple[int, ...]
    tags: dict[str, str]

    def numbers(self, tag: str, name: str, count: int) -> Array:
        text = self.tags.get(tag, "")
        try:
            values = np.array([float(word) for word in text.split("\\")])
        except ValueError:
            values = np.array([])
        if len(values) != count or not np.isfinite(values).all():
            found = f"has the {name} '{text}', which is not {count} number(s)" if text else f"has no {name}"
            raise VoxcError(f"{self.path} {found}, so it has no place in a volume; export the series again")
        return values

    @property
    def position(self) -> Array:
        return self.numbers("0020|0032", "Image Position (Patient)", 3)

    @property
    def plane(self) -> Array:
        """The steps to the next column and to the next row. Pixel Spacing has the rows' first."""
        directions = self.numbers("0020|0037", "Image Orientation (Patient)", 6).reshape(2, 3).T
        spacing, lengths = self.numbers("0028|0030", "Pixel Spacing", 2)[::-1], np.linalg.norm(directions, axis=0)
        if spacing.min() <= 0 or np.linalg.norm(np.cross(*directions.T)) < 0.5:
            raise VoxcError(f"{self.path} gives its pixels no size or no two directions; export the series again")
        steps: Array = directions / lengths * spacing
        return steps


def is_slice(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError:
        start = b""
    is_dicom = start[128:132] == b"DICM" or start.startswith(_BARE_STARTS) or path.suffix.lower() in _SUFFIXES
    return is_dicom and not _NO_SLICE.search(start)


def holds_slices(folder: Path) -> bool:
    try:
        return any(map(is_slice, folder.iterdir()))
    except OSError:
        return False


def read_series(folder: Path, warn: Callable[[str], None]) -> tuple[Array, Grid]:
    """As (channels, X, Y, Z), with each slice's own rescaling. Z grows along the slices' normal, as in ITK."""
    slices = [_header(path) for path in sorted(folder.iterdir()) if is_slice(path)]
    if not slices:
        raise VoxcError(f"{folder} holds no DICOM slices; give the folder that they are in")
    _check_one_series(folder, slices)
    plane = _shared_plane(slices)
    normal = np.cross(*plane.T) / np.linalg.norm(np.cross(*plane.T))
    slices = _one_at_each_place(sorted(slices, key=lambda each: float(each.position @ normal)), normal)
    if len(slices) == 1:
        raise VoxcError(f"{folder} holds only one slice, {slices[0].path.name}; give a folder with the whole series")
    axes = np.column_stack([plane, _step(folder, slices, normal)])
    grid = Grid.from_lps(folder, (*slices[0].size[:2], len(slices)), axes, slices[0].position)
    if tilt(axes) >= LEAST_TILT:
        warn(
            f"the slices of {folder} are sheared by {tilt(axes):.1f} degrees, as by a tilted gantry; the model sees "
            "them so, and the result has the same shear, which some viewers ignore"
        )
    return np.stack([_pixels(each) for each in slices], axis=1).transpose(0, 3, 2, 1), grid


def _header(path: Path) -> _Slice:
    _check_whole(path)
    reader = itk_reader(path, "GDCMImageIO")
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise unreadable(path, "DICOM", error) from None
    tags = {key: reader.GetMetaData(key).strip(" \0") for key in reader.GetMetaDataKeys()}
    return _Slice(path, tuple(reader.GetSize()), tags)


def _check_whole(path: Path) -> None:
    """GDCM fills a slice that was cut short with zeros."""
    content, end = scan_bytes(path), 0
    while found := _PIXEL_DATA.search(content, end):  # an icon's come first
        if found[1] == b"\xff" * 4:  # compressed, in pieces up to a delimiter
            end = content.find(b"\xfe\xff\xdd\xe0\0\0\0\0", found.end())
        else:
            end = found.end() + int.from_bytes(found[1], "little")
        if not 0 < end <= len(content):
            raise VoxcError(f"{path} is incomplete: it ends within its pixels; copy it again")


def _check_one_series(folder: Path, slices: Sequence[_Slice]) -> None:
    series: dict[str, list[_Slice]] = {}
    for each in slices:
        series.setdefault(each.tags.get("0020|000e", ""), []).append(each)
    if len(series) > 1:
        listed = ", ".join(
            f"'{members[0].tags.get('0008|103e') or uid}' in {len(members)} file(s) such as {members[0].path.name}"
            for uid, members in list(series.items())[:6]
        )
        raise VoxcError(f"{folder} holds {len(series)} DICOM series ({listed}); give each a folder of its own")
    for each in slices:
        if each.size[2] > 1:
            raise VoxcError(f"{each.path} is a multi-frame DICOM file, with {each.size[2]} frames; {_CONVERT}")
        if "MOSAIC" in each.tags.get("0008|0008", ""):
            raise VoxcError(f"{each.path} is a mosaic of many slices; {_CONVERT}")


def _shared_plane(slices: Sequence[_Slice]) -> Array:
    """Compared with the commonest, so that a message names the odd one."""
    keys = [(each.size, *each.plane.round(2).ravel().tolist()) for each in slices]
    usual = slices[keys.index(Counter(keys).most_common(1)[0][0])]
    plane = usual.plane
    for each in slices:
        if each.size != usual.size:
            difference = f"{format_shape(each.size[:2])} pixels, not {format_shape(usual.size[:2])}"
        elif np.abs(each.plane - plane).max() > 2e-4 * np.abs(plane).max():
            difference = "another orientation or pixel spacing"
        else:
            continue
        raise VoxcError(
            f"{each.path} does not fit {usual.path.name} of its series: it has {difference}; "
            "if it is a localizer or of another stack, move it out of the folder"
        )
    return plane


def _one_at_each_place(slices: Sequence[_Slice], normal: Array) -> list[_Slice]:
    kept = list(slices[:1])
    for each in slices[1:]:
        if (each.position - kept[-1].position) @ normal > _SAME_PLACE:
            kept.append(each)
        elif not filecmp.cmp(each.path, kept[-1].path, shallow=False):  # a copy does no harm
            raise VoxcError(
                f"{kept[-1].path} and {each.path.name} are different slices at the same position, as of several "
                "echoes, phases or times; give each volume a folder of its own"
            )
    return kept


def _step(folder: Path, slices: Sequence[_Slice], normal: Array) -> Array:
    positions = np.array([each.position for each in slices])
    step: Array = (positions[-1] - positions[0]) / (len(slices) - 1)
    length = float(np.linalg.norm(step))
    strays = np.linalg.norm(positions - positions[0] - np.outer(range(len(slices)), step), axis=1)
    if strays.max() > _UNEVEN * length:
        raise VoxcError(_why_uneven(folder, slices, np.diff(positions @ normal), strays))
    # Positions are rounded, and 3.000001 mm would be over nnU-Net's threshold for thick slices where 3 mm is not.
    if np.linalg.norm(np.cross(step, normal)) * (len(slices) - 1) < _UNEVEN * length:
        step = normal * length
    rounded = round(length, 3)
    return step * (rounded / length) if abs(rounded - length) * (len(slices) - 1) < 2 * _SAME_PLACE else step


def _why_uneven(folder: Path, slices: Sequence[_Slice], gaps: Array, strays: Array) -> str:
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    steps, odd = gaps / usual, int(np.abs(gaps - usual).argmax())
    where = f"{slices[odd].path.name} and {slices[odd + 1].path.name} are {gaps[odd]:.4g} mm apart, not {usual:.4g}"
    if np.abs(steps - steps.round()).max() < 0.1 and steps.round().min() == 1 and steps.max() > 1.5:
        missing = int(steps.round().sum()) - len(gaps)
        return f"{missing} slice(s) are missing from {folder}: {where}; copy the whole series again"
    if np.ptp(steps) < _UNEVEN / len(gaps):
        where = f"{slices[int(strays.argmax())].path.name} lies {strays.max():.3g} mm to one side"
    return f"the slices of {folder} are unevenly spaced: {where}; resample the series onto an even grid"


def _pixels(each: _Slice) -> Array:
    """As (channels, rows, columns)."""
    import SimpleITK

    try:
        image = itk_reader(each.path, "GDCMImageIO").Execute()
    except RuntimeError as error:
        raise unreadable(each.path, "DICOM", error) from None
    pixels = np.moveaxis(SimpleITK.GetArrayFromImage(image).reshape(*each.size[1::-1], -1), -1, 0)
    # ITK widens a CT for the values that its rescaling could give, which doubles the memory.
    is_narrow = pixels.dtype == np.int32 and np.array_equal(narrowed := pixels.astype(np.int16), pixels)
    return narrowed if is_narrow else pixels
