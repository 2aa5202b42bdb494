"""A NaN or an infinity reaches the outputs that it reaches in the plain formula, whatever the template."""

import os

import numpy as np
import pytest
import test_cuda_templates as cuda
from cases import LIMITS, RELU, TARGETS, assert_close_where_finite, builder, concat, runnable
from cuda_cases import GPU, run_emulated
from guarded import run_guarded
from test_gradient_templates import CHANNELS as GRADIENTS
from test_gradient_templates import weight_gradient
from test_templates import CHANNELS, random_convolution, templates_used

from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.ir.scalar import Elementwise

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 2))))
TRANSFORMING = [template for template in CHANNELS if not template.is_direct]


def check(b, outputs, target, channels_last, template):
    target = runnable(target)
    program = b.lower(outputs, target, channels_last, template)
    assert template.name in templates_used(program)
    for at_start in (False, True):
        for actual, tensor in zip(run_guarded(program, target, b.inputs(), at_start), outputs, strict=True):
            assert_close_where_finite(actual, b.values[tensor], LIMITS[b.dtype])
    return program


def spoilt_layer(b, operator):
    """Its input and its output, with drawn operators around it."""
    y = x = b.input(b.spoilt(b.normal(operator.input_shape)))
    if b.pick([False, True]):
        y = b.activation(b.binary("add", y), Elementwise.of("leaky_relu", (0.01,)))
    y = b.window(operator, y)
    ending = b.pick(["none", "activation", "residual", "slice"])
    if ending == "activation":  # most of them hide an infinity
        y = b.activation(
            b.binary("add", y), b.pick([RELU, Elementwise.of("clip", (-0.5, 2.0)), Elementwise.of("tanh")])
        )
    elif ending == "residual":
        y = b.binary("add", y, b.input(b.spoilt(b.normal(y.shape))))
    elif ending == "slice":
        y = concat(b, [b.input(b.spoilt(b.normal(y.shape))), y])
    return x, y


@seeds
@pytest.mark.parametrize("template", TRANSFORMING)
def test_a_convolution_keeps_a_bad_voxel_within_its_reach(template, seed):
    b, planar = builder("not finite", template.name, seed), "planar" in template.name
    kind = b.pick([Convolution, Convolution, TransposedConvolution])
    operator = random_convolution(b, kind, template, CHANNELS[template], (7, 11, 70) if planar else (7, 9, 15))
    x, y = spoilt_layer(b, operator)
    channels_last = [] if planar else [tensor for tensor in (x, y) if b.pick([True, True, False])]
    check(b, [y], TARGETS[seed % 2], channels_last, template)


@seeds
@pytest.mark.parametrize("template", [template for template in TRANSFORMING if template.gathers_statistics])
def test_statistics_are_those_of_the_mended_result(template, seed):
    b = builder("statistics", template.name, seed)
    groups = 16 if "depthwise" in template.name else 1
    values = b.normal((b.pick([1, 2]), 16, *(int(b.random.integers(4, 15)) for _ in range(3))))
    values.flat[b.random.integers(values.size)] = np.inf
    x = b.input(values)
    y = b.norm(b.activation(b.conv(x, 16, groups=groups), Elementwise.of("clip", (-0.5, 2.0))))
    assert b.values[y].isfinite().all()
    program = check(b, [y], TARGETS[seed % 2], [x, y], template)
    assert "statistics" in program.run[0].summary.operator


@seeds
@pytest.mark.parametrize("template", list(GRADIENTS))
def test_a_weight_gradient_has_the_plain_formulas_infinities(template, seed):
    b = builder("not finite", template.name, seed)
    convolution = random_convolution(b, Convolution, template, GRADIENTS[template], (9, 13, 21))
    x, dy = b.spoilt(b.normal(convolution.input_shape)), b.normal(convolution.output_shape)
    x[0, 0, -1, -1, -1] = np.inf  # which few taps reach, and a ragged box reads
    x, dy = b.input(x), b.input(b.spoilt(dy) if b.pick([False, True]) else dy)
    dw = weight_gradient(b, convolution, x, dy)
    check(b, [dw], TARGETS[seed % 2], [tensor for tensor in (x, dy, dw) if b.pick([False, True])], template)


@seeds
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
def test_a_gpu_keeps_a_bad_voxel_within_its_reach(kind, seed):
    b = cuda.builder("not finite", kind.__name__, seed)
    x, y = spoilt_layer(b, cuda.random_convolution(b, kind, cuda.Winograd))
    program = b.lower([y], GPU, [tensor for tensor in (x, y) if b.pick([True, True, False])], cuda.Winograd)
    assert "winograd" in templates_used(program)
    (actual,) = run_emulated(program, b.inputs(), b.pick([False, True]))
    assert_close_where_finite(actual, b.values[y], LIMITS[b.dtype])
