"""A user's program for commit 80f661a: `python program.py` runs each of `USES` in an empty folder."""

import contextlib
import inspect
import io
import json
import pickle
import re
import runpy
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper

import voxc
import voxc.torch
import voxc_runtime

HERE = Path(__file__).resolve().parent
MODULE, RECORDS, OPERATOR_FILE = HERE / "unet.voxc", HERE / "records.jsonl", HERE / "conv3d_weight.toml"
TARGET = "x86-avx2"  # of the records; a processor with AVX-512 runs it too


def values(*shape):
    return np.random.RandomState(shape).standard_normal(shape).astype("float32")


def exact(*arrays):
    return [torch.from_numpy(array).double() for array in arrays]


def assert_close(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    assert actual.shape == expected.shape


X = values(1, 1, 4, 8, 8)
WEIGHTS = {
    "stem": values(8, 1, 3, 3, 3),
    "wide": values(8, 8, 3, 3, 3) / 8,
    "bias": values(8),
    "gain": values(9)[1:],
    "each": values(8, 1, 3, 3, 3)[::-1] / 4,
    "up": values(8, 8, 2, 2, 2),
    "head": values(2, 16, 1, 1, 1),
}
# Each with its name, its arguments, its options, and PyTorch's result.
VOLUME, GRADIENT, FILTERS = values(1, 8, 4, 6, 6), values(2, 8, 4, 6, 6)[1:], WEIGHTS["wide"]
WEIGHT_GRADIENT = torch.nn.grad.conv3d_weight(*exact(VOLUME), FILTERS.shape, *exact(GRADIENT), padding=1)
OPERATORS = [
    ("conv3d_weight", (VOLUME, FILTERS.shape, GRADIENT), {"padding": 1}, WEIGHT_GRADIENT),
    (
        "conv3d_input",
        (VOLUME.shape, FILTERS, GRADIENT),
        {"padding": 1},
        torch.nn.grad.conv3d_input(VOLUME.shape, *exact(FILTERS, GRADIENT), padding=1),
    ),
    ("leaky_relu", (VOLUME, 0.2), {}, F.leaky_relu(*exact(VOLUME), 0.2)),
    ("avg_pool3d", (VOLUME, 2), {}, F.avg_pool3d(*exact(VOLUME), 2)),
]


def unet(batch=1):
    node, same, halves = helper.make_node, {"pads": [1] * 6}, {"kernel_shape": [2] * 3, "strides": [2] * 3}
    nodes = [
        node("Conv", ["x", "stem"], ["a"], **same),
        node("InstanceNormalization", ["a", "gain", "bias"], ["b"]),
        node("LeakyRelu", ["b"], ["c"], alpha=0.25),
        node("Conv", ["c", "wide"], ["d"], **same),
        node("InstanceNormalization", ["d", "gain", "bias"], ["e"]),
        node("Relu", ["e"], ["skip"]),
        node("MaxPool", ["skip"], ["f"], **halves),
        node("Conv", ["f", "each"], ["g"], group=8, **same),
        node("Conv", ["g", "wide", "bias"], ["h"], **same),
        node("Add", ["h", "f"], ["i"]),
        node("Tanh", ["i"], ["j"]),
        node("ConvTranspose", ["j", "up", "bias"], ["k"], **halves),
        node("Concat", ["k", "skip"], ["l"], axis=1),
        node("Conv", ["l", "head"], ["y"]),
    ]
    shapes = {"x": (batch, *X.shape[1:]), "y": None}
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items())
    graph = helper.make_graph(nodes, "unet", [x], [y], [numpy_helper.from_array(w, n) for n, w in WEIGHTS.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def unet_in_float64(x):
    x, stem, wide, bias, gain, each, up, head = exact(x, *WEIGHTS.values())
    top = F.leaky_relu(F.instance_norm(F.conv3d(x, stem, padding=1), weight=gain, bias=bias), 0.25)
    skip = F.instance_norm(F.conv3d(top, wide, padding=1), weight=gain, bias=bias).relu()
    low = F.max_pool3d(skip, 2)
    low = (F.conv3d(F.conv3d(low, each, padding=1, groups=8), wide, bias, padding=1) + low).tanh()
    return F.conv3d(torch.cat([F.conv_transpose3d(low, up, bias, stride=2), skip], 1), head).numpy()


def command(*arguments, module="voxc"):
    """What `python -m MODULE ARGUMENTS` prints. It runs in this process, which has imported TVM already."""
    with (
        mock.patch.object(sys, "argv", [module, *map(str, arguments)]),
        mock.patch.object(sys, "excepthook", sys.excepthook),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as ending:
            assert not ending.code, f"{arguments} ended with {ending.code}"
    return printed.getvalue()


def kernels(module):
    module.save("inspected.voxc")
    return json.loads(command("inspect", "inspected.voxc", "--json"))["kernels"]


def interface():
    """The parameters of each public function, and the flags of each command."""
    functions = {
        f"{owner.__name__}.{name}": getattr(owner, name)
        for owner, names in {
            voxc: ["compile", "compile_op", "tune"],
            voxc.ops: [name for name in dir(voxc.ops) if not name.startswith("_")],
            voxc.torch: ["accelerate"],
            voxc_runtime: ["load", "sliding_window"],
            voxc_runtime.Module: ["run", "save"],
        }.items()
        for name in names
    }
    found = {
        name: [
            f"{'*' * (own.kind is own.KEYWORD_ONLY)}{own.replace(annotation=own.empty)}"
            for own in inspect.signature(function).parameters.values()
            if not own.name.startswith("_")
        ]
        for name, function in functions.items()
        if inspect.isfunction(function)
    }
    for name in re.findall(r"^  ([a-z]+)  ", command("--help"), re.MULTILINE):
        found[f"voxc {name}"] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", command(name, "--help"))))
    return found


def every_argument_and_flag():
    today = interface()
    for name, then in json.loads((HERE / "interface.json").read_text()).items():
        in_order = [own for own in then if own[0] not in "*-"]
        assert set(then) <= set(today[name]) and today[name][: len(in_order)] == in_order, name


def the_stored_module():
    module, expected = voxc_runtime.load(MODULE, threads=2), unet_in_float64(X)
    assert [(own.name, own.shape, own.dtype) for own in module.inputs] == [("x", X.shape, "float32")]
    assert_close(module(X), expected)
    module.threads, out = 3, np.empty(module.outputs[0].shape, "float32")
    assert module.run({"x": X}, out={"y": out})["y"] is out
    assert_close(out, expected)
    assert_close(pickle.loads(pickle.dumps(module))(torch.from_numpy(X)), expected)
    module.save("copy.voxc")
    assert Path("copy.voxc").read_bytes() == MODULE.read_bytes()

    scan = values(1, 1, 8, 8, 8)
    halves = np.concatenate([unet_in_float64(half) for half in np.split(scan, 2, axis=2)], axis=2)
    assert_close(voxc_runtime.sliding_window(module, scan, "monai", overlap=0, blend="gaussian"), halves)
    labels = voxc_runtime.sliding_window([module, module], scan, overlap=0, pad_mode="reflect", scores=False)
    assert np.array_equal(labels, halves.argmax(1))
    with np.testing.assert_raises(voxc_runtime.ArgumentError):
        module(scan)
    assert issubclass(voxc_runtime.ArgumentError, voxc.VoxcError) and issubclass(voxc_runtime.ArgumentError, ValueError)


def the_stored_records():
    """Each record chooses knobs that are not the default's, and `choices.json` has what 80f661a made of them."""
    with warnings.catch_warnings(action="error", category=UserWarning):  # as for a record that is skipped
        modules = {"unet": voxc.compile(unet(), TARGET, None, RECORDS)}
        assert_close(modules["unet"](X), unet_in_float64(X))
        for name, arguments, options, expected in OPERATORS:
            modules[name] = voxc.compile_op(name, *arguments, **options, target=TARGET, records=RECORDS)
            assert_close(modules[name](*(own for own in arguments if isinstance(own, np.ndarray))), expected)
    for name, choices in json.loads((HERE / "choices.json").read_text()).items():
        taken = [own for own in kernels(modules[name]) if own.get("tuned")]
        assert [own["template"] for own in taken] == [template for template, _ in choices], name
        assert all(own["knobs"].items() >= knobs.items() for own, (_, knobs) in zip(taken, choices)), name


def the_commands():
    onnx.save(unet("N"), "unet.onnx")
    np.save("x.npy", X)
    nibabel.save(nibabel.Nifti1Image(X[0, 0], np.eye(4)), "scan.nii.gz")
    options = ["--target", TARGET, "--input-shape", "x=1x1x4x8x8", "--records", RECORDS, "--algorithm", "auto"]
    command("compile", "unet.onnx", "-o", "new.voxc", *options, "--cc", "cc")
    for module in (MODULE, "new.voxc"):
        command("run", module, "-i", "x=x.npy", "-o", "y.npz", "--threads", 2)
        assert_close(np.load("y.npz")["y"], unet_in_float64(X))
        command("verify", module, "unet.onnx", "-i", "x.npy")
        assert "conv" in command("inspect", module)
    options = ["--convention", "nnunet", "--overlap", 0.5, "--blend", "constant", "--pad-mode", "reflect"]
    options += ["--axes", "xyz", "--orient", "RAS", "--threads", 1]
    command("segment", MODULE, "new.voxc", "-i", "scan.nii.gz", "-o", "labels.nii.gz", *options)
    assert np.array_equal(nibabel.load("labels.nii.gz").get_fdata(), unet_in_float64(X)[0].argmax(0))
    command("segment", MODULE, "-i", "x.npy", "-o", "scores.npy", "--scores", "--mirror", "2")
    mirrored = unet_in_float64(X[..., ::-1].copy())[..., ::-1]
    assert_close(np.load("scores.npy"), (unet_in_float64(X) + mirrored) / 2)
    assert len(json.loads(command("bench", MODULE, "--threads", 1, "--profile", "--json"))["kernels"]) > 5
    assert "x86-avx512" in command("targets") and "voxc" in command("--version")


def a_program_in_c():
    voxc.compile(unet(), target=TARGET, records=RECORDS).save("new.voxc")
    for module, library in [(MODULE, f"model-{TARGET}.so"), ("new.voxc", "model.so")]:
        folder = Path(Path(module).stem).resolve()
        command("export", module, folder)
        subprocess.run(["cc", HERE / "program.c", folder / library, folder / "pool.so", "-o", "program"], check=True)
        output = subprocess.check_output(["./program", folder / "weights.bin"], input=X.tobytes())
        assert_close(np.frombuffer(output, "float32"), unet_in_float64(X).ravel())


def target_and_operator_files():
    module = voxc.compile(OPERATOR_FILE, target=HERE / "board.toml", records="none", algorithm="direct", dump="stages")
    assert_close(module.run({"input": VOLUME, "grad_output": GRADIENT})["output"], WEIGHT_GRADIENT)
    assert Path("stages/entry.c").exists()
    module = voxc.compile_op("relu", (2, 5), dtype="float64", target=HERE / "board-dpu.toml", dpu_library=None)
    assert_close(module(values(2, 5)), values(2, 5).clip(0))


def tuning_and_shipping():
    Path("relu.toml").write_text('operator = "relu"\ninput = [64]\n')
    (row,) = voxc.tune("relu.toml", "relu.jsonl", TARGET, {"input": (4, 64)}, threads=1, trials=0, time_limit=600)
    keys = {"name", "operator", "shape", "calls", "trials", "template", "knobs", "default_seconds", "tuned_seconds"}
    assert row.keys() >= keys and row["default_seconds"] > 0
    Path("shipped").mkdir()
    command(RECORDS, "--folder", "shipped", "--trials", 1, module="voxc.autotune.ship")
    (shipped,) = Path("shipped").iterdir()
    assert kernels(voxc.compile(unet(), TARGET, records=shipped)) == kernels(
        voxc.compile(unet(), TARGET, None, RECORDS)
    )


def operators():
    y = voxc.ops.conv3d(
        input=VOLUME, weight=FILTERS, bias=WEIGHTS["bias"], stride=2, padding="half", algorithm="direct"
    )
    assert_close(y, F.conv3d(*exact(VOLUME, FILTERS, WEIGHTS["bias"]), stride=2, padding=1))
    assert voxc.ops.output_shape("conv3d", VOLUME.shape, FILTERS.shape, stride=2, padding="half") == y.shape
    total = np.ones_like(FILTERS)
    voxc.ops.conv3d_weight(VOLUME, FILTERS.shape, GRADIENT, padding="same", scale=0.5, out=total, accumulate=True)
    assert_close(total, 1 + WEIGHT_GRADIENT / 2)
    for actual, expected in zip(
        *(own.max_pool3d(x, 2, return_indices=True) for own, x in ((voxc.ops, VOLUME), (F, *exact(VOLUME))))
    ):
        assert_close(actual, expected)


def pytorch():
    layer, x = torch.nn.Conv3d(8, 2, 1), torch.from_numpy(VOLUME)
    expected = F.conv3d(x.double(), layer.weight.double(), layer.bias.double()).detach()
    assert_close(voxc.compile(layer, input_shapes={"input": x.shape})(VOLUME), expected)
    with torch.no_grad():
        compiled = torch.compile(layer.eval(), backend="voxc", options={"records": "none", "algorithm": "direct"})
        assert_close(compiled(x).numpy(), expected)
    voxc.torch.accelerate(layer.train())(x).sum().backward()
    assert_close(layer.weight.grad.numpy().reshape(2, 8), x.double().sum((2, 3, 4)).expand(2, 8))


USES = [
    *(every_argument_and_flag, the_stored_module, the_stored_records, the_commands, a_program_in_c),
    *(target_and_operator_files, tuning_and_shipping, operators, pytorch),
]

if __name__ == "__main__":
    for use in USES:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            use()
