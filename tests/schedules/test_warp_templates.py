"""The templates on a warp's instructions, with random layers and legal knobs, against float64 on the emulator."""

import dataclasses
import os

import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)
import numpy as np
import pytest
from cases import LEAKY, LIMITS, OPERANDS, RELU, Builder
from cuda_cases import GPU, check, run_emulated
from test_gradient_templates import weight_gradient

from voxc.ir.operators import Convolution, Pooling, TransposedConvolution
from voxc.schedules.cuda.templates.runs import MapInRuns, PoolInRuns, StatisticsInRuns
from voxc.schedules.cuda.templates.slab_direct import Depthwise, Stem
from voxc.schedules.cuda.templates.tensor_convolution import TensorConvolution
from voxc.schedules.cuda.templates.tensor_gradient import TensorGradient

# For a longer search, set VOXC_TEST_SEEDS.
seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 2))))
HALVES = ["float16", "bfloat16"]
# The dtype of the tensors, and the precision that is permitted.
PRECISIONS = [("float32", "float32"), *((each, "float32") for each in HALVES), *(("float32", each) for each in HALVES)]
precisions = pytest.mark.parametrize(("dtype", "precision"), PRECISIONS)
halves = pytest.mark.parametrize("dtype", HALVES)

# (groups, input channels of a group, output channels of a group)
CHANNELS = {
    TensorConvolution: ([1, 1, 1, 2], [5, 8, 12, 16, 21, 32, 40, 72], [1, 5, 16, 20, 27, 32, 40, 72]),
    TensorGradient: ([1, 1, 1, 2], [5, 8, 12, 16, 21, 32, 40, 72], [1, 5, 16, 20, 27, 32, 40, 72]),
    Stem: ([1, 1, 1, 2], [1, 1, 3, 4], [16, 20, 27, 32, 48, 72]),
    Depthwise: ([16, 20, 32, 40, 54], [1], [1]),
}


def builder(dtype, *labels):
    return Builder(list(repr((dtype, labels)).encode()), dtype)


def random_layer(b, kind, template):
    groups, channels, filters = map(b.pick, CHANNELS[template])
    settings = {"channels": groups * channels, "filters": groups * filters, "groups": groups}
    while True:
        layer = b.random_window(kind, (6, 9, 19), kernels=(1, 1, 2, 3, 3, 3, 4, 5, 7), **settings)
        if kind is TransposedConvolution and template is Depthwise and max(layer.stride) > 1:
            continue
        # Each class of a transposed layer's phases is a kernel to compile.
        if 2e4 < layer.flops < 1e7 and (kind is Convolution or np.prod(layer.stride) <= 4):
            break
    can_extend = all(max(ends) < size for size, *ends in zip(layer.volume, layer.before, layer.after))
    if kind is Convolution and template is not TensorGradient and can_extend:
        return dataclasses.replace(layer, padding_mode=b.pick(["zeros", "reflect", "edge", "wrap"]))
    return layer


def check_convolution(b, template, precision, check=check):
    layer = random_layer(b, b.pick([Convolution, Convolution, TransposedConvolution]), template)
    y = x = b.input(b.normal(layer.input_shape))
    start = b.pick(["none", "scalars", "norm"])
    if start != "none":
        y = b.norm(y) if start == "norm" and np.prod(layer.volume) > 1 else b.binary("add", y)
        y = b.activation(y, b.pick([LEAKY, RELU]))
    y = b.window(layer, y)
    ending = b.pick(["none", "activation", "residual", "norm", "norm"])
    if ending == "residual":
        y = b.binary(b.pick(list(OPERANDS)), y, b.input(b.normal(y.shape)))
    elif ending == "activation":
        y = b.activation(b.binary("add", y), b.pick([LEAKY, RELU]))
    elif ending == "norm" and np.prod(y.shape[2:]) > 15:
        y = b.norm(y)
    last = [tensor for tensor in (x, y) if b.pick([True, True, False])]
    limit = max(LIMITS[b.dtype], LIMITS[precision])
    assert template.name in check(b, [y], last, template, limit, precision)


@seeds
@precisions
@pytest.mark.parametrize("half", range(2))
def test_convolution_on_tensor_cores(dtype, precision, half, seed):
    check_convolution(builder(dtype, "tensor", precision, half, seed), TensorConvolution, precision)


