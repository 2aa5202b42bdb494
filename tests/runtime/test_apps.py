"""Modules inside other programs: threads, worker processes, C, and one file for several processors."""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from c_kernels import copy_module, network, whole_numbers
from command_line import failure, voxc
from models import Net, assert_close, reference

from voxc import compile as compile_model
from voxc.target import load_target, runs_here
from voxc_runtime import ArgumentError, Module, VoxcError, load
from voxc_runtime._files import Contents
from voxc_runtime._system import host as _host

EXAMPLE = Path(__file__).parents[2] / "examples/run_module.c"
X = whole_numbers(0)
on_x86 = pytest.mark.skipif(not runs_here(load_target("x86-avx2")), reason="hardware: needs AVX2")


@pytest.fixture(scope="module")
def small_network():
    """Eight channels fill a vector of AVX2 but not of AVX-512, so the variants of x86 differ in layout."""
    net = Net()
    y = net.Relu(net.conv(net.input((1, 2, 6, 8, 10)), 8))
    model = net.model(net.InstanceNormalization(net.conv(y, 16), net.normal(16), net.normal(16)))
    return model, net.feeds["x"], *reference(model, net.feeds).values()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("shape", "given"),
    [((1, 1, 4, 5, 6), (4, 5, 6)), ((1, 3, 4, 5, 2), (3, 4, 5, 2)), ((3, 1, 4, 5, 2), (3, 4, 5, 2))],
)
def test_a_batch_or_channel_axis_of_one_may_be_left_out(shape, given):
    x, module = whole_numbers(0, shape), copy_module(shape)
    np.testing.assert_array_equal(module(x.reshape(given)), x, strict=True)
    for wrong in (x.reshape(given)[..., None], x.reshape(given).T, x.ravel()):
        with pytest.raises(ArgumentError, match="compiled for"):
            module(wrong)


@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.clone,
        torch.Tensor.requires_grad_,
        torch.Tensor.bfloat16,
        torch.Tensor.short,
        lambda x: x.to(memory_format=torch.channels_last_3d),
    ],
)
def test_a_tensor_gives_the_clean_result(form):
    np.testing.assert_array_equal(copy_module()(form(torch.tensor(X))), X, strict=True)


def test_a_tensor_on_another_device_is_explained():
    with pytest.raises(ArgumentError, match=r"cpu\(\)"):
        copy_module()(torch.empty(X.shape, device="meta"))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_named_for_what_it_is(zipped):
    torch.save({"weight": torch.ones(1)}, "model.pth", _use_new_zipfile_serialization=zipped)
    nibabel.save(nibabel.Nifti1Image(X[0, 0], np.eye(4)), "x.nii")
    assert "PyTorch checkpoint" in failure("segment", "model.pth", "-i", "x.nii", "-o", "y.nii")
    assert "PyTorch checkpoint" in failure("compile", "model.pth", "-o", "m.voxc")


def test_eight_threads_make_2000_calls_with_the_same_bits(small_network):
    model, x, expected = small_network
    module = compile_model(model)
    module.threads = 1
    inputs = [x + caller for caller in range(8)]
    results = [module(each).tobytes() for each in inputs]
    assert_close(module(x), expected, 1e-4)
    module.threads = 2
    with ThreadPoolExecutor(8) as callers:
        seen = list(callers.map(lambda each: {module(each).tobytes() for _ in range(250)}, inputs))
    assert seen == [{result} for result in results]


def test_memory_stays_flat_over_1000_loads(small_network):
    compile_model(small_network[0]).save("m.voxc")
    script = """
import numpy, os, voxc_runtime
for count in (100, 1000):
    for _ in range(count):
        module = voxc_runtime.load("m.voxc", threads=2)
        module(numpy.ones(module.inputs[0].shape))
    pages = int(open("/proc/self/statm").read().split()[1])
    held = len(open("/proc/self/maps").readlines()), *(len(os.listdir(f"/proc/self/{n}")) for n in ("fd", "task"))
    print(pages * os.sysconf("SC_PAGE_SIZE"), *held)
"""
    lines = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = np.loadtxt(lines.splitlines())
    resident, mappings, files, threads = after - before
    assert resident < 1e6 and mappings < 10 and files == threads == 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_module_goes_to_a_worker_without_its_file(method):
    network()[0].save("m.voxc")
    module = load("m.voxc")
    os.unlink("m.voxc")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        np.testing.assert_array_equal(workers.submit(module, X).result(), network()[1](X))


def test_a_copy_keeps_chosen_threads_and_takes_the_default_of_its_own_machine(monkeypatch):
    module = network()[0]
    default = pickle.dumps(module)
    module.threads = 3
    monkeypatch.setattr("voxc_runtime._module.default_threads", lambda: 77)
    assert (pickle.loads(default).threads, pickle.loads(pickle.dumps(module)).threads) == (77, 3)


