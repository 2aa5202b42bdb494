"""DICOM-SEG and RTSTRUCT, as other programs read them."""

import functools
import re
import subprocess
import warnings
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import scan_files
from command_line import voxc
from matplotlib.path import Path as Polygon
from pydicom.uid import generate_uid
from scan_files import LPS, VOXELS, placed, refusal, save_dicom, save_enhanced, save_nifti
from scipy import ndimage

from voxc_runtime import VoxcError, segment
from voxc_runtime._formats.contours import outlines
from voxc_runtime._segment.legend import colour

PATIENT = {
    "SpecificCharacterSet": "ISO_IR 100",
    "PatientName": "Müller^Zoë",
    "PatientID": "P 17",
    "PatientBirthDate": "19700102",
    "PatientSex": "F",
    "StudyInstanceUID": generate_uid(),
    "StudyDate": "20240304",
    "StudyTime": "101112",
    "StudyID": "7",
    "StudyDescription": "Thorax, Gefäße",
    "AccessionNumber": "A99",
    "FrameOfReferenceUID": generate_uid(),
}
OBLIQUE = placed((20, -25, 30))
HEIGHTS = [0, 1, 2, 3, 4, 6.5, 9, 11.5, 14]  # in steps of the grid

with_recipe = functools.partial(scan_files.with_recipe, mirror=(0, 1, 2))  # so that it takes DICOM as it lies


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identify(file, index=0):
    file.update(PATIENT)


def classic(name="ct", **settings):
    save_dicom(name, **{"affine": OBLIQUE, "edit": identify} | settings)


def enhanced():
    save_enhanced("ct/whole.dcm", save_dicom("parts", affine=OBLIQUE)[::-1], identify)


def two_thicknesses():
    def move(file, index):
        identify(file)
        file.ImagePositionPatient = [f"{value:.4f}" for value in (LPS @ OBLIQUE @ (0, 0, HEIGHTS[index], 1))[:3]]
        file.SliceThickness = 3 if index < 5 else 7.5

    classic(edit=move)


def tilted():
    affine = placed()
    affine[1, 2] = 0.9
    classic(affine=affine)


SERIES = [classic, enhanced, two_thicknesses, tilted]


def labelled(name, module=None, **options):
    """The object, and the labels with their affine to DICOM's coordinates."""
    with warnings.catch_warnings(action="ignore"):  # of the tilt
        segment(module or with_recipe(), "ct", name, **options)
        segment(module or with_recipe(), "ct", "labels.nii")
    checked = subprocess.run(["dciodvfy", name], capture_output=True, text=True, errors="replace").stderr
    assert re.search("^(Segmentation|RTStructureSet)$", checked, re.MULTILINE)
    assert not re.findall("^Error.*", checked, re.MULTILINE)
    image = nibabel.load("labels.nii")
    return pydicom.dcmread(name), np.asarray(image.dataobj), LPS @ image.affine


def position_of(reference):
    """Of the source's frame."""
    (file,) = (
        each
        for each in map(pydicom.dcmread, Path("ct").iterdir())
        if (each.SOPInstanceUID, each.SOPClassUID)
        == (reference.ReferencedSOPInstanceUID, reference.ReferencedSOPClassUID)
    )
    if "NumberOfFrames" in file and file.NumberOfFrames > 1:
        file = file.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1].PlanePositionSequence[0]
    return np.array(file.ImagePositionPatient)


def indices(affine, points):
    return nibabel.affines.apply_affine(np.linalg.inv(affine), points)


def assert_belongs_to_the_scan(result):
    source = pydicom.dcmread(next(Path("ct").iterdir()))
    for keyword in set(PATIENT) - {"SpecificCharacterSet"}:
        assert result.get(keyword) == PATIENT[keyword]
    if result.Modality == "SEG":
        (series,) = result.ReferencedSeriesSequence
    else:
        (series,) = result.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence
    assert series.SeriesInstanceUID == source.SeriesInstanceUID != result.SeriesInstanceUID
    assert len(series.get("ContourImageSequence") or series.ReferencedInstanceSequence) == len(
        list(Path("ct").iterdir())
    )


