"""The commands, and the C example, on modules with open sizes."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_kernels import network, open_network, whole_numbers
from command_line import failure, voxc
from emulated import run_module
from tuning import layer

from voxc.cli.shapes import parse_input_shapes
from voxc.records.file import append_records, parse_records

ROOT = Path(__file__).parents[2]
SMALL, LARGE = whole_numbers(0, (1, 2, 4, 4, 1)), whole_numbers(1, (3, 2, 16, 8, 7))


@pytest.fixture
def formula(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, formula = open_network()
    module.save("m.voxc")
    return formula


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("x=N,1,D,H,W", ("N", 1, "D", "H", "W")),
        ("x=Nx1xXxYx8", ("N", 1, "X", "Y", 8)),
        ("x=(batch, 3, max_frames)", ("batch", 3, "max_frames")),
        ("x=2X3", (2, 3)),
    ],
)
def test_shapes_may_have_names(text, shape):
    assert parse_input_shapes([text], list, with_names=True) == {"x": shape}


def test_run_takes_the_size_of_its_input(formula):
    np.save("x.npy", LARGE.astype(np.float64))
    assert "half 3x2x8x8x7" in voxc("run", "m.voxc", "-i", "x.npy", "-o", "y.npz").out
    np.testing.assert_array_equal(np.load("y.npz")["y"], formula(LARGE)[0])
    np.save("x.npy", LARGE[:, :, :13])
    assert "work are 12 and 16" in failure("run", "m.voxc", "-i", "x.npy", "-o", "y.npz")


def test_inspect_and_bench(formula, monkeypatch):
    monkeypatch.setattr("voxc.cli.timing._SECONDS", 0)
    said = voxc("inspect", "m.voxc").out
    assert "Input x: N,2,D,H,W float32" in said and "N=1, D=8, H=12, W=5" in said
    assert json.loads(voxc("inspect", "m.voxc", "--json").out)["sizes"]["typical"]["H"] == 12
    assert "At x=1x2x8x12x5" in voxc("bench", "m.voxc").out
    report = json.loads(voxc("bench", "m.voxc", "--input-shape", "2x2x4x4x3", "--json").out)
    assert report["input_shapes"] == {"x": [2, 2, 4, 4, 3]}
    assert "work are 4 and 8" in failure("bench", "m.voxc", "--input-shape", "2x2x5x4x3")
    assert "no input named 'z'" in failure("bench", "m.voxc", "--input-shape", "z=2x2x4x4x3")
    assert "not a shape" in voxc("bench", "m.voxc", "--input-shape", "N,2,4,4,3", status=2).err
    network()[0].save("fixed.voxc")
    assert "x=2x3x4x5x6 alone" in failure("bench", "fixed.voxc", "--input-shape", "2x2x4x4x3")


@pytest.mark.parametrize("compiler", ["cc -std=c11", "c++ -std=c++17 -xc++"])
def test_the_c_example_runs_two_sizes(formula, compiler):
    def run(shapes, *arrays):
        data = b"".join(array.tobytes() for array in arrays)
        return subprocess.run(["./main", "out", "2", *shapes.split()], input=data, capture_output=True)

    voxc("export", "m.voxc", "out")
    flags = ["-Wall", "-Wextra", "-Werror", "-Iout"]
    subprocess.run([*compiler.split(), *flags, ROOT / "examples/run_module.c", "-ldl", "-o", "main"], check=True)
    expected = b"".join(each.tobytes() for x in (SMALL, LARGE) for each in formula(x))
    assert run("1x2x4x4x1 3x2x16x8x7", SMALL, LARGE).stdout == expected
    typical = whole_numbers(2, (1, 2, 8, 12, 5))
    assert run("", typical).stdout == b"".join(each.tobytes() for each in formula(typical))
    assert b"since its skip connection would not match" in run("1x2x4x5x1").stderr
    assert b"does not take" in run("1x3x4x4x1").stderr
    assert b"must be at least 1" in run("1x2x-4x4x1").stderr
    assert b"too large" in run(f"{1 << 62}x2x4x4x1").stderr


@pytest.mark.parametrize("at_start", [False, True])
def test_a_call_stays_within_the_memory_that_it_asks_for(at_start):
    module, formula = open_network()
    for x in (SMALL, LARGE):
        for result, expected in zip(run_module(module, [x], at_start), formula(x), strict=True):
            np.testing.assert_array_equal(result, expected)


def test_a_model_is_tuned_compiled_verified_and_profiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("voxc.cli.timing._SECONDS", 0)
    model = layer(size=(2, 4, 8), kernel=1)[0]
    for value in (*model.graph.input, *model.graph.output):
        for axis, name in zip(value.type.tensor_type.shape.dim[2:], "DHW"):
            axis.dim_param = name
    onnx.save(model, "m.onnx")
    shapes = ["--input-shape", "1,16,D,H,W", "--typical-shape", "1x16x2x4x8"]
    assert "--typical-shape=1x16x2x4x8" in voxc("tune", "m.onnx", "-o", "r.jsonl", "--trials", "1", *shapes).out

    # Which candidate wins is up to the clock, so the records are made to agree on one.
    records = parse_records(Path("r.jsonl").read_bytes(), "r.jsonl")[0]
    Path("r.jsonl").unlink()
    append_records(Path("r.jsonl"), [replace(own, gain=None, seconds=1.0 if own.default else 0.1) for own in records])
    assert "D=2, H=4, W=8" in voxc("compile", "m.onnx", "-o", "m.voxc", "--records", "r.jsonl", *shapes).out
    assert any(kernel["tuned"] for kernel in json.loads(voxc("inspect", "m.voxc", "--json").out)["kernels"])

    assert "ok" in voxc("verify", "m.voxc", "m.onnx").out
    assert "ok" in voxc("verify", "m.voxc", "m.onnx", "--input-shape", "1x16x3x1x19").out
    report = json.loads(voxc("bench", "m.voxc", "--input-shape", "1x16x3x1x19", "--profile", "--json").out)
    assert report["flops"] == 2 * 16 * 16 * 3 * 19
    assert report["kernels"][-1]["shape"] == [1, 16, 3, 1, 19]
