"""NRRD, MHA and DICOM come in, and labels go out, at the same places in the patient as with NIfTI."""

import os
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from scan_files import (
    OBLIQUE,
    STRAIGHT,
    VOXELS,
    placed,
    read_back,
    save_dicom,
    save_mha,
    save_nifti,
    save_nrrd,
    with_recipe,
)

from voxc_runtime import VoxcError, segment
from voxc_runtime._formats.volumes import read_volume


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name):
    return read_volume([Path(name)], "x", pytest.fail)


def assert_reads_as_the_scan(name, voxels=VOXELS, affine=OBLIQUE):
    found, grid = read(name)
    np.testing.assert_array_equal(found, voxels.reshape(-1, *voxels.shape[-3:]))
    np.testing.assert_allclose(grid.affine, affine, atol=1e-4)
    assert grid.is_oriented


def refusal(name, module=None):
    with pytest.raises(VoxcError) as caught:
        segment(module or with_recipe(), name, "y.nii")
    assert not os.path.exists("y.nii")
    return str(caught.value)


# 1 x 1 x 3 mm is exactly on nnU-Net's threshold for thick slices, and 9 slices of 3 mm are 13.5 of 2 mm.
@pytest.mark.parametrize(
    "affine", [STRAIGHT, OBLIQUE, placed((7, 11, 3), (1, 1, 3)), placed((90, 0, 0), (0.8, 0.8, 2.4))]
)
@pytest.mark.parametrize("orientation", ["LPS", "RAS"])
def test_every_format_gives_the_same_labels_at_the_same_places(affine, orientation):
    module = with_recipe(orientation=orientation)
    for save, name in [(save_nifti, "x.nii.gz"), (save_nrrd, "x.nrrd"), (save_mha, "x.mha"), (save_dicom, "series")]:
        save(name, affine=affine)
        for output in ("y.nii.gz", "y.seg.nrrd", "y.mha"):
            segment(module, name, output)
            labels, place, _ = read_back(output)
            if (name, output) == ("x.nii.gz", "y.nii.gz"):
                expected = labels
            np.testing.assert_array_equal(labels, expected, f"{name} to {output}", strict=True)
            np.testing.assert_allclose(place, affine, atol=1e-4)
    assert set(np.unique(expected)) == {0, 1, 2}


def test_a_nifti_result_of_another_format_has_both_forms():
    save_dicom("series", affine=OBLIQUE)
    segment(with_recipe(), "series", "out/", orient="LPS")
    header = read_back("out/series.nii.gz")[2]
    assert (header["qform_code"], header["sform_code"], header.get_xyzt_units()[0]) == (1, 1, "mm")
    np.testing.assert_allclose(header.get_qform(), OBLIQUE, atol=1e-4)


NRRD_FILES = {
    "tête 1.NRRD": {},
    "ras.nrrd": {"space": "right-anterior-superior"},
    "raw.nrrd": {"encoding": "raw", "endian": "big"},
    "windows.nrrd": {"newline": "\r\n"},
    "old Mac.nhdr": {"newline": "\r", "encoding": "raw", "data_file": "old Mac.raw"},
    "detached.nhdr": {"encoding": "raw", "data_file": "detached.raw"},
    "millimetres.nrrd": {"space_units": '"mm" "mm" "mm"'},
}


@pytest.mark.parametrize("name", NRRD_FILES)
def test_nrrd_as_people_save_it(name):
    save_nrrd(name, affine=OBLIQUE, **NRRD_FILES[name])
    assert_reads_as_the_scan(name)


def test_other_units_become_millimetres():
    save_nrrd("x.nrrd", affine=OBLIQUE * [[1e3], [1e3], [1e3], [1]], space_units='"microns" "microns" "microns"')
    assert_reads_as_the_scan("x.nrrd")
    save_nrrd("x.nrrd", space_units='"inch" "inch" "inch"')
    assert "space units" in refusal("x.nrrd")