def test_forked_children_read_one_open_file_at_once():
    network()[0].save("m.voxc")
    script = """
import os, pickle, voxc_runtime
module = voxc_runtime.load("m.voxc")
expected, child = pickle.dumps(module), os.fork()
assert all(pickle.dumps(module) == expected for _ in range(1500))
assert not child or os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def run_in_c(x, compiler="cc -std=c11"):
    voxc("export", "m.voxc", "exporté 1")
    flags = ["-Wall", "-Wextra", "-Werror", "-Iexporté 1"]
    subprocess.run([*compiler.split(), *flags, EXAMPLE, "-ldl", "-o", "main"], check=True)
    return subprocess.run(["./main", "exporté 1", "3"], input=x.tobytes(), capture_output=True)


@pytest.mark.parametrize("compiler", ["cc -std=c11", "c++ -std=c++17 -xc++"])
def test_the_c_example_gives_the_bits_of_python(small_network, compiler):
    model, x, _ = small_network
    compile_model(model).save("m.voxc")
    assert run_in_c(x, compiler).stdout == load("m.voxc")(x).tobytes()


def test_a_name_stays_text_in_the_header():
    name = '*/ "x\\\n#error é1 ??/ %s ../z'
    copy_module(names=(name, "y")).save("m.voxc")
    assert run_in_c(X[0]).stderr.decode() == f"error: too few bytes for {name}\n"
    assert sorted(os.listdir("exporté 1")) == ["model.so", "pool.so", "voxc.h", "voxc_model.h", "weights.bin"]


def test_export_replaces_only_its_own_files():
    network()[0].save("m.voxc")
    Path("weights.bin").write_text("mine")
    assert "is kept" in failure("export", "m.voxc", ".")
    assert "cannot make the folder" in failure("export", "m.voxc", "m.voxc")
    Module(Contents.in_memory(network()[0]._contents.manifest, {"../escaped": b""})).save("odd.voxc")
    assert "plain file name" in failure("export", "odd.voxc", "out")
    assert sorted(os.listdir()) == ["m.voxc", "odd.voxc", "weights.bin"]
    for _ in range(2):
        voxc("export", "m.voxc", "out")


@on_x86
def test_x86_holds_both_instruction_sets_and_one_set_of_weights(small_network, monkeypatch):
    model, x, expected = small_network
    Path("m.onnx").write_bytes(model.SerializeToString())
    assert "x86-avx512 and x86-avx2" in voxc("compile", "m.onnx", "-o", "m.voxc", "--target", "x86").out
    module, narrow = load("m.voxc"), compile_model(model, "x86-avx2")
    assert module._manifest["target"] == load_target("host").name
    assert module._manifest["weights_bytes"] < 1.05 * narrow._manifest["weights_bytes"]
    assert_close(module(x), expected, 1e-4)
    assert run_in_c(x).stdout == module(x).tobytes()
    for name, is_wide in [("x86-avx512", True), ("x86-avx2", False)]:
        code = subprocess.run(["objdump", "-d", f"exporté 1/model-{name}.so"], check=True, capture_output=True).stdout
        assert (b"%zmm" in code) == is_wide

    monkeypatch.setattr(_host, "cpu_features", lambda: frozenset(load_target("x86-avx2").features))
    np.testing.assert_array_equal(load("m.voxc")(x), narrow(x))
    monkeypatch.setattr(_host, "cpu_features", lambda: frozenset(load_target("x86-avx512").features))
    assert json.loads(voxc("inspect", "m.voxc", "--json").out)["target"] == "x86-avx512"
    monkeypatch.setattr(_host, "cpu_features", frozenset)
    with pytest.raises(VoxcError, match="x86-avx512 needs.*x86-avx2 needs"):
        load("m.voxc")


@on_x86
def test_each_variant_finds_its_constants_in_the_shared_weights(small_network, tmp_path, monkeypatch):
    """The first variant has AVX-512's layouts, in instructions that any of these processors runs."""
    model, x, expected = small_network
    text = (Path(__file__).parents[2] / "targets/x86-avx2.toml").read_text()
    Path("wide.toml").write_text(text.replace("vector_bytes = 32", "vector_bytes = 64"))
    monkeypatch.setattr("voxc.target.FAMILIES", {"x86": (str(tmp_path / "wide.toml"), "x86-avx2")})
    contents = compile_model(model, "x86")._contents
    files = {name: contents.read(name) for name in contents.manifest["files"]}
    for variant in contents.manifest["variants"]:
        assert_close(Module(Contents.in_memory(contents.manifest | {"variants": [variant]}, files))(x), expected, 1e-4)
