"""The runtime as it is installed by itself, with and without its extra."""

import concurrent.futures
import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from scan_files import read_back, save_dicom, with_recipe

from voxc_runtime import segment
from voxc_runtime._segment.extras import SCANS, TERMINAL

ROOT = Path(__file__).parents[3]
COMPILER = ["voxc", "tvm", "tvm_ffi", "onnx", "torch", "ml_dtypes", "matplotlib", "distributed"]
EXTRA = [name for name, _ in SCANS + TERMINAL]
COMMAND = "import runpy; runpy.run_module('voxc_runtime', run_name='__main__')"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(missing, code, *arguments, **streams):
    program = f"import sys; sys.modules.update(dict.fromkeys({missing})); {code}"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-c", program, *arguments], text=True, timeout=100, **streams)


def watch(screen):
    shown = b""
    with open(screen, "rb", 0) as file, contextlib.suppress(OSError):  # which is how a terminal ends
        while more := file.read(4096):
            shown += more
    return shown.decode(errors="replace")


def test_the_runtime_labels_a_raw_scan_with_no_compiler_and_shows_each_stage(monkeypatch):
    with_recipe(orientation="LPS").save("m.voxc"), save_dicom("ct")
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    arguments = "segment m.voxc -i ct -o y.seg.nrrd --report v.csv --preview p.png"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        watching = pool.submit(watch, screen)
        try:
            done = python(COMPILER, COMMAND, *arguments.split(), stderr=terminal)
        finally:
            os.close(terminal)
    shown = watching.result()
    assert re.findall(r"^Wrote ([\w.]+)", done.stdout, re.MULTILINE) == ["y.seg.nrrd", "p.png", "v.csv"], shown
    assert all(f"y.seg.nrrd: {stage}" in shown for stage in ("reading", "preparing", "windows", "writing"))
    segment("m.voxc", "ct", "expected.nii")
    np.testing.assert_array_equal(read_back("y.seg.nrrd")[0], read_back("expected.nii")[0])


def test_a_missing_extra_is_named_with_its_command():
    done = python(COMPILER + EXTRA, COMMAND, "segment")
    assert done.returncode == 1 and re.fullmatch(r"error: .*pip install './runtime\[scans\]'.*\n", done.stderr)
    done = python(["SimpleITK"], "import voxc_runtime; voxc_runtime.segment('m.voxc', 'x.nii', 'y.nii')")
    assert "VoxcError" in done.stderr and "`pip install SimpleITK`" in done.stderr


def test_both_distributions_bring_what_scans_need():
    def names(requirements):
        return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}

    compiler, runtime = (
        tomllib.loads((ROOT / own / "pyproject.toml").read_text())["project"] for own in ("", "runtime")
    )
    assert names(runtime["dependencies"]) == {"numpy"}
    assert names(runtime["optional-dependencies"]["scans"]) == {package for _, package in SCANS + TERMINAL}
    assert set(runtime["optional-dependencies"]["scans"]) <= set(compiler["dependencies"])


def test_removing_one_distribution_makes_the_other_say_so():
    """What each leaves: pip keeps a folder that has a stray file, and Python would import that as a namespace."""
    os.makedirs("voxc_runtime"), os.makedirs("voxc")
    shutil.copy(ROOT / "compiler/__init__.py", "voxc")
    for package, remedy in [("voxc", "--no-deps .`"), ("voxc_runtime", "--no-deps ./runtime`")]:
        done = subprocess.run([sys.executable, "-SEc", f"import {package}"], text=True, capture_output=True)
        assert remedy in done.stderr.splitlines()[-1]
        shutil.copy(ROOT / "runtime/voxc_runtime.py", ".")
