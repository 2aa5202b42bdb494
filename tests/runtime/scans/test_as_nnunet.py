"""From a model's folder and a raw scan to labels, beside nnU-Net's predictor."""

import functools

import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

import voxc
from benchmarks import nnunet_folders
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._scans.recipe import Recipe

# Most cases share their kernels.
SMALL = {"patch": (16, 16, 16), "features": (8, 16)}
MR = "ZScoreNormalization"


def without_resampling(plans, configuration, dataset):
    for what in ("data", "seg", "probabilities"):
        configuration |= {f"resampling_fn_{what}": "no_resampling_hack", f"resampling_fn_{what}_kwargs": {}}


CASES = {
    "CT": ({}, {}),
    "MR with a cropped border": ({"schemes": [MR]}, {"outside": 0}),
    "thick slices, transposed": (
        {"transpose": (1, 2, 0), "spacing": (1.2, 1.2, 4)},
        {"spacing": (0.8, 0.8, 5), "shape": (56, 52, 22)},
    ),
    "turned to RAS": ({"reader": "NibabelIOWithReorient"}, {"signs": (-1, 1, -1)}),
    "smaller than the window": ({}, {"shape": (40, 15, 7)}),
    "two folds, mirrored": ({"folds": 2, "mirror": (0, 2)}, {"shape": (54, 54, 24)}),
    "channels and regions": ({"schemes": ["CTNormalization", MR], "regions": True}, {"channels": 2, "outside": 0}),
    "no resampling": ({"edit": without_resampling}, {"shape": (48, 44, 30)}),
    "residual": ({"residual": True}, {}),
    "2D, mirrored": ({"patch": (24, 16), "spacing": (1.5, 1.3), "mirror": (1,)}, {"shape": (40, 36, 6)}),
}


@pytest.fixture(autouse=True)
def one_thread():
    """These windows are too small to share."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def labels_by(peer, files, folder):
    peer.predict_from_files_sequential([files], [str(folder / "labels")])
    return np.asarray(nibabel.load(folder / "labels.nii.gz").dataobj)


@pytest.mark.parametrize("case", CASES)
def test_the_input_and_the_labels_are_nnunets(tmp_path, monkeypatch, case):
    model, scan = CASES[case]
    folder = nnunet_folders.write_model(tmp_path / "model", **SMALL | model)
    files = sorted(map(str, nnunet_folders.write_scan(tmp_path / "scans", **{"shape": (40, 36, 18)} | scan).iterdir()))
    peer = nnunet_folders.predictor(folder)
    expected, _, _ = DefaultPreprocessor(verbose=False).run_case(
        files, None, peer.plans_manager, peer.configuration_manager, peer.dataset_json
    )

    module = voxc.compile(folder)
    predictor = Predictor(module._folds(), Recipe.from_json(module._recipe), threads=1)
    prepared = predictor.prepare([nibabel.load(file).dataobj for file in files], nibabel.load(files[0]).affine)
    np.testing.assert_allclose(prepared.volume, expected, rtol=0, atol=1e-4)
    labels = predictor.labels(prepared)
    assert np.bincount(labels.ravel()).max() < 0.9 * labels.size
    assert np.mean(labels == labels_by(peer, files, tmp_path)) >= 0.997

    # The rest is nnU-Net's float16, in which weighted scores underflow along the scan's edges.
    gaussian = functools.partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32)
    monkeypatch.setattr(predict_from_raw_data, "compute_gaussian", functools.cache(gaussian))
    monkeypatch.setattr(torch, "half", torch.float32)
    assert np.mean(labels == labels_by(peer, files, tmp_path)) >= 0.9999
