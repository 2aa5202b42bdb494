"""The DPU targets on the functional model, which aborts on a call outside the routines' limits.

VOXC_TEST_DPU_LIBRARY names a build of the real routines for this machine, to run on in the model's place.
"""

import dataclasses
import os

import numpy as np
import pytest
import small_networks
import torch
from cases import ACTIVATIONS, LIMITS, Builder, assert_close, assert_close_where_finite, builder
from emulated import require_arm, run_module
from models import Net, reference
from torch.nn import functional

import voxc
from voxc.dpu import images, patterns, products
from voxc.ir.operators import Concat, Convolution, Pooling, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc_runtime import ArgumentError

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 4))))
RELU = Elementwise.of("relu")
LIBRARY = os.environ.get("VOXC_TEST_DPU_LIBRARY") or None


def check(b, y, channels_last=(), library=LIBRARY):
    """Compares with float64, and gives the last operator's reason for staying on the host, or None."""
    module = compile_graph(b.finished([y], channels_last), Options("dpu", dpu_library=library))
    assert_close_where_finite(run_module(module, b.inputs())[0], b.values[y], LIMITS[b.dtype])
    reason = module._manifest["placement"][-1]["reason"]
    assert reason or any(kernel["template"] == "dpu" for kernel in module._manifest["kernels"])
    return reason


def window(window_type, volume, kernel, stride=1, padding=0, dilation=1, **fields):
    """A number is for H and W alone."""

    def axes(value, depth):
        return value if isinstance(value, tuple) else (depth, value, value)

    fields = {"batch": 2, "channels": 3, "before": axes(padding, 0), "after": axes(padding, 0)} | fields
    sizes = {"volume": volume, "kernel": kernel, "stride": stride, "dilation": dilation}
    return window_type(**{name: axes(value, 1) for name, value in sizes.items()}, **fields)


def conv(*sizes, filters=4, **fields):
    return window(Convolution, *sizes, filters=filters, **fields)


def deconv(*sizes, filters=4, **fields):
    return window(TransposedConvolution, *sizes, filters=filters, **fields)


def pool(kind, *sizes, **fields):
    return window(Pooling, *sizes, kind=kind, **fields)


def layer(b, operator, x=None):
    y = b.window(operator, x or b.input(b.normal(operator.input_shape)))
    return y if isinstance(operator, Pooling) else b.binary("add", y)


def assert_reason(reason, expected):
    assert reason is None if expected is None else expected in reason


@pytest.mark.parametrize("target", ["dpu", "arm64-dpu"])
@pytest.mark.parametrize("network", [small_networks.lenet, small_networks.unet])
def test_a_network_matches_with_its_multiplications_offloaded(network, target):
    if target == "arm64-dpu":
        require_arm()
    model, x, expected = network()
    module = voxc.compile(model, target, dpu_library=LIBRARY if target == "dpu" else None)
    assert_close(run_module(module, [x])[0], expected, LIMITS["network"])
    assert module._manifest["offloaded_share"] == 1
    on_host = [own["operator"] for own in module._manifest["placement"] if own["device"] == "host"]
    assert on_host == ["instance norm"] * (network is small_networks.unet)
    if target == "dpu":
        assert_close(module(x), expected, LIMITS["network"])


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        (conv(9, 3, 2, 1), None),
        (conv(9, 3, 1, 2), None),  # padding over half the kernel
        (conv(7, 3, channels=300, filters=300), None),
        (conv((3, 4, 4), (3, 1, 1), channels=22_000, filters=2), None),  # taps and channels overflow a u16
        (conv(2, 1, channels=1, filters=66_000), None),
        (conv((1, 3, 70_000), 3, channels=1, filters=1, batch=1), None),
        (conv(300, 1, 255, channels=1), None),
        (conv(300, 1, 256, channels=1), "stride is at most 255"),
        (conv(9, 4), "odd kernel"),
        (conv(9, (1, 3, 1)), "square kernel"),
        (conv(9, 3, (1, 1, 2)), "square stride"),
        (conv(9, 3, dilation=2), "no dilation"),
        (conv((4, 9, 9), (3, 3, 3), channels=4, groups=2), "no groups"),
        (conv((1, 1, 300), 1), None),  # more rows than LinearNd takes at once
        (deconv(5, 4, 2, 1), None),
        (deconv(3, 2, 2, filters=255), None),
        (deconv(3, 2, 2, filters=256), None),
        (deconv((2, 3, 3), (2, 2, 2), (2, 2, 2), channels=300, filters=300), None),
        (deconv((1, 2, 40_000), 3, 2, 1, channels=1, filters=1, batch=1), None),
        (deconv(5, 3, channels=4, groups=2), "no groups"),
    ],
)
def test_a_convolution_beside_a_limit(operator, reason):
    b = Builder(0)
    assert_reason(check(b, layer(b, operator)), reason)


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        (pool("max", 9, 2, 2, ceil_mode=True), None),
        (pool("max", (5, 9, 12), (3, 4, 4), (2, 3, 3), (1, 2, 2)), None),
        (pool("max", 2, 2, channels=40_000), None),
        (pool("max", 9, 3, 2), "even kernel"),
        (pool("max", 9, 2, dilation=2), "no dilation"),
        (pool("average", 8, 2, 2, 1, count_padding=True), None),
        (pool("average", 8, 4, 2, 1), None),
        (pool("average", (5, 9, 9), (2, 2, 2), (2, 2, 2), ceil_mode=True, count_padding=True), None),
        (pool("average", 18, 16), None),
        (pool("average", 18, 18), "too coarse"),
    ],
)
def test_a_pooling_beside_a_limit(operator, reason):
    b = Builder(0)
    x = b.activation(b.input(b.normal(operator.input_shape, mean=-1)), Elementwise.of("tanh"))
    assert_reason(check(b, layer(b, operator, x)), reason)


