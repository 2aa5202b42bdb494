"""Which variants a module gets, and which of them a machine takes."""

import zipfile

import numpy as np
import pytest
from command_line import failure, voxc

import voxc_runtime
from voxc import compile_op, systems
from voxc.export import tools
from voxc.systems import choose_targets, system_for
from voxc.target import load_target
from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._system import host

X86 = ["x86-avx512", "x86-avx2"]


def chosen(*arguments):
    return [f"{target.name} {system_for(target)}" for target in choose_targets(*arguments)]


def pretend(monkeypatch, system, target):
    processor = load_target(target)
    for module in ("voxc.target", "voxc_runtime._system.host"):
        monkeypatch.setattr(f"{module}.architecture", lambda: processor.triple.partition("-")[0])
        monkeypatch.setattr(f"{module}.cpu_features", lambda: frozenset(processor.features))
    for module in (systems, tools, host):
        monkeypatch.setattr(module, "this_system", lambda: system)


@pytest.mark.parametrize(
    ("machine", "target", "system", "expected"),
    [
        ("linux x86-avx2", "host", None, ["x86-avx2 linux"]),
        ("linux x86-avx2", "host", ["Windows", "macos", "windows"], ["x86-avx2 windows", "neoverse-n1 macos"]),
        ("linux x86-avx2", X86[::-1] + ["x86"], "windows", [f"{name} windows" for name in X86]),
        ("linux x86-avx2", ["x86-avx2", "arm64"], ["macos", "linux"], ["arm64 macos", "x86-avx2 linux", "arm64 linux"]),
        ("windows x86-avx2", "host", None, ["x86-avx2 windows"]),
        ("windows x86-avx2", "arm64", None, ["arm64 linux"]),
        ("macos neoverse-n1", "host", None, ["neoverse-n1 macos"]),
        ("macos neoverse-n1", "host", "windows", [f"{name} windows" for name in X86]),
        ("macos neoverse-n1", "x86-avx2", None, ["x86-avx2 linux"]),
    ],
)
def test_each_system_gets_the_targets_that_it_has(machine, target, system, expected, monkeypatch):
    pretend(monkeypatch, *machine.split())
    assert chosen(target, system) == expected


@pytest.mark.parametrize(
    ("target", "system", "message"),
    [
        ("x86", "macos", "macOS needs a target for aarch64.*--target arm64"),
        (["x86", "arm64"], "windows", "Windows needs a target for x86_64, and arm64"),
        ("cuda-sm90", "windows", "only on Linux"),
        (["x86", "arm64-dpu"], None, "name it alone"),
        ("x86", "darwin", "no system 'darwin'.*macos"),
        ("x86", 7, "no system 7"),
        ([], None, "a name or a path"),
    ],
)
def test_what_does_not_go_together_is_refused(target, system, message):
    with pytest.raises(ArgumentError, match=message):
        choose_targets(target, system)


def test_accelerators_are_built_only_on_linux(monkeypatch):
    pretend(monkeypatch, "windows", "x86-avx2")
    with pytest.raises(VoxcError, match="only on Linux"):
        choose_targets("dpu")


def test_one_compiler_does_not_serve_two_systems(monkeypatch):
    with pytest.raises(ArgumentError, match="leave out --cc"):
        compile_op("relu", (8,), target="x86-avx2", system=["linux", "windows"], cc="cc")
    monkeypatch.setenv("CC", "false")
    assert compile_op("relu", (8,), target="x86-avx2", system="windows")._contents.read("model.dll").startswith(b"MZ")


def test_one_file_holds_three_systems_and_its_weights_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "op.toml").write_text('operator = "relu"\ninput = [8]\n')
    options = "--target x86-avx2 --target arm64 --system windows --system macos --system linux"
    assert "arm64 (macOS)" in voxc("compile", "op.toml", "-o", "m.voxc", *options.split()).out
    with zipfile.ZipFile("m.voxc") as archive:
        assert [name for name in archive.namelist() if "weights" in name] == ["weights.bin"]
    assert voxc_runtime.load("m.voxc")(np.arange(-4, 4)).tolist() == [0, 0, 0, 0, 0, 1, 2, 3]
    for system, target, library in [
        ("windows", "x86-avx512", "model.dll"),
        ("macos", "neoverse-n1", "model.dylib"),
        ("linux", "arm64", "model-arm64.so"),
    ]:
        pretend(monkeypatch, system, target)
        assert voxc_runtime._files.read_manifest("m.voxc")["library"] == library
    pretend(monkeypatch, "macos", "x86-avx2")
    said = failure("bench", "m.voxc")
    assert "is for Windows on x86_64, and this is macOS on x86_64" in said and "is for macOS on aarch64" in said
