"""`sliding_window` and a module's recipe."""

import dataclasses

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from torch import nn
from window_modules import WINDOW, noise, scorer, with_recipe

import voxc
from voxc_runtime import VoxcError, segment, sliding_window
from voxc_runtime._scans.recipe import NNUNET_STEPS, Recipe
from voxc_runtime._scans.recipe_parts import Channel, KeepLargest

SCAN = np.pad(noise(0, (19, 16, 9)), [(2, 1), (0, 3), (1, 0)])
MASKED = (Channel(scheme="zscore", masked=True),)
NNUNET = Recipe(
    "nnunet", NNUNET_STEPS, axes="zyx", spacing=(1.6, 1.2, 1.6), crop="nonzero", channels=MASKED, mirror=(1,)
)
MONAI = Recipe(orientation="SPL", spacing=(1.6, 1.2, 1.6), channels=MASKED, postprocessing=(KeepLargest((1,)),))


def placed(degrees=(0, 0, 0), axes=(0, 1, 2)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()[:, axes] * (-0.8, 0.8, 2.4)
    return affine


@pytest.mark.parametrize("recipe", [NNUNET, MONAI, dataclasses.replace(NNUNET, regions=(2, 1, 4))])
@pytest.mark.parametrize(
    ("degrees", "options"),
    [
        ((0, 0, 0), {}),
        ((9, -14, 21), {}),
        ((0, 0, 0), {"convention": "monai", "mirror": "none", "postprocessing": False}),
    ],
)
def test_with_an_affine_it_gives_segments_labels(tmp_path, recipe, degrees, options):
    module, affine = with_recipe(scorer(), recipe), placed(degrees)
    nibabel.save(nibabel.Nifti1Image(SCAN, affine), tmp_path / "scan.nii")
    segment(module, tmp_path / "scan.nii", tmp_path / "labels.nii", **options)
    expected = np.asarray(nibabel.load(tmp_path / "labels.nii").dataobj)
    assert len(np.unique(expected)) > 2
    np.testing.assert_array_equal(sliding_window(module, SCAN, affine=affine, scores=False, **options)[0], expected)


def test_a_nan_is_zero_where_the_models_reader_made_it_so():
    holed = np.where(SCAN == 0, np.nan, SCAN)
    by_itk, by_nibabel = (
        with_recipe(scorer(), dataclasses.replace(NNUNET, reader=each)) for each in ("SimpleITKIO", "NibabelIO")
    )
    np.testing.assert_array_equal(*(sliding_window(by_itk, scan, affine=placed()) for scan in (holed, SCAN)))
    with pytest.raises(VoxcError, match="NaN"):
        sliding_window(by_nibabel, holed, affine=placed())


def test_each_sample_is_prepared_by_itself():
    module, calls = with_recipe(scorer(), NNUNET), []
    both = sliding_window(module, np.stack([SCAN, SCAN**2])[:, None], affine=placed())
    alone = sliding_window(module, SCAN**2, affine=placed(), progress=lambda *call: calls.append(call))
    assert both.shape == (2, 3, *SCAN.shape) and calls == [(done, len(calls) - 1) for done in range(len(calls))]
    np.testing.assert_array_equal(both[1:], alone)


def test_without_an_affine_the_volume_must_be_called_prepared():
    module = with_recipe(scorer(), dataclasses.replace(NNUNET, regions=(2, 1, 4)))
    with pytest.raises(VoxcError, match="affine, or prepared=True"):
        sliding_window(module, SCAN)
    np.testing.assert_array_equal(sliding_window(module, SCAN, prepared=True), sliding_window(scorer(), SCAN))
    painted = sliding_window(scorer(), SCAN, regions=(2, 1, 4))
    np.testing.assert_array_equal(sliding_window(module, SCAN, prepared=True, scores=False), painted)


@pytest.mark.parametrize("convention", ["monai", "nnunet"])
def test_an_orientation_given_to_the_compiler_is_as_one_given_each_time(convention):
    network, shapes = nn.Conv3d(1, 2, 3, padding=1), {"x": (1, 1, *WINDOW)}
    plain, turning = (
        voxc.compile(network, input_shapes=shapes),
        voxc.compile(network, input_shapes=shapes, orient="spl"),
    )
    expected = sliding_window(plain, SCAN, convention, affine=placed(), orient="SPL")
    np.testing.assert_array_equal(sliding_window(turning, SCAN, convention, affine=placed()), expected)


def test_the_training_files_orientation_comes_before_the_other_steps():
    recipe = Recipe(steps=("spacing", "crop", "intensity", "orientation"), spacing=(1, 2, 3)).trained_in("lps")
    assert (recipe.orientation, recipe.steps) == ("LPS", ("orientation", "spacing", "crop", "intensity"))
    unturned = with_recipe(scorer(), dataclasses.replace(recipe, orientation=None, steps=recipe.steps[::-1]))
    expected = sliding_window(with_recipe(scorer(), recipe), SCAN, affine=placed(axes=(1, 2, 0)))
    np.testing.assert_array_equal(sliding_window(unturned, SCAN, affine=placed(axes=(1, 2, 0)), orient="LPS"), expected)
    assert MONAI.trained_in("SPL") == MONAI
    with pytest.raises(VoxcError, match="NibabelIOWithReorient, turns every scan to RAS"):
        dataclasses.replace(NNUNET, orientation="RAS", reader="NibabelIOWithReorient").trained_in("LPS")


@pytest.mark.parametrize(
    ("recipe", "axial", "sagittal"),
    [
        (NNUNET, True, True),
        (NNUNET.trained_in("RAS"), False, False),
        (dataclasses.replace(NNUNET, mirror=(0, 1, 2)), False, True),
        (dataclasses.replace(NNUNET, window=(8, 8), mirror=(0, 1)), False, True),
        (Recipe(labels=[(1, "upright spine")]), False, False),
        (Recipe(labels=[(1, "kidney_right")]), True, True),
        (Recipe(labels=[(1, "LeftLung")]), True, True),
    ],
)
def test_which_models_need_to_be_told_an_orientation(recipe, axial, sagittal):
    assert recipe.needs_orientation == recipe.needs_orientation_for(placed((9, -14, 21))) == axial
    assert recipe.needs_orientation_for(placed(axes=(1, 2, 0))) == sagittal
