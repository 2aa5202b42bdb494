"""Cascades, ensembles of configurations, probabilities and exported zips, beside nnU-Net."""

import functools
import json
import pickle
import shutil

import command_line
import nibabel
import numpy as np
import pytest
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference import predict_from_raw_data
from nnunetv2.postprocessing.remove_connected_components import (
    apply_postprocessing,
    remove_all_but_largest_component_from_segmentation,
)

import voxc
import voxc_runtime
from benchmarks.nnunet_folders import predictor, write_model, write_scan
from voxc_runtime import VoxcError

SMALL = {"features": (8, 16), "classes": 3, "transpose": (1, 0, 2)}
NAMES = {name: f"nnUNetTrainer__nnUNetPlans__{name}" for name in ("2d", "3d_lowres", "3d_cascade_fullres")}
ENSEMBLE = f"ensemble___{NAMES['2d']}___{NAMES['3d_cascade_fullres']}___0"
STEPS = [remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": 1}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A data set's results, a scan with zeros around it, and nnU-Net's labels and probabilities by each model."""
    folder = tmp_path_factory.mktemp("nnunet")
    dataset = folder / "results" / "Dataset999_Random"
    write_model(dataset / NAMES["2d"], patch=(16, 16), spacing=(1.5, 1.5), **SMALL)
    write_model(dataset / NAMES["3d_lowres"], patch=(16, 16, 16), spacing=(2.5, 2.5, 2.5), **SMALL)
    write_model(dataset / NAMES["3d_cascade_fullres"], patch=(16, 16, 16), previous="3d_lowres", **SMALL)
    (dataset / "ensembles" / ENSEMBLE).mkdir(parents=True)
    for place in (f"ensembles/{ENSEMBLE}", NAMES["3d_lowres"]):  # a first stage's is not applied
        (dataset / place / "postprocessing.pkl").write_bytes(pickle.dumps(STEPS))
    models = [
        {"configuration": name, "trainer": "nnUNetTrainer", "plans_identifier": "nnUNetPlans"}
        for name in ("2d", "3d_cascade_fullres")
    ]
    best = {
        "selected_model_or_models": models,
        "postprocessing_file": rf"D:\far\ensembles\{ENSEMBLE}\postprocessing.pkl",
    }
    (dataset / "inference_information.json").write_text(json.dumps({"folds": [0], "best_model_or_ensemble": best}))

    write_scan(folder / "scans", shape=(44, 50, 19), outside=0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more only slow windows this small
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "set_num_threads", lambda count: None)
        # nnU-Net sums its windows in float16, where the weights at a scan's edges and corners underflow.
        gaussian = functools.partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32)
        patch.setattr(predict_from_raw_data, "compute_gaussian", functools.cache(gaussian))
        patch.setattr(torch, "half", torch.float32)
        write_references(dataset, folder / "scans/case_0000.nii.gz", folder)
    torch.set_num_threads(threads)
    return folder


def write_references(dataset, scan, folder):
    image, properties = SimpleITKIO().read_images([str(scan)])
    before = None
    for name, trained in NAMES.items():
        peer, given = predictor(dataset / trained), before if "cascade" in name else None
        peer.predict_single_npy_array(image, dict(properties), given, str(folder / name), True)
        before = SimpleITKIO().read_seg(str(folder / f"{name}.nii.gz"))[0]
    members = [str(folder / f"{name}.npz") for name in ("2d", "3d_cascade_fullres")]
    merge_files(members, str(folder / "ensemble"), ".nii.gz", SimpleITKIO(), peer.label_manager, True)


def segmented(module, folder, **options):
    voxc_runtime.segment(module, folder / "scans/case_0000.nii.gz", folder / "ours.nii", **options)
    return read(folder / "ours.nii")


def read(path):
    return np.asarray(nibabel.load(path).dataobj).copy()


def difference(ours, folder, name):
    return np.abs(ours - np.load(folder / f"{name}.npz")["probabilities"].T)


def test_a_cascade_is_nnunets(folder):
    module = voxc.compile(folder / "results/Dataset999_Random" / NAMES["3d_cascade_fullres"])
    assert np.mean(segmented(module, folder) == read(folder / "3d_cascade_fullres.nii.gz")) > 0.999
    assert difference(segmented(module, folder, probabilities=True), folder, "3d_cascade_fullres").max() < 2e-3


def test_probabilities_are_nnunets_also_where_the_scan_is_cropped(folder):
    module = voxc.compile(folder / "results/Dataset999_Random", configuration="3d_lowres")
    ours = segmented(module, folder, probabilities=True)
    assert difference(ours, folder, "3d_lowres").max() < 2e-3
    assert ours[0, 0, 0].tolist() == [1, 0, 0]


def test_the_best_ensemble_of_an_exported_zip_is_nnunets(folder):
    module = voxc.compile(shutil.make_archive(str(folder / "exported"), "zip", folder / "results"))
    theirs = read(folder / "ensemble.nii.gz")
    cleaned = apply_postprocessing(theirs, *STEPS)
    same = segmented(module, folder) == cleaned
    assert np.mean(same) > 0.999 and np.mean(same[cleaned != theirs]) > 0.9
    assert np.mean(segmented(module, folder, postprocessing=False) == theirs) > 0.999
    assert difference(segmented(module, folder, probabilities=True), folder, "ensemble").max() < 2e-3
    with pytest.raises(VoxcError, match="averages probabilities, so it has no scores"):
        segmented(module, folder, scores=True)


@pytest.mark.parametrize(
    ("removed", "model", "words"),
    [
        (NAMES["3d_lowres"], NAMES["3d_cascade_fullres"], "its first is missing"),
        (NAMES["2d"], "", f"lacks {NAMES['2d']}, which nnU-Net found best"),
        ("ensembles", "inference_information.json", "the postprocessing of its ensemble"),
    ],
)
def test_a_missing_part_is_named(folder, tmp_path, removed, model, words):
    dataset = shutil.copytree(folder / "results/Dataset999_Random", tmp_path / "copy")
    shutil.rmtree(dataset / removed)
    assert words in command_line.failure("compile", dataset / model, "-o", tmp_path / "m.voxc")


def test_a_zip_that_does_not_say_which_model_is_best_asks(folder, tmp_path):
    copy = shutil.copytree(folder / "results", tmp_path / "copy", ignore=shutil.ignore_patterns("inference_*"))
    with pytest.raises(VoxcError, match="choose among .*__2d, .* with --configuration"):
        voxc.compile(shutil.make_archive(str(tmp_path / "exported"), "zip", copy))