@pytest.mark.parametrize(("lowest", "reason"), [(None, "may be lower"), (-256.0, "may be lower"), (-255.0, None)])
def test_max_pooling_far_below_zero(lowest, reason):
    b = Builder(0)
    x = b.input(b.normal((2, 3, 1, 8, 8), scale=500, mean=-1000))
    if lowest:
        x = b.add(Elementwise.of("clip", (lowest, np.inf)), [x], b.values[x].clamp(lowest))
    assert_reason(check(b, layer(b, pool("max", 8, 2, 2, 1), x)), reason)


@pytest.mark.parametrize("operator", [pool("max", (3, 9, 7), (2, 2, 2), 2, 1), pool("max", 36, 18, 18)])
def test_max_pooling_keeps_a_nan(operator):
    b = Builder(0)
    values = b.normal(operator.input_shape)
    values[0, 1, 0, 3, 4], values[0, 1, 0, 4, 4], values[1, 0, 0, 0, 0] = np.nan, np.inf, np.inf
    x = b.activation(b.input(values), Elementwise.of("relu"))
    assert check(b, layer(b, operator, x)) is None


@pytest.mark.parametrize("activation", [each for each in ACTIVATIONS if each.function != "silu"], ids=str)
def test_an_activation_keeps_what_is_not_finite(activation):
    b = Builder(0)
    check(b, b.activation(b.input(np.float32([[np.nan, np.inf, -np.inf, 1, -1]])), activation))


def random_square_window(b, window_type, kernels, **fields):
    while True:
        own = b.random_window(window_type, (6, b.pick([5, 12, 40]), b.pick([5, 12, 40])), **fields)
        kernel, stride = b.pick(kernels), own.stride[1]
        square = {"kernel": (own.kernel[0], kernel, kernel), "stride": (own.stride[0], stride, stride)}
        square["dilation"] = (1 if window_type is Pooling else own.dilation[0], 1, 1)
        if window_type is Pooling and max(own.before[1:] + own.after[1:]) > kernel // 2:
            continue
        try:
            return dataclasses.replace(own, **square)
        except ArgumentError:
            continue


@seeds
@pytest.mark.parametrize(("kind", "kernels"), [(Convolution, [1, 3, 5]), (TransposedConvolution, [1, 2, 3, 4, 5])])
def test_a_random_3d_convolution_is_offloaded(kind, kernels, seed):
    b = builder("dpu", kind.__name__, seed)
    b.dtype = b.pick(["float32", "float64"])
    operator = random_square_window(b, kind, kernels, channels=b.pick([1, 3, 17]), filters=b.pick([1, 5, 17]))
    x = b.input(b.normal(operator.input_shape))
    y = layer(b, operator, x)
    assert check(b, y, [tensor for tensor in (x, y) if b.pick([False, True])]) is None


