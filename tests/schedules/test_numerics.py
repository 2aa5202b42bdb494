"""Accuracy where it is hardest to keep, NaN, and the same bits on any number of threads."""

import numpy as np
import pytest
import torch
from cases import ACTIVATIONS, LEAKY, LIMITS, RELU, TARGETS, Builder, assert_close, concat, convolve, runnable, up
from guarded import run_guarded
from test_gradient_templates import weight_gradient

from benchmarks.graphs import build_module, kernels_of
from voxc.ir.operators import Convolution, Pooling, WeightGradient
from voxc.schedules.choice import choose
from voxc.schedules.cpu.steps.transform import tile_choices
from voxc.schedules.cpu.templates.depthwise_winograd import DepthwiseWinograd
from voxc.schedules.cpu.templates.row_winograd import RowWinograd
from voxc.schedules.cpu.templates.winograd import Winograd
from voxc.te_ops import toom_cook

HOST = runnable("host")


def run(b, outputs, channels_last=(), **settings):
    return run_guarded(b.lower(outputs, HOST, channels_last, **settings), HOST, b.inputs())


def same_size(x, filters):
    shape = {"batch": x.shape[0], "channels": x.shape[1], "volume": x.shape[2:]}
    return Convolution(**shape, filters=filters, kernel=(3, 3, 3), before=(1, 1, 1), after=(1, 1, 1))


def test_winograd_is_exact_in_fractions():
    checked = 0
    for tile, taps, stride in np.ndindex(7, 12, 4):
        if min(tile, taps, stride) and toom_cook.exists(tile, taps, stride):
            algorithm = toom_cook.algorithm(tile, taps, stride)
            span = len(algorithm.inputs[0])
            for present in filter(None, (range(span), range(1, span - 1), range(1, min(span, 2)))):
                own = algorithm.on_inputs(present)
                inputs, weights, outputs = map(np.array, (own.inputs, own.weights, own.outputs))
                window, kernel = (np.arange(span) ** 3 - 7) * np.isin(range(span), present), np.arange(taps) ** 2 + 2
                expected = [window[at * stride :][:taps] @ kernel for at in range(tile)]
                assert list(outputs @ ((weights @ kernel) * (inputs @ window))) == expected
                checked += 1
    assert checked > 300


def test_edge_filters_on_a_large_mean():
    b = Builder(0)
    x = b.input(b.normal((1, 320, 8, 12, 12), mean=3))
    operator = Convolution(batch=1, channels=320, filters=32, volume=x.shape[2:], kernel=(3, 3, 3))
    w = b.normal(operator.weight_shape)
    w = b.constant(w - w.mean((2, 3, 4), keepdims=True))
    y = b.add(operator, [x, w], convolve(operator, b.values[x], b.values[w]))
    assert b.check([y], HOST, [x, y]).run[0].summary.template.endswith("winograd")


@pytest.mark.parametrize(("channels", "taps", "stride"), [(1, 3, 1), (3, 3, 1), (3, 7, 2), (4, 5, 1), (1, 7, 1)])
def test_a_stems_largest_tile_on_raw_intensities(channels, taps, stride):
    b = Builder(0)
    x = b.input(b.normal((1, channels, 12, 20, 24), mean=30))
    window = {"volume": x.shape[2:], "kernel": (taps,) * 3, "stride": (stride,) * 3}
    operator = Convolution(batch=1, channels=channels, filters=16, **window)
    w = b.normal(operator.weight_shape)
    w = b.constant(w - w.mean((2, 3, 4), keepdims=True))
    y = b.add(operator, [x, w], convolve(operator, b.values[x], b.values[w]))

    def largest(template, kernel, target):
        return template(max(template.space(kernel, target)["tile"]), rows=4, vectors=2, strips=1, pieces=2)

    b.random_knobs = largest
    assert b.check([y], HOST, [x, y], RowWinograd).run[0].summary.template == "row_winograd"