@pytest.mark.parametrize("save", SERIES)
def test_a_segmentation_has_the_voxels_at_their_places(save):
    save()
    result, labels, affine = labelled("seg.dcm")
    assert_belongs_to_the_scan(result)
    assert [each.SegmentLabel for each in result.SegmentSequence] == ["liver", "vésicule"]
    found = np.zeros_like(labels)
    for frame, groups in zip(result.pixel_array, result.PerFrameFunctionalGroupsSequence, strict=True):
        place = indices(affine, groups.PlanePositionSequence[0].ImagePositionPatient)
        np.testing.assert_allclose(place, [0, 0, z := round(place[2])], atol=1e-3)
        found[..., z] += frame.T * groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        sources = groups.DerivationImageSequence[0].SourceImageSequence
        heights = [indices(affine, position_of(each))[2] for each in sources]
        assert heights == pytest.approx([z], abs=1e-3) or heights[0] < z < heights[1]
    np.testing.assert_array_equal(found, labels)
    if save is not tilted:  # highdicom's volumes have right angles
        volume = highdicom.seg.segread("seg.dcm").get_volume(combine_segments=True)
        places = indices(affine, nibabel.affines.apply_affine(volume.affine, np.argwhere(volume.array >= 0)))
        np.testing.assert_allclose(places, places.round(), atol=1e-3)
        np.testing.assert_array_equal(volume.array.ravel(), labels[tuple(places.round().astype(int).T)])
        assert volume.array.size == labels.size
    shown = highdicom.color.CIELabColor.from_dicom_value(result.SegmentSequence[0].RecommendedDisplayCIELabValue)
    np.testing.assert_allclose(shown.to_rgb(clip=True), np.multiply(colour(1), 255), atol=15)


def filled(polygons, shape):
    """How many of the polygons hold each pixel's centre."""
    centres = np.argwhere(np.ones(shape))
    inside = [Polygon(polygon).contains_points(centres) for polygon in polygons]
    return np.reshape(inside, (-1, *shape)).sum(axis=0)


@pytest.mark.parametrize("save", SERIES)
def test_a_structure_set_fills_to_the_labels_on_the_scans_slices(save):
    save()
    result, labels, affine = labelled("rt.dcm", format="rtstruct")
    assert_belongs_to_the_scan(result)
    assert [(each.ROINumber, each.ROIName) for each in result.StructureSetROISequence] == [
        (1, "liver"),
        (2, "vésicule"),
    ]
    found = {}
    for structure in result.ROIContourSequence:
        for contour in structure.ContourSequence:
            points = indices(affine, np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)))
            height = indices(affine, position_of(contour.ContourImageSequence[0]))[2]
            np.testing.assert_allclose(points[:, 2], height, atol=1e-3)
            mask = filled([points[:, :2]], labels.shape[:2])
            found[round(height, 1)] = found.get(round(height, 1), 0) + structure.ReferencedROINumber * mask
    assert sorted(found) == (HEIGHTS if save is two_thicknesses else list(range(9)))
    for height, plane in found.items():
        assert any(np.array_equal(plane, labels[..., int(near(height))]) for near in (np.floor, np.ceil))


@pytest.mark.parametrize("seed", range(12))
def test_outlines_keep_holes_and_islands_within_them(seed):
    noise = np.random.default_rng(seed).standard_normal((31, 27))
    rings = np.hypot(*np.ogrid[-15:16, -13:14]) // 2 % 2 == 0
    mask = (noise > -0.3 * (seed % 5)) & (rings | (seed % 2 == 0))
    polygons = outlines(mask)
    assert len(polygons) == ndimage.label(mask)[1]
    np.testing.assert_array_equal(filled(polygons, mask.T.shape), mask.T)
    areas = [(x * np.roll(y, -1) - y * np.roll(x, -1)).sum() / 2 for x, y in map(np.transpose, polygons)]
    assert sum(areas) == mask.sum()


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_any_names_and_an_empty_result_are_valid(format):
    classic()
    long = "a\\b\n" + "é" * 80
    module = with_recipe(labels=[(0, "background"), (1, long), (2, long + "x")])
    result = labelled("y.dcm", module, format=format)[0]
    names = [each.get("ROIName") or each.SegmentLabel for each in result.get("SegmentSequence") or result[0x30060020]]
    assert len(set(names)) == 2 and all(name.startswith("a/b/néé") for name in names)
    classic(voxels=np.full_like(VOXELS, 10))  # which the recipe turns to 0
    result, labels, _ = labelled("y.dcm", format=format)
    assert not labels.any()
    assert not (result.pixel_array.any() if format == "seg" else "ContourSequence" in result.ROIContourSequence[0])


