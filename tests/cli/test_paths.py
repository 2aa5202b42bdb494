"""Paths that start with `~`, and files that are being written when a signal comes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from c_kernels import copy_module, whole_numbers
from command_line import failure
from models import Net

import voxc
import voxc_runtime


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_module().save("m.voxc")
    np.save("x.npy", whole_numbers(0))
    Path("op.toml").write_text('operator = "relu"\ninput = [4]\n')


@pytest.mark.parametrize(
    "arguments",
    [
        "compile ~models/a.onnx -o a.voxc",
        "compile ~models/a.toml -o a.voxc",
        "compile op.toml -o ~models/a.voxc",
        "compile op.toml -o a.voxc --target ~models/a.toml",
        "compile op.toml -o a.voxc --records ~models/a.jsonl",
        "compile op.toml -o a.voxc --cc ~models/cc",
        "compile op.toml -o a.voxc --target dpu --dpu-library ~models/a.so",
        "run ~models/m.voxc -i x.npy -o y.npy",
        "run m.voxc -i ~models/x.npy -o y.npy",
        "run m.voxc -i x=~models/x.nii -o y.npy",
        "run m.voxc -i x.npy -o ~models/y.npy",
        "segment ~models/m.voxc -i x.npy -o y.npy",
        "segment m.voxc -i ~models/x.npy -o y.npy",
        "segment m.voxc -i x.npy -o ~models/y.npy",
        "verify m.voxc ~models/a.onnx",
        "bench ~models/m.voxc",
        "inspect ~models/m.voxc",
        "export ~models/m.voxc ~models/out",
        "tune ~models/a.toml -o a.jsonl --input-shape 4",
    ],
)
def test_a_tilde_that_names_no_user_is_part_of_the_name(arguments):
    assert "~models/" in failure(*arguments.split())


@pytest.mark.parametrize("start", ["~", "~models"])
def test_a_tilde_in_python(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "~models"))
    os.mkdir("~models")
    net = Net()
    Path("~models/a.onnx").write_bytes(net.model(net.Relu(net.input((4,)))).SerializeToString())
    os.rename("op.toml", "~models/op.toml")
    for model in ("a.onnx", "op.toml"):
        voxc.compile(f"{start}/{model}", dump=Path(start, "stages")).save(f"{start}/a.voxc")
        assert voxc_runtime.load(f"{start}/a.voxc")(np.float32([-1, 0, 1, 2])).tolist() == [0, 0, 1, 2]
    assert sorted(os.listdir("~models")) == ["a.onnx", "a.voxc", "op.toml", "stages"]


# The signal comes twice while the output is open. Without O_TMPFILE, as on NFS, that file has a name.
SIGNALLED = """
import os, signal, sys, numpy
from voxc.cli import main
def save(*_, **__):
    try:
        signal.raise_signal({number})
    finally:
        signal.raise_signal({number})
numpy.save = save
{setting}
sys.argv[1:] = "run m.voxc -i x.npy -o y.npy".split()
main()
"""


def signalled(number, setting=""):
    Path("y.npy").write_text("earlier")
    before = sorted(os.listdir())
    ended = subprocess.run(
        [sys.executable, "-c", SIGNALLED.format(number=number, setting=setting)], capture_output=True
    )
    assert sorted(os.listdir()) == before and not ended.stderr
    return ended.returncode, Path("y.npy").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_behind(number):
    setting = f"os.O_TMPFILE = 0; signal.signal({number}, signal.SIG_DFL)"
    assert signalled(number, setting) == (-number, "earlier")


def test_nohup_is_obeyed():
    assert signalled(signal.SIGHUP, "signal.signal(signal.SIGHUP, signal.SIG_IGN)") == (0, "")


def test_even_a_kill_leaves_nothing_behind():
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("hardware: this file system has no unnamed files")
    assert signalled(signal.SIGKILL) == (-signal.SIGKILL, "earlier")
