"""Under the emulator, a GPU labels a scan as the processor does."""

import dataclasses
import functools

import nibabel
import numpy as np
import pytest
from cuda_cases import GPU, card_with, emulated, needs_nvcc, tally
from job_modules import WINDOW, network
from window_modules import noise

import voxc
from benchmarks import nnunet_folders
from voxc_runtime import VoxcError, segment
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import Recipe

SCAN_SHAPE = (40, 36, 22)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder of two folds, its module for the GPU, a raw scan, and the processor's labels."""
    path = tmp_path_factory.mktemp("job")
    model = nnunet_folders.write_model(path / "model", patch=(8, 8, 8), spacing=(4, 2, 2), features=(8, 8), folds=2)
    scan = nnunet_folders.write_scan(path / "scans", shape=SCAN_SHAPE, spacing=(1.1, 0.6, 2)) / "case_0000.nii.gz"
    with emulated():
        module = voxc.compile(model, GPU.name, algorithm="direct")
    module._load()

    def labels(module):
        segment(module, scan, path / "labels.nii", overlap=0.2)
        return np.asarray(nibabel.load(path / "labels.nii", mmap=False).dataobj)

    expected = labels(voxc.compile(model, algorithm="direct"))
    assert len(np.unique(expected)) > 2
    return functools.partial(labels, module), module, expected


def test_the_scan_goes_up_once_and_the_labels_come_down_once(folder):
    labels, _, expected = folder
    with tally(large_bytes=np.prod(SCAN_SHAPE) // 2) as counted:
        assert np.mean(labels() == expected) >= 0.9999
    assert counted.large_copies == 2 and counted.replays == 2 * (2 * 2 * 4)


def test_a_card_that_is_too_small_takes_the_scan_in_parts(folder):
    labels, module, expected = folder
    with card_with(module._manifest["arena_bytes"] + 70_000), tally() as counted:
        assert np.mean(labels() == expected) >= 0.9999
    assert counted.replays > 2 * (2 * 2 * 4)


def test_a_card_that_is_too_small_for_one_window_says_what_it_lacks(folder):
    labels, module, _ = folder
    with card_with(module._manifest["arena_bytes"] + 6_000), pytest.raises(VoxcError, match="bytes .* are needed"):
        labels()


@pytest.mark.parametrize(
    ("ending", "changes", "options"),
    [
        (None, {"activation": "softmax"}, {"mirror": "2", "ensemble": "adaptive"}),
        (None, {"regions": (300, *range(1, 23))}, {"pad_mode": "reflect"}),
        ("Softmax", {"orientation": "SLA"}, {"mirror": "0", "ensemble": "adaptive"}),
    ],
)
def test_each_kernel_gives_the_processors_result(ending, changes, options):
    recipe = dataclasses.replace(Recipe(spacing=(1.3, 0.9, 1.2)), **changes)
    scan, results = np.pad(9 * noise(0, (1, 5, 5, 7)), [(0, 0), (0, 10), (0, 0), (0, 0)]), []
    for target in ("host", GPU.name):
        with emulated():
            module = network(23, (1, 1, *WINDOW), ending, lead=6.0, normalises=False, target=target)
        predictor = Predictor([module], recipe, **options)
        prepared = predictor.prepare(scan, np.eye(4))
        results.append((predictor.labels(prepared), predictor.scores(prepared)))
    (expected_labels, expected), (labels, scores) = results
    np.testing.assert_allclose(scores, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(labels, expected_labels)
    assert len(np.unique(labels)) > 1


@needs_nvcc
def test_nvcc_builds_the_kernels_for_features_of_16_bits():
    assert network(23, target=GPU.name, precision="float16")._manifest["job"]["head"]["item_bytes"] == 2


def test_features_of_16_bits_are_blended_and_their_overflow_is_an_error():
    with emulated():
        module = network(23, normalises=False, target=GPU.name, precision="float16")
    assert module._manifest["job"]["head"]["item_bytes"] == 2
    predictor, scan = Predictor([module], Recipe()), noise(0, (1, *WINDOW))
    expected = network(23, normalises=False)(scan[np.newaxis])[0]
    scores = predictor.scores(predictor.prepare(scan, None))
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-2 * np.abs(expected).max())
    with pytest.raises(VoxcError, match="outgrew float16"):
        predictor.labels(predictor.prepare(6e4 * scan, None))
