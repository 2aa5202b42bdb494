"""A pointwise layer that transposes its own result."""

import dataclasses
import os

import pytest
from cases import LEAKY, LIMITS, RELU, TARGETS, Builder, assert_close, builder, runnable
from guarded import run_guarded
from open_cases import check_open
from test_assembly import assembly
from test_templates import templates_used

from benchmarks.graphs import kernels_of
from voxc.schedules.cpu.steps import result
from voxc.schedules.cpu.templates.turning_pointwise import TurningPointwise

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))


def with_no_cache(name):
    return dataclasses.replace(runnable(name), l3_bytes=1024)


def random_head(b, ending):
    """Its result, and the ports that are channels-last."""
    shape = (b.pick([1, 2]), b.pick([16, 19, 32, 300]), *b.pick([(5, 7, 9), (3, 20, 37), (1, 1, 241)]))
    x = b.input(b.normal(shape))
    y = b.binary("add", b.conv(b.activation(x, LEAKY) if b.pick([False, True]) else x, b.pick([16, 25, 70]), 1))
    if ending == "bias":
        return y, [x]
    residual = b.input(b.normal(y.shape))
    return b.activation(b.binary("add", y, residual), RELU), [x, *[residual] * (ending == "channels-last residual")]


ENDINGS = ["bias", "channels-last residual", "planar residual"]


@seeds
@pytest.mark.parametrize("ending", ENDINGS[1:])
def test_random_heads(ending, seed):
    b = builder("head", ending, seed)
    y, channels_last = random_head(b, ending)
    program = b.check([y], with_no_cache(TARGETS[seed % 2]), channels_last, TurningPointwise)
    assert templates_used(program) == {TurningPointwise.name}


@seeds
def test_random_heads_at_open_sizes(seed):
    b = builder("open head", seed)
    y, channels_last = random_head(b, ENDINGS[seed % 3])
    program = check_open(b, [y], with_no_cache(TARGETS[1 - seed % 2]), channels_last, TurningPointwise)
    assert templates_used(program) == {TurningPointwise.name}


def test_a_head_in_bfloat16():
    b, target = Builder(0), with_no_cache("x86-avx512-bf16")
    x = b.input(b.normal((1, 16, 4, 9, 11)))
    y = b.conv(b.activation(b.norm(b.conv(x, 32, 1)), LEAKY), 25, 1)
    program = b.lower([y], target, [x], precision="bfloat16")
    assert program.run[-1].summary.template == TurningPointwise.name
    assert_close(run_guarded(program, target, b.inputs())[0], b.values[y], LIMITS["bfloat16"])


def test_a_head_that_is_stored_past_the_caches(monkeypatch):
    monkeypatch.setattr(result, "_STREAMED_BYTES", 0)
    b, target = Builder(0), dataclasses.replace(with_no_cache("x86-avx512"), name="streaming", streams_stores=True)
    x = b.input(b.normal((2, 16, 4, 8, 11)))
    y = b.conv(x, 25, 1)
    b.check([y], target, [x])
    (kernel,) = kernels_of(b.finished([y], [x]), target)
    assert "vmovnt" in assembly(TurningPointwise.name, kernel, target)


@pytest.mark.parametrize(("side", "kernels"), [(16, 2), (48, 1)])
def test_only_a_small_result_is_left_to_a_copy(side, kernels):
    b = Builder(0)
    x = b.input(b.normal((1, 16, side, side, side)))
    assert len(kernels_of(b.finished([b.conv(x, 25, 1)], [x]), runnable("x86-avx512"))) == kernels
