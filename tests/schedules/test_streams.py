"""Results that are stored past the caches, here at any size."""

import dataclasses
import os

import numpy as np
import pytest
from cases import LEAKY, LIMITS, assert_close_where_finite, builder, concat, runnable
from guarded import run_guarded
from test_assembly import assembly, layer

from benchmarks.graphs import build_module
from voxc.schedules.cpu.steps import result
from voxc.schedules.cpu.templates import Direct, LayeredWinograd, NestedWinograd, RowWinograd, StagedWinograd, Winograd

TEMPLATES = [Direct, Winograd, NestedWinograd, LayeredWinograd, StagedWinograd, RowWinograd]
PLAIN = dataclasses.replace(runnable("x86-avx512"), name="plain")  # its own name keeps its kernels apart in the cache
STREAMING = dataclasses.replace(PLAIN, streams_stores=True)


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(result, "_STREAMED_BYTES", 0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
@pytest.mark.parametrize("template", TEMPLATES, ids=lambda template: template.name)
def test_the_statistics_are_those_of_the_result(template, seed):
    b = builder("streams", template.name, seed)
    values = b.normal((2, 16, *(b.pick(range(3, most)) for most in (7, 11, 16))), mean=3)
    values[1].flat[b.random.integers(values[1].size)] = np.inf  # the second sample is mended
    x = b.input(values)
    y = b.conv(x, b.pick([16, 48]))
    outputs = [concat(b, [y, x]), b.activation(b.norm(y), LEAKY)]
    program = b.lower(outputs, STREAMING, [x, *outputs], template)
    for at_start in (False, True):
        for actual, tensor in zip(run_guarded(program, STREAMING, b.inputs(), at_start), outputs, strict=True):
            assert_close_where_finite(actual, b.values[tensor], LIMITS["network"])


def test_an_array_that_is_not_aligned_takes_plain_stores():
    b = builder("unaligned")
    x = b.input(b.normal((1, 16, 2, 3, 5)))
    y = b.conv(x, 32, kernel=1)
    module = build_module(b.lower([y], STREAMING, [x, y]), STREAMING)
    memory = np.zeros(y.size + 16, np.float32)
    for start in range(16):
        out = memory[start : start + y.size].reshape(1, 2, 3, 5, 32).transpose(0, 4, 1, 2, 3)
        out[...] = 0
        module.run({"x0": b.inputs()[0]}, out={"y0": out})
        assert_close_where_finite(out, b.values[y])


def test_only_a_target_that_asks_has_such_stores_and_a_fence_after_them():
    plain, streamed = (assembly("direct", layer("direct"), target) for target in (PLAIN, STREAMING))
    assert "vmovnt" not in plain and "vmovnt" in streamed
    assert "mfence" in streamed or "lock" in streamed
