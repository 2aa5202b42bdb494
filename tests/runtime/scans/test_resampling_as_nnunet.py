"""Preparation and its undoing beside nnU-Net's own functions, with no network between them."""

import nibabel
import numpy as np
import pytest
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage
from scipy.spatial.transform import Rotation
from window_modules import scorer

from voxc.frontend.nnunet.resamplers import read_resamplers
from voxc.frontend.nnunet.values import Value
from voxc_runtime import sliding_window
from voxc_runtime._scans.intensities import without_holes
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import NNUNET_STEPS, Recipe
from voxc_runtime._scans.recipe_parts import Channel, Resampling

CLASSES = 5
SCHEMES = {
    "ct": "CTNormalization",
    "zscore": "ZScoreNormalization",
    "none": "NoNormalization",
    "rescale": "RescaleTo01Normalization",
    "rgb": "RGBTo01Normalization",
}
CT = Channel(scheme="ct", bounds=(20, 230), mean=90.5, std=61.25)
CHANNELS = [CT, Channel(scheme="zscore", masked=True), *(Channel(scheme=name) for name in list(SCHEMES)[1:])]
READERS = ["SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"]


def plans_of(recipe, reader, resamplers):
    configuration = {
        "architecture": {},
        "spacing": list(recipe.spacing),
        "normalization_schemes": [SCHEMES[channel.scheme] for channel in recipe.channels],
        "use_mask_for_norm": [channel.masked for channel in recipe.channels],
    }
    for what, how in (
        ("data", recipe.image_resampling),
        ("probabilities", recipe.score_resampling),
        ("seg", Resampling(0)),
    ):
        configuration[f"resampling_fn_{what}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{what}_kwargs"] = {
            "is_seg": what == "seg",
            "order": how.order,
            "order_z": how.order_z,
            "force_separate_z": how.separate_z,
        }
    intensities = {"mean": CT.mean, "std": CT.std, "percentile_00_5": CT.bounds[0], "percentile_99_5": CT.bounds[1]}
    return PlansManager(
        {
            "image_reader_writer": reader,
            "transpose_forward": list(recipe.transpose),
            "transpose_backward": np.argsort(recipe.transpose).tolist(),
            "configurations": {"only": configuration | resamplers},
            "foreground_intensity_properties_per_channel": {str(index): intensities for index in range(3)},
        }
    )


def compare(folder, recipe, reader, voxels, affine, resamplers=None):
    files = [str(folder / f"{index}.nii.gz") for index in range(len(voxels))]
    for file, channel in zip(files, voxels):
        nibabel.save(nibabel.Nifti1Image(channel, affine), file)
    plans = plans_of(recipe, reader, resamplers or {})
    configuration = plans.get_configuration("only")
    dataset = {"labels": {"background": 0} | {f"organ {index}": index for index in range(1, CLASSES)}}
    expected, _, properties = DefaultPreprocessor(verbose=False).run_case(files, None, plans, configuration, dataset)

    module = scorer((12, 10, 14), len(voxels), CLASSES)
    predictor = Predictor([module], recipe)
    prepared = predictor.prepare(voxels, nibabel.load(files[0]).affine)
    np.testing.assert_allclose(prepared.volume, expected, rtol=0, atol=1e-4)

    logits = sliding_window(module, prepared.volume, "nnunet")[0]
    labels = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits, plans, configuration, plans.get_label_manager(dataset), properties, num_threads_torch=1
    )
    plans.image_reader_writer_class().write_seg(labels, str(folder / "labels.nii.gz"), properties)
    labels = np.asarray(nibabel.load(folder / "labels.nii.gz").dataobj)
    assert len(np.unique(labels)) > 2
    assert np.mean(predictor.labels(prepared) == labels) >= 0.9999


def scan_of(rng, channels):
    """Zero around it, and in a hole."""
    shape = rng.integers(16, 34, 3)
    voxels = np.zeros([channels, *shape], np.int16)
    box = (slice(None), *(slice(rng.integers(4), size - rng.integers(4)) for size in shape))
    voxels[box] = rng.integers(1, 256, voxels[box].shape)
    voxels[:, 7:10, 7:10, 7:10] = voxels[:, :6, :7] = voxels[0, 11] = 0
    return voxels


