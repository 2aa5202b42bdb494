"""Every template, on random shapes with random legal knobs, against float64."""

import os

import numpy as np
import pytest
from cases import OPERANDS, TARGETS, Builder, assert_close, builder, runnable
from guarded import run_guarded

from benchmarks.graphs import kernels_of, lower
from voxc.ir.operators import Convolution, Pooling, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.choice import choose, choose_lean
from voxc.schedules.cpu.templates.depthwise import Depthwise
from voxc.schedules.cpu.templates.depthwise_winograd import DepthwiseWinograd
from voxc.schedules.cpu.templates.direct import Direct
from voxc.schedules.cpu.templates.elementwise import Map
from voxc.schedules.cpu.templates.layered_winograd import LayeredWinograd
from voxc.schedules.cpu.templates.nested_winograd import NestedWinograd
from voxc.schedules.cpu.templates.planar import Planar
from voxc.schedules.cpu.templates.planar_winograd import PlanarWinograd
from voxc.schedules.cpu.templates.pooling import Pool
from voxc.schedules.cpu.templates.row_winograd import RowWinograd
from voxc.schedules.cpu.templates.sliding_depthwise import SlidingDepthwise
from voxc.schedules.cpu.templates.staged_winograd import StagedWinograd
from voxc.schedules.cpu.templates.statistics import Statistics
from voxc.schedules.cpu.templates.winograd import Winograd

# For a longer search, set VOXC_TEST_SEEDS.
seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 3))))
targets = pytest.mark.parametrize("target", TARGETS)

# (groups, input channels of a group, output channels of a group)
CHANNELS = {
    Winograd: ([1, 1, 1, 2], [3, 8, 16, 21, 48, 70, 136], [5, 8, 16, 27, 48, 70]),
    StagedWinograd: ([1, 1, 1, 2], [3, 8, 16, 21, 48, 70, 136], [5, 8, 16, 27, 48, 70]),
    NestedWinograd: ([1, 1, 1, 2], [3, 8, 16, 21, 48, 70, 136], [5, 8, 16, 27, 48, 70]),
    LayeredWinograd: ([1, 1, 1, 2], [3, 8, 16, 21, 48, 70, 136], [5, 8, 16, 27, 48, 70]),
    RowWinograd: ([1, 1, 1, 2], [1, 2, 3, 4, 16, 21, 96], [5, 8, 16, 27, 48]),
    Direct: ([1, 1, 1, 3], [1, 3, 16, 21, 70, 288], [1, 5, 16, 27, 48, 70]),
    Depthwise: ([3, 8, 16, 27, 40], [1, 1, 1, 2, 4], [1, 1, 1, 2, 3, 4]),
    SlidingDepthwise: ([3, 8, 16, 27, 40], [1], [1]),
    DepthwiseWinograd: ([3, 8, 16, 27, 40], [1], [1]),
    Planar: ([1, 1, 3], [1, 2, 5, 7], [1, 3, 5, 7]),
    PlanarWinograd: ([1, 1, 3], [1, 2, 5, 7], [1, 3, 5, 7]),
}


def templates_used(program):
    return {step.summary.template for step in program.run}


def random_convolution(b, kind, template, choices, sizes):
    groups, channels, filters = (b.pick(options) for options in choices)
    while True:
        operator = b.random_window(kind, sizes, channels=groups * channels, filters=groups * filters, groups=groups)
        axes = list(zip(operator.kernel, operator.stride, operator.dilation, strict=True))
        transformable = [taps > stride and gap == 1 for taps, stride, gap in axes]
        if template is PlanarWinograd and kind is Convolution and operator.stride[2] > 1:
            continue
        least = (lambda stride: stride + 1) if kind is Convolution else (lambda stride: 2 * stride)
        is_nested = issubclass(template, NestedWinograd)
        if is_nested and not all(taps >= least(step) and 1 in (step, gap) for taps, step, gap in axes):
            continue
        if template is DepthwiseWinograd and not (transformable[0] and axes[0][0] >= least(axes[0][1])):
            continue
        if any(transformable[:2]) or template.is_direct:
            return operator


