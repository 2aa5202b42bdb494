"""Runs modules for a GPU on the emulator in `cuda_emulator/`, through the real runtime."""

import os
from pathlib import Path
from unittest import mock

import pytest
from cases import LIMITS, assert_close

from benchmarks.graphs import build_module
from voxc.export.tools import find_nvcc
from voxc.target import load_target
from voxc_runtime import VoxcError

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
