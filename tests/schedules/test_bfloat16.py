"""The templates for processors in the precision bfloat16. Without the instructions, their portable twin runs."""

import dataclasses
import os

import numpy as np
import pytest
import torch
from cases import LEAKY, Builder, assert_close, assert_close_where_finite, builder, convolve, runnable
from guarded import run_guarded
from test_templates import random_convolution

from benchmarks.graphs import kernels_of, lower
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.cpu.templates.direct import Direct
from voxc.schedules.cpu.templates.row_winograd import RowWinograd
from voxc.schedules.cpu.templates.staged_winograd import StagedWinograd
from voxc.schedules.cpu.templates.winograd import Winograd

SEEDS = range(int(os.environ.get("VOXC_TEST_SEEDS", 2)))
CHANNELS = ([1, 1, 1, 2], [8, 10, 24, 54, 136, 600], [3, 8, 16, 27, 48])
TARGET = runnable("x86-avx512-bf16")
TWIN = dataclasses.replace(TARGET, bfloat16_dot="portable")


def rounded(values):
    return torch.as_tensor(values).float().bfloat16().double()


def rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values, np.float64))))


def with_pairs(b, graph, template, target):
    """Random knobs, among those that multiply in bfloat16."""
    forced = {}
    for kernel in kernels_of(graph, target, "bfloat16"):
        if kernel.weights and not template.refusal(kernel, target):
            drawn = (b.random_knobs(template, kernel, target) for _ in range(500))
            forced[kernel] = next((knobs for knobs in drawn if knobs.packed_format(kernel, target).paired), None)
    forced = {kernel: knobs for kernel, knobs in forced.items() if knobs}
    return forced and lower(graph, target, forced=forced, precision="bfloat16")


def drawn_layer(template, kind, seed, target):
    b = builder("bfloat16", template.name, kind.__name__, seed)
    while True:
        b = Builder(b.random.integers(1 << 30))
        operator = random_convolution(b, kind, template, CHANNELS, (5, 7, 11))
        x = b.input(b.normal(operator.input_shape))
        # A costly function has a kernel of its own, which stores 16 bits. A cheap one is a prologue.
        source = b.pick([lambda x: x, lambda x: b.activation(x, LEAKY), lambda x: b.binary("multiply", x, x)])(x)  # noqa: B023
        y = b.window(operator, source)
        if b.values[y].any() and (program := with_pairs(b, b.finished([y], [x, y]), template, target)):
            weights = b.values[b.graph.nodes[-1].inputs[1]]
            return b, program, b.values[y], convolve(operator, rounded(b.values[source]), rounded(weights))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
@pytest.mark.parametrize("target", [TARGET, TWIN], ids=["instructions", "twin"])
def test_the_direct_sum_is_that_of_the_rounded_factors(target, kind, seed):
    b, program, _, of_rounded = drawn_layer(Direct, kind, seed, target)
    for at_start in (False, True):
        assert_close(run_guarded(program, target, b.inputs(), at_start)[0], of_rounded)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("template", [Winograd, StagedWinograd, RowWinograd], ids=lambda template: template.name)
def test_a_transform_errs_little_more_than_the_direct_sum(template, seed):
    b, program, exact, of_rounded = drawn_layer(template, Convolution, seed, TARGET)
    for at_start in (False, True):
        (actual,) = run_guarded(program, TARGET, b.inputs(), at_start)
        assert 0 < rms(actual - exact.numpy()) <= 1.5 * rms(rounded(of_rounded) - exact)


def test_a_transform_spreads_no_nan():
    b = Builder(0)
    x = b.input(b.spoilt(b.normal((1, 24, 4, 5, 9))))
    y = b.conv(x, 16)
    program = with_pairs(b, b.finished([y], [x, y]), Winograd, TARGET)
    assert_close_where_finite(run_guarded(program, TARGET, b.inputs())[0], b.values[y], 2e-2)


@pytest.mark.parametrize("channels", [5, 16, 27])
def test_rounding_is_to_the_nearest_even_and_keeps_what_is_not_finite(channels):
    b = Builder(0)
    values = b.normal((1, channels, 1, 3, 20))
    values.flat[:6] = np.nan, np.inf, -np.inf, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38
    x = b.input(values)
    there = b.add(Elementwise.of("cast", ["bfloat16"]), [x], b.values[x])
    y = b.add(Elementwise.of("cast", ["float32"]), [there], b.values[x])
    (actual,) = run_guarded(b.lower([y], TARGET, [x, y]), TARGET, b.inputs())
    np.testing.assert_array_equal(actual, rounded(values))
