"""`voxc bench --profile` against the machine's peaks. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import TARGETS, runnable
from command_line import voxc
from onnx import helper, numpy_helper

from benchmarks.graphs import build_module
from voxc.cli import peaks, timing
from voxc.codegen import llvm
from voxc.ir.program import Port, Program
from voxc.ir.view import View
from voxc.schedules.cpu import peaks as kernels
from voxc.target import load_target
from voxc_runtime import VoxcError

KNOWN = peaks.Peaks(100, [10**4, 10**6], read_gb_per_s=[40, 20], write_gb_per_s=[20, 5], copy_gb_per_s=[50, 10])


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)
    monkeypatch.setattr(peaks, "_SECONDS", 0)


@pytest.fixture(scope="module")
def module_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peaks")
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 16, "D", 4, 6)) for name in "xy")
    weights = numpy_helper.from_array(np.ones((16, 16, 1, 1, 1), np.float32), "w")
    graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "model", [x], [y], [weights])
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "m.onnx")
    voxc("compile", folder / "m.onnx", "-o", folder / "m.voxc", "--typical-shape", "x=1x16x4x4x6")
    return folder / "m.voxc"


def profile(path, *options):
    return json.loads(voxc("bench", path, "--profile", "--json", *options).out)


@pytest.mark.parametrize("name", TARGETS)
def test_the_peak_kernels_do_all_the_work_that_they_claim(name):
    target = runnable(name)
    steps = {step.summary.name: step for step in peaks.peak_steps(target, 2, [128 << 10])}
    buffers = {name: step.writes[0].buffer for name, step in steps.items()}
    ports = [
        Port(name, View.planar((buffer.size // 4,), "float32" if name == "product" else "int32"), buffer)
        for name, buffer in buffers.items()
    ]
    results = build_module(Program((), tuple(ports), (), tuple(steps.values())), target).run({})
    assert 2 * results["product"].sum(dtype=np.float64) == steps["product"].summary.flops  # every factor is 1
    assert 4 * results["write"].sum() == steps["write"].summary.written_bytes == 128 << 10
    assert 4 * results["read"].sum() == steps["read"].summary.read_bytes == 128 << 10
    assert (results["copy"] == 2).all() and results["copy"].nbytes == steps["copy"].summary.written_bytes


@pytest.mark.parametrize(("name", "register"), [("x86-avx2", "%ymm"), ("x86-avx512", "%zmm")])
def test_the_product_keeps_its_totals_in_registers(name, register):
    target = load_target(name)
    lines = llvm.build(kernels.product(target), target, "kernel")[0].inspect_source("asm").splitlines()
    places = [number for number, line in enumerate(lines) if "vfmadd" in line]
    assert len({lines[place].split()[-1] for place in places}) >= target.registers * 3 // 4
    assert all(register in lines[place] for place in places)
    assert not any("(%rsp)" in line for line in lines[places[0] : places[-1]])


def test_bytes_move_at_the_rate_of_their_mix_and_working_set():
    assert KNOWN.memory_ms(10**6, 0) == pytest.approx(1 / 20)
    assert KNOWN.memory_ms(10**6, 4 * 10**6) == pytest.approx(2 / 10 + 3 / 5)
    assert KNOWN.memory_ms(50_000, 50_000) == pytest.approx(0.1 / 30)


def test_a_profile_has_each_kernels_share_of_the_peaks_at_the_size_and_threads_of_the_call(module_file, monkeypatch):
    asked = []
    monkeypatch.setattr(timing, "measure_peaks", lambda *arguments: asked.append(arguments) or KNOWN)
    (usual,), (larger,) = (
        [kernel for kernel in profile(module_file, "--threads", 3, *shape)["kernels"] if kernel["flops"]]
        for shape in ((), ("--input-shape", "1x16x12x4x6"))
    )
    tensor = 16 * 4 * 4 * 6 * 4
    assert (usual["written_bytes"], larger["written_bytes"]) == (tensor, 3 * tensor)
    assert larger["read_bytes"] - 3 * tensor == usual["read_bytes"] - tensor >= 16 * 16 * 4
    assert larger["done_flops"] == 3 * usual["done_flops"] >= larger["flops"]
    moved = larger["read_bytes"], larger["written_bytes"]
    assert asked[1] == (3, sum(moved))
    assert larger["arithmetic_share"] == pytest.approx(larger["done_flops"] / (larger["ms"] / 1000) / 100e9)
    assert larger["bandwidth_share"] == pytest.approx(KNOWN.memory_ms(*moved) / larger["ms"])


def test_the_peaks_are_measured_up_to_the_largest_working_set(module_file):
    found = profile(module_file, "--input-shape", "1x16x64x4x6")["peaks"]
    assert found.pop("working_set_bytes") == [64 << 10, 128 << 10, 256 << 10]
    assert found.pop("gflops") > 0 and all(len(rates) == 3 and min(rates) > 0 for rates in found.values())
    said = voxc("bench", module_file, "--profile", "--input-shape", "1x16x64x4x6").out
    assert said.splitlines()[0].split()[-2:] == ["arithmetic", "bandwidth"] and "Peaks: " in said


def test_a_profile_does_without_peaks_that_cannot_be_measured(module_file, monkeypatch):
    def fail(*_):
        raise VoxcError("no linker")

    monkeypatch.setattr(timing, "measure_peaks", fail)
    outcome = voxc("bench", module_file, "--profile", "--json")
    assert "peaks are not measured: no linker" in outcome.err and json.loads(outcome.out)["peaks"] is None


def test_a_module_without_counts_has_no_shares():
    report = profile(Path(__file__).parents[1] / "releases/80f661a/unet.voxc")
    assert report["peaks"] is None
    assert {(kernel["arithmetic_share"], kernel["bandwidth_share"]) for kernel in report["kernels"]} == {(None, None)}


def test_tvm_can_start_after_a_module_was_loaded(module_file):
    """It takes a backtrace as it starts, while the cache's empty lock has the lowest free descriptor."""
    command = [sys.executable, "-m", "voxc", "bench", module_file, "--profile", "--threads", "5"]  # in no cache yet
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Peaks: " in done.stdout, done.stderr
