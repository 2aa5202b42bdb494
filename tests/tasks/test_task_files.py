"""Tasks from TOML. Their models label each voxel by its value, so every result is known."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import command_line
import nibabel
import numpy as np
import onnx
import pytest
import SimpleITK
from onnx import TensorProto, helper, numpy_helper
from scan_files import save_dicom
from scipy import ndimage

import voxc
import voxc_runtime
from voxc_runtime import VoxcError
from voxc_runtime._scans import predict
from voxc_runtime._segment.job import Audience, Job
from voxc_runtime._segment.options import Options

AFFINE = np.diag([-1.0, 2, 3, 1])
VALUES = np.zeros((20, 14, 10), np.int16)
VALUES[8:11, 6:8, 4:6], VALUES[1:19, 3:5, 5], VALUES[0, 13, 9] = 1, 2, 2
MERGING = """
modality = "CT"
[[stages]]
name = "parts"
[[stages.models]]
path = "nearest.onnx"
recipe = "recipe.toml"
relabel = { 1 = 300, 2 = 7 }
[[stages.models]]
path = "halves.onnx"
recipe = "recipe.toml"
relabel = { 1 = 9 }
[labels]
rib = 9
"""
CROPPING = """
[[stages]]
name = "coarse"
models = [{ path = "nearest.onnx", recipe = "recipe.toml" }]
[[stages]]
crop = { stage = "coarse", labels = ["left kidney"], margin = 4.5 }
models = [{ path = "nearest.onnx", recipe = "recipe.toml" }]
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, scale in (("nearest", 1), ("halves", 0.4)):  # k x - k^2 / 2 is largest where k is x
        k = np.arange(3, dtype=np.float32)
        arrays = {"w": scale * k.reshape(3, 1, 1, 1, 1), "b": -k * k / 2}
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 1, 8, 8, 8))
        weights = [numpy_helper.from_array(array, key) for key, array in arrays.items()]
        node, y = helper.make_node("Conv", ["x", "w", "b"], ["y"]), helper.make_empty_tensor_value_info("y")
        graph = helper.make_graph([node], name, [x], [y], weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), f"{name}.onnx")
    Path("recipe.toml").write_text('[labels]\n"left kidney" = 1\naorta = 2\n')
    nibabel.save(nibabel.Nifti1Image(VALUES, AFFINE), "x.nii")


def compiled(text, **options):
    Path("task.toml").write_text(text)
    return voxc.compile("task.toml", **options)


def labels(module, scan="x.nii", **options):
    voxc_runtime.segment(module, scan, "y.nii", **options)
    return np.asarray(nibabel.load("y.nii").dataobj).copy()


def test_parts_share_a_preparation_and_their_code_and_are_painted_in_order(monkeypatch):
    module, prepared, prepare = compiled(MERGING), [], predict.Predictor.prepare
    monkeypatch.setattr(predict.Predictor, "prepare", lambda *given: prepared.append(1) or prepare(*given))
    assert np.array_equal(labels(pickle.loads(pickle.dumps(module))), np.array([0, 300, 9])[VALUES])
    assert len(prepared) == 1
    assert sum(name.startswith("model") for name in module._manifest["files"]) == 1


@pytest.mark.parametrize("text", [MERGING, CROPPING], ids=["merging", "cropping"])
def test_threads_label_images_in_memory_as_their_files(text):
    module = compiled(text)
    images = 2 * [nibabel.load("x.nii"), (VALUES, AFFINE), SimpleITK.ReadImage("x.nii")]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda image: voxc_runtime.segment(module, image).labels, images))
    np.testing.assert_array_equal(results, 6 * [labels(module)])


def test_only_the_parts_that_are_needed_run_under_one_display():
    class Listener(Audience):
        def stage(self, subject, name, done, total):
            heard.add(name)

    module, heard = compiled(MERGING), set()
    Job(["x.nii"], "y.nii", Options(only="Left Kidney"), None, None, None).run([module], [], Listener())
    assert "nearest (1 of 1), windows" in heard and not any("halves" in name for name in heard)
    assert np.array_equal(nibabel.load("y.nii").dataobj, 300 * (VALUES == 1))


def test_one_network_keeps_some_labels_and_gives_probabilities():
    module = voxc.compile("nearest.onnx", recipe="recipe.toml")
    assert np.array_equal(labels(module, only=[2]), 2 * (VALUES == 2))
    k = np.arange(3)
    weights = np.exp(k * VALUES[..., None] - k * k / 2)
    for each in (module, voxc.compile("nearest.onnx")):
        assert np.allclose(labels(each, probabilities=True), weights / weights.sum(-1, keepdims=True), atol=1e-6)


def test_a_crop_has_a_margin_in_millimetres_and_may_find_nothing():
    module, expected = compiled(CROPPING), np.zeros_like(VALUES)
    expected[4:15, 4:10, 3:7] = VALUES[4:15, 4:10, 3:7]
    assert np.array_equal(labels(module), expected)
    nibabel.save(nibabel.Nifti1Image(VALUES & 2, AFFINE), "none.nii")
    assert not labels(module, "none.nii").any()