@pytest.mark.parametrize("name", ["X.MHA", "x.mhd"])
def test_metaimage_as_people_save_it(name):
    save_mha(name, affine=OBLIQUE)
    assert_reads_as_the_scan(name)
    data = Path(name.replace(".mhd", ".raw"))
    data.write_bytes(data.read_bytes()[:-2])
    assert "incomplete" in refusal(name)


def test_channels_in_one_file_or_in_any_formats():
    both = np.stack([VOXELS, VOXELS[::-1]])
    save_nrrd("both.nrrd", both, OBLIQUE)
    assert_reads_as_the_scan("both.nrrd", both)
    save_dicom("ct", both[0], OBLIQUE), save_mha("pet.mha", both[1], OBLIQUE), save_nifti("moved.nii", both[1])
    module = with_recipe(channels=2, orientation="LPS")
    segment(module, "both.nrrd", "a.nii"), segment(module, ["ct", "pet.mha"], "b.nii")
    np.testing.assert_array_equal(read_back("a.nii")[0], read_back("b.nii")[0])
    assert "has 1 channel(s), and the module takes 2 (CT, PET)" in refusal("ct", module)
    assert "has 2 channel(s), and the module takes 1 (CT)" in refusal("both.nrrd")
    assert "different grids" in refusal(["ct", "moved.nii"], module)


def test_scores_are_a_vector_image():
    save_nifti("x.nii")
    for output in ("y.nii", "y.nrrd", "y.mha"):
        segment(with_recipe(), "x.nii", output, scores=True)
    scores = np.moveaxis(read_back("y.nii")[0], -1, 0)
    np.testing.assert_array_equal(read_back("y.nrrd")[0], scores)
    assert_reads_as_the_scan("y.mha", scores, STRAIGHT)


def test_a_nrrd_with_no_patient_is_not_turned():
    nowhere = dict.fromkeys(("space_directions", "space_origin"))
    save_nrrd("x.nrrd", **nowhere, spacings="1 0.75 3"), save_nifti("x.nii")
    Path("x.nrrd").write_bytes(Path("x.nrrd").read_bytes().replace(b"space: left-posterior-superior\n", b""))
    assert "does not say how it lies" in refusal("x.nrrd", with_recipe(orientation="RAS"))
    segment(with_recipe(), "x.nrrd", "a.nii"), segment(with_recipe(), "x.nii", "b.nii")
    np.testing.assert_array_equal(read_back("a.nii")[0], read_back("b.nii")[0])


