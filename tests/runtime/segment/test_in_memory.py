"""`segment` on an image that a program holds."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import nibabel
import numpy as np
import pytest
import SimpleITK
from scan_files import OBLIQUE, VOXELS, save_dicom, save_nifti, with_recipe
from window_modules import scorer

from voxc_runtime import ArgumentError, VoxcError, segment

FORMS = {
    "nibabel": nibabel.load,
    "SimpleITK": SimpleITK.ReadImage,
    "pair": lambda path: (nibabel.load(path).get_fdata(), nibabel.load(path).affine),
    "path": str,
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_file(module, voxels=VOXELS, **options):
    save_nifti("x.nii", voxels, OBLIQUE)
    segment(module, "x.nii", "y.nii", **options)
    return np.asarray(nibabel.load("y.nii", mmap=False).dataobj)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("has_recipe", [True, False])
def test_an_image_gets_the_labels_of_its_file(form, channels, has_recipe, capfd):
    module = with_recipe(channels) if has_recipe else scorer(channels=channels)
    labels = from_file(module, np.stack([VOXELS, VOXELS[::-1]], axis=-1) if channels == 2 else VOXELS, orient="LPI")
    with mock.patch.object(tempfile, "tempdir", "missing"):
        result = segment(module, FORMS[form]("x.nii"), orient="LPI")
    np.testing.assert_array_equal(result.labels, labels)
    np.testing.assert_allclose(result.affine, OBLIQUE, atol=1e-4)
    assert result.names == ({1: "liver", 2: "vésicule"} if has_recipe else {1: "", 2: ""})
    assert result.volumes_ml == pytest.approx({label: (labels == label).sum() * 2.25e-3 for label in (1, 2)})
    assert sorted(os.listdir()) == ["x.nii", "y.nii"] and capfd.readouterr() == ("", "")


def test_threads_share_a_module_and_change_no_image():
    module = with_recipe()
    scans = [np.roll(VOXELS, shift).astype(np.float32) for shift in range(6)]
    expected = [from_file(module, scan) for scan in scans]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda scan: segment(module, (scan, OBLIQUE)).labels, 3 * scans)
    np.testing.assert_array_equal(list(results), 3 * expected)
    np.testing.assert_array_equal(scans[0], VOXELS)


def test_a_list_is_channels():
    module, channels = with_recipe(2), [VOXELS, VOXELS[::-1]]
    labels = from_file(module, np.stack(channels, axis=-1))
    for image in ([(each, OBLIQUE) for each in channels], (np.stack(channels), OBLIQUE.tolist())):
        np.testing.assert_array_equal(segment(module, image).labels, labels)


def test_simpleitks_image_of_a_series_needs_the_letters_as_its_files_do():
    module, labels = with_recipe(), from_file(with_recipe())
    for name in ("x.nii", "x.nrrd", "x.mha"):
        SimpleITK.WriteImage(SimpleITK.ReadImage("x.nii"), name)
        np.testing.assert_array_equal(segment(module, SimpleITK.ReadImage(name)).labels, labels)
    image = SimpleITK.ReadImage(list(map(str, save_dicom("ct"))))
    with pytest.raises(VoxcError, match="DICOM's order of the axes"):
        segment(module, image)
    np.testing.assert_array_equal(*(segment(module, scan, orient="RAS").labels for scan in (image, "ct")))


def test_what_is_open_or_wrong_is_refused():
    module = with_recipe()
    for image, cause in [
        (VOXELS, r"or \(array, affine\)"),
        ((VOXELS, np.eye(3)), "4x4"),
        ((VOXELS[0], OBLIQUE), "give .X, Y, Z."),
        ((VOXELS, np.diag([1, 0, 1, 1])), "a direction and a spacing"),
        ([], "is empty"),
    ]:
        with pytest.raises(VoxcError, match=cause):
            segment(module, image)
    with pytest.raises(ArgumentError, match="first axis or its last"):
        segment(with_recipe(2), (np.zeros((2, 5, 5, 2)), OBLIQUE))
    with pytest.raises(ArgumentError, match="give an output"):
        segment(module, (VOXELS, OBLIQUE), report="v.csv")
    with pytest.raises(ArgumentError, match="takes no output"):
        segment(module, (VOXELS, OBLIQUE), "y.nii")
    flat = segment(scorer(), nibabel.Nifti1Image(VOXELS[..., 0], None), scores=True)
    with pytest.raises(ArgumentError, match="no labels"):
        _ = flat.labels
