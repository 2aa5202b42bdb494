"""Labels as a DICOM Segmentation (PS3.3 A.51), with a binary frame for each label in each slice that has it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from .._arrays import Array
from .._errors import VoxcError
from .dicom_series import MAKER, Segment, Series, code, decimals, item, new_uid, reference, save, short_names

_MOST_BYTES = 2**32 - 2  # of one value
_SAME_SLICE = 0.02  # of a gap, as for the slices of an even series


def write_seg(file: BinaryIO, labels: Array, series: Series, segments: Sequence[Segment]) -> None:
    """The labels are (X, Y, Z). Segments are numbered from 1 in their order, and one that is absent has no frame."""
    from pydicom import uid
    from pydicom.tag import Tag

    planes = labels.T
    found = [set(np.flatnonzero(np.bincount(plane.ravel())).tolist()) for plane in planes]
    frames = [
        (number, z) for number, each in enumerate(segments, 1) for z in range(len(planes)) if each.label in found[z]
    ] or [(1, 0)]  # an object must have a frame
    if len(frames) * planes[0].size > 8 * _MOST_BYTES:
        raise VoxcError("the labels would take over 4 GiB as DICOM-SEG; choose some with --only, or write an RTSTRUCT")

    dataset, organization = series.derived(uid.SegmentationStorage, "SEG", "Segmentation"), new_uid()
    dimensions = {"ReferencedSegmentNumber": "SegmentIdentification", "ImagePositionPatient": "PlanePosition"}
    names = short_names(segments)
    dataset.update(
        item(
            ImageType=["DERIVED", "PRIMARY"],
            ContentDate=dataset.SeriesDate,
            ContentTime=dataset.SeriesTime,
            ContentLabel="SEGMENTATION",
            ContentDescription=None,
            ContentCreatorName=None,
            ReferencedSeriesSequence=[
                item(SeriesInstanceUID=series.uid("SeriesInstanceUID"), ReferencedInstanceSequence=series.instances())
            ],
            SegmentationType="BINARY",
            SegmentsOverlap="NO",
            SegmentSequence=list(map(_described, itertools.count(1), segments, names)),
            LossyImageCompression="01" if series.header.get("LossyImageCompression") == "01" else "00",
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            NumberOfFrames=len(frames),
            Rows=planes.shape[1],
            Columns=planes.shape[2],
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            PixelRepresentation=0,
            DimensionOrganizationSequence=[item(DimensionOrganizationUID=organization)],
            DimensionIndexSequence=[
                item(
                    DimensionOrganizationUID=organization,
                    DimensionIndexPointer=Tag(keyword),
                    FunctionalGroupPointer=Tag(f"{group}Sequence"),
                    DimensionDescriptionLabel=keyword,
                )
                for keyword, group in dimensions.items()
            ],
            SharedFunctionalGroupsSequence=[_shared_groups(series)],
            PerFrameFunctionalGroupsSequence=_frame_groups(series, frames),
        )
    )
    # Frames follow each other with no padding, so any eight of them fill whole bytes.
    masks = (planes[z] == segments[number - 1].label for number, z in frames)
    eights = iter(lambda: list(itertools.islice(masks, 8)), [])
    dataset.add_new("PixelData", "OB", b"".join(np.packbits(each, bitorder="little").tobytes() for each in eights))
    save(file, dataset, uid.ExplicitVRLittleEndian, (each.name for each in segments))


def _described(number: int, segment: Segment, name: str) -> Any:
    from PIL import Image

    lab: Any = Image.new("RGB", (1, 1), segment.colour).convert("LAB").getpixel((0, 0))
    return item(
        SegmentNumber=number,
        SegmentLabel=name,
        SegmentDescription=f"Label {segment.label}: {segment.name[:200]}",
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MAKER,
        SegmentedPropertyCategoryCodeSequence=code("85756007", "SCT", "Tissue"),  # a model names no code
        SegmentedPropertyTypeCodeSequence=code("85756007", "SCT", "Tissue"),
        RecommendedDisplayCIELabValue=[257 * part for part in lab],
    )


def _shared_groups(series: Series) -> Any:
    plane, step = series.axes[:, :2], series.axes[:, 2]
    spacing = np.linalg.norm(plane, axis=0)
    (gap,) = decimals([float(np.cross(*(plane / spacing).T) @ step)])
    measures = item(PixelSpacing=decimals(spacing[::-1]), SliceThickness=gap, SpacingBetweenSlices=gap)
    return item(
        PixelMeasuresSequence=[measures],
        PlaneOrientationSequence=[item(ImageOrientationPatient=decimals((plane / spacing).T.ravel()))],
    )


def _frame_groups(series: Series, frames: Sequence[tuple[int, int]]) -> list[Any]:
    slices = sorted({z for _, z in frames})
    of_slice, ranks = {z: _slice_groups(series, z) for z in slices}, dict(zip(slices, itertools.count(1)))
    return [
        item(
            **of_slice[z],
            FrameContentSequence=[item(DimensionIndexValues=[number, ranks[z]])],
            SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
        )
        for number, z in frames
    ]


def _slice_groups(series: Series, z: int) -> dict[str, Any]:
    """A slice of the grid is one of the series, or else comes from the two around it."""
    place = float(series.places[z])
    is_source = abs(place - round(place)) < _SAME_SLICE
    sources = [series.slices[each] for each in ([round(place)] if is_source else [math.floor(place), math.ceil(place)])]
    is_even = len(series.places) == len(series.slices) and place == z
    position = sources[0].position if is_even else series.slices[0].position + z * series.axes[:, 2]
    purpose = code("121322", "DCM", "Source image for image processing operation")
    details = {"PurposeOfReferenceCodeSequence": purpose, "SpatialLocationsPreserved": "YES" if is_source else "NO"}
    derivation = item(
        SourceImageSequence=[reference(each, True, **details) for each in sources],
        DerivationCodeSequence=code("113076", "DCM", "Segmentation"),
    )
    return {
        "DerivationImageSequence": [derivation],
        "PlanePositionSequence": [item(ImagePositionPatient=decimals(position))],
    }
