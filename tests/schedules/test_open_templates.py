"""Every template, compiled once with open sizes and run at drawn ones between protected pages."""

import os
from functools import partial

import pytest
import test_gradient_templates as gradients
from cases import OPERANDS, TARGETS, Builder, builder, concat, runnable, up
from open_cases import check_open, opened
from test_templates import CHANNELS, check_convolution, random_convolution, templates_used

from voxc.ir.operators import Convolution, Pooling, TransposedConvolution
from voxc.ir.sizes import typical
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc.schedules.cpu.templates.direct import Direct
from voxc.schedules.cpu.templates.elementwise import Map
from voxc.schedules.cpu.templates.gradient_winograd import WinogradGradient
from voxc.schedules.cpu.templates.pooling import Pool
from voxc.schedules.cpu.templates.statistics import Statistics
from voxc_runtime import ArgumentError

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 2))))


def names(b):
    return b.pick(["N-DHW", "N-DHW", "N-DHW", "--DHW", "--D--", "N---W"])


@seeds
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
@pytest.mark.parametrize("template", list(CHANNELS))
def test_convolution(template, kind, seed):
    b = builder("open", template.name, kind.__name__, seed)
    b.check = partial(check_open, b, most=(3, 9, 12, 90 if "planar" in template.name else 23), names=names(b))
    check_convolution(b, template, kind, TARGETS[seed % 2])


@seeds
@pytest.mark.parametrize("template", list(gradients.CHANNELS))
def test_weight_gradient(template, seed):
    b = builder("open", template.name, seed)
    convolution = random_convolution(b, Convolution, template, gradients.CHANNELS[template], (9, 13, 21))
    x, dy = b.input(b.normal(convolution.input_shape)), b.input(b.normal(convolution.output_shape))
    dw = gradients.weight_gradient(b, convolution, x, dy)
    last = [tensor for tensor in (x, dy, dw) if b.pick([False, True])]
    assert template.name in templates_used(check_open(b, [dw], runnable(TARGETS[seed % 2]), last, template))


def test_a_weight_gradient_with_more_padding_than_taps():
    b, padding = Builder(0), {"before": (0, 1, 2), "after": (1, 5, 2)}
    window = {"volume": (4, 4, 13), "kernel": (1, 5, 5), "stride": (1, 1, 3), **padding}
    convolution = Convolution(batch=3, channels=8, filters=16, **window)
    x, dy = b.input(b.normal(convolution.input_shape)), b.input(b.normal(convolution.output_shape))
    b.random_knobs = lambda *_: WinogradGradient((1, 2, 2), 3, 1, 24, 2, 5, 8, shared=False)
    dw = gradients.weight_gradient(b, convolution, x, dy)
    program = check_open(b, [dw], runnable(TARGETS[0]), [x, dy], WinogradGradient)
    assert "winograd_gradient" in templates_used(program)


@seeds
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling(kind, channels_last, seed):
    b = builder("open", kind, channels_last, seed)
    settings = {"ceil_mode": b.pick([False, True]), "count_padding": b.pick([False, True])}
    operator = b.random_window(Pooling, (9, 12, 45), kind=kind, channels=b.pick([1, 3, 16, 21]), **settings)
    y = b.window(operator, x := b.input(b.normal(operator.input_shape)))
    program = check_open(b, [y], runnable(TARGETS[seed % 2]), [x, y] * channels_last, Pool, (3, 9, 12, 60), names(b))
    assert templates_used(program) == {"pool"}


@seeds
@pytest.mark.parametrize("template", [Map, Statistics])
@pytest.mark.parametrize("channels_last", [False, True])
def test_norm_and_elementwise(template, channels_last, seed):
    b = builder("open", template.name, channels_last, seed)
    shape = (b.pick([1, 2]), b.pick([1, 3, 16, 21, 40]), *(int(b.random.integers(2, size)) for size in (6, 12, 40)))
    x, other = b.input(b.normal(shape)), b.input(b.normal(shape))
    y = b.binary(b.pick(list(OPERANDS)), b.activation(b.norm(x)), other)
    last = [x] * channels_last + [tensor for tensor in (other, y) if b.pick([False, True])]
    program = check_open(b, [y], runnable(TARGETS[seed % 2]), last, template, (3, 3, 3, 40), mean=100)
    assert templates_used(program) == {"elementwise", "statistics"}


def test_a_concatenation_costs_no_more_copies():
    b = builder("open concatenation")
    x = b.input(b.normal((1, 3, 4, 4, 8)))
    y = b.conv(concat(b, [up(b, x, 2), up(b, b.conv(x, 16), 3)]), 16, 1)
    program = check_open(b, [y], runnable(TARGETS[0]), most=(3, 5, 6, 20))
    fixed = b.lower([y], runnable(TARGETS[0]))
    assert [step.summary.operator for step in program.run] == [step.summary.operator for step in fixed.run]


def test_the_dpu_refuses_open_sizes_by_name():
    b = builder("refused")
    graph = opened(b.finished([b.conv(b.input(b.normal((1, 3, 4, 4, 8))), 16)]), "--DH-")
    with pytest.raises(ArgumentError, match="dpu takes only fixed shapes, and the sizes D, H are open"):
        compile_graph(graph, Options("dpu"))


def test_the_statistics_of_many_parts_are_added_in_chunks():
    b = builder("chunks")
    b.random_knobs = lambda *_: Direct((1, 1, 6), rows=6, vectors=1, panels=1)
    y = b.norm(b.conv(x := b.input(b.normal((2, 16, 7, 9, 11), mean=30)), 21, 1))
    for program in (check(b, [y], runnable(TARGETS[0]), [x, y], Direct) for check in (Builder.check, check_open)):
        assert sum(typical(stage.tasks) == 2 * 4 for stage in program.run[0].code.stages) == 1  # 126 parts a sample
