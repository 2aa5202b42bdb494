"""Runs whole modules through their C interface, in a process of their own: under QEMU if they are for ARM."""

import functools
import os
import platform
import shutil
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

_ARM_PACKAGES = "gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user"
_ARM_ROOT = "/usr/aarch64-linux-gnu"


def require(is_there, packages):
    if not is_there:
        pytest.skip(f"this test needs `apt install {packages}`")


def require_arm():
    tools = all(map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64")))
    require(platform.machine() == "aarch64" or (tools and Path(_ARM_ROOT, "include/stdio.h").exists()), _ARM_PACKAGES)


def c_compiler(architecture):
    return "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"


@functools.cache
def _driver(architecture):
    with tempfile.TemporaryDirectory() as folder:
        headers = resources.files("voxc.targets").joinpath("voxc.h").parent
        source, program = Path(__file__).with_name("driver.c"), Path(folder, "driver")
        subprocess.run([c_compiler(architecture), "-I", headers, source, "-ldl", "-o", program], check=True)
        return program.read_bytes()


def run_module(module, inputs, at_start=False, cpu="cortex-a53"):
    """The outputs, in a list. By default QEMU refuses any instruction beyond the first ARMv8's."""
    manifest = module._contents.manifest
    (variant,) = manifest["variants"]
    emulator = [] if variant["architecture"] == platform.machine() else ["qemu-aarch64", "-cpu", cpu, "-L", _ARM_ROOT]

    def laid_out(flat, port):
        return np.lib.stride_tricks.as_strided(flat, port["shape"], [step * flat.itemsize for step in port["strides"]])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for member in manifest["files"]:
            (folder / member).write_bytes(module._contents.read(member))
        (folder / "driver").write_bytes(_driver(variant["architecture"]))
        (folder / "driver").chmod(0o700)
        command = [*emulator, "./driver", str(int(at_start)), *(f"./{member}" for member in variant["bundled"])]

        def run(**variables):
            environment = os.environ | variables
            result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
            assert result.returncode == 0, f"status {result.returncode}: {result.stderr}"
            return result.stdout

        ports = manifest["inputs"] + manifest["outputs"]
        if "sizes" in manifest:
            np.int64([size for values in inputs for size in values.shape]).tofile(folder / "shapes.bin")
            rows = [list(map(int, line.split())) for line in run(LAYOUTS="1").splitlines()]
            ports = [port | {"shape": row[::2], "strides": row[1::2]} for port, row in zip(ports, rows, strict=True)]
        given, results = ports[: len(manifest["inputs"])], ports[len(manifest["inputs"]) :]
        for number, (port, values) in enumerate(zip(given, inputs, strict=True)):
            flat = np.empty(values.size, port["dtype"])
            laid_out(flat, port)[...] = values
            flat.tofile(folder / f"input{number}.bin")
        run()
        ports = enumerate(results)
        return [laid_out(np.fromfile(folder / f"output{number}.bin", port["dtype"]), port) for number, port in ports]
