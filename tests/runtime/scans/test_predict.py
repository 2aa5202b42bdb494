import dataclasses
import tracemalloc

import numpy as np
import pytest
from scipy import ndimage
from window_modules import noise, scorer

import voxc_runtime
from voxc_runtime import VoxcError
from voxc_runtime._scans import restoration
from voxc_runtime._scans.blend import Bar, sharing
from voxc_runtime._scans.grids import Taps
from voxc_runtime._scans.labels import Argmax
from voxc_runtime._scans.orientation import Turn
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import NNUNET_STEPS, Recipe
from voxc_runtime._scans.recipe_parts import Channel, Resampling

AFFINE = np.diag([-0.8, 0.9, 1.7, 1])
RECIPE = Recipe(
    "nnunet",
    NNUNET_STEPS,
    axes="zyx",
    transpose=(1, 2, 0),
    spacing=(1.5, 1.5, 1.5),
    image_resampling=Resampling(3),
    crop="nonzero",
    channels=(Channel("T1", "zscore", masked=True),),
    mirror=(0, 2),
)
SCAN = np.pad(noise(0, (1, 25, 21, 13)), [(0, 0), (2, 1), (0, 3), (1, 0)])


def scores_of(recipe=RECIPE, scan=SCAN, **options):
    predictor = Predictor([scorer()], recipe, **options)
    return predictor.scores(predictor.prepare(scan, AFFINE))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"convention": "nnunet", "mirror": "0,2", "overlap": 0.3},
        {"orient": "SLP", "axes": "zyx", "mirror": "x", "blend": "gaussian", "pad_mode": "reflect"},
    ],
)
def test_an_empty_recipe_gives_the_sliding_windows_bits(options):
    scan, folds = noise(1, (1, 17, 4, 20)), [scorer(batch=2), scorer(batch=2, seed=1)]
    expected = voxc_runtime.sliding_window(folds, scan, affine=AFFINE, **{"axes": "xyz"} | options)[0]
    predictor = Predictor(folds, Recipe(), **options)
    np.testing.assert_array_equal(predictor.scores(predictor.prepare(scan, AFFINE)), expected)


@pytest.mark.parametrize(("mirror", "axes"), [("none", ()), ((), ()), ("1", (1,)), ("z", (2,)), ("xy", (0, 1))])
def test_an_option_overrides_the_recipes_mirroring(mirror, axes):
    scores = scores_of(mirror=mirror)
    np.testing.assert_array_equal(scores, scores_of(dataclasses.replace(RECIPE, mirror=axes)))
    assert not np.allclose(scores, scores_of())


def test_the_bits_are_the_same_at_any_thread_count(monkeypatch):
    monkeypatch.setattr("voxc_runtime._scans.splines._CHUNK", 500)
    np.testing.assert_array_equal(scores_of(threads=1), scores_of(threads=5))


@pytest.mark.parametrize("dtype", ["float32", ">i2", "uint8", "float64", "float16", "bool"])
def test_a_scan_of_any_type_is_left_as_it_was(dtype):
    scan = np.asfortranarray(np.abs(30 * SCAN).astype(dtype))
    scan.flags.writeable = False
    for steps in (NNUNET_STEPS, ("spacing", "crop", "orientation", "intensity")):
        recipe = dataclasses.replace(RECIPE, steps=steps, mirror=())
        np.testing.assert_allclose(
            scores_of(recipe, scan), scores_of(recipe, np.array(scan, "f4", order="C")), atol=1e-4
        )


@pytest.mark.parametrize("shape", [(9, 8, 7), (9, 8, 1), (2, 1, 1)])
def test_a_blank_scan_is_not_cropped(shape):
    predictor = Predictor([scorer(bias=1.0)], RECIPE)
    np.testing.assert_array_equal(predictor.labels(predictor.prepare(np.zeros((1, *shape)), AFFINE)), np.full(shape, 2))


def test_regions_of_nnunet_are_logits_even_if_all_lie_between_0_and_1():
    predictor = Predictor([scorer(bias=0.1)], dataclasses.replace(RECIPE, regions=(1, 2, 300)))
    assert (predictor.labels(predictor.prepare(np.zeros((1, 9, 8, 7)), AFFINE)) == 300).all()