@pytest.mark.parametrize(("taps", "tile"), [(2, 4), (3, 3), (3, 4), (4, 2), (4, 3), (5, 2)])
def test_the_largest_tiles_keep_half_the_limit_after_a_relu(taps, tile):
    b = Builder(0)
    x = b.input(np.maximum(b.normal((1, 128, 8, 12, 12)), 0))
    y = b.window(Convolution(batch=1, channels=128, filters=16, volume=x.shape[2:], kernel=(taps,) * 3), x)
    b.random_knobs = lambda *_: Winograd((tile,) * 3, rows=4, vectors=2, strips=1, panels=1)
    b.check([y], HOST, [x, y], Winograd, limit=LIMITS["float32"] / 2)


def roughest(kernel):
    def growth(tile):
        return np.prod([toom_cook.algorithm(*axis).growth for axis in zip(tile, kernel.convolution.kernel)])

    return Winograd(max(tile_choices(kernel.convolution), key=growth), rows=4, vectors=2, strips=1, panels=1)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("taps", [(1, 3, 3), (3, 1, 1), (5, 5, 5), (1, 7, 7)])
def test_tiles_of_over_six_points_on_edge_filters_and_on_a_constant(taps, padding):
    b, window = Builder(0), {"before": (0, 0, padding), "after": (0, 0, padding), "kernel": taps}
    volume = tuple(np.add((6, 12, 12 - 2 * padding), taps) - 1)
    values = b.normal((2, 64, *volume), mean=3)
    values[1] = 3.7
    operator = Convolution(batch=2, channels=64, filters=16, volume=tuple(map(int, volume)), **window)
    x, w = b.input(values), b.normal(operator.weight_shape)
    w = b.constant(w - w.mean((2, 3, 4), keepdims=True))
    y = b.add(operator, [x, w], convolve(operator, b.values[x], b.values[w]))
    b.random_knobs = lambda _, kernel, target: roughest(kernel)
    program = b.lower([y], HOST, [x, y], Winograd)
    assert max(np.add(program.run[0].summary.knobs["tile"], taps)) > toom_cook.SAFE_POINTS + 1
    (actual,) = run_guarded(program, HOST, b.inputs())
    assert_close(actual, b.values[y])
    assert padding or (actual[1] == actual[1, :, :1, :1, :1]).all()


@pytest.mark.parametrize(("taps", "tile"), [(3, 6), (5, 4), (7, 4)])
def test_depthwise_tiles_on_edge_filters_and_on_a_constant(taps, tile):
    b = Builder(0)
    values = b.normal((2, 16, 11 + taps, 12, 14), mean=10)
    values[1] = 3.7
    operator = Convolution(batch=2, channels=16, filters=16, groups=16, volume=values.shape[2:], kernel=(taps,) * 3)
    x, w = b.input(values), b.normal(operator.weight_shape)
    w = b.constant(w - w.mean((2, 3, 4), keepdims=True))
    y = b.add(operator, [x, w], convolve(operator, b.values[x], b.values[w]))
    b.random_knobs = lambda *_: DepthwiseWinograd((tile, 4, 8), rows=4, panels=1)
    (actual,) = run(b, [y], [x, y], template=DepthwiseWinograd)
    assert_close(actual, b.values[y], LIMITS["float32"] / 2)
    assert (actual[1] == actual[1, :, :1, :1, :1]).all()


@pytest.mark.parametrize(("depth", "stride", "points"), [(1, 1, 1), (2, 1, 3), (2, 2, 2)])
def test_the_padding_of_a_short_axis_is_not_multiplied(depth, stride, points):
    b = Builder(0)
    x = b.input(b.normal((2, 128, depth, 7, 7)))
    y = b.conv(x, 128, stride=(stride, 1, 1))
    outputs = [y, weight_gradient(b, b.graph.nodes[0].operator, x, b.input(b.normal(y.shape)))]
    assert [step.summary.template for step in b.check(outputs, HOST, [x, y]).run][-1] == "winograd_gradient"
    forward = kernels_of(b.finished([y], [x, y]), HOST)[0]
    assert choose(forward, HOST, "auto").packed_format(forward, HOST).axes["d"] == points


