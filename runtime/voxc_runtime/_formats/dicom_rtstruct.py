"""Labels as an RT Structure Set (PS3.3 A.19), with contours on the series' own slices."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from .._arrays import Array
from .contours import outlines
from .dicom_files import Frame
from .dicom_series import MAKER, Segment, Series, decimals, item, reference, save, short_names

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # what planning systems expect in a reference to a study


def write_rtstruct(file: BinaryIO, labels: Array, series: Series, segments: Sequence[Segment]) -> None:
    """The labels are (X, Y, Z). Each that is there becomes the structure of that number."""
    from pydicom import uid
    from scipy import ndimage

    contours: dict[int, list[Any]] = {}
    for index, frame in enumerate(series.slices):
        plane = labels.T[np.abs(series.places - index).argmin()]
        for label, box in enumerate(ndimage.find_objects(plane), 1):
            for polygon in outlines(plane[box] == label) if box else ():
                contours.setdefault(label, []).append(_contour(frame, polygon + [box[1].start, box[0].start]))
    segments = [each for each in segments if each.label in contours] or segments  # a set must have a structure

    dataset = series.derived(uid.RTStructureSetStorage, "RTSTRUCT", "Structure set")
    space, images = dataset.FrameOfReferenceUID, series.instances()
    referenced = item(SeriesInstanceUID=series.uid("SeriesInstanceUID"), ContourImageSequence=images)
    study = item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[referenced],
    )
    dataset.update(
        item(
            OperatorsName=None,
            StructureSetLabel=MAKER,
            StructureSetDate=dataset.SeriesDate,
            StructureSetTime=dataset.SeriesTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])],
            StructureSetROISequence=[
                item(
                    ROINumber=each.label,
                    ReferencedFrameOfReferenceUID=space,
                    ROIName=name,
                    ROIGenerationAlgorithm="AUTOMATIC",
                )
                for each, name in zip(segments, short_names(segments))
            ],
            ROIContourSequence=[
                item(
                    ReferencedROINumber=each.label,
                    ROIDisplayColor=list(each.colour),
                    **({"ContourSequence": contours[each.label]} if contours else {}),
                )
                for each in segments
            ],
            RTROIObservationsSequence=[
                item(
                    ObservationNumber=each.label,
                    ReferencedROINumber=each.label,
                    RTROIInterpretedType=None,  # a model does not say whether a label is an organ or a target
                    ROIInterpreter=None,
                )
                for each in segments
            ],
        )
    )
    # An explicit VR would allow a contour only 64 KB.
    save(file, dataset, uid.ImplicitVRLittleEndian, (each.name for each in segments))


def _contour(frame: Frame, polygon: Array) -> Any:
    points = (frame.position + polygon @ frame.plane.T).round(5)
    contour = item(
        ContourImageSequence=[reference(frame)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    # As bytes, since the file names no VR, and pydicom would make an object of each number.
    text = "\\".join(decimals(points.ravel().tolist()))
    contour.add_new("ContourData", "OB", (text + " " * (len(text) % 2)).encode())
    return contour