def restored(scores, shape):
    places = [old / new * (np.arange(new) + 0.5) - 0.5 for old, new in zip(scores.shape[1:], shape)]
    collector = Argmax((1, len(scores), *shape), Turn())
    restorer = restoration.Restorer(
        [Taps.at(at, 1, size) for at, size in zip(places, scores.shape[1:])], None, collector
    )
    with sharing(2) as share:
        restorer.put([Bar(tuple(slice(0, size) for size in scores.shape[1:]), scores)], share)
    return collector.result()[0]


def test_classes_are_left_out_only_where_they_cannot_win(monkeypatch):
    """Organs are smooth, so most tiles lose most classes."""
    scores = ndimage.gaussian_filter(noise(0, (300, 12, 14, 16)), (0, 4, 4, 4))
    expected = np.argmax([ndimage.zoom(each, 2, float, 1, "nearest", grid_mode=True) for each in scores], axis=0)
    counts, interpolated = [], restoration._interpolated
    monkeypatch.setattr(restoration, "_TILE", 64)
    monkeypatch.setattr(restoration, "_WIDTH", 4)
    monkeypatch.setattr(
        restoration, "_interpolated", lambda *given: counts.append(len(given[0])) or interpolated(*given)
    )
    np.testing.assert_array_equal(restored(scores, expected.shape), expected)
    assert np.mean(counts) < 30 and expected.max() > 255


def test_a_class_that_wins_at_no_voxel_may_win_between():
    scores = np.array([[1, -1], [-1, 1], [0.6, 0.6], [-2, -2]], np.float32).reshape(4, 1, 1, 2)
    assert restored(scores, (1, 1, 4)).ravel().tolist() == [0, 2, 2, 1]


@pytest.mark.parametrize("channel", [0, 2])
def test_a_nan_among_the_scores_is_an_error(channel):
    scores = np.zeros((3, 4, 4, 4), np.float32)
    scores[0], scores[channel, 1, 2, 3] = 5, np.nan
    with pytest.raises(VoxcError, match="NaN"):
        restored(scores, (8, 8, 8))


def test_memory_does_not_grow_with_classes_times_voxels():
    predictor = Predictor(
        [scorer((8, 8, 8), classes=100)], dataclasses.replace(RECIPE, mirror=(), overlap=0.1), threads=1
    )
    peaks = []
    for length in (30, 130):
        prepared = predictor.prepare(noise(0, (1, 24, 24, length)), AFFINE)
        tracemalloc.start()
        predictor.labels(prepared)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.05 * (4 * 100 * 24 * 24 * 100)  # of the further scores


def test_progress_runs_through_each_stage():
    predictor, calls = Predictor([scorer()], RECIPE), []
    predictor.labels(
        predictor.prepare(SCAN, AFFINE, lambda *call: calls.append(call)), lambda *call: calls.append(call)
    )
    assert calls == [("preparing", done, 4) for done in range(5)] + [("windows", done, 80) for done in range(81)]


@pytest.mark.parametrize(
    ("scan", "affine", "message"),
    [
        (np.concatenate([SCAN, SCAN]), AFFINE, r"2 channel\(s\), and the model takes 1 \(T1\)"),
        (SCAN[0], AFFINE, r"\(C, X, Y, Z\)"),
        (SCAN.astype(complex), AFFINE, "real numbers"),
        (np.where(SCAN > 2, np.nan, SCAN), AFFINE, "NaN"),
        (SCAN, None, "a bare array"),
        (SCAN, np.diag([1, 1, 0, 1]), "mend its header"),
        (SCAN, AFFINE / 1000, "0 x 0 x 0 voxels.*millimetres"),
        (SCAN, AFFINE * 1000, "millimetres"),
    ],
)
def test_a_bad_scan_is_named(scan, affine, message):
    with pytest.raises(VoxcError, match=message):
        Predictor([scorer()], RECIPE).prepare(scan, affine)
