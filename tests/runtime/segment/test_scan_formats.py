"""Each format comes in, and labels go out, at the same places in the patient as with NIfTI."""

import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from scan_files import (
    OBLIQUE,
    STRAIGHT,
    VOXELS,
    assert_reads_as_the_scan,
    placed,
    read_back,
    refusal,
    save_dicom,
    save_mha,
    save_nifti,
    save_nrrd,
    with_recipe,
)

from voxc_runtime import segment
from voxc_runtime._formats.volumes import files_of


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


def test_a_metaimages_unit_becomes_millimetres():
    save_mha("x.mha", affine=np.diag([0.1, 0.1, 0.1, 1]) @ OBLIQUE)
    Path("x.mha").write_bytes(Path("x.mha").read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nDimSize"))
    assert_reads_as_the_scan("x.mha")


def test_a_metaimage_in_many_files():
    save_mha("x.mhd", affine=OBLIQUE)
    header = Path("x.mhd").read_text()
    names = [f"s{index:02}.raw" for index in range(1, 10)]
    for index, name in enumerate(names):
        Path(name).write_bytes(VOXELS[..., index].tobytes("F"))
    for files in ("s%02d.raw 1 9 1", "LIST\n" + "\n".join(names)):
        Path("x.mhd").write_text(header.replace("x.raw", files))
        assert_reads_as_the_scan("x.mhd")
        assert files_of(Path("x.mhd")) == list(map(Path, ["x.mhd", *names]))
    os.remove(names[3])
    assert "s04.raw, which is missing" in refusal("x.mhd")


@pytest.mark.parametrize("name", ["x.mgz", "X.MGH"])
def test_freesurfers_files_come_in_and_go_out(name):
    nibabel.save(nibabel.MGHImage(VOXELS, OBLIQUE), name.lower()), os.rename(name.lower(), name)
    assert_reads_as_the_scan(name)
    save_nifti("x.nii", affine=OBLIQUE)
    module, output = with_recipe(orientation="RAS"), f"y{name[1:].lower()}"
    segment(module, "x.nii", "expected.nii"), segment(module, name, output)
    np.testing.assert_array_equal(nibabel.load(output).dataobj, read_back("expected.nii")[0])
    np.testing.assert_allclose(nibabel.load(output).affine, OBLIQUE, atol=1e-4)
    content = Path(name).read_bytes()
    for length in (3, 60, len(content) // 2):
        Path(name).write_bytes(content[:length])
        assert "incomplete" in refusal(name)


def test_gipl_for_the_nnunet_trained_on_it():
    image = SimpleITK.GetImageFromArray(VOXELS.T)
    image.SetSpacing((1, 0.75, 3))
    SimpleITK.WriteImage(image, "x.gipl"), save_nifti("x.nii")
    segment(with_recipe(), "x.gipl", "a.nii"), segment(with_recipe(), "x.nii", "b.nii")
    np.testing.assert_array_equal(read_back("a.nii")[0], read_back("b.nii")[0])
    Path("x.gipl").write_bytes(Path("x.gipl").read_bytes()[:-2])
    assert "incomplete" in refusal("x.gipl")


@pytest.mark.parametrize("smaller", [1, 1000])
def test_channels_may_differ_by_a_rounding_of_their_voxels_but_no_more(smaller):
    def save(name, shift=0, stretch=1):
        affine = STRAIGHT * [stretch, 1, 1, 1] + np.outer([shift, shift, shift, 0], [0, 0, 0, 1])
        image = nibabel.Nifti1Image(VOXELS, np.diag([1 / smaller] * 3 + [1]) @ affine)
        nibabel.save(image, name)

    module = with_recipe(channels=2, spacing=None)
    save("a.nii"), save("near.nii", 0.004, 1.0001), save("moved.nii", 0.1), save("longer.nii", 0, 1.03)
    segment(module, ["a.nii", "a.nii"], "same.nii"), segment(module, ["a.nii", "near.nii"], "found.nii")
    assert Path("found.nii").read_bytes() == Path("same.nii").read_bytes()
    assert all("different grids" in refusal(["a.nii", other], module) for other in ("moved.nii", "longer.nii"))