@seeds
@pytest.mark.parametrize("kind", ["max", "average"])
def test_a_random_3d_pooling_is_offloaded(kind, seed):
    b = builder("dpu", kind, seed)
    settings = {"ceil_mode": b.pick([False, True]), "count_padding": b.pick([False, True])}
    operator = random_square_window(b, Pooling, [2, 4], channels=b.pick([1, 17]), kind=kind, **settings)
    x = b.input(b.normal(operator.input_shape))
    y = layer(b, operator, b.activation(x, RELU))
    assert check(b, y, [tensor for tensor in (x, y) if b.pick([False, True])]) is None


@seeds
def test_any_random_convolution_is_right(seed):
    b = builder("dpu", seed)
    groups = b.pick([1, 1, 2])
    kind = b.pick([Convolution, TransposedConvolution])
    check(b, layer(b, b.random_window(kind, channels=3 * groups, filters=2 * groups, groups=groups)))


@pytest.mark.parametrize(
    ("shapes", "axis", "reason"),
    [
        ([(2, 3, 2, 4, 5), (2, 1, 2, 4, 5), (2, 2, 2, 4, 5)], 1, None),
        ([(70_000, 2), (70_000, 1)], 1, None),
        ([(2, 3, 30, 40, 41), (2, 2, 30, 40, 41)], 1, None),
        ([(65_537,), (2,)], 0, "no matrices"),
    ],
)
def test_concatenation(shapes, axis, reason):
    b = Builder(0)
    parts = [b.input(b.normal(shape)) for shape in shapes]
    assert_reason(check(b, b.add(Concat(axis), parts, torch.cat([b.values[part] for part in parts], axis))), reason)


def batch_norm(x, *terms):
    """PyTorch multiplies by a rounded reciprocal, which would truncate a whole result to one less."""
    mean, variance, scale, bias = (term[:, None] for term in terms)
    return (x - mean) / (variance + 1e-5).sqrt() * scale + bias


# The operator, its arguments (a list stands for an array), PyTorch's function, and the types that stay on the host.
OPERATORS = [
    ("conv2d", ([2, 3, 7, 7], [4, 3, 3, 3], [4], 2, 1), functional.conv2d, ()),
    ("conv3d_input", ((2, 3, 6, 8, 7), [4, 3, 3, 3, 3], [2, 4, 3, 4, 4], 2, 1), torch.nn.grad.conv3d_input, ()),
    ("conv_transpose2d", ([3, 4, 5], [3, 2, 3, 3], [2], 2, 1, 1), functional.conv_transpose2d, ()),
    ("avg_pool2d", ([2, 3, 6, 6], 2), functional.avg_pool2d, ("int32",)),
    ("linear", ([3, 70_000], [2, 70_000], [2]), functional.linear, ()),
    ("linear", ([300, 5], [20, 5], [20]), functional.linear, ()),
    ("batch_norm", ([2, 66_000, 2], *[[66_000]] * 4), batch_norm, ("int32",)),
    ("relu", ([2, 70],), torch.relu, ()),
    ("leaky_relu", ([2, 70], 0.3), functional.leaky_relu, ("int32", "float64")),
    ("sigmoid", ([2, 70],), torch.sigmoid, ()),
    ("tanh", ([2, 70],), torch.tanh, ()),
]


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
@pytest.mark.parametrize(("name", "arguments", "function", "on_host"), OPERATORS, ids=[own[0] for own in OPERATORS])
def test_an_operator_in_each_type(name, arguments, function, on_host, dtype):
    random = np.random.default_rng(0)
    given = [(random.standard_normal(own) * 20).astype(dtype) if isinstance(own, list) else own for own in arguments]
    if name == "batch_norm":  # variances so small that the rounding of epsilon would show
        given[2] = (np.abs(given[2]) / (1 if dtype == "int32" else 1e6)).astype(dtype)
    module = voxc.compile_op(name, *given, target="dpu", dpu_library=LIBRARY)
    (actual,) = run_module(module, [own for own in given if isinstance(own, np.ndarray)])
    expected = function(*(torch.from_numpy(own).double() if isinstance(own, np.ndarray) else own for own in given))
    assert actual.dtype == dtype
    assert_close(actual, *((expected.trunc(), 0) if dtype == "int32" else (expected, LIMITS[dtype])))
    assert [own["device"] for own in module._manifest["placement"]] == ["host" if dtype in on_host else "dpu"]


