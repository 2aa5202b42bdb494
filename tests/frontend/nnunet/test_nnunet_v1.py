"""Folders of nnU-Net's first version, beside that version."""

import json
import os
import pickle
import shutil

import nibabel
import nnunet_v1
import numpy as np
import pytest
import torch
from bundles import write_scan

import voxc
import voxc_runtime
from voxc.frontend.nnunet_v1.checkpoint import read_checkpoint
from voxc.frontend.nnunet_v1.folder import FirstVersionFolder
from voxc_runtime import VoxcError

VOLUME = {"patch": (8, 16, 16), "strides": [[1, 2, 2], [2, 2, 2]], "kernels": [[1, 3, 3], [3, 3, 3], [3, 3, 3]]}
CT = nnunet_v1.plans(["CT"], spacing=(3.9, 1.2, 1.1), **VOLUME)
CASES = {
    "two folds, postprocessed": (CT, (0, 1), [[1, 2], 2]),
    "masked and transposed": (
        nnunet_v1.plans(["T1", "T2"], spacing=(3.3, 1.0, 1.05), transpose=(1, 2, 0), masked=True, **VOLUME),
        ("all",),
        None,
    ),
    "2D": (nnunet_v1.plans(["MRI"], (16, 16), (9.0, 1.2, 1.3), [[2, 2]], [[3, 3]] * 2), (0,), None),
}
FINAL = "fold_0/model_final_checkpoint.model"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    nnunet_v1.write_folder(folder := tmp_path_factory.mktemp("v1") / "trained", CT)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "trained")


def rewrite_record(folder, **entries):
    path = folder / f"{FINAL}.pkl"
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | entries))


@pytest.mark.parametrize("name", CASES)
def test_a_folder_gives_its_labels(name, tmp_path):
    plans, folds, largest = CASES[name]
    folder = tmp_path / "nnUNet/3d_fullres/Task001_Tiny/nnUNetTrainerV2__nnUNetPlansv2.1"
    trainers = nnunet_v1.write_folder(folder, plans, folds, largest)
    scan = write_scan(tmp_path / "scan.nii.gz", plans["num_modalities"], outside=0)
    image, files = nibabel.load(scan), [scan]
    if image.ndim == 4:
        for number, channel in enumerate(nibabel.four_to_three(image)):
            nibabel.save(channel, tmp_path / f"channel{number}.nii.gz")
        files = sorted(tmp_path.glob("channel*"))
    theirs = nnunet_v1.predict(folder, trainers, files, tmp_path / "theirs.nii.gz")
    model = shutil.make_archive(tmp_path / "task", "zip", tmp_path / "nnUNet") if name == "2D" else folder
    voxc_runtime.segment(voxc.compile(model), scan, tmp_path / "ours.nii.gz")
    assert np.sort(np.bincount(theirs.ravel()))[-2] > 0.02 * theirs.size  # so the labels say something
    assert (np.asarray(nibabel.load(tmp_path / "ours.nii.gz").dataobj) == theirs).mean() >= 0.999


def test_a_checkpoint_from_before_pytorch_1_6_has_the_same_weights(folder):
    saved = torch.load(folder / FINAL, weights_only=False)
    torch.save(saved, folder / FINAL, _use_new_zipfile_serialization=False)
    checkpoint = read_checkpoint(folder / FINAL)
    for name, tensor in saved["state_dict"].items():
        np.testing.assert_array_equal(checkpoint.array(checkpoint.entries["state_dict"][name], name), tensor)
    (folder / FINAL).write_bytes((folder / FINAL).read_bytes()[:-4])
    with pytest.raises(VoxcError, match="damaged or incomplete"):
        read_checkpoint(folder / FINAL)


def test_pickles_that_name_a_function_are_refused(folder):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(folder / "mark"),)

    torch.save({"state_dict": Marks()}, folder / FINAL, _use_new_zipfile_serialization=False)
    with pytest.raises(VoxcError, match=r"\.model names .*mkdir.*nothing in it was run"):
        voxc.compile(folder)
    rewrite_record(folder, plans=Marks())
    with pytest.raises(VoxcError, match=r"\.pkl names .*mkdir.*nothing in it was run"):
        voxc.compile(folder)
    assert not (folder / "mark").exists()


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"name": "nnUNetTrainerV2_GeLU"}, "nnUNetTrainerV2_GeLU"),
        ({"name": "nnUNetTrainerV2CascadeFullRes"}, "second stage of a cascade"),
        ({"plans": CT | {"preprocessor_name": "Preprocessor3DBetterResampling"}}, "Preprocessor3DBetterResampling"),
        ({"plans": CT | {"normalization_schemes": {0: "CT2"}}}, "CT2"),
        ({"plans": CT | {"base_num_features": 8}}, "its plans call for"),
    ],
)
def test_what_voxc_lacks_is_refused_by_name(folder, entries, words):
    rewrite_record(folder, **entries)
    with pytest.raises(VoxcError, match=words):
        voxc.compile(folder)


def test_the_trainer_says_whether_to_mirror_and_sizes_of_parts_are_refused(folder):
    assert FirstVersionFolder(folder).recipe.mirror == (0, 1, 2)
    rewrite_record(folder, name="nnUNetTrainerV2_noMirroring")
    assert FirstVersionFolder(folder, checkpoint="model_final_checkpoint").recipe.needs_orientation
    (folder / "postprocessing.json").write_text(
        json.dumps({"for_which_classes": [1], "min_valid_object_sizes": "{1: 9}"})
    )
    with pytest.raises(VoxcError, match="min_valid_object_sizes"):
        FirstVersionFolder(folder)