def test_a_weight_gradient_over_a_whole_scan():
    b = Builder(0)
    x = b.input(np.maximum(b.normal((1, 8, 96, 96, 96)), 0))
    operator = same_size(x, 16)
    dy = b.input(b.normal(operator.output_shape))
    value = sum(  # by slabs, since PyTorch would unfold the whole volume
        torch.nn.grad.conv3d_weight(slab, operator.weight_shape, b.values[dy][:, :, d : d + 8], padding=(0, 1, 1))
        for d in range(0, 96, 8)
        for slab in [torch.nn.functional.pad(b.values[x], (0, 0, 0, 0, 1, 1))[:, :, d : d + 10]]
    )
    dw = b.add(WeightGradient(operator), [x, dy], value)
    assert b.check([dw], HOST, [x, dy]).run[0].summary.template == "winograd_gradient"


def test_statistics_of_a_whole_scan_with_a_large_mean():
    b = Builder(0)
    y = b.norm(b.input(b.normal((1, 1, 256, 256, 256), mean=1000)))
    assert_close(run(b, [y])[0], b.values[y])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("dtype", "mean"), [("float32", 30000), ("float64", 100)])
def test_statistics_far_from_zero(dtype, mean, channels_last):
    b = Builder(0, dtype)
    x = b.input(b.normal((2, 9, 9, 21, 33), mean=mean))
    y = b.norm(x)
    b.check([y], HOST, [x, y] if channels_last else [])


def test_a_blank_window_normalises_to_its_bias():
    b = Builder(0)
    x = b.input(np.zeros((1, 16, 8, 8, 8), np.float32))
    y = b.norm(b.binary("add", b.conv(x, 16), b.constant(b.normal((1, 16, 1, 1, 1), mean=100))))
    assert_close(run(b, [y], [x, y])[0], b.values[y])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1e-6, 1, 300])
def test_activations_over_their_range(dtype, scale):
    b = Builder(0, dtype)
    values = b.normal((1, 1, 1, 1, 1001), scale)
    values[..., :3] = np.nan, np.inf, -np.inf
    x = b.input(values)
    outputs = [b.activation(x, operator) for operator in ACTIVATIONS]
    for actual, tensor in zip(run(b, outputs), outputs, strict=True):
        expected = b.values[tensor].numpy()
        assert_close(actual[..., 3:], expected[..., 3:], LIMITS[dtype] / 20)
        np.testing.assert_allclose(actual[..., :3], expected[..., :3], rtol=1e-6)


@pytest.mark.parametrize("channels", [3, 16])
def test_a_nan_reaches_exactly_its_windows(channels):
    b = Builder(0)
    values = b.normal((1, channels, 8, 10, 20))
    values[0, 1, 3, 4, 9] = values[0, 0, 7, 9, 19] = np.nan
    x = b.input(values)
    shape = {"batch": 1, "channels": channels, "volume": x.shape[2:], "before": (1, 1, 1), "after": (1, 1, 1)}
    y = b.window(
        Pooling(**shape, kernel=(3, 3, 3), stride=(2, 2, 2), kind="max"), b.activation(b.conv(x, channels), RELU)
    )
    (actual,) = run(b, [y], algorithm="direct")
    expected = b.values[y].numpy()
    assert 0 < np.isnan(expected).mean() < 0.5
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))


@pytest.mark.parametrize("name", TARGETS)
def test_the_same_bits_on_any_number_of_threads(name):
    b, target = Builder(0), runnable(name)
    x = b.input(b.normal((2, 5, 10, 18, 38)))
    skip = b.activation(b.norm(b.conv(b.conv(x, 5), 20)), LEAKY)
    low = b.activation(b.norm(b.conv(b.conv(skip, 20, stride=(2, 2, 2), groups=20), 40)), LEAKY)
    merged = concat(b, [up(b, low, 20), skip])
    y = b.conv(merged, 20)
    outputs = [b.norm(y), weight_gradient(b, same_size(merged, 20), merged, y)]
    module = build_module(b.lower(outputs, target), target)
    results = []
    for module.threads in (1, 2, 5):
        results.append(module(*b.inputs()))
    for tensor, first, *others in zip(outputs, *results, strict=True):
        assert_close(first, b.values[tensor], LIMITS["network"])
        assert all(np.array_equal(first, other) for other in others)
