"""Folders that nnU-Net v1's own trainer saves, with random weights, and the labels that its own functions give."""

import contextlib
import io
import json
import pickle
import sys
import warnings
from collections import OrderedDict
from unittest import mock

import nibabel
import numpy as np
import pytest
import torch


@contextlib.contextmanager
def quietly():
    """It prints, makes the folders that the environment names, and needs MedPy only for metrics."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in ("nnUNet_raw_data_base", "nnUNet_preprocessed", "RESULTS_FOLDER"):
            patch.delenv(name, raising=False)
        patch.setitem(sys.modules, "medpy", mock.Mock())
        yield


def plans(modalities, patch, spacing, strides, kernels, transpose=(0, 1, 2), masked=False):
    facts = {"mean": 40.0, "sd": 110.0, "percentile_00_5": -160.0, "percentile_99_5": 240.0}
    stage = {
        **{"batch_size": 2, "num_pool_per_axis": [2] * len(patch), "do_dummy_2D_data_aug": False},
        **{"patch_size": np.array(patch), "current_spacing": np.array(spacing)},
        **{"pool_op_kernel_sizes": strides, "conv_kernel_sizes": kernels},
    }
    channels = range(len(modalities))
    return {
        **{"num_modalities": len(modalities), "modalities": dict(enumerate(modalities)), "num_classes": 2},
        **{"all_classes": [1, 2], "base_num_features": 4, "conv_per_stage": 2, "data_identifier": "data"},
        **dict.fromkeys(("keep_only_largest_region", "min_region_size_per_class")),
        "normalization_schemes": OrderedDict((n, "CT" if modalities[n] == "CT" else "nonCT") for n in channels),
        "use_mask_for_norm": OrderedDict.fromkeys(channels, masked),
        "dataset_properties": {
            "intensityproperties": {n: {key: np.float32(value) for key, value in facts.items()} for n in channels}
        },
        "transpose_forward": list(map(np.int64, transpose)),
        "transpose_backward": list(np.argsort(transpose)),
        "plans_per_stage": {0: stage | {"current_spacing": np.array(spacing) * 2}, 1: stage},
        "preprocessor_name": "GenericPreprocessor" if len(patch) == 3 else "PreprocessorFor2D",
    }


def write_folder(folder, plans, folds=(0,), largest=None):
    """Gives each fold's trainer."""
    folder.mkdir(parents=True)
    (folder / "plans.pkl").write_bytes(pickle.dumps(plans))
    if largest:
        steps = {"for_which_classes": largest, "min_valid_object_sizes": "None"}
        (folder / "postprocessing.json").write_text(json.dumps(steps))
    trainers = []
    with quietly():
        from nnunet.training.network_training.nnUNetTrainerV2 import nnUNetTrainerV2

        for number, fold in enumerate(folds):
            torch.manual_seed(number)
            trainer = nnUNetTrainerV2(str(folder / "plans.pkl"), fold, str(folder), str(folder), stage=1)
            trainer.initialize(training=False)
            for name, parameter in trainer.network.named_parameters():
                parameter.data += torch.randn_like(parameter) * 0.05 * ("instnorm" in name)
            head = trainer.network.seg_outputs[-1].weight.data
            head -= head.mean(1, keepdim=True)  # so that no class wins everywhere
            trainer.all_tr_losses = [np.float32(0.5)]
            trainer.save_checkpoint(f"{trainer.output_folder}/model_final_checkpoint.model")
            trainers.append(trainer)
    return trainers


def predict(folder, trainers, files, result):
    """The steps of its `predict_cases`, without that function's pool of processes."""
    with quietly():
        from nnunet.inference.segmentation_export import save_segmentation_nifti_from_softmax
        from nnunet.postprocessing.connected_components import load_postprocessing, load_remove_save

        volume, _, properties = trainers[0].preprocess_patient(list(map(str, files)))
        settings = {"mirror_axes": trainers[0].data_aug_params["mirror_axes"], "mixed_precision": False}
        each = [fold.predict_preprocessed_data_return_seg_and_softmax(volume, **settings)[1] for fold in trainers]
        mean = np.mean(each, axis=0).transpose(0, *(axis + 1 for axis in trainers[0].transpose_backward))
        save_segmentation_nifti_from_softmax(mean, str(result), properties)
        if (steps := folder / "postprocessing.json").exists():
            load_remove_save(str(result), str(result), *load_postprocessing(steps))
    return np.asarray(nibabel.load(result).dataobj)
