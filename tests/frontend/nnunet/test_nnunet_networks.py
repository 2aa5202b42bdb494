"""Compiled folders, against the networks that nnU-Net's predictor loads from them."""

import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from command_line import failure
from command_line import voxc as command
from models import assert_close

import voxc
import voxc_runtime
from benchmarks.nnunet_folders import predictor, write_model, write_scan
from voxc_runtime import VoxcError

WITHOUT_PYTORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "nnunetv2", "dynamic_network_architectures"]))
from voxc.cli import main
main()
"""


def anisotropic(plans, configuration, dataset):
    configuration["architecture"]["arch_kwargs"] |= {
        "kernel_sizes": [[1, 3, 3], [3, 1, 1], [1, 1, 3]],
        "strides": [[1, 1, 1], [1, 2, 2], [2, 1, 2]],
        "n_conv_per_stage": [1, 2, 1],
        "n_conv_per_stage_decoder": [2, 1],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two folds of a plain U-Net with two channels."""
    path, schemes = tmp_path_factory.mktemp("nnunet") / "model", ("CTNormalization", "ZScoreNormalization")
    return write_model(path, patch=(4, 8, 12), features=(2, 3, 4), folds=2, schemes=schemes, edit=anisotropic)


@pytest.fixture(scope="module")
def saved(folder):
    path = folder.with_name("m.voxc")
    ended = subprocess.run(
        [sys.executable, "-c", WITHOUT_PYTORCH, "compile", folder, "-o", path], capture_output=True, text=True
    )
    assert ended.returncode == 0 and "2 fold(s)" in ended.stdout, ended.stderr
    return path


def sample(module):
    return np.random.default_rng(0).standard_normal(module.inputs[0].shape, np.float32)


def logits(folder, x):
    """Of each fold, in float64."""
    loaded, results = predictor(folder), []
    for weights in loaded.list_of_parameters:
        loaded.network.load_state_dict(weights)
        results.append(loaded.network.double().eval()(torch.from_numpy(x).double()).detach().numpy())
    return results


def change_checkpoint(path, change):
    checkpoint = torch.load(path, weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, path)


def test_a_folder_takes_open_sizes(folder):
    module = voxc.compile(folder, input_shapes={"input": ("N", 2, "D", "H", "W")})
    x = np.random.default_rng(0).standard_normal((2, 2, 6, 6, 20), np.float32)
    assert_close(module(x), np.mean(logits(folder, x), 0), 1e-4)
    with pytest.raises(VoxcError, match=r"multiples of \(2, 2, 4\).* 16 and 20"):
        module(x[..., :18])


def test_a_folder_compiles_without_pytorch_and_its_folds_are_averaged(folder, saved):
    module = voxc_runtime.load(saved, threads=1)
    x = sample(module)
    expected = logits(folder, x)
    for fold, own in zip(module._folds(), expected, strict=True):
        assert_close(fold(x), own)
    assert_close(module(x), np.mean(expected, 0))
    out = np.empty(module.outputs[0].shape, np.float32, order="F")
    np.testing.assert_array_equal(module.run({"input": x}, out={"logits": out})["logits"], module(x))


def test_folds_share_one_library(saved):
    files = ["manifest.json", "manifest.sha256", "model.so", "pool.so", "weights.bin", "weights-fold-1.bin"]
    assert zipfile.ZipFile(saved).namelist() == files
    module = voxc_runtime.load(saved)
    module.threads = 3
    first, second = module._folds()
    assert first._load()._library is second._load()._library
    assert (second.threads, second._recipe, second._folds()) == (3, module._recipe, [second])


def test_folds_are_pickled_and_saved(saved, tmp_path):
    module = voxc_runtime.load(saved)
    for own in (module, module._folds()[1]):
        pickle.loads(pickle.dumps(own)).save(tmp_path / "copy.voxc")
        np.testing.assert_array_equal(voxc_runtime.load(tmp_path / "copy.voxc")(sample(own)), own(sample(own)))


def test_a_damaged_fold_is_found_at_load(saved, tmp_path):
    data, weights = saved.read_bytes(), zipfile.ZipFile(saved).read("weights-fold-1.bin")
    (tmp_path / "m.voxc").write_bytes(data.replace(weights, weights[::-1]))
    with pytest.raises(VoxcError, match="damaged"):
        voxc_runtime.load(tmp_path / "m.voxc")


