"""A module's own kernels label a scan as NumPy does."""

import dataclasses
import weakref

import numpy as np
import pytest
from job_modules import FEATURES, WINDOW, network, without_job
from scipy import ndimage
from window_modules import noise

from voxc_runtime import VoxcError
from voxc_runtime._device import Processor
from voxc_runtime._native import Native
from voxc_runtime._scans import predict
from voxc_runtime._scans.compiled import workers
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import NNUNET_STEPS, Recipe
from voxc_runtime._scans.recipe_parts import Channel, KeepLargest, Resampling

AFFINE = np.diag([-0.8, 0.9, 1.7, 1])
SCAN = np.pad(ndimage.gaussian_filter(noise(0, (1, 37, 28, 15)), (0, 1, 1, 1)) * 9, [(0, 0), (2, 1), (0, 3), (1, 0)])
NNUNET = Recipe(
    "nnunet",
    NNUNET_STEPS,
    axes="zyx",
    transpose=(1, 2, 0),
    spacing=(1.5, 1.5, 1.5),
    image_resampling=Resampling(3),
    crop="nonzero",
    channels=(Channel("T1", "zscore", masked=True),),
)
MONAI = Recipe(steps=("orientation", "spacing", "intensity", "crop"), orientation="RAS", spacing=(1.6, 0.9, 1.2))
RECIPES = {
    "empty": Recipe(),
    "nnunet": NNUNET,
    "mirrored": dataclasses.replace(NNUNET, mirror=(0, 2)),
    "thick slices": dataclasses.replace(
        NNUNET, image_resampling=Resampling(3, separate_z=True), score_resampling=Resampling(1, separate_z=True)
    ),
    "finer than the scan": dataclasses.replace(NNUNET, spacing=(3.1, 1.8, 0.6), transpose=(0, 1, 2)),
    "postprocessed": dataclasses.replace(NNUNET, postprocessing=(KeepLargest((1,)),)),
    "cropped after resampling": dataclasses.replace(MONAI, crop="positive", margin=2),
    "nearest": dataclasses.replace(MONAI, image_resampling=Resampling(0), score_resampling=Resampling(0)),
    "softmax": dataclasses.replace(MONAI, activation="softmax"),
}
FEW, MANY = 3, 37  # against the features: the head comes before the blending, or after


@pytest.fixture
def only_kernels(monkeypatch):
    """NumPy may serve only the modules that lack them."""
    run = predict._run_in_numpy

    def checked(ensemble, *others):
        assert not workers.has_kernels(ensemble.modules[0])
        run(ensemble, *others)

    monkeypatch.setattr(predict, "_run_in_numpy", checked)


def results(folds, recipe, scan=SCAN, **options):
    predictor = Predictor(folds, recipe, **options)
    prepared = predictor.prepare(scan, AFFINE)
    return predictor.labels(prepared), predictor.scores(prepared)


