"""Layers of users' networks that get a fused path, and the frontend's own formulas between protected pages."""

import numpy as np
import pytest
from cuda_cases import GPU, run_emulated
from fused import checked
from models import Net, assert_close, reference

import voxc
from benchmarks.graphs import lower
from voxc.frontend.models import import_onnx


def exported_group_norm(net, x, groups, channels):
    unit = np.ones(groups, np.float32)
    y = net.Reshape(net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), unit, 0 * unit), net.Shape(x))
    return net.Add(net.Mul(y, net.normal(channels, 1, 1, 1)), net.normal(channels, 1, 1, 1))


def whole_group_norm(net, x, groups, channels):
    return net.GroupNormalization(x, net.normal(channels), net.normal(channels), num_groups=groups)


@pytest.mark.parametrize(("norm", "groups"), [(exported_group_norm, 4), (whole_group_norm, 4), (whole_group_norm, 1)])
def test_a_group_norm_costs_no_pass_and_keeps_the_bias(norm, groups):
    net = Net(21)
    y = net.Relu(norm(net, net.conv(net.input((2, 3, 3, 4, 5)), 20, 1), groups, 20))
    kernels = checked(net, net.Conv(y, net.normal(2, 20, 1, 1, 1)))
    assert kernels == ["conv 3>20 1x1x1 + add + statistics", "normalise + relu + conv 20>2 1x1x1"]


@pytest.mark.parametrize(("channels", "groups"), [(16, 2), (32, 2), (32, 1)])
def test_groups_that_are_whole_vectors(channels, groups):
    net = Net(21)
    y = whole_group_norm(net, net.conv(net.input((1, 3, 3, 4, 5)), channels, 1), groups, channels)
    assert checked(net, y)[0].endswith("statistics")


def test_a_group_norm_of_an_input_with_a_large_mean():
    net = Net()
    x = net.normal(2, 6, 3, 4, 5) + 1000
    unit, groups = np.ones(2, np.float32), x.reshape(2, 2, -1).astype(np.float64)
    grouped = net.InstanceNormalization(net.Reshape(net.input(x), [2, 2, -1]), np.float32([2, 3]), 0 * unit)
    expected = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * [[2], [3]]
    checked(net, grouped, expected=[expected])


def erf_gate(net, x, divisor=2**0.5):
    return net.Add(net.Erf(net.Div(x, divisor)), 1.0)


GELUS = {
    "whole": lambda net, x: net.Gelu(x),
    "tanh": lambda net, x: net.Gelu(x, approximate="tanh"),
    "half last": lambda net, x: net.Mul(net.Mul(x, erf_gate(net, x)), 0.5),
    "half first": lambda net, x: net.Mul(x, net.Mul(0.5, erf_gate(net, x))),
}


@pytest.mark.parametrize("name", GELUS)
def test_gelu_is_an_epilogue(name):
    net = Net()
    (kernel,) = checked(net, GELUS[name](net, net.conv(net.input(4 * net.normal(1, 2, 40)), 3, 1)))
    assert kernel.removesuffix("_tanh").endswith("+ gelu")


def test_what_only_resembles_gelu():
    net = Net()
    x, other = net.input((40,)), net.input((40,))
    results = [net.Mul(net.Mul(x, gate), 0.5) for gate in (erf_gate(net, x, 1.41), erf_gate(net, other))]
    assert "gelu" not in checked(net, *results)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsampling_takes_its_skip_connection_and_stays_channels_last(mode):
    net = Net()
    low, skip = (net.conv(net.input((1, 2, *volume)), 12, 1) for volume in [(2, 3, 5), (4, 6, 10)])
    y = net.Add(skip, net.Resize(low, None, [1.0, 1, 2, 2, 2], mode=mode))
    kernels = checked(net, net.Conv(y, net.normal(2, 12, 1, 1, 1)))
    assert len(kernels) == 4 and "copy" not in kernels


def test_squeeze_and_excite_scales_in_the_next_convolution():
    net = Net()
    x = net.conv(net.input((2, 2, 3, 4, 5)), 16, 1)
    y = net.Mul(net.Sigmoid(net.conv(net.GlobalAveragePool(x), 16, 1)), x)
    assert checked(net, net.conv(y, 2, 1, bias=False))[-1] == "multiply + conv 16>2 1x1x1"


def test_softmax_and_argmax_read_channels_last():
    net = Net()
    scores = net.conv(net.input((2, 2, 3, 4, 5)), 19, 1)
    kernels = checked(net, net.Softmax(scores, axis=1), net.ArgMax(scores, axis=1))
    assert kernels[1:] == ["softmax", "copy", "argmax"]


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices_count_through_samples_and_channels(order):
    net = Net()
    settings = {"kernel_shape": [2, 3, 2], "pads": [1, 1, 0, 0, 1, 1], "strides": [1, 2, 2], "storage_order": order}
    checked(net, *net.MaxPool(net.input((2, 3, 3, 4, 5)), outputs=2, **settings))


def masked_gather(net, x):
    places = net.input(np.array([-1000, -1, 0, 8, 9, 1000]))
    inside = net.And(net.GreaterOrEqual(places, 0), net.Less(places, 9))
    chosen = net.Gather(x, net.Clip(places, 0, 8), axis=3)
    return net.Where(inside, chosen, 0.0)


EDGES = {
    "cubic": lambda net, x: net.Resize(x, None, None, [1, 2, 11, 4], mode="cubic"),
    "constant padding": lambda net, x: net.Pad(x, [1, 1, 2, 3, 1, 0, -1, 9]),
    "reflected padding": lambda net, x: net.Pad(x, [0, 0, 2, 3, 0, 0, 1, 4], mode="reflect"),
    "reversed slice": lambda net, x: net.Slice(x, [-1], [-100], [3], [-2]),
    "last arg max": lambda net, x: net.ArgMax(x, axis=1, select_last_index=1),
    "masked gather": masked_gather,
    "triangle of padding": lambda net, x: net.Trilu(net.Pad(x, [0, 0, 0, 4, 0, 0, 0, 0]), 4),
}


@pytest.mark.parametrize("name", EDGES)
def test_formulas_read_only_their_arrays(name):
    net = Net()
    checked(net, EDGES[name](net, net.input((1, 2, 5, 9))))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_integer_division_survives_any_divisor(dtype):
    net, lowest = Net(), np.iinfo(dtype).min
    a, b = (np.tile(values, 3).astype(dtype) for values in ([7, -7, lowest, 0, 9, -9, 5], [0, 0, -1, 0, 2, 2, -1]))
    x, y = net.input(a), net.input(b)
    masked = net.Where(net.Equal(y, np.zeros((), dtype)), x, net.Div(x, y))
    results = voxc.compile(net.model(net.Div(x, y), net.Mod(x, y), net.Mod(x, y, fmod=1), masked))(a, b)
    with np.errstate(all="ignore"):
        quotient = np.where(b == 0, 0, (a - np.fmod(a, b)) // b)
        expected = [quotient, np.mod(a, b), np.fmod(a, b), np.where(b == 0, a, quotient)]
    np.testing.assert_array_equal(results, expected)


def test_the_fused_layers_on_an_emulated_gpu():
    net = Net()
    y = net.Gelu(exported_group_norm(net, net.input((2, 6, 3, 4, 5)), 2, 6))
    y = net.Add(net.Resize(y, None, [1.0, 1, 2, 2, 2], mode="linear"), net.input((2, 6, 6, 8, 10)))
    (actual,) = run_emulated(lower(import_onnx(net.model(y)), GPU), net.feeds.values())
    assert_close(actual, reference(net.model(y), net.feeds)[y])
