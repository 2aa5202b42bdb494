"""A folder's postprocessing.pkl, beside nnU-Net's own function."""

import contextlib
import os
import pickle
import random
import shutil

import numpy as np
import pytest
from nnunetv2.postprocessing import remove_connected_components as theirs
from window_modules import noise, scorer, with_recipe

from benchmarks.nnunet_folders import write_model
from voxc.frontend.nnunet.folder import TrainedFolder
from voxc_runtime import VoxcError, sliding_window
from voxc_runtime._scans.components import keep_largest
from voxc_runtime._scans.recipe import Recipe
from voxc_runtime._scans.recipe_parts import KeepLargest

STEP = theirs.remove_all_but_largest_component_from_segmentation
SETTINGS = [
    {"labels_or_regions": list(np.unique([1, 2, 3]))},
    {"labels_or_regions": np.int64(1)},
    {"labels_or_regions": (2, 3)},
    {"labels_or_regions": [3, (1, np.uint8(3))], "background_label": 2},
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("nnunet") / "model", patch=(4, 4, 4), features=(2, 3), folds=3)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def write(place, settings, functions=None, protocol=None):
    place.mkdir(exist_ok=True)
    (place / "postprocessing.pkl").write_bytes(pickle.dumps((functions or [STEP] * len(settings), settings), protocol))


def steps(folder, folds=None):
    return TrainedFolder(folder, folds=folds).recipe.postprocessing


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_steps_change_labels_as_nnunets_do(folder, protocol):
    write(folder / "crossval_results_folds_0_1_2", SETTINGS, protocol=protocol)
    found, changed = steps(folder), 0
    for seed in range(40):  # from single voxels, which tie, to large parts
        rng = np.random.default_rng(seed)
        labels = (rng.integers(1, 4, (9, 8, 7)) * (rng.random((9, 8, 7)) < seed**2 / 3000)).astype(np.uint8)
        expected = theirs.apply_postprocessing(labels, [STEP] * len(SETTINGS), SETTINGS)
        changed += (expected != labels).any()
        keep_largest(labels, found)
        np.testing.assert_array_equal(labels, expected)
    assert changed > 25


@pytest.mark.parametrize("regions", [(), (1, 2, 3)])
def test_a_recipe_applies_them_unless_told_not_to(regions):
    def labels(**options):
        return sliding_window(module, noise(0, (12, 11, 10)), affine=np.eye(4), scores=False, **options)[0]

    module = with_recipe(scorer(), Recipe(regions=regions, postprocessing=[KeepLargest((1,))]))
    raw = labels(postprocessing=False)
    assert (labels() != raw).any()
    np.testing.assert_array_equal(labels(), STEP(raw, 1))
    repainted = labels(regions="7,8,9", postprocessing=False)
    np.testing.assert_array_equal(labels(regions="7,8,9"), STEP(repainted, 7 if regions else 8))


def test_the_file_is_the_one_for_the_chosen_folds(folder):
    def label(folds):
        return [step.labels[0] for step in steps(folder, folds)]

    assert label(None) == []
    write(folder / "crossval_results_folds_0_1_2", [{"labels_or_regions": 1}])
    assert label(None) == label("1") == [1]
    write(folder / "crossval_results_folds_0_1", [{"labels_or_regions": 2}])
    write(folder / "fold_1" / "validation", [])
    assert [label(folds) for folds in (None, "1,0", "2", "1")] == [[1], [2], [1], []]
    with pytest.raises(VoxcError, match="different steps.*--folds"):
        label("0")
    write(folder, [{"labels_or_regions": 3}])
    assert (label("0"), label(None)) == ([3], [1])


class Call:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_anything_else_is_refused_by_name_and_nothing_runs(folder):
    for functions, settings, words in [
        ([theirs.apply_postprocessing], [{}], "apply_postprocessing"),
        (None, [{"labels_or_regions": Call(folder / "mark")}], "mkdir.*nothing in it was run"),
        (None, [{"labels_or_regions": 1, "connectivity": 1}], "connectivity"),
        (None, [{"labels_or_regions": np.float32(1.5)}], "whole number"),
        (None, [{"labels_or_regions": 9}], "largest part of 9"),
        ([STEP, STEP], [{"labels_or_regions": 1}], "a list of 2"),
    ]:
        write(folder, settings, functions)
        with pytest.raises(VoxcError, match=words):
            steps(folder)
    assert not (folder / "mark").exists()


def test_a_damaged_file_gives_steps_or_a_message(folder):
    write(folder, SETTINGS)
    chance, data, read = random.Random(0), (folder / "postprocessing.pkl").read_bytes(), 0
    for _ in range(200):
        at = chance.randrange(len(data))
        (folder / "postprocessing.pkl").write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        with contextlib.suppress(VoxcError):
            read += bool(steps(folder, "0"))
    assert 0 < read < 60