def assert_as_in_numpy(folds, recipe, scan=SCAN, **options):
    labels, scores = results(folds, recipe, scan, **options)
    expected_labels, expected = results(list(map(without_job, folds)), recipe, scan, **options)
    np.testing.assert_allclose(scores, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    assert labels.dtype == expected_labels.dtype and len(np.unique(labels)) > 1
    assert np.mean(labels == expected_labels) >= 0.9999


@pytest.mark.parametrize("classes", [FEW, MANY])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_kind_of_recipe(recipe, classes, only_kernels):
    assert "head" in network(classes)._manifest["job"]
    assert_as_in_numpy([network(classes)], RECIPES[recipe])


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_regions_with_a_label_of_two_bytes(activation, only_kernels):
    assert_as_in_numpy([network(FEW)], dataclasses.replace(MONAI, regions=(1, 300, 2), activation=activation))


@pytest.mark.parametrize("pad_mode", ["constant", "reflect", "replicate", "circular"])
def test_a_scan_thinner_than_the_window(pad_mode, only_kernels):
    assert_as_in_numpy([network(MANY)], Recipe(), SCAN[..., 3:7], pad_mode=pad_mode, mirror="2", blend="gaussian")


def test_folds_with_and_without_a_head(only_kernels):
    headless = network(MANY, ending="Relu")
    assert "head" not in headless._manifest["job"]
    assert_as_in_numpy([network(MANY), headless, network(MANY, seed=9)], RECIPES["mirrored"])


def test_slices_of_two_channels_in_batches_with_more_labels_than_a_byte_holds(only_kernels):
    recipe = dataclasses.replace(NNUNET, spacing=(1.5, 1.5), mirror=(1,))
    assert_as_in_numpy([network(300, (2, 2, 8, 10))], recipe, np.concatenate([SCAN, SCAN[:, ::-1]])[..., :3])


@pytest.mark.parametrize("window", ["whole", (9, 7, 70)])
def test_open_sizes(window, only_kernels):
    assert_as_in_numpy([network(MANY, ("N", 1, "D", "H", "W"))], MONAI, window=window)


@pytest.mark.parametrize("classes", [FEW, MANY])
def test_the_bits_are_the_same_at_any_thread_count_and_in_any_pieces(classes, monkeypatch):
    expected = results([network(classes)], RECIPES["mirrored"], threads=1)
    monkeypatch.setattr(workers, "_PIECE_FLOATS", 0)
    monkeypatch.setattr(workers, "_PIECE_FLOATS_OF_THREAD", 600)
    monkeypatch.setitem(network(classes)._load()._manifest["job"], "row_floats", 250)
    for result, wanted in zip(results([network(classes)], RECIPES["mirrored"], threads=5), expected):
        np.testing.assert_array_equal(result, wanted)


def test_the_module_itself_still_gives_every_score():
    x = noise(1, (1, 1, *WINDOW))
    np.testing.assert_array_equal(network(MANY)(x), without_job(network(MANY))(x))
    np.testing.assert_allclose(results([network(MANY)], Recipe(), x[0])[1], network(MANY)(x)[0], atol=1e-5)


def test_scores_that_are_not_finite_are_an_error():
    scan = np.where(np.arange(SCAN.shape[1])[:, None, None] > 30, np.float32(3e38), SCAN)
    with pytest.raises(VoxcError, match="scores hold NaN"):
        results([network(MANY)], Recipe(), scan)


@pytest.fixture
def calls(monkeypatch):
    """An item for each pass of a network."""
    made, enqueue = [], Native.enqueue
    monkeypatch.setattr(Native, "enqueue", lambda *given: made.append(1) or enqueue(*given))
    return made


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("classes", [FEW, MANY])
def test_an_adaptive_ensemble_scores_blank_windows_once_whatever_it_finds_there(classes, has_kernels, calls):
    folds = [network(classes) if has_kernels else without_job(network(classes))]
    scan = np.pad(SCAN[:, 5:11, :8, 3:13], [(0, 0), (6 * 3, 0), (0, 0), (0, 0)], constant_values=-2)
    scan = np.pad(scan, [(0, 0), (0, 6 * 2), (0, 0), (0, 0)], constant_values=1)
    labels, scores = results(folds, Recipe(), scan, overlap=0, mirror="12", blend="gaussian", ensemble="adaptive")
    assert len(calls) == 2 * 3 * 4  # of six windows, three differ
    expected_labels, expected = results(folds, Recipe(), scan, overlap=0, mirror="12", blend="gaussian")
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)
    assert np.mean(labels == expected_labels) >= 0.9999 and labels[:18].any()


@pytest.mark.parametrize("ending", [None, "Softmax"])
@pytest.mark.parametrize("has_kernels", [True, False])
def test_an_adaptive_ensemble_spares_only_the_windows_of_sure_background(ending, has_kernels, calls):
    folds = [network(FEW, (2, 1, *WINDOW), ending, seed, lead=4.0, normalises=False) for seed in (0, 9)]
    folds = folds if has_kernels else list(map(without_job, folds))
    scan = np.pad(4 * SCAN[:, 5:11, :8, 3:13], [(0, 0), (0, 6 * 4), (0, 0), (0, 0)])
    scan += noise(1, scan.shape) / 100
    full, adaptive = (
        results(folds, Recipe(), scan, overlap=0, mirror="0", ensemble=each) for each in ("full", "adaptive")
    )
    # Five windows are three batches, of which only the first holds anything. Labels and scores are two runs.
    assert len(calls) == 2 * (3 * 4 + (4 + 1 + 1))
    np.testing.assert_array_equal(adaptive[0], full[0])
    np.testing.assert_array_equal(adaptive[1][:, :6], full[1][:, :6])
    np.testing.assert_allclose(adaptive[1][:, 6:], results(folds[:1], Recipe(), scan, overlap=0)[1][:, 6:], atol=1e-6)
    assert full[0].any()


def test_each_variant_and_system_has_the_kernels_and_a_narrower_vector_gives_the_same_labels():
    module = network(MANY, target=("x86-avx2", "arm64"), system=("linux", "windows", "macos"))
    variants = module._contents.manifest["variants"]
    assert {variant["job"]["lanes"] for variant in variants} == {4, 8} and len(variants) > 3
    assert all(b"voxc_run_trunk" in module._contents.read(variant["library"]) for variant in variants)
    assert_as_in_numpy([module], RECIPES["mirrored"])


def test_a_longer_scan_needs_no_more_memory_for_its_scores(monkeypatch):
    live, peaks, allocate = weakref.WeakSet(), [], Processor.allocate

    def counted(*arguments):
        live.add(area := allocate(*arguments))
        peaks[-1] = max(peaks[-1], sum(each.size for each in live))
        return area

    monkeypatch.setattr(Processor, "allocate", counted)
    predictor = Predictor([network(MANY)], Recipe(), threads=1)
    for length in (58, 234):
        peaks.append(0)
        predictor.labels(predictor.prepare(noise(0, (1, 16, 20, length)), None))
    assert peaks[1] <= 1.1 * peaks[0] < 4 * FEATURES * 16 * 20 * 234