def compressed_mha(name):
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOXELS.T), name, True)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.nrrd", save_nrrd),
        ("x.nrrd", lambda name: save_nrrd(name, encoding="raw")),
        ("x.mha", save_mha),
        ("x.mha", compressed_mha),
    ],
)
def test_a_file_that_was_cut_short_is_refused(name, save):
    save(name)
    content = Path(name).read_bytes()
    for length in (0, 5, 100, len(content) // 2, len(content) - 20):
        Path(name).write_bytes(content[:length])
        assert refusal(name).startswith((f"{name} is damaged, incomplete", f"{name} is empty"))


@pytest.mark.parametrize(("name", "save"), [("x.nrrd", save_nrrd), ("x.mha", compressed_mha)])
def test_a_flipped_bit_in_compressed_voxels_is_refused(name, save):
    save(name)
    content = Path(name).read_bytes()
    for place in range(len(content) - 2000, len(content) - 20, 199):
        Path(name).write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        assert "damaged" in refusal(name)


def test_a_path_that_is_not_utf8_is_refused():
    save_mha(name := os.fsdecode(b"t\xeate.mha"))
    assert "not UTF-8" in refusal(name)


def rescaled(file, index):
    """As PET has it, with a slope for each slice."""
    file.RescaleSlope = slope = (1, 0.5, 0.25)[index % 3]
    file.set_pixel_data((file.pixel_array / slope).astype(np.uint16), "MONOCHROME2", 16)


def signed(file, _):
    file.set_pixel_data(file.pixel_array.astype(np.int16) - 1024, "MONOCHROME2", 16)
    del file.RescaleSlope, file.RescaleIntercept


SERIES = {
    "shuffled": {},
    "rescaled by slice": {"edit": rescaled},
    "rescaled MR": {"edit": rescaled, "kind": pydicom.uid.MRImageStorage},
    "signed": {"edit": signed},
    "compressed": {"edit": lambda file, _: file.compress(pydicom.uid.RLELossless)},
    "implicit": {
        "edit": lambda file, _: setattr(file.file_meta, "TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    },
    "Latin-1": {"edit": lambda file, _: file.update({"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Müller"})},
}


@pytest.mark.parametrize("name", SERIES)
def test_a_series_as_scanners_write_it(name):
    paths = save_dicom(name, affine=OBLIQUE, **SERIES[name])
    assert_reads_as_the_scan(name)
    content = paths[-1].read_bytes()
    for length in (140, 400, len(content) - 100, len(content) - 2):
        paths[-1].write_bytes(content[:length])
        assert paths[-1].name in refusal(name)


def test_values_past_16_bits_are_kept():
    save_dicom("ct", affine=OBLIQUE, edit=at(4, RescaleIntercept=40000 - 1024))
    assert_reads_as_the_scan("ct", VOXELS + 40000 * (np.arange(9) == 4))


def test_what_lies_beside_a_series_is_passed_over():
    paths = save_dicom("ct", affine=OBLIQUE)
    shutil.copy(paths[3], "ct/IM3 (copy).dcm"), shutil.copy(paths[4], "ct/._IM4")
    save_dicom("ct", VOXELS[..., :1], prefix="RS", kind=pydicom.uid.RTStructureSetStorage)
    Path("ct/notes.txt").write_text("contrast")
    assert_reads_as_the_scan("ct")


def test_a_tilted_gantry_keeps_its_places():
    sheared = STRAIGHT @ np.array([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    save_dicom("ct", affine=sheared)
    for output in ("y.nii", "y.nrrd", "y.mha"):
        with pytest.warns(UserWarning, match="sheared by 14.0 degrees"):
            segment(with_recipe(), "ct", output, orient="LPS")
        np.testing.assert_allclose(read_back(output)[1], sheared, atol=1e-4)
    assert read_back("y.nii")[2]["qform_code"] == 0


def at(place, **values):
    return lambda file, index: index == place and file.update(values)


def several_frames(file, index):
    if index == 2:
        file.set_pixel_data(np.stack([file.pixel_array] * 4), "MONOCHROME2", 16)


BAD_SERIES = {
    "are unevenly spaced": at(4, ImagePositionPatient=[-91.5, 120.25, -694]),
    "mm to one side": at(4, ImagePositionPatient=[-90, 120.25, -695]),
    "different slices at the same position": at(4, ImagePositionPatient=[-91.5, 120.25, -698]),
    "if it is a localizer": at(0, ImageOrientationPatient=[1, 0, 0, 0, 0, -1]),
    "another orientation or pixel spacing": at(8, PixelSpacing=[0.8, 1]),
    "has no Image Position (Patient)": at(4, ImagePositionPatient=None),
    "has no Pixel Spacing": at(4, PixelSpacing=None),
    "mosaic": at(4, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"]),
    "multi-frame": several_frames,
}


@pytest.mark.parametrize("message", BAD_SERIES)
def test_a_series_that_is_no_volume_is_explained(message):
    save_dicom("ct", edit=BAD_SERIES[message])
    assert message in refusal("ct")


def test_missing_slices_and_several_series_are_explained():
    paths = save_dicom("ct")
    assert "give the folder that holds its series" in refusal(paths[0])
    paths[4].unlink(), paths[5].unlink()
    assert f"2 slice(s) are missing from ct: {paths[3].name} and {paths[6].name} are 9 mm apart, not 3" in refusal("ct")
    save_dicom("ct", VOXELS[..., :2], prefix="scout")
    assert "2 DICOM series ('IM series' in 7 file(s) such as IM0, 'scout series' in 2 file(s)" in refusal("ct")
    save_dicom("one", VOXELS[..., :1])
    assert "only one slice" in refusal("one")