def test_the_share_counts_what_stays_on_the_host():
    net = Net()
    y = net.conv(net.conv(net.input((1, 4, 6, 6)), 4), 4, group=4)
    model = net.model(net.MatMul(y, net.input((6, 5))))
    module = voxc.compile(model, "dpu", dpu_library=LIBRARY)
    counts = [36 * 4 * 4 * 9, 36 * 4 * 9, 4 * 6 * 6 * 5]
    assert [own["multiplications"] for own in module._manifest["placement"]] == counts
    assert module._manifest["offloaded_share"] == counts[0] / sum(counts)
    assert_close(module(*net.feeds.values()), *reference(model, net.feeds).values())


@pytest.mark.parametrize("target", ["host", "dpu"])
@pytest.mark.parametrize("rows", [2, 20])
def test_matmul_and_gemm_with_constant_weights_are_linear_layers(rows, target):
    net = Net()
    y = net.Flatten(net.MatMul(net.input((rows, 3, 7)), net.normal(7, 6)))
    model = net.model(net.Gemm(y, net.normal(18, 17), net.normal(1, 17)))
    module = voxc.compile(model, target, dpu_library=LIBRARY if target == "dpu" else None)
    assert_close(module(net.feeds["x"]), *reference(model, net.feeds).values())
    assert target == "host" or module._manifest["offloaded_share"] == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_relu_keeps_a_nan(dtype):
    x = np.array([np.nan, -np.inf, np.inf, -1, 2], dtype)
    module = voxc.compile_op("relu", x, target="dpu", dpu_library=LIBRARY)
    assert module._manifest["placement"][0]["device"] == "dpu"
    np.testing.assert_array_equal(module(x), [np.nan, 0, np.inf, 0, 2])


def test_float16_stays_on_the_host():
    x = np.linspace(-1, 1, 9, dtype="float16")
    module = voxc.compile_op("relu", x, target="dpu")
    assert module._manifest["placement"][0]["reason"] == "no routine takes float16"
    np.testing.assert_array_equal(module(x), np.maximum(x, 0))


def test_the_code_does_not_grow_with_the_volume(tmp_path):
    def lines(depth):
        voxc.compile_op("conv3d", (1, 2, depth, 8, 8), (2, 2, 3, 3, 3), target="dpu", dump=tmp_path)
        assert "dpu.Convolution2d" in (tmp_path / "relax-partitioned.py").read_text()
        return (tmp_path / "dpu.c").read_text().splitlines()

    small, large = lines(4), lines(400)
    assert len(small) == len(large)
    assert sum("Convolution2dFloat(" in line for line in large) == 1


@pytest.mark.parametrize(
    ("limits", "operator", "message"),
    [
        ("_convolution", conv(9, 4), "kernel_size % 2 == 1"),
        ("_max_pool", pool("max", 8, 2, 2), r"value < -255"),
        ("_average", pool("average", 9, 3, 3), "kernel_size % 2 == 0"),
    ],
)
def test_the_model_catches_a_partitioner_that_oversteps(monkeypatch, limits, operator, message):
    monkeypatch.setattr(patterns, limits, patterns._no_limits)
    b = Builder(0)
    with pytest.raises(AssertionError, match=f"functional model: .*{message}"):
        check(b, layer(b, operator, b.input(b.normal(operator.input_shape, scale=1000))), library=None)


def test_the_partitioner_refuses_a_rewriting_that_oversteps(monkeypatch):
    monkeypatch.setattr(products, "U8", 1000)
    b = Builder(0)
    assert_reason(check(b, layer(b, deconv(3, 2, 2, filters=256))), "bias for at most 255")


def test_no_call_of_a_huge_layer_has_too_many_elements():
    tiles = images.sliding_tiles(conv(8192, 3, 1, 1, channels=64), 64)
    assert 64 * tiles.side**2 < 1 << 31
    assert all(cut.count * cut.outputs >= 8192 for cut in tiles.cuts)