def affine_of(spacing, axes=(0, 1, 2), degrees=(0, 0, 0)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ np.eye(3)[:, axes] * spacing
    return affine


def recipe_of(**settings):
    defaults = {"image_resampling": Resampling(3), "channels": [CT]}
    return Recipe("nnunet", NNUNET_STEPS, axes="zyx", crop="nonzero", **defaults | settings)


@pytest.mark.parametrize("seed", range(24))
def test_random_plans(tmp_path, seed):
    rng = np.random.default_rng(seed)
    reader, separate_z = READERS[seed % 4], [None, None, None, True, False][seed % 5]
    recipe = recipe_of(
        orientation="RAS" if "Reorient" in reader else None,
        transpose=rng.permutation(3).tolist(),
        spacing=rng.choice([0.7, 1.0, 1.5, 1.5, 3.5], 2 if seed % 6 == 5 else 3).tolist(),
        image_resampling=Resampling(int(rng.choice([3, 3, 1, 0, 2])), int(rng.choice([0, 0, 1, 3])), separate_z),
        score_resampling=Resampling(int(rng.choice([1, 1, 0])), int(rng.choice([0, 0, 1])), separate_z),
        channels=[CHANNELS[(seed + index) % len(CHANNELS)] for index in range(rng.integers(1, 3))],
    )
    spacing = rng.choice([0.8, 0.8, 1.0, 1.5, 4.0], 3) * rng.choice([-1, 1], 3)
    affine = affine_of(spacing, rng.permutation(3), rng.uniform(-20, 20, 3) * rng.integers(2))
    compare(tmp_path, recipe, reader, scan_of(rng, len(recipe.channels)), affine)


@pytest.mark.parametrize(
    "spacing", [(1, 1, 3), (0.8, 0.8, 2.4), (1.25, 1.25, 0.24), (0.75, 0.75, 0.75), (1.5, 1.5, 1.5)]
)
@pytest.mark.parametrize("degrees", [(0, 0, 0), (9, -14, 21), (3, 5, -8)])
def test_spacings_whose_last_bit_decides(tmp_path, spacing, degrees):
    voxels = scan_of(np.random.default_rng(0), 1)
    compare(tmp_path, recipe_of(spacing=(1.5, 1.5, 1.5)), "SimpleITKIO", voxels, affine_of(spacing, degrees=degrees))


@pytest.mark.parametrize("seed", range(16))
def test_nnunets_torch_resampler_with_its_settings(tmp_path, seed):
    rng = np.random.default_rng(seed)
    settings = [
        {},
        {"force_separate_z": False, "mode": "nearest", "num_threads": 1, "memefficient_seg_resampling": True},
        {"force_separate_z": True, "aniso_axis_mode": "nearest", "mode": "bilinear"},
        {"separate_z_anisotropy_threshold": 1.2, "aniso_axis_mode": "linear", "mode": "nearest-exact"},
    ][seed % 4]
    resamplers = {}
    for what in ("data", "probabilities"):
        resamplers[f"resampling_fn_{what}"] = "resample_torch_fornnunet"
        resamplers[f"resampling_fn_{what}_kwargs"] = {"is_seg": False, **settings}
    image, scores = read_resamplers(Value(resamplers, tmp_path))
    spacing = rng.choice([1, 1.5, 2], 3).tolist()
    recipe = recipe_of(spacing=spacing, image_resampling=image, score_resampling=scores)
    affine = affine_of(rng.permutation([0.8, 1, rng.choice([1.5, 4, 5, 6])]))
    compare(tmp_path, recipe, "SimpleITKIO", scan_of(rng, 1), affine, resamplers)


@pytest.mark.parametrize("shape", [(9, 14, 11), (1, 12, 12)])
def test_holes_are_filled_as_by_scipy(shape):
    mask = np.flip(np.random.default_rng(0).random(shape) < 0.75, 1).transpose(2, 0, 1)
    np.testing.assert_array_equal(without_holes(mask), ndimage.binary_fill_holes(mask))
