"""The series that a scan was read from, and what every DICOM object that is derived from it says."""

import copy
import datetime
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .dicom_files import Frame, parsing

MAKER = "voxc"
_WRITER_VERSION = "1"
_IMPLEMENTATION = "2.25.187409306851764120937582043179560278431"
_LONG_STRING_BYTES = 64
# Of the patient and the study. An object must have the first ones, even if they are empty.
_ALWAYS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_IF_KNOWN = (
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "OtherPatientIDsSequence", "PatientAge"),
    *("StudyDescription", "IssuerOfAccessionNumberSequence"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
_OWNERS = {"StudyInstanceUID": "study", "SeriesInstanceUID": "series", "FrameOfReferenceUID": "frame of reference"}


class Segment(NamedTuple):
    label: int
    name: str
    colour: tuple[int, ...]  # red, green and blue, up to 255


@dataclass(frozen=True)
class Series:
    """Where a grid lies in its series, in DICOM's own coordinates.

    Attributes:
        slices: In order along their normal.
        axes: Its columns are the steps between the grid's voxels, from the first slice's position.
        places: For each slice of the grid, its index among `slices`. It has a fraction where it lies between two.
        header: The patient and the study, as they were when the scan was read.
    """

    slices: Sequence[Frame]
    axes: Array
    places: Array
    header: Any

    @classmethod
    def of(cls, slices: Sequence[Frame], axes: Array, places: Array | None) -> "Series":
        import pydicom

        with parsing(slices[0].path):
            wanted: Any = [*_ALWAYS, *_IF_KNOWN, *_OWNERS, "LossyImageCompression"]
            header = pydicom.dcmread(slices[0].path, stop_before_pixels=True, force=True, specific_tags=wanted)
        return cls(slices, axes, np.arange(len(slices)) if places is None else places, header)

    def check_referable(self, warn: Callable[[str], None]) -> None:
        for frame in self.slices:
            if not (frame.text("SOPInstanceUID") and frame.text("SOPClassUID")):
                raise VoxcError(f"{frame} has no UID by which a result could refer to it; export the series again")
        with parsing(self.slices[0].path):
            self.header.decode()  # so that a damaged value is found before the network runs
            missing = [owner for keyword, owner in _OWNERS.items() if not self.header.get(keyword)]
        if missing:
            warn(
                f"{self.slices[0].path} has no UID for its {' or its '.join(missing)}, so the result has a new one, "
                "and a viewer may not find the scan by itself"
            )

    def uid(self, keyword: str) -> str:
        """One that an anonymiser has removed is made up, and is the same for every result of the series."""
        seed = keyword + self.slices[0].text("SOPInstanceUID")
        return str(self.header.get(keyword) or f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, seed).int}")

    def instances(self) -> list[Any]:
        """A reference to each file."""
        return [
            reference(frame, False) for frame in {each.text("SOPInstanceUID"): each for each in self.slices}.values()
        ]

    def derived(self, storage_class: str, modality: str, description: str) -> Any:
        """A new object in a series of its own, of the same patient, study and frame of reference."""
        now = datetime.datetime.now()
        date, time = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
        dataset = item(
            **dict.fromkeys(_ALWAYS),
            StudyInstanceUID=self.uid("StudyInstanceUID"),
            FrameOfReferenceUID=self.uid("FrameOfReferenceUID"),
            SOPClassUID=storage_class,
            SOPInstanceUID=new_uid(),
            SeriesInstanceUID=new_uid(),
            Modality=modality,
            SeriesDescription=description,
            SeriesNumber=1000,  # after the scanner's own
            InstanceNumber=1,
            InstanceCreationDate=date,
            InstanceCreationTime=time,
            SeriesDate=date,
            SeriesTime=time,
            Manufacturer=MAKER,
            ManufacturerModelName=MAKER,
            DeviceSerialNumber="0",
            SoftwareVersions=_WRITER_VERSION,
        )
        for keyword in (*_ALWAYS, *_IF_KNOWN):
            if self.header.get(keyword):
                dataset[keyword] = copy.deepcopy(self.header[keyword])
        return dataset


def item(**values: Any) -> Any:
    """A dataset. A reference keeps the scan's UIDs as they are, even where they break a rule."""
    from pydicom import DataElement, Dataset, config, datadict

    dataset = Dataset()
    for keyword, value in values.items():
        dataset.add(DataElement(keyword, datadict.dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset


def code(value: str, scheme: str, meaning: str) -> list[Any]:
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def reference(frame: Frame, to_the_frame: bool = True, **more: Any) -> Any:
    if to_the_frame and frame.index is not None:
        more["ReferencedFrameNumber"] = frame.index + 1
    uids = {f"Referenced{keyword}": frame.text(keyword) for keyword in ("SOPClassUID", "SOPInstanceUID")}
    return item(**uids, **more)


def new_uid() -> str:
    return f"2.25.{uuid.uuid4().int}"


def decimals(numbers: Iterable[float]) -> list[str]:
    """Each within the 16 letters that DICOM allows."""
    return [f"{number + 0.0:.9g}" for number in numbers]


def short_names(segments: Sequence[Segment]) -> list[str]:
    """As long strings, in which a backslash would start another value. Planning systems need them all to differ."""
    names: list[str] = []
    for segment in segments:
        name, ending = segment.name.replace("\\", "/").strip(), ""
        while (short := _start_of(name, _LONG_STRING_BYTES - len(ending)) + ending).casefold() in map(
            str.casefold, names
        ):
            ending += f" {segment.label}"
        names.append(short)
    return names


def _start_of(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore").rstrip()


def save(file: BinaryIO, dataset: Any, syntax: str, texts: Iterable[str]) -> None:
    """In UTF-8, unless the patient, the study and `texts` are all ASCII: old planning systems take nothing else."""
    from pydicom.dataset import FileMetaDataset

    copied = item()
    copied.update({each.tag: each for each in dataset if each.keyword in (*_ALWAYS, *_IF_KNOWN)})
    if not "".join([*texts, *(str(each.value) for each in copied.iterall())]).isascii():
        dataset.SpecificCharacterSet = "ISO_IR 192"
    dataset.file_meta = FileMetaDataset(
        item(TransferSyntaxUID=syntax, ImplementationClassUID=_IMPLEMENTATION, ImplementationVersionName=MAKER)
    )
    dataset.save_as(file, enforce_file_format=True)