def test_a_series_whose_uids_were_removed_gets_the_same_new_ones_each_time():
    for path in save_dicom("ct"):
        file = pydicom.dcmread(path)
        file.SOPInstanceUID = file.SOPClassUID = file.SeriesInstanceUID = ""
        file.save_as(path)
    seg, structures = labelled("seg.dcm")[0], labelled("rt.dcm", format="rtstruct")[0]
    assert seg.StudyInstanceUID == structures.StudyInstanceUID and "SpecificCharacterSet" in seg
    stored = {pydicom.dcmread(path).file_meta.MediaStorageSOPInstanceUID for path in Path("ct").iterdir()}
    assert {
        each.ReferencedSOPInstanceUID for each in seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence
    } == stored
    with pytest.warns(UserWarning, match="no UID for its study or its series or its frame of reference"):
        segment(with_recipe(), "ct", "seg.dcm")


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_values_that_break_dicoms_rules_are_carried_as_they_are(format):
    odd = {"StudyInstanceUID": "1.02.study", "PatientID": "x" * 70, "StudyDate": "2024-03-04", "PatientAge": "45"}
    with warnings.catch_warnings(action="ignore"):
        classic(edit=lambda file, _: file.update(PATIENT | odd | {"SeriesInstanceUID": "1.02.series"}))
    Path("y.dcm").touch()
    with warnings.catch_warnings(action="error"):
        segment(with_recipe(), "ct", "y.dcm", format=format)
    with warnings.catch_warnings(action="ignore"):
        assert {keyword: pydicom.dcmread("y.dcm").get(keyword) for keyword in odd} == odd


def test_refusals_name_their_cause():
    classic()
    save_nifti("ct.nii")
    assert "must refer to a DICOM series" in refusal("ct.nii", output="seg.dcm")
    assert "does not fit" in refusal("ct", output="y.nii", format="rtstruct")
    assert "holds labels" in refusal("ct", output="seg.dcm", scores=True)
    assert "must be one of" in refusal("ct", output="seg.dcm", format="stl")
    other = save_dicom("other")[0].rename("slice.dcm")
    with pytest.raises(VoxcError, match="is part of a scan"):
        segment(with_recipe(), "ct", other)


@pytest.mark.parametrize("format", ["seg", "rtstruct"])
def test_a_cohort_skips_redoes_and_keeps(format):
    for name in "abc":
        classic(f"in/{name}")
    with_recipe().save("m.voxc")
    command = ["segment", "m.voxc", "-i", "in", "-o", "out", "--format", format]
    voxc(*command)
    a, b, c = (Path(f"out/{name}.{format}.dcm") for name in "abc")
    first = a.read_bytes()
    b.write_bytes(b.read_bytes()[:-700])
    edited = pydicom.dcmread(c)
    del edited[max(edited.keys())]
    edited.save_as(c)
    theirs = c.read_bytes()
    voxc(*command, "--report", "v.csv", "--preview", "previews", status=1)
    assert (a.read_bytes(), c.read_bytes()) == (first, theirs)
    assert len(b.read_bytes()) == pytest.approx(len(first), abs=100) and pydicom.dcmread(b).keys() > edited.keys()
    assert len(Path("v.csv").read_text().splitlines()) == 5 and Path("previews", f"{a.name}.png").exists()
