"""The weight-gradient templates, on random shapes with random legal knobs, against float64."""

import pytest
import torch
from cases import Builder, builder, convolve, runnable
from test_templates import random_convolution, seeds, targets, templates_used

from voxc.ir.operators import Convolution, WeightGradient
from voxc.schedules.cpu.templates.gradient_depthwise import DepthwiseGradient
from voxc.schedules.cpu.templates.gradient_direct import DirectGradient
from voxc.schedules.cpu.templates.gradient_winograd import WinogradGradient

# (groups, input channels of a group, output channels of a group)
CHANNELS = {
    WinogradGradient: ([1, 1, 1, 2], [3, 8, 16, 21, 48, 70], [5, 8, 16, 27, 48, 70]),
    DirectGradient: ([1, 1, 1, 3], [1, 3, 16, 21, 70], [1, 5, 16, 27, 48, 70]),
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
