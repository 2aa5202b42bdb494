"""A constant stays constant to the bit, since a norm would scale any ripple up by 1 / sqrt(epsilon)."""

import copy
import io
import os
import warnings

import numpy as np
import onnx
import pytest
import torch
from cases import LIMITS, TARGETS, Builder, assert_close, convolve, runnable
from cuda_cases import GPU, run_emulated
from guarded import run_guarded
from torch import nn

import voxc
from voxc.ir.operators import Convolution, Pooling
from voxc.schedules.cpu.templates.direct import Direct
from voxc.schedules.cpu.templates.nested_winograd import NestedWinograd
from voxc.schedules.cpu.templates.planar_winograd import PlanarWinograd
from voxc.schedules.cpu.templates.row_winograd import RowWinograd
from voxc.schedules.cpu.templates.staged_winograd import StagedWinograd
from voxc.schedules.cpu.templates.winograd import Winograd
from voxc.schedules.cuda.templates.winograd import Winograd as CudaWinograd
from voxc_runtime._measuring.accuracy import relative_error

HOST = runnable("host")


def is_level(array):
    return bool((array == array[:, :, :1, :1, :1]).all())


@pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 2))))
@pytest.mark.parametrize(
    "template", [Winograd, NestedWinograd, StagedWinograd, RowWinograd, PlanarWinograd, CudaWinograd]
)
def test_every_voxel_of_a_constant_gets_the_same_bits(template, seed):
    b, on_gpu = Builder([seed, *template.__module__.encode()]), template is CudaWinograd
    steps = [(1, 1)] if on_gpu else [(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)]
    stride, dilation = zip(b.pick(steps), (1, 1), (1, 1) if template is PlanarWinograd else b.pick(steps))
    kernel = (b.pick([2, 3, 3, 4, 5]), b.pick([2, 3, 3, 4, 5]), b.pick([1, 3]))
    channels, filters = (5, 3) if template is PlanarWinograd else (b.pick([8, 21]), 16)
    volume = tuple(int(b.random.integers(10, 15)) for _ in range(3))
    window = {"volume": volume, "kernel": kernel, "stride": stride, "dilation": dilation}
    x = b.input(np.broadcast_to(b.normal((1, channels, 1, 1, 1), 1000), (1, channels, *volume)).copy())
    scaled = b.binary("multiply", x) if seed % 2 else x  # a product must not be fused into a difference
    y = b.window(Convolution(batch=1, channels=channels, filters=filters, **window), scaled)
    drawn = b.random_knobs
    b.random_knobs = lambda *given: max((drawn(*given) for _ in range(8)), key=lambda knobs: np.prod(knobs.tile))
    target = GPU if on_gpu else runnable(TARGETS[seed // 2 % 2])
    program = b.lower([y], target, [] if template is PlanarWinograd else [x, y], template)
    (actual,) = run_emulated(program, b.inputs()) if on_gpu else run_guarded(program, target, b.inputs())
    assert program.run[-1].summary.template == template.name
    assert_close(actual, b.values[y])
    assert is_level(actual)


def test_an_average_keeps_a_constant_whatever_its_divisor():
    b = Builder(0)
    x = b.input(np.broadcast_to(b.normal((1, 16, 1, 1, 1)), (1, 16, 5, 6, 7)).copy())
    window = {"volume": x.shape[2:], "kernel": (3, 3, 3), "before": (1, 1, 1), "after": (1, 1, 1)}
    y = b.window(Pooling(batch=1, channels=16, kind="average", **window), x)
    np.testing.assert_array_equal(run_guarded(b.lower([y], HOST), HOST, b.inputs()), b.inputs())


def test_padding_that_gives_no_border():
    """Every output reads the same padding, or a filter has no weight there."""
    b = Builder(0)
    thin, full = (b.input(np.full((1, 16, depth, 9, 10), -1024.3, np.float32)) for depth in (1, 7))
    shape = {"batch": 1, "channels": 16, "filters": 16, "kernel": (3, 3, 3)}
    flat = b.window(Convolution(**shape, volume=thin.shape[2:], before=(1, 0, 0), after=(1, 0, 0)), thin)
    padded = Convolution(**shape, volume=full.shape[2:], before=(1, 1, 1), after=(1, 1, 1))
    weights = b.normal(padded.weight_shape)
    weights[3] *= np.arange(27).reshape(3, 3, 3) == 13
    w = b.constant(weights)
    y = b.add(padded, [full, w], convolve(padded, b.values[full], b.values[w]))
    b.random_knobs = lambda *_: Winograd((4, 4, 4), rows=4, vectors=2, strips=1, panels=1)
    outputs = [b.norm(flat), b.norm(y)]
    program = b.check(outputs, HOST, [thin, full, *outputs], Winograd)
    assert [step.summary.template for step in program.run if step.summary.flops] == ["winograd", "direct"]


@pytest.mark.parametrize("template", [Winograd, Direct])
def test_statistics_gathered_far_from_zero(template):
    """Sums of squares about 0 would have no digit left for this variance."""
    b = Builder(0)
    x = b.input(np.zeros((2, 16, 13, 22, 23), np.float32))
    offsets = b.input((b.random.integers(0, 3, x.shape) + 2.0**23).astype(np.float32))
    y = b.norm(b.binary("add", b.conv(x, 16), offsets))
    assert b.check([y], HOST, [x, offsets, y], template).run[0].summary.operator.endswith("statistics")


@pytest.mark.parametrize("groups", [None, 4, 16])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular", "valid"])
def test_blank_and_half_blank_windows_through_norms(mode, groups):
    torch.manual_seed(0)
    padding, layers = {} if mode == "valid" else {"padding": 1, "padding_mode": mode}, []
    for channels in (1, 16, 16):
        norm = nn.GroupNorm(groups, 16) if groups else nn.InstanceNorm3d(16, affine=True)
        nn.init.normal_(norm.bias, 0, 0.5)
        layers += [nn.Conv3d(channels, 16, 3, **padding), norm, nn.LeakyReLU()]
    network, noise, file = nn.Sequential(*layers).eval(), torch.randn(1, 1, 13, 14, 15), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (noise,), file, dynamo=False, opset_version=17)
    module = voxc.compile(onnx.load_model_from_string(file.getvalue()))
    for level in (0, -1, -1024):
        blank = torch.full_like(noise, level)
        for x in (blank, torch.cat([blank[:, :, :7], noise[:, :, 7:]], 2)):
            with torch.no_grad():
                exact, peer = copy.deepcopy(network).double()(x.double()).numpy(), network(x).numpy()
            assert_close(module(x.numpy()), exact, max(LIMITS["network"], 3 * relative_error(peer, exact)))