@seeds
@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_stem(dtype, seed):
    check_convolution(builder(dtype, "stem", seed), Stem, "float32")


@seeds
@halves
def test_depthwise(dtype, seed):
    check_convolution(builder(dtype, "depthwise", seed), Depthwise, "float32")


@seeds
@precisions
def test_weight_gradient(dtype, precision, seed):
    b = builder(dtype, "gradient", precision, seed)
    layer = random_layer(b, Convolution, TensorGradient)
    x, dy = b.input(b.normal(layer.input_shape)), b.input(b.normal(layer.output_shape))
    dw = weight_gradient(b, layer, x, dy)
    if b.pick([False, True]):
        dw = b.binary("add", dw, b.input(b.normal(dw.shape)))
    last = [tensor for tensor in (x, dy, dw) if b.pick([False, True, True])]
    assert "gradient_tensor" in check(b, [dw], last, TensorGradient, max(LIMITS[dtype], LIMITS[precision]), precision)


@seeds
@halves
def test_pooling(dtype, seed):
    while True:
        b = builder(dtype, "pool", seed := seed + 100)
        settings = {"ceil_mode": b.pick([False, True]), "count_padding": b.pick([False, True])}
        kind, channels = ["max", "average"][seed % 2], b.pick([8, 16, 40])
        layer = b.random_window(Pooling, kind=kind, channels=channels, **settings)
        y = b.window(layer, x := b.input(b.normal(layer.input_shape)))
        if b.values[y].isfinite().all():  # dilation can make a window miss the input
            break
    y = b.binary("add", y) if b.pick([False, True]) else y
    assert check(b, [y], [x, y], PoolInRuns) == {"pool_runs"}


@seeds
@halves
def test_elementwise(dtype, seed):
    b = builder(dtype, "elementwise", seed)
    shape = (b.pick([1, 2]), b.pick([8, 24]), b.pick([1, 3]), b.pick([5, 6]), b.pick([8, 40]))
    x, other = b.input(b.normal(shape)), b.input(b.normal(shape))
    y = b.binary(b.pick(list(OPERANDS)), b.activation(b.binary("add", x)), other)
    last = [*b.pick([[], [x, y]]), *b.pick([[], [other]])]
    assert check(b, [y, x], last, MapInRuns) == {"elementwise_runs"}


@seeds
@pytest.mark.parametrize("dtype", ["float32", *HALVES])
def test_statistics(dtype, seed):
    b = builder(dtype, "statistics", seed)
    shape = (b.pick([1, 2]), b.pick([16, 24, 72]), *(int(b.random.integers(2, size)) for size in (9, 12, 40)))
    y = b.norm(x := b.input(b.normal(shape, mean=100 if dtype == "float32" else 10)))
    assert "statistics_runs" in check(b, [y], [x, y], StatisticsInRuns)


def assert_same_infinities(b, y, channels_last, template, precision):
    program = b.lower([y], GPU, channels_last, template, precision=precision)
    (actual,), expected = run_emulated(program, b.inputs()), b.values[y].numpy()
    finite = np.isfinite(expected)
    assert 0 < finite.mean() < 1 and np.isinf(expected).any()
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert np.abs(actual[finite] - expected[finite]).max() <= LIMITS[precision] * np.abs(expected[finite]).max()


@pytest.mark.parametrize("precision", ["float32", *HALVES])
def test_a_nan_and_an_infinity_reach_what_they_should(precision):
    """The low part of an infinity must not make a NaN of it, and a ragged box must add no zero times a NaN."""
    b = builder("float32", "infinities")
    values = b.normal((1, 20, 5, 7, 9))
    values[0, 3, 4, 6, 8], values[0, 17, 0, 0, 0], values[0, 9, 0, 6, 8] = np.nan, np.inf, -np.inf
    y = b.conv(x := b.input(values), 24)
    assert_same_infinities(b, y, [x], TensorConvolution, precision)
    layer, b = b.graph.nodes[0].operator, builder("float32", "infinities")
    x, dy = b.input(values), b.input(b.normal(layer.output_shape))
    assert_same_infinities(b, weight_gradient(b, layer, x, dy), [x, dy], TensorGradient, precision)
