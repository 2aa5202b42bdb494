"""The weight-gradient templates, on random shapes with random legal knobs, against float64."""

import pytest
import torch
from cases import Builder, builder, convolve, runnable
from test_templates import random_convolution, seeds, targets, templates_used

from voxc.ir.operators import Convolution, WeightGradient
from voxc.schedules.cpu.steps.voxel_sum import Plan
from voxc.schedules.cpu.templates.gradient_depthwise import DepthwiseGradient
from voxc.schedules.cpu.templates.gradient_direct import DirectGradient
from voxc.schedules.cpu.templates.gradient_rows import RowGradient
from voxc.schedules.cpu.templates.gradient_winograd import WinogradGradient

HOST = runnable("host")

# (groups, input channels of a group, output channels of a group)
CHANNELS = {
    WinogradGradient: ([1, 1, 1, 2], [3, 8, 16, 21, 48, 70], [5, 8, 16, 27, 48, 70]),
    DirectGradient: ([1, 1, 1, 3], [1, 3, 16, 21, 70], [1, 5, 16, 27, 48, 70]),
    RowGradient: ([1, 1, 1, 2], [1, 3, 4, 21, 32], [5, 16, 27, 48]),
    DepthwiseGradient: ([3, 8, 16, 27, 40], [1, 1, 1, 2, 4], [1, 1, 1, 2, 3, 4]),
}


def weight_gradient(b: Builder, convolution, x, dy):
    w = torch.zeros(convolution.weight_shape, dtype=torch.float64, requires_grad=True)
    (value,) = torch.autograd.grad(convolve(convolution, b.values[x], w), w, b.values[dy])
    return b.add(WeightGradient(convolution), [x, dy], value)


@seeds
@targets
@pytest.mark.parametrize("template", list(CHANNELS))
def test_weight_gradient(template, target, seed):
    b = builder(template.name, target, seed)
    convolution = random_convolution(b, Convolution, template, CHANNELS[template], (9, 13, 21))
    x, dy = b.input(b.normal(convolution.input_shape)), b.input(b.normal(convolution.output_shape))
    dw = weight_gradient(b, convolution, x, dy)
    if b.pick([False, True]):
        dw = b.binary("add", dw, b.input(b.normal(dw.shape)))
    channels_last = [tensor for tensor in (x, dy, dw) if b.pick([False, True])]
    assert template.name in templates_used(b.check([dw], runnable(target), channels_last, template))


POINTWISE = {"channels": 54, "filters": 24, "kernel": (1, 1, 1)}
STRIDED = {"channels": 64, "filters": 40, "kernel": (2, 2, 2), "stride": (2, 2, 2)}
# (the layer, the knobs, whether the source is copied, whether the output's gradient is)
WAYS_TO_READ = {
    "exchanged": (POINTWISE, DirectGradient((2, 4, 10), 5, 2, 1, 4, exchanged=True), False, False),
    "ragged rows": (POINTWISE, DirectGradient((2, 4, 4), 5, 2, 1, 1), False, True),
    "pieces": (STRIDED, DirectGradient((2, 2, 5), 5, 2, 1, 1, pieces=4), True, False),
}


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_boxes_past_the_volume_add_nothing_whether_or_not_they_are_copied(way):
    b, (layer, knobs, *copies) = builder(way), WAYS_TO_READ[way]
    convolution = Convolution(batch=2, volume=(7, 7, 10), **layer)
    x, dy = b.input(b.normal(convolution.input_shape)), b.input(b.normal(convolution.output_shape))
    dw = weight_gradient(b, convolution, x, dy)

    def forced(_, kernel, target):
        plan = Plan(knobs, kernel, target)
        assert [plan.copies_source, plan.copies_gradient] == copies
        return knobs

    b.random_knobs = forced
    b.check([b.binary("add", dw, b.input(b.normal(dw.shape)))], HOST, [x, dy], DirectGradient)


def test_a_stem_saves_multiplications_on_raw_intensities():
    b, window = builder("stem"), {"kernel": (3, 7, 7), "stride": (1, 2, 2), "before": (1, 3, 3), "after": (1, 3, 3)}
    convolution = Convolution(batch=1, channels=3, filters=64, volume=(8, 48, 48), **window)
    x, dy = b.input(1000 + 20 * b.normal(convolution.input_shape)), b.input(b.normal(convolution.output_shape))
    (step,) = b.check([weight_gradient(b, convolution, x, dy)], HOST, [x, dy]).run
    assert step.summary.done_flops < 0.75 * convolution.flops
