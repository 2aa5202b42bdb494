"""Every CUDA template, on ragged shapes with random legal knobs, against float64 on the emulator."""

import os

import pytest
from cases import OPERANDS, Builder
from cuda_cases import check
from test_gradient_templates import weight_gradient

from voxc.ir.operators import Convolution, Pooling, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.cuda.templates.direct import Direct
from voxc.schedules.cuda.templates.elementwise import Map, Pool, Statistics
from voxc.schedules.cuda.templates.gemm import Gemm
from voxc.schedules.cuda.templates.gradient_direct import DirectGradient
from voxc.schedules.cuda.templates.gradient_gemm import GemmGradient
from voxc.schedules.cuda.templates.winograd import Winograd

# For a longer search, set VOXC_TEST_SEEDS.
seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 4))))

# (groups, input channels of a group, output channels of a group)
CHANNELS = {
    Gemm: ([1, 1, 1, 2], [1, 3, 8, 12, 21], [1, 5, 16, 27, 40]),
    Winograd: ([1, 1, 1, 2], [5, 8, 21, 72, 136], [5, 8, 27, 40]),
    Direct: ([1, 1, 3, 12], [1, 1, 2, 5], [1, 1, 3, 4, 5, 12]),
    GemmGradient: ([1, 1, 1, 2], [1, 3, 8, 12, 21], [1, 5, 16, 27, 40]),
    DirectGradient: ([1, 1, 3, 12], [1, 1, 2, 5], [1, 1, 3, 4, 5, 12]),
}


def builder(*labels):
    """Every fourth seed is in float64."""
    return Builder(list(repr(labels).encode()), "float64" if labels[-1] % 4 == 3 else "float32")


def random_convolution(b, kind, template):
    groups, channels, filters = (b.pick(options) for options in CHANNELS[template])
    settings = {"channels": groups * channels, "filters": groups * filters, "groups": groups}
    while True:
        operator = b.random_window(kind, (6, 9, 13), **settings)
        axes = list(zip(operator.kernel, operator.stride, operator.dilation, strict=True))
        is_transformable = max(operator.kernel) > 1 and all(taps == 1 or step == gap == 1 for taps, step, gap in axes)
        if operator.flops < 3e7 and (is_transformable or template is not Winograd):
            return operator


def check_convolution(b, template, kind, check=check):
    operator = random_convolution(b, kind, template)
    y = x = b.input(b.normal(operator.input_shape))
    if b.pick([False, True]):
        y = b.activation(b.binary("add", y), Elementwise.of("leaky_relu", (0.01,)))
    y = b.window(operator, y)
    ending = b.pick(["none", "activation", "residual"])
    if ending == "residual":
        y = b.binary(b.pick(list(OPERANDS)), y, b.input(b.normal(y.shape)))
    elif ending == "activation":
        y = b.activation(b.binary("add", y))
    assert template.name in check(b, [y], [tensor for tensor in (x, y) if b.pick([True, True, False])], template)


@seeds
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
@pytest.mark.parametrize("template", [Gemm, Winograd, Direct])
def test_convolution(template, kind, seed):
    check_convolution(builder(template.name, kind.__name__, seed), template, kind)


@seeds
@pytest.mark.parametrize("template", [GemmGradient, DirectGradient])
def test_weight_gradient(template, seed):
    b = builder(template.name, seed)
    convolution = random_convolution(b, Convolution, template)
    x, dy = b.input(b.normal(convolution.input_shape)), b.input(b.normal(convolution.output_shape))
    dw = weight_gradient(b, convolution, x, dy)
    if b.pick([False, True]):
        dw = b.binary("add", dw, b.input(b.normal(dw.shape)))
    assert template.name in check(b, [dw], [tensor for tensor in (x, dy, dw) if b.pick([False, True])], template)


@seeds
def test_pooling(seed):
    while True:
        b = builder("pool", seed := seed + 100)
        settings = {"ceil_mode": b.pick([False, True]), "count_padding": b.pick([False, True])}
        kind = ["max", "average"][seed % 2]
        operator = b.random_window(Pooling, (9, 12, 21), kind=kind, channels=b.pick([1, 3, 16, 21]), **settings)
        y = b.window(operator, x := b.input(b.normal(operator.input_shape)))
        if b.values[y].isfinite().all():  # dilation can make a window miss the input
            break
    assert check(b, [y], [tensor for tensor in (x, y) if b.pick([False, True])], Pool) == {"pool"}


@seeds
@pytest.mark.parametrize("template", [Map, Statistics])
def test_norm_and_elementwise(template, seed):
    b = builder(template.name, seed)
    shape = (b.pick([1, 2]), b.pick([1, 3, 16, 21]), *(int(b.random.integers(2, size)) for size in (9, 12, 40)))
    x, other = b.input(b.normal(shape, mean=100)), b.input(b.normal(shape))
    y = b.binary(b.pick(list(OPERANDS)), b.activation(b.norm(x)), other)
    used = check(b, [y], [tensor for tensor in (x, other, y) if b.pick([False, True])], template)
    assert used == {"elementwise", "statistics"}
