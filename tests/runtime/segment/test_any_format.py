"""One volume, written in drawn ways, gets the same labels at the same places."""

import nibabel
import numpy as np
import pytest
from nibabel.orientations import apply_orientation, inv_ornt_aff
from scan_files import (
    VOXELS,
    placed,
    read_back,
    save_dicom,
    save_enhanced,
    save_mha,
    save_nifti,
    save_nrrd,
    with_recipe,
)

from voxc_runtime import segment
from voxc_runtime._scans.recipe import STEPS
from voxc_runtime._toolchain import Resampling


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


MONAI = {"convention": "monai", "steps": STEPS, "axes": "xyz", "image_resampling": Resampling(1)}
RECIPES = [
    {},
    {"reader": "SimpleITKIO", "file_ending": ".nii.gz"},
    {"reader": "SimpleITKIO", "file_ending": ".nrrd"},
    {"reader": "NibabelIOWithReorient", "file_ending": ".nii.gz"},
    MONAI,
]
VALUES = VOXELS.clip(-500, 500) // 4 * 4  # any drawn slope stores them exactly, and in 12 bits


def stored(rng, affine):
    """The volume with its axes in a drawn order and direction, and the affine that keeps it in its place."""
    turn = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    return apply_orientation(VALUES, turn), affine @ inv_ornt_aff(turn, VALUES.shape)


def scaled(affine, size):
    return np.diag([1 / size] * 3 + [1]) @ affine


def as_nifti(rng, voxels, affine):
    (unit, size), slope = (
        pick(rng, [("mm", 1), ("unknown", 1), ("micron", 1e-3), ("meter", 1e3)]),
        pick(rng, [1, -4, 0.5]),
    )
    dtype, kind = pick(rng, ["i2", "i4", "f4", "f8"]), pick(rng, [nibabel.Nifti1Image, nibabel.Nifti2Image])
    image = kind(((voxels - 8) / slope).astype(dtype), scaled(affine, size))
    image.header.set_xyzt_units(unit), image.header.set_slope_inter(slope, 8)
    nibabel.save(image, "x.nii.gz")
    return "x.nii.gz"


def as_nrrd(rng, voxels, affine):
    unit, size = pick(rng, [("mm", 1), ("cm", 10), ("microns", 1e-3), ("m", 1e3)])
    fields = {
        "space": pick(rng, ["left-posterior-superior", "RAS"]),
        "encoding": pick(rng, ["raw", "gzip", "bzip2", "ascii"]),
        "endian": pick(rng, ["little", "big"]),
        "space_units": f'"{unit}" ' * 3,
    }
    save_nrrd("x.nrrd", voxels.astype(pick(rng, ["i2", "i4", "f4", "f8"])), scaled(affine, size), **fields)
    return "x.nrrd"


def as_mha(rng, voxels, affine):
    save_mha(name := pick(rng, ["x.mha", "x.mhd"]), voxels.astype(pick(rng, ["i2", "i4", "f4", "f8"])), affine)
    return name


def slices_of(rng, folder, voxels, affine):
    dtype, bits, shade = pick(rng, ["u2", "i2"]), pick(rng, [12, 16]), pick(rng, ["MONOCHROME1", "MONOCHROME2"])

    def edit(file, index):
        file.RescaleSlope, file.RescaleIntercept = (
            pick(rng, [1, 4, 0.5]),
            pick(rng, [-1024, -512] if dtype == "u2" else [0, 24]),
        )
        pixels = (voxels[..., index].T - file.RescaleIntercept) / file.RescaleSlope
        file.set_pixel_data(pixels.astype(dtype), shade, bits)

    return save_dicom(folder, voxels, affine, edit)


def as_classic(rng, voxels, affine):
    return slices_of(rng, "classic", voxels, affine)[0].parent


def as_enhanced(rng, voxels, affine):
    save_enhanced("enhanced/x.dcm", rng.permutation(slices_of(rng, "frames", voxels, affine)))
    return pick(rng, ["enhanced", "enhanced/x.dcm"])


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def in_patient(name):
    """The labels in RAS, and their affine in millimetres."""
    labels, affine, header = read_back(name)
    size = {"micron": 1e-3, "meter": 1e3}.get(header.get_xyzt_units()[0], 1) if ".nii" in name else 1
    image = nibabel.as_closest_canonical(nibabel.Nifti1Image(labels, scaled(affine, 1 / size)))
    return np.asarray(image.dataobj), image.affine


@pytest.mark.parametrize("seed", range(15))
def test_one_volume_has_the_same_labels_at_the_same_places_however_it_is_written(seed):
    rng = np.random.default_rng(seed)
    spacing = pick(rng, [(1, 0.75, 3), (0.8, 0.8, 2.4), (1, 1, 3), (1.5, 0.976562, 1.25)])
    affine = placed(rng.uniform(-25, 25, 3) * rng.integers(2), spacing)
    module = with_recipe(orientation=pick(rng, ["RAS", "LPS", "PIR"]), **RECIPES[seed % len(RECIPES)])
    save_nifti("plain.nii", VALUES, affine)
    segment(module, "plain.nii", "expected.nii")
    expected, place = in_patient("expected.nii")
    assert len(np.unique(expected)) > 1
    for save in (as_nifti, as_nrrd, as_mha, as_classic, as_enhanced):
        scan, output = save(rng, *stored(rng, affine)), pick(rng, ["y.nii.gz", "y.nrrd", "y.mha"])
        segment(module, scan, output)
        labels, found = in_patient(output)
        np.testing.assert_array_equal(labels, expected, f"{scan} to {output}", strict=True)
        np.testing.assert_allclose(found, place, atol=2e-3)
