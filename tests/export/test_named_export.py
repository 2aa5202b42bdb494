"""`voxc export --name`: several models in one program of C or C++."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from c_kernels import copy_module
from command_line import failure, voxc
from models import Net
from window_modules import noise

from voxc import compile as compile_model
from voxc.export import join_folds
from voxc.ir.view import View
from voxc.target import load_target, runs_here
from voxc_runtime import load

ROOT = Path(__file__).parents[2]
STRICT = ["-Wall", "-Wextra", "-Werror"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fold(seed, activation):
    net = Net(seed=seed)
    return net.model(net.Identity(net.node(activation, net.conv(net.input((1, 2, 3, 4, 6)), 5, kernel=1))))


@pytest.mark.skipif(not runs_here(load_target("x86-avx2")), reason="hardware: the stored module needs AVX2")
def test_the_example_builds_by_find_package_and_runs_after_it_is_moved():
    folds = [compile_model(fold(seed, activation)) for seed, activation in enumerate(["Relu", "Relu", "Tanh"])]
    join_folds(zip("012", folds)).save("organs.voxc")
    shutil.copy(ROOT / "tests/releases/7b1a355/open.voxc", "lesions.voxc")
    assert "recipe" not in voxc("export", "organs.voxc", "modèles 1", "--name", "organs").err
    assert "the recipe is not exported" in voxc("export", "lesions.voxc", "modèles 1", "--name", "lesions").err
    os.rename("modèles 1", "modèles 2")
    settings = [f"-DCMAKE_PREFIX_PATH={Path('modèles 2').absolute()}", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}"]
    run("cmake", "-S", ROOT / "examples/two_models", "-B", "build", *settings, "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON")
    run("cmake", "--build", "build")
    run("cmake", "--install", "build", "--prefix", "app")
    shutil.rmtree("modèles 2")

    expected = {}
    for name in ("organs", "lesions"):
        module = load(f"{name}.voxc")
        (x := noise(0, module._contents.manifest["inputs"][0]["shape"])).tofile(f"{name}.in")
        expected[name] = module(x).tobytes()
    for folder in ("build", "app"):
        os.rename(folder, moved := f"{folder} là")
        command = [f"{moved}/two_models", "organs.in", "organs.out", "lesions.in", "lesions.out"]
        run(*command)
        assert {name: Path(f"{name}.out").read_bytes() for name in expected} == expected
    Path(moved, "lesions-weights.bin").write_bytes(b"short")
    assert "incomplete, or of another export" in subprocess.run(command, capture_output=True, text=True).stderr
    os.remove(Path(moved, "organs-model.so"))
    assert "copy it from the export" in subprocess.run(command, capture_output=True, text=True).stderr


PROGRAM = r"""
#include "voxc_model.h"
#include "first.h"
#include "second.h"

int main(void) {
    VoxcError error;
    VoxcWorkspace workspace = {NULL, 0};
    if (first_open("nowhere", 1, &error) || first_open("out", 0, NULL) || !voxc_choose_variant()) return 1;
    VoxcModel *first = first_open("out", 2, &error), *second = second_open("out", 1, &error);
    static float x[600], y[6000];
    for (int index = 0; index < 600; index++) x[index] = index % 7;
    for (int64_t depth = 2; depth <= 6; depth += 2) {
        int64_t shape[] = {1, 2, depth, 4, 6};
        DLTensor input = {x, {kDLCPU, 0}, 5, {kDLFloat, 32, 1}, shape, NULL, 0};
        VoxcDescription *sized = first_describe(first, &input, &error);
        DLTensor output = sized->outputs[0];
        output.data = y, output.strides = NULL;
        if (!first_run(first, &input, &output, &workspace, &error)) return 2;
        fwrite(y, 1, voxc_tensor_bytes(&output), stdout);
        if (second_run(second, &input, &output, &workspace, &error)) return 3;
        voxc_free(sized);
    }
    /* The second model copies arrays whose channels are last. */
    int32_t from[120], to[120];
    for (int index = 0; index < 120; index++) from[index] = index;
    DLTensor input = second->description->inputs[0], output = second->description->outputs[0];
    input.data = from, input.strides = NULL, output.data = to;
    if (!second_run(second, &input, &output, &workspace, NULL) || to[1] != 60 || to[2] != 1) return 4;
    output.strides = NULL;
    if (!second_run(second, &input, &output, &workspace, NULL) || memcmp(from, to, sizeof to)) return 5;
    voxc_free(workspace.memory);
    first_close(first);
    second_close(second);
    fprintf(stderr, "%s", error.message);
}
"""


def test_c_takes_any_size_and_layout_and_leaks_nothing():
    folds = [
        compile_model(fold(seed, "Relu"), input_shapes={"x": (1, 2, "D", 4, 6)}, assume_any_size=True)
        for seed in (0, 1)
    ]
    (first := join_folds(zip("ab", folds))).save("first.voxc")
    copy_module((1, 2, 3, 4, 5), "int32", View.channels_last).save("second.voxc")
    for name in ("first", "second", "first"):
        voxc("export", f"{name}.voxc", "out", "--name", name)
    voxc("export", "second.voxc", "out")
    Path("main.c").write_text(PROGRAM)
    run("cc", "-std=c11", *STRICT, "-fsanitize=address,undefined", "-Iout", "main.c", "-ldl", "-o", "main")
    done = subprocess.run("./main", capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"the model has another dtype for x")
    x = np.arange(600, dtype=np.float32) % 7
    assert done.stdout == b"".join(first(x[: 48 * depth].reshape(1, 2, depth, 4, 6)).tobytes() for depth in (2, 4, 6))


@pytest.mark.parametrize("name", ["", "3d", "my-organs", "../x", "é", "class", "voxc", "stdio", "time", 'a");'])
def test_a_name_must_be_one_in_c(name):
    copy_module().save("m.voxc")
    assert "cannot name a model" in failure("export", "m.voxc", "out", "--name", name)
    assert not Path("out").exists()


@pytest.mark.parametrize("file", ["organs.h", "organsConfig.cmake", "organs-weights.bin"])
def test_a_file_of_someone_elses_is_kept(file):
    copy_module().save("m.voxc")
    Path(file).write_text("mine")
    assert f"{file} is not from an earlier export" in failure("export", "m.voxc", ".", "--name", "organs")
    assert sorted(os.listdir()) == sorted([file, "m.voxc"]) and Path(file).read_text() == "mine"
