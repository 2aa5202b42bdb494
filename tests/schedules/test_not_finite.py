"""A NaN or an infinity reaches the outputs that it reaches in the plain formula, whatever the template."""

import copy
import os

import numpy as np
import pytest
import test_cuda_templates as cuda
import torch
from cases import LIMITS, RELU, TARGETS, assert_close, assert_close_where_finite, builder, concat, runnable
from cuda_cases import GPU, run_emulated
from emulated import require_arm, run_module
from guarded import run_guarded
from test_gradient_templates import CHANNELS as GRADIENTS
from test_gradient_templates import weight_gradient
from test_templates import CHANNELS, random_convolution, templates_used
from torch import nn

import voxc
import voxc.torch
from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.cpu.templates.nested_winograd import NestedWinograd

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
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
    check(b, [y], b.pick(TARGETS), channels_last, template)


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
    program = check(b, [y], b.pick(TARGETS), [x, y], template)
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
    check(b, [dw], b.pick(TARGETS), [tensor for tensor in (x, dy, dw) if b.pick([False, True])], template)


@seeds
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
def test_a_gpu_keeps_a_bad_voxel_within_its_reach(kind, seed):
    b = cuda.builder("not finite", kind.__name__, seed)
    x, y = spoilt_layer(b, cuda.random_convolution(b, kind, cuda.Winograd))
    program = b.lower([y], GPU, [tensor for tensor in (x, y) if b.pick([True, True, False])], cuda.Winograd)
    assert "winograd" in templates_used(program)
    (actual,) = run_emulated(program, b.inputs(), b.pick([False, True]))
    assert_close_where_finite(actual, b.values[y], LIMITS[b.dtype])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv3d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv3d(16, 8, 3)).eval().requires_grad_(False)


def in_float64(layers, x):
    return copy.deepcopy(layers).double()(torch.from_numpy(x).double()).numpy()


def compiled(layers, shape, target="host", **options):
    module = voxc.compile(layers, target, input_shapes={"x": shape}, **options)
    assert any("winograd" in kernel["template"] for kernel in module._manifest["kernels"])
    return module


def volume(*size, bad=(np.nan, np.inf, -np.inf)):
    b = builder(size)
    return b.spoilt(b.normal((1, 16, *size)), bad)


def test_the_bits_are_the_same_at_any_thread_count_and_after_an_alarm():
    layers, x, clean = network(), volume(14, 20, 22), volume(14, 20, 22, bad=[0])
    module = compiled(layers, x.shape)
    before, module.threads = module(clean), 1
    assert_close_where_finite(alone := module(x), in_float64(layers, x))
    module.threads = 5
    assert module(x).tobytes() == alone.tobytes()
    assert module(clean).tobytes() == before.tobytes()


def test_open_sizes_are_mended_too():
    layers = network()
    module = compiled(layers, ("N", 16, "D", "H", "W"), typical_shapes={"x": (1, 16, 12, 12, 20)})
    for x in (volume(3, 5, 9), np.concatenate([volume(9, 13, 37), volume(9, 13, 37, bad=[np.inf])])):
        assert_close_where_finite(module(x), in_float64(layers, x))


@pytest.mark.parametrize("target", [TARGETS[0], "gpu"])
@pytest.mark.parametrize("background", ["blank", "noise"])
def test_a_huge_fill_value_leaves_its_neighbours_their_digits(background, target):
    b, is_near = builder(target), np.zeros((1, 16, 12, 9, 8), bool)
    is_near[..., 6:9, 4:7, 2:5] = True
    values = np.zeros(is_near.shape, np.float32) if background == "blank" else b.normal(is_near.shape)
    values[0, 3, 7, 5, 3] = np.finfo(np.float32).min if background == "blank" else 1e30
    y = b.conv(b.input(values), 16)
    if target == "gpu":
        (actual,) = run_emulated(b.lower([y], GPU, template=cuda.Winograd), b.inputs())
    else:
        program = b.lower([y], runnable(target), template=NestedWinograd)
        (actual,) = run_guarded(program, runnable(target), b.inputs())
    for part in (is_near, ~is_near):
        assert_close(actual[part], b.values[y].numpy()[part])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_weight_that_is_not_finite_reaches_only_its_filter(dtype):
    layer, x = network()[2].to(dtype), volume(10, 10, 14, bad=[0]).astype(str(dtype).removeprefix("torch."))
    layer.weight[1, 2, 0, 1, 2], layer.weight[5, 0, 1, 1, 1] = np.inf, np.nan
    assert_close_where_finite(compiled(layer, x.shape)(x), in_float64(layer, x), LIMITS[x.dtype.name])


def test_arm_mends_alike():
    require_arm()
    layers, x = network(), volume(8, 9, 10)
    assert_close_where_finite(run_module(compiled(layers, x.shape, "arm64"), [x])[0], in_float64(layers, x))


def test_training_has_pytorchs_infinities():
    layer = network()[0].requires_grad_()
    x, dy = (torch.from_numpy(volume(9, 12, size, bad=[np.inf]))[..., :12] for size in (12, 13))
    results = []
    for each, dtype in ((copy.deepcopy(layer).double(), torch.float64), (voxc.torch.accelerate(layer), torch.float32)):
        y = each(given := x.to(dtype, copy=True).requires_grad_())
        results.append([y.detach(), *torch.autograd.grad(y, [given, each.weight], dy.to(dtype))])
    for expected, actual in zip(*results, strict=True):
        assert_close_where_finite(actual.numpy(), expected)
