"""A user's program for commit 7b1a355: `python program.py` runs each of `USES` in an empty folder."""

import contextlib
import csv
import json
import pickle
import runpy
import tempfile
import warnings
from pathlib import Path

import nibabel
import numpy as np
import onnx
import torch.nn.functional as F
from onnx import helper, numpy_helper

import voxc
import voxc_runtime

HERE = Path(__file__).resolve().parent
FOLDS, OPEN, RECORDS, RECIPE = (HERE / name for name in ("folds.voxc", "open.voxc", "records.jsonl", "recipe.toml"))
SCAN = HERE / "scan.nii.gz"
TARGET = "x86-avx2"  # of the records; a processor with AVX-512 runs it too
SHAPES = {"input_shapes": {"x": ("N", 1, "D", "H", "W")}, "typical_shapes": {"x": (1, 1, 8, 8, 8)}}
EARLIER = runpy.run_path(str(HERE.parent / "80f661a/program.py"))
values, exact, assert_close, command, kernels = (
    EARLIER[name] for name in ("values", "exact", "assert_close", "command", "kernels")
)
WEIGHTS = {
    "stem": values(16, 1, 3, 3, 3),
    "gain": values(17)[1:],
    "bias": values(16) / 4,
    "wide": values(16, 16, 3, 3, 3) / 16,
    "head": values(3, 16, 1, 1, 1),
}


def network():
    node, same = helper.make_node, {"pads": [1] * 6}
    nodes = [
        node("Conv", ["x", "stem"], ["a"], **same),
        node("InstanceNormalization", ["a", "gain", "bias"], ["b"]),
        node("LeakyRelu", ["b"], ["c"], alpha=0.25),
        node("Conv", ["c", "wide", "bias"], ["d"], **same),
        node("Tanh", ["d"], ["e"]),
        node("Conv", ["e", "head"], ["y"]),
    ]
    shapes = {"x": SHAPES["input_shapes"]["x"], "y": None}
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items())
    graph = helper.make_graph(nodes, "open", [x], [y], [numpy_helper.from_array(w, n) for n, w in WEIGHTS.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def network_in_float64(x):
    x, stem, gain, bias, wide, head = exact(x, *WEIGHTS.values())
    top = F.leaky_relu(F.instance_norm(F.conv3d(x, stem, padding=1), weight=gain, bias=bias), 0.25)
    return F.conv3d(F.conv3d(top, wide, bias, padding=1).tanh(), head).numpy()


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def assert_labels_the_scan_like(reference, module, names, **options):
    voxc_runtime.segment(module, SCAN, "labels.nii.gz", report="volumes.csv", **options)
    labels, wanted = voxels("labels.nii.gz"), voxels(HERE / reference)
    assert labels.shape == wanted.shape and (labels != wanted).sum() <= 2  # near ties may fall either way
    np.testing.assert_allclose(nibabel.load("labels.nii.gz").affine, nibabel.load(SCAN).affine)
    rows = list(csv.DictReader(Path("volumes.csv").read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows] == names
    millilitres = [(labels == label).sum() * 1.1 * 1.2 * 2.5 / 1000 for label in (1, 2)]
    assert_close(np.array([float(row["volume_ml"]) for row in rows]), millilitres)


def the_stored_module_with_a_recipe_and_folds():
    module = voxc_runtime.load(FOLDS)
    for copy in (module, FOLDS, pickle.loads(pickle.dumps(module))):
        assert_labels_the_scan_like("nnunet_labels.nii.gz", copy, ["organ 1", "organ 2"])
    assert_close(module(values(1, 1, 8, 8, 8))[0], np.moveaxis(voxels(HERE / "mean_of_folds.nii.gz"), -1, 0))
    module.save("copy.voxc")
    assert Path("copy.voxc").read_bytes() == FOLDS.read_bytes()
    facts = json.loads(command("inspect", FOLDS, "--json"))
    assert len(facts["folds"]) == 2 and facts["recipe"]["convention"] == "nnunet"
    assert "organ 2" in command("inspect", FOLDS)


def the_stored_module_with_open_sizes():
    module = voxc_runtime.load(OPEN, threads=2)
    assert module.inputs[0].shape == SHAPES["input_shapes"]["x"]
    for x in (values(1, 1, 8, 8, 8), values(2, 1, 3, 5, 19)):
        assert_close(module(x), network_in_float64(x))
    assert_labels_the_scan_like("monai_labels.nii.gz", module, ["spleen", "right kidney"])
    profile = json.loads(command("bench", OPEN, "--input-shape", "1x1x4x5x6", "--profile", "--json"))
    assert profile["input_shapes"] == {"x": [1, 1, 4, 5, 6]}
    command("export", OPEN, "exported")
    assert "voxc_size_reasons" in Path("exported/voxc_model.h").read_text()


def the_stored_records_and_recipe():
    """Each record chooses knobs that are not the default's, and `choices.json` has what 7b1a355 made of them."""
    with warnings.catch_warnings(action="error", category=UserWarning):  # as for a record that is skipped
        module = voxc.compile(network(), TARGET, records=RECORDS, recipe=RECIPE, **SHAPES)
    taken, choices = (
        [row for row in kernels(module) if row.get("tuned")],
        json.loads((HERE / "choices.json").read_text()),
    )
    assert [row["template"] for row in taken] == [template for template, _ in choices]
    assert all(row["knobs"].items() >= knobs.items() for row, (_, knobs) in zip(taken, choices))
    assert_close(module(x := values(2, 1, 3, 5, 19)), network_in_float64(x))
    assert_labels_the_scan_like("monai_labels.nii.gz", module, ["spleen", "right kidney"])


USES = [the_stored_module_with_a_recipe_and_folds, the_stored_module_with_open_sizes, the_stored_records_and_recipe]

if __name__ == "__main__":
    for use in USES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            use()