def test_one_fold_from_another_checkpoint(folder, saved, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "fold_1/checkpoint_final.pth").replace(copy / "fold_0/checkpoint_best.pth")
    command("compile", copy, "-o", tmp_path / "m.voxc", "--folds", "0", "--checkpoint", "checkpoint_best.pth")
    module = voxc_runtime.load(tmp_path / "m.voxc")
    np.testing.assert_array_equal(module(sample(module)), voxc_runtime.load(saved)._folds()[1](sample(module)))
    command("export", tmp_path / "m.voxc", tmp_path / "exported")
    assert (tmp_path / "exported/weights.bin").read_bytes() == zipfile.ZipFile(saved).read("weights-fold-1.bin")


def test_nothing_takes_the_first_fold_for_the_whole(saved, tmp_path):
    assert "--folds 0" in failure("export", saved, tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


def test_inspect_shows_the_folds_and_the_recipe(saved):
    shown = command("inspect", saved).out
    assert all(text in shown for text in ("Folds: 0, 1", "-900 .. 700", "z-score", "4 x 8 x 12", "3 organ 3"))
    facts = json.loads(command("inspect", saved, "--json").out)
    assert (facts["folds"], facts["recipe"]["spacing"]) == (["0", "1"], [1.5, 1.5, 1.5])


def test_a_checkpoint_is_not_overwritten(folder):
    assert "would overwrite" in failure("compile", folder, "-o", folder / "fold_1/checkpoint_final.pth")


def test_a_residual_encoder_in_2d_with_regions(tmp_path):
    def every_kind_of_skip(plans, configuration, dataset):
        configuration["architecture"]["arch_kwargs"] |= {
            "stem_channels": 2,
            "n_blocks_per_stage": [2, 1, 1],
            "kernel_sizes": [[3, 3], [1, 3], [1, 3]],
            "nonlin_kwargs": {"negative_slope": 0.2},
            "norm_op_kwargs": {"eps": 0.01, "affine": True},
        }

    settings = {"patch": (8, 12), "spacing": (1, 1), "features": (3, 3, 4), "residual": True, "regions": True}
    folder = write_model(tmp_path / "model", **settings, edit=every_kind_of_skip)
    head = "decoder.seg_layers.1.bias"  # which starts at zero
    change_checkpoint(folder / "fold_0/checkpoint_final.pth", lambda own: own["network_weights"][head].normal_())
    module = voxc.compile(folder)
    assert (module.inputs[0].shape, module.outputs[0].shape) == ((1, 1, 8, 12), (1, 3, 8, 12))
    assert_close(module(sample(module)), logits(folder, sample(module))[0])


def test_batch_norm_relu_and_dropout_in_another_window(tmp_path):
    def other_layers(plans, configuration, dataset):
        configuration["architecture"]["arch_kwargs"] |= {
            "norm_op": "torch.nn.BatchNorm2d",
            "nonlin": "torch.nn.ReLU",
            "dropout_op": "torch.nn.Dropout2d",
            "dropout_op_kwargs": {"p": 0.5},
            "conv_bias": False,
            "n_conv_per_stage": 1,
            "n_conv_per_stage_decoder": 1,
        }

    folder = write_model(tmp_path / "model", patch=(8, 8), spacing=(1, 1), features=(3, 4), edit=other_layers)
    module = voxc.compile(folder, input_shapes={"input": (2, 1, 4, 6)})
    assert module._recipe["window"] == [4, 6]
    assert_close(module(x := sample(module)), logits(folder, x)[0])

    # This trainer puts batch norms in place of the plans' instance norms.
    change_checkpoint(folder / "fold_0/checkpoint_final.pth", lambda own: own.update(trainer_name="nnUNetTrainerBN"))
    (folder / "plans.json").write_text((folder / "plans.json").read_text().replace("BatchNorm", "InstanceNorm"))
    np.testing.assert_array_equal(voxc.compile(folder, input_shapes={"input": x.shape})(x), module(x))


def test_segment_compiles_a_folder(folder, saved, tmp_path):
    scans = write_scan(tmp_path / "scans", shape=(20, 14, 6), channels=2)

    def labels(name, *arguments):
        command("segment", *arguments, "-i", scans, "-o", tmp_path / name)
        return (tmp_path / name / "case.nii.gz").read_bytes()

    assert labels("folder", folder) == labels("module", saved) != labels("one", folder, "--folds", "1")
    assert "best.pth" in failure("segment", folder, "--checkpoint", "best.pth", "-i", scans, "-o", tmp_path / "none")
    with pytest.raises(VoxcError, match="only the compiler reads"):
        voxc_runtime.segment(folder, scans, tmp_path / "none")
