"""The user's own build of the DPU's routines, and what the commands say of a DPU module."""

import json
import platform
import shutil
import subprocess

import numpy as np
import pytest
from command_line import failure
from command_line import voxc as command
from emulated import c_compiler, require, require_arm, run_module

import voxc
import voxc_runtime
from voxc_runtime import VoxcError

X = np.arange(-3, 3, dtype="float32")
# Not a ReLU, so that the result shows whose routine ran.
ROUTINE = "void ActivationReLuFloat(float *out, const float *in, unsigned size, unsigned short channel, int, int)"
IN_C = ROUTINE.replace("int, int", "int a, int b") + "{ while (size--) out[size] = in[size] + 100; }"
IN_CPP = f"""
#include <stdexcept>
#include <vector>
static std::vector<float> offset(1, 100);
extern "C" {ROUTINE} {{
    try {{ offset.at(size); }} catch (const std::out_of_range &) {{ while (size--) out[size] = in[size] + offset[0]; }}
}}
"""


def build(folder, name, source=IN_C, compiler="cc"):
    if compiler == "c++":
        require(shutil.which("c++"), "g++")
    language = ["-x", "c++" if compiler == "c++" else "c", "-fPIC", "-"]
    output = ["-c", "-o", "routines.o"] if name.endswith(".a") else ["-shared", "-Wl,-soname,libother.so.7", "-o", name]
    subprocess.run([compiler, *language, *output], input=source, text=True, cwd=folder, check=True)
    if name.endswith(".a"):
        subprocess.run(["ar", "rcs", name, "routines.o"], cwd=folder, check=True)
    return folder / name


def relu(library, target="dpu"):
    return voxc.compile_op("relu", X, target=target, dpu_library=library)


@pytest.mark.parametrize("name", ["my routines.a", "libdlr.so.1.4"])
def test_a_cpp_library_travels_in_the_module(tmp_path, name):
    library = build(tmp_path, name, IN_CPP, "c++")
    relu(library).save(tmp_path / "m.voxc")
    library.unlink()
    module = voxc_runtime.load(tmp_path / "m.voxc")
    np.testing.assert_array_equal(module(X), X + 100)
    assert module._manifest["dpu_library"] == name


def test_two_libraries_with_one_soname_stay_apart(tmp_path):
    modules = [relu(build(tmp_path, "dlr.so", IN_C.replace("100", str(offset)))) for offset in (1, 2)]
    assert [(module(X) - X)[0] for module in modules] == [1, 2]


@pytest.mark.parametrize("name", ["dlr.a", "dlr.so"])
def test_a_library_for_arm(tmp_path, name):
    require_arm()
    library = build(tmp_path, name, compiler=c_compiler("aarch64"))
    np.testing.assert_array_equal(run_module(relu(library, "arm64-dpu"), [X])[0], X + 100)
    if platform.machine() != "aarch64":
        with pytest.raises(VoxcError, match=f"{name} is for aarch64, and the host of dpu is {platform.machine()}"):
            relu(library)


@pytest.mark.parametrize("name", ["dlr.a", "dlr.so"])
def test_a_missing_routine_is_named(tmp_path, name):
    with pytest.raises(VoxcError, match="lacks ActivationTanhFloat, which this model calls"):
        voxc.compile_op("tanh", X, target="dpu", dpu_library=build(tmp_path, name))


def test_a_file_that_is_no_library_is_refused(tmp_path):
    with pytest.raises(VoxcError, match=r"cannot read the DPU library .*absent\.so: No such file"):
        relu(tmp_path / "absent.so")
    library = build(tmp_path, "dlr.a")
    for name, content in {"empty.a": b"", "dlr.h": IN_C.encode()}.items():
        (tmp_path / name).write_bytes(content)
    for name in ("empty.a", "dlr.h", "routines.o"):
        with pytest.raises(VoxcError, match=r"is not a Linux \.a or \.so"):
            relu(tmp_path / name)
    with pytest.raises(VoxcError, match="has no DPU; use the target dpu"):
        relu(library, "host")


def test_the_commands_say_where_operators_run_and_on_what(tmp_path):
    model, module = tmp_path / "op.toml", tmp_path / "m.voxc"
    model.write_text('operator = "conv2d"\ninput = [1, 2, 6, 6]\nweight = [2, 2, 3, 3]\n')
    said = command("compile", model, "-o", module, "--target", "dpu").out
    assert "100.0% of the multiplications" in said
    assert "functional model" in said
    facts = json.loads(command("inspect", module, "--json").out)
    assert (facts["offloaded_share"], facts["dpu_library"]) == (1, "functional model")

    model.write_text(model.read_text().replace("3, 3", "2, 2"))
    command("compile", model, "-o", module, "--target", "dpu")
    assert "needs an odd kernel" in " ".join(command("inspect", module).out.split())
    assert json.loads(command("inspect", module, "--json").out)["offloaded_share"] == 0
    assert "No such file" in failure("compile", model, "-o", module, "--target", "dpu", "--dpu-library", "absent.a")
    assert "tune for its host" in failure("tune", model, "-o", tmp_path / "records.jsonl", "--target", "dpu")
