"""What one DICOM file holds, by pydicom: its frames, and where each says that it lies."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .reading import damaged, scan_bytes

CONVERT = "convert it to NIfTI, as with dcm2niix"
_SUFFIXES = (".dcm", ".dicom", ".ima")
_BARE_STARTS = (b"\x02\0\0\0UL", b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")  # of a file with no preamble
_STORAGE = "1.2.840.10008.5.1.4.1.1."
_NO_SCANS = (f"{_STORAGE}66.", f"{_STORAGE}481.2.")  # segmentations and doses, which have pixels all the same
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_UNDEFINED_LENGTH, _DELIMITER = 0xFFFFFFFF, b"\xfe\xff\xdd\xe0"
_LONGEST_VALUE = 1024  # bytes; longer values are read only when they are used
# The functional groups in which an enhanced file keeps what a classic one has at its top.
_GROUPS = {
    "ImagePositionPatient": ("PlanePositionSequence",),
    "ImageOrientationPatient": ("PlaneOrientationSequence",),
    "PixelSpacing": ("PixelMeasuresSequence",),
    "SliceThickness": ("PixelMeasuresSequence",),
    "RescaleSlope": ("PixelValueTransformationSequence",),
    "RescaleIntercept": ("PixelValueTransformationSequence",),
    "InStackPositionNumber": ("FrameContentSequence",),
    "StackID": ("FrameContentSequence",),
    "FrameType": ("CTImageFrameTypeSequence", "MRImageFrameTypeSequence", "PETFrameTypeSequence"),
}
_CONVERTED = ("UnassignedPerFrameConvertedAttributesSequence", "UnassignedSharedConvertedAttributesSequence")
_OF_THE_FILE = (
    *("PatientID", "SeriesInstanceUID", "SeriesDescription", "Modality", "ImageType", "InstanceNumber"),
    *("ConcatenationUID", "InConcatenationNumber", "InConcatenationTotalNumber"),
)


@dataclass(frozen=True)
class Frame:
    """One picture of a file. `values` has the words of each attribute, by its keyword."""

    path: Path
    index: int | None  # among several in its file
    size: tuple[int, int]  # columns and rows
    values: dict[str, list[str]]

    @property
    def name(self) -> str:
        return self.path.name + self._suffix

    def __str__(self) -> str:
        return f"{self.path}{self._suffix}"

    @property
    def _suffix(self) -> str:
        return "" if self.index is None else f" (frame {self.index + 1})"

    def text(self, keyword: str) -> str:
        return "\\".join(self.values[keyword])

    def number(self, keyword: str) -> float:
        """NaN where the attribute is missing, or is no number."""
        numbers = _numbers(self.values[keyword][:1])
        return float(numbers[0]) if numbers.size else np.nan

    @property
    def kind(self) -> list[str]:
        return self.values["FrameType"] or self.values["ImageType"]

    @property
    def position(self) -> Array:
        return self._needed("ImagePositionPatient", "Image Position (Patient)", 3)

    @property
    def plane(self) -> Array:
        """The steps to the next column and to the next row. Pixel Spacing has the rows' first."""
        directions = self._needed("ImageOrientationPatient", "Image Orientation (Patient)", 6).reshape(2, 3).T
        spacing, lengths = self._needed("PixelSpacing", "Pixel Spacing", 2)[::-1], np.linalg.norm(directions, axis=0)
        if spacing.min() <= 0 or np.linalg.norm(np.cross(*directions.T)) < 0.5:
            raise VoxcError(f"{self} gives its pixels no size or no two directions; export the series again")
        steps: Array = directions / lengths * spacing
        return steps

    @property
    def rescaling(self) -> tuple[float, float]:
        """The slope and the intercept. A slope of 0 is a scanner's way to give none."""
        slope, intercept = (
            float(self._needed(f"Rescale{word}", f"Rescale {word}", 1)[0]) if self.values[f"Rescale{word}"] else 0
            for word in ("Slope", "Intercept")
        )
        return slope or 1, intercept

    def _needed(self, keyword: str, name: str, count: int) -> Array:
        numbers, text = _numbers(self.values[keyword]), self.text(keyword)
        if len(numbers) != count or not np.isfinite(numbers).all():
            found = f"has the {name} '{text}', which is not {count} number(s)" if text else f"has no {name}"
            raise VoxcError(f"{self} {found}, so it has no place in a volume; export the series again")
        return numbers


@dataclass(frozen=True)
class DicomFile:
    """A file has no frames if it is no scan, or if it ends before its pixels."""

    path: Path
    storage_class: str
    series: str
    frames: Sequence[Frame]


def is_dicom(path: Path) -> bool:
    if path.name.startswith(".") or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        start = b""
    return start[128:] == b"DICM" or start.startswith(_BARE_STARTS) or path.suffix.lower() in _SUFFIXES


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Around any use of pydicom, which warns of each long name and odd UID, and parses a value when it is used."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        try:
            yield
        except (VoxcError, MemoryError):
            raise
        except Exception as error:  # pydicom passes on whatever struct, zlib and the decoders raise
            raise damaged(path, "DICOM", error) from None


def read_attributes(path: Path, keywords: Sequence[str]) -> list[str]:
    """Some attributes at the top of a file, as text. Nothing after the last of them is parsed."""
    from pydicom.filereader import read_partial
    from pydicom.tag import Tag

    last = max(map(Tag, keywords))
    with parsing(path), path.open("rb") as file:
        dataset = read_partial(file, lambda tag, *_: tag > last, _LONGEST_VALUE, force=True)
        return ["\\".join(_words(dataset.get(each) or dataset.file_meta.get(each))) for each in keywords]


