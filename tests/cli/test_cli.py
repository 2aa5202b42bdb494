import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_kernels import copy_module, whole_numbers
from command_line import failure, voxc
from onnx import helper, numpy_helper

import voxc_runtime
from voxc.cli.shapes import parse_input_shapes

SHAPE = (1, 2, 4, 5, 6)
WEIGHT = np.float32([[1, 2], [-3, 4], [5, -6]])


def save_model(path, shape=SHAPE, weight=WEIGHT, activation="Relu", **options):
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"], "mix"), helper.make_node(activation, ["c"], ["y"])]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "model", [x], [y], [numpy_helper.from_array(weight.reshape(-1, 2, 1, 1, 1), "w")])
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path, **options)


def check_module(path, shape=SHAPE):
    x = whole_numbers(0, shape)
    np.save("x.npy", x)
    voxc("run", path, "-i", "x.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), np.maximum(np.einsum("fc,ncdhw->nfdhw", WEIGHT, x), 0))


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("m.onnx")


@pytest.fixture
def compiled():
    return voxc("compile", "m.onnx", "-o", "m.voxc")


def test_compile_then_run(compiled):
    assert compiled.out.startswith("Wrote m.voxc for ")
    assert sorted(os.listdir()) == ["m.onnx", "m.voxc"]
    check_module("m.voxc")


def test_compile_with_every_option():
    save_model("m.onnx", ("n", 2, "d", 5, 6), save_as_external_data=True, location="m.data", size_threshold=0)
    options = "--target x86-avx2 --input-shape 2,2,3,5,6 --records none --algorithm direct --dump stages --cc cc"
    voxc("compile", "m.onnx", "-o", "m.voxc", *options.split())
    check_module("m.voxc", (2, 2, 3, 5, 6))
    assert Path("stages/entry.c").exists()


def test_compile_keeps_the_orientation_of_the_training_files():
    voxc("compile", "m.onnx", "-o", "m.voxc", "--orient", "LAS")
    assert json.loads(voxc("inspect", "m.voxc", "--json").out)["recipe"]["orientation"] == "LAS"


def test_an_unfixed_batch_is_one_plain_warning():
    save_model("m.onnx", ("batch", *SHAPE[1:]))
    lines = voxc("compile", "m.onnx", "-o", "m.voxc").err.splitlines()
    (warning,) = (line for line in lines if not line.startswith("Compiled "))
    assert warning.startswith("warning: the batch dimension of input 'x'")
    check_module("m.voxc")


@pytest.mark.parametrize(
    "text", ["x=1x2x96", "x=1,2,96", "1X2X96", " x = 1 x 2 x 96", "x=(1, 2, 96)", "[1,2,96]", "x=1×2×96", "x=1 2 96"]
)
def test_a_shape_as_people_type_it(text):
    assert parse_input_shapes([text], lambda: ["x"]) == {"x": (1, 2, 96)}


def test_shapes_for_several_inputs():
    assert parse_input_shapes(["a:0=3", "b=c=4x5"], list) == {"a:0": (3,), "b=c": (4, 5)}
    with pytest.raises(Exception, match="say which input"):
        parse_input_shapes(["3"], lambda: ["a", "b"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"-o m.voxc --input-shape {text}", "not a shape")
            for text in ("x=", "x=1x0", "x=-1x2", "1xx2", "x=1.5", "x")
        ),
        ("-o m.voxc --input-shape x=1 --input-shape 2", "more than one shape"),
        ("-o m.voxc --algorithm fast", "--algorithm"),
        ("", "--output"),
    ],
)
def test_wrong_usage_exits_with_2(arguments, message):
    assert message in voxc("compile", "m.onnx", *arguments.split(), status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.onnx", "does not exist"),
        ("empty.onnx", "is empty"),
        ("unknown.onnx", "Frobnicate"),
        ("unfixed.onnx", "--input-shape"),
        ("m.onnx --input-shape z=1x2", "no input 'z'"),
        ("m.onnx --target avx", "no target 'avx'"),
        ("m.onnx --cc /none/cc", "/none/cc"),
        ("m.onnx --records none.jsonl", "none.jsonl"),
        ("m.onnx --dump m.onnx", "m.onnx"),
    ],
)
def test_a_failed_compile_keeps_the_old_module(arguments, message):
    Path("empty.onnx").touch()
    save_model("unknown.onnx", activation="Frobnicate")
    save_model("unfixed.onnx", (1, "c", 4, 5, 6))
    Path("m.voxc").write_bytes(b"old")
    assert message in failure("compile", *arguments.split(), "-o", "m.voxc")
    assert Path("m.voxc").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("output", "message"),
    [("none/m.voxc", "cannot write"), (".", "cannot write"), ("m.onnx", "overwrite"), ("m.data", "not a module")],
)
def test_a_bad_output_is_reported_before_the_model_is_read(output, message):
    Path("m.onnx").write_bytes(b"damaged")
    Path("m.data").write_bytes(b"weights")
    assert message in failure("compile", "m.onnx", "-o", output)
    assert (Path("m.onnx").read_bytes(), Path("m.data").read_bytes()) == (b"damaged", b"weights")


