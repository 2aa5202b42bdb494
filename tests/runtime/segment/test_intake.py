"""A model sees a scan as its own reader gave it, and what a scan leaves open is refused."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image
from scan_files import (
    STRAIGHT,
    VOXELS,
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
from voxc_runtime._segment.intake import Intake
from voxc_runtime._segment.options import Options
from voxc_runtime._toolchain import Recipe


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


MODULE_OF = {
    "SimpleITKIO": "simpleitk",
    "NibabelIO": "nibabel",
    "Tiff3DIO": "tif",
    "NaturalImage2DIO": "natural_image",
}
NO_SPACE = dict.fromkeys(("space", "space_directions", "space_origin"))


def labels(module, scan, **options):
    segment(module, scan, "labels.npy", **options)
    return np.load("labels.npy")


def in_unit(name, unit, size):
    """The scan, in a unit that is `size` millimetres long."""
    affine = np.diag([1 / size] * 3 + [1]) @ STRAIGHT
    if name.endswith(".nrrd"):
        return save_nrrd(name, VOXELS, affine, space_units=f'"{unit}" ' * 3)
    image = nibabel.Nifti1Image(VOXELS, affine)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, name)


def flat_by_itk(name):
    image = SimpleITK.GetImageFromArray(VOXELS[..., 0].T)
    image.SetSpacing((0.5, 2))
    SimpleITK.WriteImage(image, name)


def stack(name, spacing=None):
    tifffile.imwrite(name, VOXELS.T)
    if spacing:
        Path("x.json").write_text(json.dumps({"spacing": spacing}))


def picture(name, mode):
    image = Image.fromarray((VOXELS[..., :3] % 256).astype(np.uint8))
    (Image.fromarray(VOXELS[..., 0].astype(np.uint16)) if mode == "I;16" else image.convert(mode)).save(name)


WITH_NAN = np.where(VOXELS > 200, np.nan, np.where(VOXELS < -300, -np.inf, VOXELS)).astype(np.float32)
AS_READERS_GIVE = [
    ("SimpleITKIO", ".nii.gz", (2, 1, 1), lambda name: in_unit(name, "micron", 1e-3)),
    ("SimpleITKIO", ".nii.gz", (2, 1, 1), lambda name: in_unit(name, "meter", 1e3)),
    ("SimpleITKIO", ".nrrd", (0.2, 0.1, 0.1), lambda name: in_unit(name, "cm", 10)),
    ("SimpleITKIO", ".nrrd", (4, 4, 4), lambda name: in_unit(name, "cm", 1)),
    ("SimpleITKIO", ".nrrd", (2, 1, 1), lambda name: in_unit(name, "furlong", 1)),
    ("NibabelIO", ".nii.gz", (2000, 900, 900), lambda name: in_unit(name, "micron", 1e-3)),
    *(("SimpleITKIO", ending, (1, 1), flat_by_itk) for ending in (".nii.gz", ".nrrd", ".mha", ".tif")),
    ("Tiff3DIO", ".tif", (80, 7, 7), lambda name: stack(name, [80, 7.6, 6])),
    ("Tiff3DIO", ".tif", (1, 1, 1), stack),
    *(
        ("NaturalImage2DIO", ".png", (1, 1), lambda name, mode=mode: picture(name, mode))
        for mode in ("L", "P", "RGBA", "I;16", "1")
    ),
    *(("NaturalImage2DIO", ending, (1, 1), lambda name: picture(name, "RGB")) for ending in (".bmp", ".tif")),
]


@pytest.mark.parametrize(("reader", "ending", "planned", "save"), AS_READERS_GIVE)
def test_an_nnunet_gets_the_voxels_and_the_spacing_that_its_reader_gives(reader, ending, planned, save):
    save(name := f"x_0000{ending}")
    readers = importlib.import_module(f"nnunetv2.imageio.{MODULE_OF[reader]}_reader_writer")
    voxels, properties = getattr(readers, reader)().read_images([name])
    recipe = Recipe("nnunet", spacing=planned, reader=reader, file_ending=ending)
    port = SimpleNamespace(name="x", shape=(1, len(voxels)))
    reading = Intake(port, recipe, Options(), False).read([Path(name)], pytest.fail)
    np.testing.assert_array_equal(reading.voxels.transpose(0, 3, 2, 1), voxels)
    np.testing.assert_allclose(np.linalg.norm(reading.affine[:3, :3], axis=0)[::-1], properties["spacing"], rtol=1e-6)


@pytest.mark.parametrize(
    ("reader", "ending", "size"),
    [("SimpleITKIO", ".nii.gz", 1), ("SimpleITKIO", ".nrrd", 1), ("NibabelIO", ".nii", 1e-3), (None, ".nii.gz", 1e-3)],
)
def test_one_scan_has_the_same_labels_and_volumes_in_any_unit(reader, ending, size):
    module = with_recipe(reader=reader, file_ending=ending, spacing=np.divide((2.1, 1.3, 1.3), size).tolist())
    save_mha("x.mha")
    expected, volumes = (
        labels(with_recipe(spacing=(2.1, 1.3, 1.3)), "x.mha", report="v.csv"),
        Path("v.csv").read_bytes(),
    )
    for name, *unit in [("x.nii", "mm", 1), ("x.nii", "micron", 1e-3), ("x.nii", "meter", 1e3), ("x.nrrd", "cm", 10)]:
        in_unit(name, *unit)
        np.testing.assert_array_equal(labels(module, name, report="v.csv"), expected)
        assert Path("v.csv").read_bytes() == volumes


def test_nan_is_as_itk_reads_it_or_refused_where_the_models_reader_keeps_it():
    save_nifti("x.nii", WITH_NAN), SimpleITK.WriteImage(SimpleITK.ReadImage("x.nii"), "zero.nii")
    assert "NaN" in refusal("x.nii", with_recipe(reader="NibabelIO", file_ending=".nii"))
    unnamed = with_recipe(file_ending=".nii.gz")
    np.testing.assert_array_equal(labels(unnamed, "x.nii"), labels(unnamed, "zero.nii"))


def nifti_with_no_spacing(name):
    image = nibabel.Nifti1Image(VOXELS, None)
    Path(name).write_bytes(image.to_bytes()[:80] + bytes(12) + image.to_bytes()[92:])


def mha_with_no_spacing(name):
    save_mha(name)
    Path(name).write_bytes(re.sub(rb"ElementSpacing.*\n", b"", Path(name).read_bytes()))


def mgh_with_no_spacing(name):
    content = nibabel.MGHImage(VOXELS, STRAIGHT).to_bytes()
    Path(name).write_bytes(content[:28] + bytes(2) + content[30:])


UNSPACED = {
    "x.nrrd": lambda name: save_nrrd(name, **NO_SPACE),
    "part.nrrd": lambda name: save_nrrd(name, **NO_SPACE, spacings="1 0.75 nan"),
    "x.nii": nifti_with_no_spacing,
    "x.mha": mha_with_no_spacing,
    "x.mgh": mgh_with_no_spacing,
    "x.tif": stack,
    "x.npy": lambda name: np.save(name, VOXELS),
}


@pytest.mark.parametrize("name", UNSPACED)
def test_a_scan_with_no_spacing_is_refused_only_where_that_matters(name):
    UNSPACED[name](name), save_nifti("whole.nii")
    resampling, plain = with_recipe(mirror=(0, 1, 2)), with_recipe(mirror=(0, 1, 2), spacing=None)
    assert "--spacing" in refusal(name, resampling) and "--spacing" in refusal(name, plain, report="v.csv")
    np.testing.assert_array_equal(labels(plain, name), labels(plain, "whole.nii"))
    expected, volumes = labels(resampling, "whole.nii", report="v.csv"), Path("v.csv").read_bytes()
    np.testing.assert_array_equal(labels(resampling, name, report="v.csv", spacing="1, 0.75, 3"), expected)
    assert Path("v.csv").read_bytes() == volumes


def test_a_spacing_as_people_type_it_replaces_the_files():
    save_nifti("x.nii"), save_nifti("wrong.nii", affine=placed(spacing=(1, 1, 1)))
    for spacing in ("1x0.75x3", "(1 .75 3) mm", "1000,750,3e3µm", np.array([1, 0.75, 3])):
        with pytest.warns(UserWarning, match="replaces the 1 x 1 x 1 mm"):
            segment(with_recipe(), "wrong.nii", "y.nii", spacing=spacing)
        np.testing.assert_array_equal(read_back("y.nii")[0], labels(with_recipe(), "x.nii"))
        np.testing.assert_allclose(read_back("y.nii")[1], STRAIGHT)
    for spacing in ("1", "1,0,1", "1,-1,1", "0,5 0,5 2", "1,1,1 ft", "1,1", [1, np.nan, 1], 2):
        assert "spacing" in refusal("x.nii", None, "z.nii", spacing=spacing)


def test_a_spacing_for_the_report_changes_no_label_of_a_model_that_knows_none():
    stack("x.tif")
    module = with_recipe(reader="Tiff3DIO", file_ending=".tif", spacing=(1, 1, 1))
    np.testing.assert_array_equal(labels(module, "x.tif", spacing="0.5,0.5,2um"), labels(module, "x.tif"))


def test_a_2d_file_is_no_volume():
    flat_by_itk("x.nrrd")
    assert "is a 2D file" in refusal("x.nrrd")
    assert "no thickness" in refusal("x.nrrd", with_recipe(spacing=(1, 1)), report="v.csv")


def test_a_header_with_two_spacings_gets_no_volumes_unless_one_is_an_atlass():
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_qform(STRAIGHT, 0), image.header.set_sform(np.diag([-2, -2, 2, 1]), "mni")
    nibabel.save(image, "x.nii")
    assert "(1 x 0.75 x 3 and 2 x 2 x 2 mm)" in refusal("x.nii", report="v.csv")
    labels(with_recipe(), "x.nii", report="given.csv", spacing=(1, 0.75, 3))
    image.header["qform_code"] = 1
    nibabel.save(image, "x.nii")
    with pytest.warns(UserWarning, match="pixdim is taken"):
        labels(with_recipe(), "x.nii", report="v.csv")
    assert Path("v.csv").read_bytes() == Path("given.csv").read_bytes()
    image.header.set_sform(np.diag([2, -2, 2, 1]))
    nibabel.save(image, "x.nii")
    assert "clear the code of the wrong one" in refusal("x.nii", orient="RAS")


@pytest.mark.parametrize(("ending", "save"), [(".nii.gz", save_nifti), (".nrrd", save_nrrd)])
def test_dicom_is_refused_with_the_way_to_the_training_files_letters(ending, save):
    flipped = STRAIGHT @ [[1, 0, 0, 0], [0, -1, 0, 16], [0, 0, 1, 0], [0, 0, 0, 1]]
    save(f"TRAINING_FILE{ending}", VOXELS[:, ::-1], flipped), save_dicom("ct")
    module = with_recipe(reader="SimpleITKIO", file_ending=ending)
    (program,) = re.findall('`python -c "(.*?)"`.*--orient', refusal("ct", module))
    letters = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert letters == "LAS\n"
    np.testing.assert_array_equal(
        labels(module, "ct", orient=letters), labels(module, f"TRAINING_FILE{ending}")[:, ::-1]
    )


def test_other_orders_that_a_model_cannot_know():
    mirrored, sided = with_recipe(mirror=(0, 1, 2)), with_recipe(file_ending=".nii.gz")
    save_dicom("axial"), save_nifti("x.nii"), save_dicom("coronal", affine=placed((90, 0, 0)))
    np.testing.assert_array_equal(labels(mirrored, "axial"), labels(mirrored, "x.nii"))
    assert "--orient" in refusal("coronal", mirrored)
    nibabel.save(nibabel.MGHImage(VOXELS, placed((90, 0, 0))), "conformed.mgz"), stack("x.tif", [3, 0.75, 1])
    assert "--orient" in refusal("conformed.mgz", sided) and "convert it to NIfTI" in refusal("x.tif", sided)


def test_a_series_of_another_modality_is_refused_unless_told():
    for modality in ("CT", "MR", "PT", "OT"):
        save_dicom(modality, edit=lambda file, _, modality=modality: file.update({"Modality": modality}))
    one, two = (with_recipe(channels, orientation="LPS") for channels in (1, 2))
    assert re.fullmatch("MR says that it is MR, and the model takes CT; .* --modality CT", refusal("MR", one))
    assert "is given as MR" in refusal("CT", one, modality="mri")
    assert "modality must be" in refusal("CT", one, modality="X")
    for scan, options in [("MR", {"modality": "ct"}), ("OT", {})]:
        np.testing.assert_array_equal(labels(one, scan, **options), labels(one, "CT"))
    assert re.search("order of the channels.* --modality CT,PT", refusal(["PT", "CT"], two))
    np.testing.assert_array_equal(labels(two, ["PT", "CT"], modality="CT,PT"), labels(two, ["CT", "PT"]))