def is_scan_class(storage_class: str, has_rows: bool) -> bool:
    """Whether files of this class are pictures of a patient. A maker's private class is, if the file has rows."""
    from pydicom.uid import UID

    name = UID(storage_class, validation_mode=0).name
    is_picture = has_rows if name == storage_class else "Image" in name or name.startswith(("Parametric", "Enhanced"))
    return is_picture and not f"{storage_class}.".startswith(_NO_SCANS) and " SR " not in name


def read_file(path: Path) -> DicomFile:
    import pydicom

    scan_bytes(path, 64)
    storage_class, syntax = read_attributes(path, ["MediaStorageSOPClassUID", "TransferSyntaxUID"])
    if syntax and not is_scan_class(storage_class, has_rows=True):  # the syntax comes later, so the class is whole
        return DicomFile(path, storage_class, "", [])
    with parsing(path):
        dataset = pydicom.dcmread(path, defer_size=_LONGEST_VALUE, force=True)
        storage_class = storage_class or str(dataset.get("SOPClassUID") or "")
        if not len(dataset) or not (storage_class or "Rows" in dataset):
            raise damaged(path, "DICOM")
        pixels = next((keyword for keyword in _PIXELS if keyword in dataset), None)
        has_frames = pixels and is_scan_class(storage_class, "Rows" in dataset) and _has_pixels(path, dataset, pixels)
        frames = _frames(path, dataset) if has_frames else []
        return DicomFile(path, storage_class, str(dataset.get("SeriesInstanceUID") or ""), frames)


def is_whole_object(path: Path) -> bool:
    """Whether it is a DICOM file that does not end within a value."""
    import pydicom

    with contextlib.suppress(VoxcError), parsing(path):
        dataset: Any = pydicom.dcmread(path, defer_size=_LONGEST_VALUE)
        last = dataset.get_item(max(dataset.keys()), keep_deferred=True)
        return (
            not last.is_raw or last.length == _UNDEFINED_LENGTH or last.value_tell + last.length <= path.stat().st_size
        )
    return False


def _has_pixels(path: Path, dataset: Any, keyword: str) -> bool:
    from pydicom.uid import DeflatedExplicitVRLittleEndian

    element, size = dataset.get_item(keyword, keep_deferred=True), path.stat().st_size
    if dataset.file_meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        is_cut = False  # zlib has noticed
    elif element.length == _UNDEFINED_LENGTH:  # pydicom has found the delimiter's tag, and its length must follow
        with path.open("rb") as file:
            file.seek(size - 7)
            is_cut = _DELIMITER in file.read()
    else:
        is_cut = element.value_tell + element.length > size
    if is_cut:
        raise VoxcError(f"{path} is incomplete: it ends within its pixels; copy it again")
    return bool(element.length)


def _frames(path: Path, dataset: Any) -> list[Frame]:
    count, size = int(dataset.get("NumberOfFrames") or 1), (int(dataset.Columns), int(dataset.Rows))
    values = {keyword: _words(dataset.get(keyword)) for keyword in (*_OF_THE_FILE, *_GROUPS)}
    for keyword in ("SOPClassUID", "SOPInstanceUID"):  # an anonymiser may leave only the second copy
        values[keyword] = _words(dataset.get(keyword) or dataset.file_meta.get(f"MediaStorage{keyword}"))
    for group in dataset.get("SharedFunctionalGroupsSequence") or ():
        values |= _in_group(group)
    groups = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    if len(groups) == count:
        differences = [_in_group(group) for group in groups]
    elif count == 1:
        differences = [{}]
    elif "RECON TOMO" in values["ImageType"] and not groups:
        differences = _tomogram(dataset, count)
    else:
        differences = []
    if not differences:
        raise VoxcError(f"{path} is a multi-frame DICOM file that does not place each of its {count} frames; {CONVERT}")
    return [Frame(path, index if count > 1 else None, size, values | each) for index, each in enumerate(differences)]


def _in_group(group: Any) -> dict[str, list[str]]:
    """The attributes that one item of the shared or the per-frame functional groups has."""
    converted = [item for name in _CONVERTED for item in group.get(name) or ()]
    found = {}
    for keyword, names in _GROUPS.items():
        for item in (*converted, *(item for name in names for item in group.get(name) or ())):
            if words := _words(item.get(keyword)):
                found[keyword] = words
    return found


def _tomogram(dataset: Any, count: int) -> list[dict[str, list[str]]]:
    """A reconstructed SPECT places its first frame, and has a signed step along the normal to the next."""
    (detector, *_), step = dataset.get("DetectorInformationSequence") or [{}], dataset.get("SpacingBetweenSlices")
    first, directions = (_words(detector.get(f"Image{word}Patient")) for word in ("Position", "Orientation"))
    if not step or (len(first), len(directions)) != (3, 6):
        return []
    normal = np.cross(*_numbers(directions).reshape(2, 3))
    positions = _numbers(first) + np.outer(range(count), normal * float(step))
    return [
        {"ImagePositionPatient": _words(each), "ImageOrientationPatient": directions} for each in positions.tolist()
    ]


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    return [word for item in items if item is not None and (word := str(item).strip(" \0"))]


def _numbers(words: Sequence[str]) -> Array:
    try:
        return np.array(words, float)
    except ValueError:
        return np.array([])