def check_convolution(b, template, kind, target):
    planar = "planar" in template.name
    operator = random_convolution(b, kind, template, CHANNELS[template], (7, 11, 70) if planar else (7, 9, 15))
    y = x = b.input(b.normal(operator.input_shape))
    if b.pick([False, True]):
        y = b.activation(b.binary("add", y), Elementwise.of("leaky_relu", (0.01,)))
    y = b.window(operator, y)
    ending = b.pick(["none", "activation", "residual", "norm"])
    # Channels that fill a vector fuse the statistics, which a planar template refuses.
    fuses_statistics = y.shape[1] * np.dtype(y.dtype).itemsize >= runnable(target).vector_bytes
    if ending == "norm" and y.shape[2] * y.shape[3] * y.shape[4] >= 8 and not (planar and fuses_statistics):
        y = b.norm(y)
    elif ending == "residual":
        y = b.binary(b.pick(list(OPERANDS)), y, b.input(b.normal(y.shape)))
    elif ending == "activation":
        y = b.activation(b.binary("add", y))
    channels_last = [] if planar else [tensor for tensor in (x, y) if b.pick([True, True, False])]
    assert template.name in templates_used(b.check([y], runnable(target), channels_last, template))


@seeds
@targets
@pytest.mark.parametrize("template", list(CHANNELS))
def test_convolution(template, target, seed):
    check_convolution(builder(template.name, target, seed), template, Convolution, target)


@seeds
@pytest.mark.parametrize("template", list(CHANNELS))
def test_transposed_convolution(template, seed):
    check_convolution(builder(template.name, seed), template, TransposedConvolution, TARGETS[seed % 2])


@targets
@pytest.mark.parametrize("width", [17, 21, 25])
def test_padding_that_starts_in_the_middle_of_a_vector(width, target):
    b = Builder(0)
    window = {"kernel": (5, 2, 3), "dilation": (1, 1, 2), "before": (2, 1, 3), "after": (1, 0, 5)}
    operator = Convolution(batch=1, channels=2, filters=3, volume=(5, 3, width), **window)
    b.random_knobs = lambda *_: Planar((4, 1, width + 4), filters=3, vectors=4)
    b.check([b.window(operator, b.input(b.normal(operator.input_shape)))], runnable(target), template=Planar)


@seeds
@targets
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling(kind, target, seed):
    b = builder(kind, target, seed)
    while True:
        settings = {"ceil_mode": b.pick([False, True]), "count_padding": b.pick([False, True])}
        operator = b.random_window(Pooling, (9, 12, 45), kind=kind, channels=b.pick([1, 3, 16, 21]), **settings)
        x = b.input(b.normal(operator.input_shape))
        y = b.window(operator, x)
        if b.values[y].isfinite().all():  # dilation can make a window miss the input
            break
        b.graph.inputs.clear()
        b.graph.nodes.clear()
    assert templates_used(b.check([y], runnable(target), [x, y][: 2 * (seed % 2)], Pool)) == {"pool"}


@seeds
@targets
@pytest.mark.parametrize("template", [Map, Statistics])
def test_norm_and_elementwise(template, target, seed):
    b = builder(template.name, target, seed)
    shape = (b.pick([1, 2]), b.pick([1, 3, 16, 21, 40]), *(int(b.random.integers(2, size)) for size in (6, 12, 40)))
    x, other = b.input(b.normal(shape, mean=100)), b.input(b.normal(shape))
    y = b.binary(b.pick(list(OPERANDS)), b.activation(b.norm(x)), other)
    program = b.check([y], runnable(target), [tensor for tensor in (x, other, y) if b.pick([False, True])], template)
    assert templates_used(program) == {"elementwise", "statistics"}


@pytest.mark.parametrize(("taps", "stride", "template"), [(3, 2, SlidingDepthwise), (7, 1, DepthwiseWinograd)])
def test_a_depthwise_layer_takes_a_slab_only_where_its_taps_repay_one(taps, stride, template):
    b, window = Builder(0), {"kernel": (taps,) * 3, "stride": (1, stride, stride)}
    operator = Convolution(batch=1, channels=80, filters=80, groups=80, volume=(10, 30, 30), **window)
    y = b.window(operator, x := b.input(b.normal(operator.input_shape)))
    assert templates_used(b.check([y], runnable("x86-avx2"), [x, y])) == {template.name}


@pytest.mark.parametrize("name", ["x86-avx2", "x86-avx512"])
def test_a_lean_default_packs_a_deep_layer_smaller(name):
    b, target = builder("lean"), runnable(name)
    y = b.conv(x := b.input(b.normal((1, 128, 8, 8, 8))), 128)
    (kernel,) = kernels_of(graph := b.finished([y], [x, y]), target)
    fastest, lean = (each(kernel, target, "auto") for each in (choose, choose_lean))
    assert lean.packed_format(kernel, target).bytes < fastest.packed_format(kernel, target).bytes
    program = lower(graph, target, is_lean=True)
    assert (program.run[0].summary.template, program.run[0].summary.knobs) == (lean.name, lean.knobs)
    assert_close(*run_guarded(program, target, b.inputs()), b.values[y])