def test_a_stage_resamples_as_scipys_zoom_does_once_it_has_turned_the_scan():
    values = np.random.default_rng(0).uniform(0, 2.9, (20, 14, 10))
    turned = nibabel.Nifti1Image(values, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(turned, "turned.nii")
    module = compiled('[[stages]]\norient = "LAS"\nspacing = 1.7\nwhole_numbers = true\nmodels.path = "nearest.onnx"')
    small = ndimage.zoom(values, np.array([1, 2, 3]) / 1.7, order=1, mode="nearest").astype(int)
    expected = ndimage.zoom(small, np.divide(values.shape, small.shape), order=0, mode="nearest")
    assert np.array_equal(labels(module, "turned.nii"), nibabel.apply_orientation(expected, [[2, -1], [0, 1], [1, -1]]))
    nibabel.save(nibabel.Nifti1Image(values / 3, AFFINE), "faint.nii")
    with pytest.raises(VoxcError, match="nothing would be left"):
        labels(module, "faint.nii")


@pytest.mark.parametrize("step", ["keep_largest = [2]", "drop_islands = [{ label = 2, up_to_ml = 0.0061 }]"])
def test_stray_pieces_are_dropped(step):
    module = compiled(f'[[stages]]\n{step}\nmodels.path = "nearest.onnx"')
    assert np.argwhere(labels(module) != VALUES).tolist() == [[0, 13, 9]]
    assert np.array_equal(labels(module, postprocessing=False), VALUES)


def test_every_model_has_its_say_on_orientation_and_modality():
    save_dicom("series", VALUES, AFFINE)
    turning_first = CROPPING.replace('name = "coarse"', 'name = "coarse"\norient = "RAS"')
    with pytest.raises(VoxcError, match="DICOM stores no order of the axes"):
        labels(compiled(turning_first), "series")
    assert labels(compiled(turning_first, orient="RAS"), "series").any()
    with pytest.raises(VoxcError, match="says that it is CT, and the model takes MR"):
        labels(compiled('modality = "MRI"' + CROPPING, orient="RAS"), "series")


def test_the_runtime_alone_labels_a_cohort_and_knows_its_results():
    compiled(MERGING).save("m.voxc")
    os.mkdir("scans")
    for name in "abc":
        nibabel.save(nibabel.Nifti1Image(VALUES, AFFINE), f"scans/{name}.nii.gz")
    program = "import runpy, sys; sys.modules['voxc'] = None; runpy.run_module('voxc_runtime', run_name='__main__')"
    arguments = ["segment", "m.voxc", "-i", "scans", "-o", "out", "--report", "v.csv", "--preview", "pictures"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert np.array_equal(nibabel.load("out/c.nii.gz").dataobj, np.array([0, 300, 9])[VALUES])
    assert "rib" in Path("v.csv").read_text() and "left kidney" in Path("v.csv").read_text()
    assert len(list(Path("pictures").glob("*.png"))) == 3
    assert command_line.voxc(*arguments).out.count("Skipped") == 3
    assert "Skipped" not in command_line.voxc(*arguments, "--only", "rib").out


def test_inspect_shows_the_stages_and_nothing_else_takes_a_task():
    Path("task.toml").write_text(CROPPING)
    assert "a task of 2 model(s)" in command_line.voxc("compile", "task.toml", "-o", "m.voxc").out
    shown = command_line.voxc("inspect", "m.voxc").out
    assert "Stage 1: coarse" in shown and "crop: to left kidney of coarse, and 4.5 mm more" in shown
    assert len(json.loads(command_line.voxc("inspect", "m.voxc", "--json").out)["models"]) == 2
    for command in ("bench m.voxc", "run m.voxc -i x.nii -o y.npy", "export m.voxc out", "tune task.toml -o r.jsonl"):
        assert "is a task" in command_line.failure(*command.split())
    assert "has no scores" in command_line.failure("segment", "m.voxc", "-i", "x.nii", "-o", "y.nii", "--scores")
    assert "recipe.toml" in command_line.failure("compile", "task.toml", "-o", "recipe.toml")
    with pytest.raises(VoxcError, match="is a task"):
        voxc_runtime.load("m.voxc")(VALUES)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MERGING.replace("[[stages]]", "[[stage]]"), "did you mean stages"),
        (MERGING.replace("relabel = { 1 = 9 }", ""), "give each a relabel"),
        (MERGING.replace("{ 1 = 9 }", "[1, 9]"), "relabel must pair"),
        (MERGING.replace("halves", "missing"), "there is no missing.onnx"),
        (CROPPING.replace('stage = "coarse"', 'stage = "fine"'), "no stage before it"),
        (CROPPING.replace('"left kidney"', '"kidney"'), "did you mean left kidney"),
        (CROPPING.replace('"left kidney"', "5"), "never gives"),
        (CROPPING.replace("margin", "margins"), "did you mean margin"),
        (CROPPING.replace("crop =", "# crop ="), "no later stage uses 'coarse'"),
        ("stages = []", "there is no stage"),
    ],
)
def test_a_wrong_file_is_explained(text, words):
    with pytest.raises(VoxcError, match=words):
        compiled(text)
