"""Networks and operators for a GPU on the emulator, what the emulator catches, and what nvcc makes of the source."""

import importlib.util
import re
import subprocess
import sys
import warnings
from dataclasses import replace
from importlib.machinery import ModuleSpec

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import LIMITS, Builder, assert_close
from cuda_cases import GPU, check, emulated, needs_nvcc, run_emulated
from models import Net, reference
from torch.nn import functional

import voxc
import voxc_runtime
from benchmarks.graphs import build_module, kernels_of
from voxc.export.cuda import SpillWarning
from voxc.export.tools import find_nvcc, is_from_wheel
from voxc.ir.operators import Concat, Pooling, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.cuda.cost import Cost
from voxc.schedules.cuda.templates.gemm import Gemm
from voxc.schedules.cuda.templates.winograd import Winograd
from voxc_runtime import VoxcError
from voxc_runtime._cuda.gpus import gpus

RELU = Elementwise.of("relu")


def concat(b, *parts):
    return b.add(Concat(1), list(parts), torch.cat([b.values[part] for part in parts], 1))


def small_unet(b):
    top = b.activation(b.norm(b.conv(b.input(b.normal((1, 1, 6, 10, 12), mean=50)), 8)), RELU)
    halves = {"batch": 1, "kernel": (2, 2, 2), "stride": (2, 2, 2)}
    down = b.window(Pooling(channels=8, volume=(6, 10, 12), kind="max", **halves), top)
    bottom = b.activation(b.binary("add", b.conv(down, 16)), RELU)
    up = b.window(TransposedConvolution(channels=16, filters=8, volume=(3, 5, 6), **halves), bottom)
    return b.conv(b.activation(b.conv(concat(b, up, top), 8), RELU), 3, kernel=1)


def test_a_small_unet_matches_float64():
    b = Builder(0)
    assert {"pool", "statistics", "winograd"} <= check(b, [small_unet(b)], template=Winograd, limit=LIMITS["network"])


def test_a_part_of_a_concatenation_that_starts_between_vectors():
    b = Builder(1)
    x = b.input(b.normal((1, 8, 3, 4, 5)))
    parts = [b.conv(x, filters, kernel=1) for filters in (2, 8, 2)]
    check(b, [b.conv(concat(b, *parts), 4, kernel=1), b.conv(parts[1], 4, kernel=1)], [x], Gemm)


def test_winograd_stays_accurate_on_many_channels_with_a_large_mean():
    b = Builder(2)
    x = b.input(b.normal((1, 320, 4, 4, 4), mean=3))
    y = b.conv(x, 8)
    b.random_knobs = lambda *_: Winograd(block=(32, 16), registers=(4, 4), depth=16, buffers=2, tile=(4, 4, 4))
    assert check(b, [y], [x, y], Winograd) == {"winograd"}


def one_product(buffers=2):
    b = Builder(3)
    x = b.input(b.normal((1, 8, 4, 4, 4)))
    y = b.conv(x, 32)
    b.random_knobs = lambda *_: Gemm(block=(32, 32), registers=(4, 4), depth=8, buffers=buffers, splits=1)
    return b, b.lower([y], GPU, [x, y], Gemm), b.values[y]


def with_source(program, edit):
    (step,) = program.run
    source = step.code.object_code.decode()
    assert edit(source) != source
    return replace(program, run=(replace(step, code=replace(step.code, object_code=edit(source).encode())),))


@pytest.mark.parametrize(("buffers", "barrier"), [(2, 0), (1, 1)])
def test_the_emulator_catches_a_removed_barrier(buffers, barrier):
    def remove(source):
        found = list(re.finditer(r"__syncthreads\(\);", source))[barrier]
        return source[: found.start()] + source[found.end() :]

    b, program, expected = one_product(buffers)
    assert_close(run_emulated(program, b.inputs())[0], expected)
    with pytest.raises(VoxcError, match="never written|no barrier between"):
        run_emulated(with_source(program, remove), b.inputs())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(source + ", "(source + 4 + "),
        ("(result + ", "(result - 4 + "),
        ("tile_shared_ptr[(", "tile_shared_ptr[40 + ("),
    ],
)
def test_the_emulator_catches_an_index_out_of_range(right, wrong):
    b, program, _ = one_product()
    with pytest.raises(VoxcError, match="illegal memory access"):
        run_emulated(with_source(program, lambda source: source.replace(right, wrong)), b.inputs())


def on_emulator(name, *arguments, **settings):
    with emulated():
        module = voxc.compile_op(name, *arguments, target=GPU.name, **settings)
        return module(*(each for each in arguments if isinstance(each, np.ndarray)))


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def exact(array):
    return torch.from_numpy(array.astype("float64"))