def test_verify_accepts_the_model_and_no_other(compiled):
    assert voxc("verify", "m.voxc", "m.onnx").out.startswith("y: ok")
    save_model("near.onnx", weight=WEIGHT * np.float32(1.001))
    assert "MISMATCH, error 1.0e-03" in voxc("verify", "m.voxc", "near.onnx", status=1).out
    save_model("narrow.onnx", weight=WEIGHT[:1])
    assert "MISMATCH, its shape is 1x3x4x5x6" in voxc("verify", "m.voxc", "narrow.onnx", status=1).out
    save_model("other.onnx", (1, 2, 3, 3, 3))
    assert "compiled from this model" in voxc("verify", "m.voxc", "other.onnx", status=1).err
    assert "does not exist" in failure("verify", "m.voxc", "none.onnx")


def test_verify_wants_nans_in_the_same_places():
    save_model("m.onnx", activation="Identity")
    voxc("compile", "m.onnx", "-o", "m.voxc")
    x = whole_numbers(0, SHAPE).astype(np.float64)
    x[0, 0, 1, 2, 3] = np.nan
    np.save("x.npy", x)
    voxc("verify", "m.voxc", "m.onnx", "-i", "x.npy")
    save_model("nan.onnx", weight=np.where(WEIGHT == 1, np.nan, WEIGHT), activation="Identity")
    assert "NaN" in voxc("verify", "m.voxc", "nan.onnx", "-i", "x.npy", status=1).out


def test_verify_without_onnx_runtime_says_what_to_install(compiled, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in failure("verify", "m.voxc", "m.onnx")


def test_bench_and_inspect_describe_the_kernels(compiled):
    summary = json.loads(voxc("inspect", "m.voxc", "--json").out)
    assert [(port["name"], port["shape"]) for port in summary["outputs"]] == [("y", [1, 3, 4, 5, 6])]
    assert summary["runs_here"]
    report = json.loads(voxc("bench", "m.voxc", "--profile", "--threads", 1, "--json").out)
    assert (report["threads"], report["flops"]) == (1, 2 * 6 * 120)
    assert 0 < report["best_ms"] <= report["median_ms"]
    assert [kernel["name"] for kernel in report["kernels"]] == [kernel["name"] for kernel in summary["kernels"]]
    assert "Input x: 1x2x4x5x6 float32" in voxc("inspect", "m.voxc").out


def test_a_module_for_another_processor_is_inspected_but_not_run():
    facts = Path(__file__).parents[2].joinpath("targets/x86-avx2.toml").read_text()
    Path("future.toml").write_text(facts.replace('"fma"', '"fma", "avx9000"'))
    voxc("compile", "m.onnx", "-o", "m.voxc", "--target", "future.toml")
    assert "future (does not run here: it needs avx9000" in voxc("inspect", "m.voxc").out
    assert "needs avx9000" in failure("bench", "m.voxc")


def test_names_are_printed_as_text():
    copy_module(names=("[/bold]:smile:\x1b[2J", "y")).save("m.voxc")
    np.save("x.npy", whole_numbers(0))
    for text in (
        voxc("inspect", "m.voxc").out,
        voxc("bench", "m.voxc", "--profile").out,
        failure("run", "m.voxc", "-i", "z=x.npy", "-o", "y.npy"),
    ):
        assert r"[/bold]:smile:\x1b[2J" in text
        assert "\x1b" not in text


def test_targets_marks_the_host(compiled):
    (line,) = (line for line in voxc("targets").out.splitlines() if "(host)" in line)
    assert line.split()[0] == voxc_runtime.load("m.voxc")._manifest["target"]


def test_both_ways_to_start():
    for command in ([sys.executable, "-m", "voxc"], [Path(sys.executable).with_name("voxc")]):
        assert subprocess.check_output([*command, "--version"], text=True) == f"voxc {metadata.version('voxc')}\n"


def without(*packages):
    return f"import sys; sys.modules.update(dict.fromkeys({packages})); from voxc.cli import main; main()"


@pytest.mark.parametrize(
    "command", ["--help", "targets", "inspect m.voxc", "bench m.voxc", "run m.voxc -i x.npy -o y.npy"]
)
def test_using_a_module_needs_no_compiler(command):
    copy_module().save("m.voxc")
    np.save("x.npy", whole_numbers(0))
    done = python(without("tvm", "tvm_ffi", "onnx", "torch"), *command.split())
    assert (done.returncode, done.stderr) == (0, "")


def test_demo_needs_no_peer():
    done = python(without("torch", "onnxruntime", "openvino"), "demo")
    assert done.returncode == 0, done.stderr
    assert "scores: ok" in done.stdout
    assert "GFLOP/s" in done.stdout
    assert os.listdir() == ["m.onnx"]


def test_demo_fails_on_a_wrong_result(monkeypatch):
    from voxc.cli import demo

    volume = demo.synthetic_volume(4)
    model, reference = demo.small_unet(volume)
    monkeypatch.setattr(demo, "synthetic_volume", lambda size: volume)
    monkeypatch.setattr(demo, "small_unet", lambda volume: (model, reference * 1.001))
    assert "MISMATCH, error 1.0e-03" in voxc("demo", status=1).out
