"""Runs modules for a GPU on the emulator in `cuda_emulator/`, through the real runtime."""

import contextlib
import ctypes
import functools
import gc
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from cases import LIMITS, assert_close

from benchmarks.graphs import build_module
from voxc.export.tools import find_nvcc
from voxc.target import load_target
from voxc_runtime import VoxcError
from voxc_runtime._cuda import gpus

GPU = load_target("cuda-sm90")
EMULATOR = Path(__file__).with_name("cuda_emulator") / "nvcc"


def _has_nvcc():
    try:
        return bool(find_nvcc())
    except VoxcError:
        return False


needs_nvcc = pytest.mark.skipif(not _has_nvcc(), reason="this test needs nvcc; .ci/run shows how to install it")


def emulated(**variables):
    """While it lasts, modules for a GPU are built for the emulator."""
    return mock.patch.dict(os.environ, {name: str(value) for name, value in {"CUDACXX": EMULATOR, **variables}.items()})


@functools.cache
def cards():
    """The emulator's library that all of its modules share."""
    library = ctypes.CDLL(subprocess.check_output([EMULATOR, "--cards"], text=True).strip())
    library.emulated_used_bytes.restype = ctypes.c_size_t
    library.emulated_tally.restype = ctypes.POINTER(ctypes.c_long)
    return library


@contextlib.contextmanager
def emulated_machine(**variables):
    """As `emulated`, and this process and its children have a driver, which finds the emulator's cards."""
    driver = Path(cards()._name).with_name("libcuda.so.1")
    search_path = os.pathsep.join(filter(None, [str(driver.parent), os.environ.get("LD_LIBRARY_PATH")]))
    with emulated(LD_LIBRARY_PATH=search_path, **variables), mock.patch.object(gpus, "DRIVER", str(driver)):
        yield


def card_with(free_bytes):
    """While it lasts, the current card has only this much memory beside what is allocated now."""
    gc.collect()
    return emulated(EMULATED_MEMORY=cards().emulated_used_bytes() + free_bytes)


@contextlib.contextmanager
def tally(large_bytes=0):
    """When the block has ended, what the cards did in it. Large copies are those between host and card."""
    names = [
        "allocations",
        "waits",
        "launches",
        "replays",
        "uploads",
        "uploaded_bytes",
        "downloads",
        "downloaded_bytes",
        "large_copies",
    ]
    totals, counts = cards().emulated_tally(ctypes.c_size_t(large_bytes)), SimpleNamespace()
    before = totals[: len(names)]
    yield counts
    vars(counts).update({name: totals[number] - before[number] for number, name in enumerate(names)})


def run_emulated(program, inputs, fence_before=False):
    with emulated(EMULATED_FENCE_BEFORE=int(fence_before)):
        module = build_module(program, GPU)
        return list(module.run({spec.name: x for spec, x in zip(module.inputs, inputs, strict=True)}).values())


def check(b, outputs, channels_last=(), template=None, limit=None, precision="float32"):
    """Compiles a builder's graph, compares it with float64, and returns the templates that it used."""
    program = b.lower(outputs, GPU, channels_last, template, precision=precision)
    for actual, tensor in zip(run_emulated(program, b.inputs(), b.pick([False, True])), outputs, strict=True):
        assert_close(actual, b.values[tensor], limit or LIMITS[b.dtype])
    return {step.summary.template for step in program.run}