@pytest.mark.parametrize(("dtype", "limit"), [("int32", 0), ("float16", 2e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_other_types(dtype, limit):
    scale = 2000 if dtype == "int32" else 1  # sums that float32 would round
    x, w, dy = (
        (normal(*shape) * scale).astype(dtype) for shape in [(1, 20, 3, 4, 5), (20, 20, 3, 3, 3), (1, 20, 1, 2, 3)]
    )
    assert_close(on_emulator("conv3d", x, w), functional.conv3d(exact(x), exact(w)), limit)
    expected = torch.nn.grad.conv3d_weight(exact(x), w.shape, exact(dy))
    assert_close(on_emulator("conv3d_weight", x, w.shape, dy), expected, limit)


def test_a_nan_stays_and_direct_keeps_it_in_its_window():
    x, w = normal(1, 32, 6, 6, 6), normal(32, 32, 3, 3, 3)
    x[0, 3, 1, 2, 3] = np.nan
    for actual, expected in [
        (on_emulator("conv3d", x, w, algorithm="direct"), functional.conv3d(exact(x), exact(w))),
        (on_emulator("relu", x), exact(x).relu()),
        (on_emulator("max_pool3d", x, 2), functional.max_pool3d(exact(x), 2)),
    ]:
        assert np.array_equal(np.isnan(actual), expected.isnan())


def test_pooling_backwards():
    x = normal(2, 3, 5, 6, 7)
    given = exact(x).requires_grad_()
    maxima, indices = functional.max_pool3d(given, 3, 2, 1, return_indices=True)
    dy = normal(*maxima.shape)
    assert np.array_equal(on_emulator("max_pool3d", x, 3, 2, 1, return_indices=True)[1], indices)
    expected = torch.autograd.grad(maxima, given, exact(dy))[0]
    assert_close(on_emulator("max_pool3d_backward", dy, indices.numpy(), x.shape), expected)
    expected = torch.autograd.grad(functional.avg_pool3d(given, 3, 2, 1), given, exact(dy))[0]
    assert_close(on_emulator("avg_pool3d_backward", dy, x.shape, 3, 2, 1), expected)


def test_vol2col_and_its_adjoint():
    x = normal(1, 2, 4, 5, 6)
    given = exact(x).requires_grad_()
    expected = (
        functional.pad(given, [1] * 6).unfold(2, 3, 2).unfold(3, 3, 2).unfold(4, 3, 2).permute(0, 1, 5, 6, 7, 2, 3, 4)
    )
    columns = normal(*expected.shape)
    assert np.array_equal(on_emulator("vol2col", x, 3, 2, 1), expected.detach())
    assert_close(
        on_emulator("col2vol", columns, x.shape[2:], 2, 1), torch.autograd.grad(expected, given, exact(columns))[0]
    )


def test_long_sums():
    x, scale, bias = normal(2, 4, 9, 30, 31) + 1000, normal(4), normal(4) + 1
    assert_close(on_emulator("bias_grad", x), exact(x).sum((0, 2, 3, 4)))
    expected = functional.group_norm(exact(x), 2, exact(scale), exact(bias))
    assert_close(on_emulator("group_norm", x, 2, scale, bias), expected)
    rows, w = normal(3, 700), normal(5, 700)
    assert_close(on_emulator("linear", rows, w), exact(rows) @ exact(w).T)


def other_operators(dtype="float32"):
    net = Net()
    x = net.input(net.normal(2, 8, 3, 4, 5, dtype=dtype))
    doubled = net.Resize(net.conv(x, 8, kernel=1), None, [1.0, 1.0, 2.0, 2.0, 2.0], mode="linear")
    scores = net.Log(net.Softmax(doubled, axis=1))
    outputs = [
        scores,
        net.ArgMax(x, axis=1),
        net.ReduceMax(x, keepdims=0),
        net.Sqrt(net.Abs(x)),
        net.Greater(x, net.Sin(x)),
    ]
    return net.model(*outputs, net.Flatten(net.GlobalAveragePool(doubled))), net.feeds


def test_operators_that_compute_their_own_addresses():
    net = Net()
    x = net.input((3, 7, 5))
    model = net.model(
        net.CumSum(x, 1), net.ScatterND(x, [[2], [0]], net.normal(2, 7, 5)), net.Gather(x, [4, -1], axis=1)
    )
    with emulated():
        actual = voxc.compile(model, target=GPU.name).run(net.feeds)
    for name, expected in reference(model, net.feeds).items():
        assert_close(actual[name], expected)


def test_other_operators_stay_on_the_device():
    model, feeds = other_operators()
    with emulated():
        actual = voxc.compile(model, target=GPU.name).run(feeds)
    for name, expected in reference(model, feeds).items():
        assert_close(actual[name], expected)


def test_knobs_that_exceed_a_block_are_illegal():
    b = Builder(4, "float64")
    kernel = kernels_of(b.finished([b.conv(b.input(b.normal((1, 8, 8, 8, 8))), 128, kernel=1)]), GPU)[0]
    legal = Gemm(block=(64, 64), registers=(4, 4), depth=8, buffers=2, splits=1)
    assert legal.is_legal(kernel, GPU)
    assert not replace(legal, depth=32).is_legal(kernel, GPU)  # 64 KB of shared memory
    assert not replace(legal, block=(256, 128), buffers=1).is_legal(kernel, GPU)  # 2048 threads
    assert not replace(legal, block=(128, 128)).is_legal(kernel, GPU)  # 1024 threads, which get 64 registers each


@needs_nvcc
def test_nvcc_builds_a_unet_with_no_spills_into_a_library_that_needs_only_the_driver(tmp_path):
    b = Builder(0)
    program = b.lower([small_unet(b)], GPU)
    with warnings.catch_warnings(action="error", category=SpillWarning):
        module = build_module(program, GPU, dump=tmp_path)
    assert "__global__" in (tmp_path / "kernels.cu").read_text()
    (tmp_path / "model.so").write_bytes(module._contents.read("model.so"))
    needed = subprocess.check_output(["readelf", "-d", tmp_path / "model.so"], text=True)
    libraries = set(re.findall(r"NEEDED.*\[(lib\w+)", needed))
    assert "libc" in libraries and libraries <= {"libc", "libm", "libdl", "librt", "libpthread"}
    if not gpus():
        module.save(tmp_path / "m.voxc")
        with pytest.raises(VoxcError, match="NVIDIA driver|nvidia-smi"):
            voxc_runtime.load(tmp_path / "m.voxc")


@needs_nvcc
def test_nvcc_builds_other_operators_with_no_approximate_functions(tmp_path):
    voxc.compile(other_operators("float16")[0], target="cuda-sm80", dump=tmp_path)
    source = (tmp_path / "kernels.cu").read_text()
    assert "logf(" in source and not re.search(r"\b(__(exp|log|sin|cos|pow|fdivide)\w*|h(log|exp|sin|sqrt))\(", source)


@needs_nvcc
@pytest.mark.parametrize("capability", [100, 120])
def test_nvcc_builds_machine_code_for_blackwell(capability):
    with warnings.catch_warnings(action="error", category=SpillWarning):
        module = voxc.compile_op("conv3d", (1, 32, 8, 8, 8), (32, 32, 3, 3, 3), target=f"cuda-sm{capability}")
    assert f"-arch sm_{capability} ".encode() in module._contents.read("model.so")


@needs_nvcc
def test_resident_blocks_are_those_of_cudas_header(tmp_path):
    models = [replace(GPU, capability=number) for number in (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)]
    (tmp_path / "blocks.cpp").write_text(
        "#include <cuda_occupancy.h>\n#include <stdio.h>\n"
        "int main() { cudaOccDeviceProp gpu; int blocks;"
        'while (scanf("%d.%d", &gpu.computeMajor, &gpu.computeMinor) == 2)'
        'cudaOccMaxBlocksPerMultiprocessor(&blocks, &gpu), printf("%d ", blocks); }'
    )
    subprocess.run(
        [find_nvcc(), "-cudart=none", "-cudadevrt=none", "blocks.cpp", "-o", "blocks"], cwd=tmp_path, check=True
    )
    said = subprocess.check_output(
        tmp_path / "blocks", input=" ".join(str(own.capability / 10) for own in models), text=True
    )
    one_warp = Cost(blocks=1 << 20, threads=32, registers=16, instructions=1, moved_bytes=1)
    assert [one_warp.warps(own) for own in models] == list(map(int, said.split()))


@needs_nvcc
def test_spills_are_reported():
    program = with_source(
        one_product()[1], lambda source: re.sub(r"__launch_bounds__\(\d+\)", "__launch_bounds__(1024, 2)", source)
    )
    with pytest.warns(SpillWarning, match=r"gemm_\w+ spills \d+ bytes"):
        build_module(program, GPU)


def test_without_a_toolkit(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "nvidia", package := importlib.util.module_from_spec(ModuleSpec("nvidia", None)))
    package.__spec__.submodule_search_locations = [str(tmp_path / "nvidia")]
    with pytest.raises(VoxcError, match=r"nvcc was not found.*\[cuda\].*install the CUDA toolkit"):
        voxc.compile_op("relu", normal(4), target=GPU.name)
    (wheels := tmp_path / "nvidia/cu13/bin/nvcc").parent.mkdir(parents=True)
    wheels.touch()
    assert find_nvcc() == str(wheels) and is_from_wheel(wheels)
