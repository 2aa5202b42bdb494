"""Every operator of `voxc.ops` against PyTorch in float64."""

import itertools

import numpy as np
import pytest
import torch
from guarded import run_guarded
from operator_cases import DTYPES, SEEDS, Case, assert_matches, channels_last, exact, padded
from torch.nn import functional

import voxc
from benchmarks.graphs import lower
from voxc import ops
from voxc.frontend.definitions.registry import find_operator
from voxc.ops._dispatch import ArraySpec, module_for
from voxc.target import load_target


def cases(first, dtypes=DTYPES):
    """One for each dtype. `first` gives each test its own shapes."""
    pairs = itertools.product(range(first, first + SEEDS), dtypes)
    return pytest.mark.parametrize("case", [pytest.param(Case(*pair), id="{}-{}".format(*pair)) for pair in pairs])


def differentiable(*arrays):
    return [exact(array).requires_grad_() for array in arrays]


def layer(case):
    groups = case.pick([1, 1, 2, 3])
    channels, filters = (groups * case.pick([1, 2, 5, 17]) for _ in range(2))
    kernel, stride, dilation = case.each_axis([1, 2, 3, 3]), case.each_axis([1, 1, 2, 3]), case.each_axis([1, 1, 1, 2])
    return groups, channels, filters, kernel, stride, dilation


@cases(1000)
def test_convolution_and_its_gradients(case):
    groups, channels, filters, kernel, stride, dilation = layer(case)
    pairs = tuple(zip(case.each_axis([0, 1, 3]), case.each_axis([0, 1, 2])))
    x = case.input(channels, [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation)])
    w, b, settings = case.values(filters, channels // groups, *kernel), case.values(filters), (stride, pairs, dilation)
    tx, tw, tb = differentiable(x, w, b)
    expected = case.operator("conv{}d", functional)(padded(tx, pairs), tw, tb, stride, 0, dilation, groups)
    y = case.operator("conv{}d")(x, w, b, *settings, groups)
    case.check(y, expected)
    case.check_layout(y, x)
    dy = case.volume(*y.shape)
    expected.backward(exact(dy))
    case.check(case.operator("conv{}d_input")(x.shape, w, dy, *settings, groups), tx.grad)
    case.check(ops.bias_grad(dy if case.batch else dy[None]), tb.grad)
    case.check(case.operator("conv{}d_weight")(x, w.shape, dy, *settings, groups), tw.grad)


@cases(2000)
def test_transposed_convolution_and_its_gradients(case):
    groups, channels, filters, kernel, stride, dilation = layer(case)
    extra = tuple(case.pick(range(max(steps))) for steps in zip(stride, dilation))
    settings = (stride, case.each_axis([0, 1]), extra, groups, dilation)
    x, w = case.input(channels, [3] * case.rank), case.values(channels, filters // groups, *kernel)
    b = case.values(filters)
    tx, tw = differentiable(x, w)
    expected = case.operator("conv_transpose{}d", functional)(tx, tw, exact(b), *settings)
    y = case.operator("conv_transpose{}d")(x, w, b, *settings)
    case.check(y, expected)
    case.check_layout(y, x)
    dy = case.volume(*y.shape)
    # PyTorch's own backward refuses some of these settings, so the reference crops the whole output.
    whole = case.operator("conv_transpose{}d", functional)(tx, tw, None, stride, 0, 0, groups, dilation)
    padded(whole, [(-crop, more - crop) for crop, more in zip(settings[1], extra)]).backward(exact(dy))
    case.check(case.operator("conv_transpose{}d_input")(x.shape, w, dy, *settings), tx.grad)
    case.check(case.operator("conv_transpose{}d_weight")(x, w.shape, dy, *settings), tw.grad)


@pytest.mark.parametrize(
    ("name", "pairs"), [("same", ((1, 2), (2, 2))), ("half", ((2, 2), (2, 2))), ("full", ((3, 3), (4, 4)))]
)
def test_named_padding(name, pairs):
    case = Case(0)
    x, w = case.values(1, 2, 6, 7), case.values(3, 2, 4, 3)
    expected = functional.conv2d(padded(exact(x), pairs), exact(w), dilation=(1, 2))
    assert_matches(ops.conv2d(x, w, padding=name, dilation=(1, 2)), expected)


def pooling(case):
    kernel = case.each_axis([1, 2, 2, 3, 4])
    stride = case.pick([kernel, case.each_axis([1, 2, 3])])
    return kernel, stride, tuple(case.pick(range(taps // 2 + 1)) for taps in kernel)


@cases(3000)
def test_max_pooling_and_its_gradient(case):
    dilation, ceil_mode = case.each_axis([1, 1, 2]), case.pick([False, True])
    settings = (*pooling(case), dilation, ceil_mode)
    x = case.input(case.pick([1, 3, 16, 20, 32]), [taps * gap for taps, gap in zip(settings[0], dilation)])
    x[case.random.random(x.shape) < 0.3] = 1  # ties
    if case.dtype != "int32":
        x[case.random.random(x.shape) < 0.1] = np.nan
        x[case.random.random(x.shape) < 0.3] = -np.inf
    (tx,) = differentiable(np.ascontiguousarray(x))
    expected, expected_indices = case.operator("max_pool{}d", functional)(tx, *settings, True)
    y, indices = case.operator("max_pool{}d")(x, *settings, True)
    case.check(y, expected)
    case.check_layout(indices, x)
    np.testing.assert_array_equal(indices, expected_indices.numpy(), strict=True)
    dy = case.volume(*y.shape)
    expected.backward(exact(dy))
    dx = case.operator("max_pool{}d_backward")(dy, indices, x.shape)
    case.check(dx, tx.grad)
    case.check_layout(dx, dy)


@pytest.mark.parametrize("window", [(2, 2, 0, 1, False), ((2, 3, 1), (3, 3, 2), (1, 1, 0), (2, 1, 1), True)])
def test_the_gradient_of_max_pooling_gathers_when_it_knows_the_window(window):
    case = Case(0)
    (tx,) = differentiable(case.values(2, 19, 5, 7, 9))
    y, indices = functional.max_pool3d(tx, *window, True)
    dy = channels_last(case.values(*y.shape))
    y.backward(exact(dy))
    assert_matches(ops.max_pool3d_backward(dy, indices, tx.shape, _window=window), tx.grad)


@cases(4000)
def test_average_pooling_and_its_gradient(case):
    settings = (*pooling(case), case.pick([False, True]), case.pick([False, True]))
    settings += (case.pick([None, 5]),) * (case.rank > 1)
    x = case.input(case.pick([1, 3, 16, 20]), settings[0])
    (tx,) = differentiable(x)
    expected = case.operator("avg_pool{}d", functional)(tx, *settings)
    case.check(case.operator("avg_pool{}d")(x, *settings), expected)
    if case.dtype != "int32":
        dy = case.volume(*expected.shape)
        expected.backward(exact(dy))
        case.check(case.operator("avg_pool{}d_backward")(dy, x.shape, *settings), tx.grad)


@cases(5000, DTYPES[:4])
def test_adaptive_pooling_and_its_gradient(case):
    x = case.input(case.pick([1, 3, 17]), [1] * case.rank)
    size = case.pick([1, case.each_axis([1, 2, 5, 13]), case.each_axis([2, 3, 4])])
    (tx,) = differentiable(x)
    expected = case.operator("adaptive_avg_pool{}d", functional)(tx, size)
    case.check(case.operator("adaptive_avg_pool{}d")(x, size), expected)
    dy = case.volume(*expected.shape)
    expected.backward(exact(dy))
    case.check(case.operator("adaptive_avg_pool{}d_backward")(dy, x.shape), tx.grad)


def test_integer_averages_are_exact_and_truncated():
    x = np.array([[[2**31 - 1, 2**31 - 1, 2**31 - 4, -7, -1]]], np.int32)
    assert ops.adaptive_avg_pool1d(x, 2).tolist() == [[[2**31 - 2, (2**31 - 12) // 3]]]
    assert ops.avg_pool1d(x, 2, 1).tolist() == [[[2**31 - 1, 2**31 - 3, 2**30 - 6, -4]]]
    assert ops.avg_pool1d_backward(x[..., 3:], (1, 1, 3), 2, 1).tolist() == [[[-3, -3, 0]]]


@cases(6000)
def test_vol2col_and_col2vol(case):
    case.rank, case.batch = 3, case.batch or (1,)
    kernel, stride, dilation = case.each_axis([1, 2, 3]), case.each_axis([1, 2, 3]), case.each_axis([1, 1, 2])
    pairs = tuple(zip(case.each_axis([0, 1, 2]), case.each_axis([0, 1])))
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation)]
    x = case.input(case.pick([1, 3, 17]), reach)
    (tx,) = differentiable(x)
    windows = padded(tx, pairs)
    for axis in range(3):
        windows = windows.unfold(2 + axis, reach[axis], stride[axis])[..., :: dilation[axis]]
    expected = windows.permute(0, 1, 5, 6, 7, 2, 3, 4)
    np.testing.assert_array_equal(exact(ops.vol2col(x, kernel, stride, pairs, dilation)), expected.detach())
    columns = case.volume(*expected.shape)
    expected.backward(exact(columns))
    case.check(ops.col2vol(columns, x.shape[2:], stride, pairs, dilation), tx.grad)


@cases(7000)
def test_linear(case):
    terms = case.pick([1, 7, 40, 300])
    for rows, features in ((case.pick([(), (5,), (2, 3)]), case.pick([1, 6, 33])), ((2, 35), case.pick([16, 37]))):
        x, w, b = case.values(*rows, terms), case.values(features, terms), case.pick([None, case.values(features)])
        case.check(ops.linear(x, w, b), functional.linear(exact(x), exact(w), exact(b)))


@cases(8000)
def test_normalisation(case):
    case.batch = case.batch or (2,)
    groups = case.pick([1, 2, 3])
    channels = groups * case.pick([1, 3, 8])
    x, mean, variance = case.input(channels, [2] * case.rank), case.values(channels), abs(case.values(channels))
    w, b = (case.pick([None, case.values(channels), case.values(channels)]) for _ in range(2))
    tx, tw, tb = exact(x), exact(np.ones(channels) if w is None else w), exact(b)
    y = ops.batch_norm(x, mean, variance, w, b, eps=1e-3)
    case.check(y, functional.batch_norm(tx, exact(mean), exact(variance), tw, tb, eps=1e-3))
    case.check_layout(y, x)
    case.check(ops.group_norm(x, groups, w, b), functional.group_norm(tx, groups, tw, tb))
    case.check(ops.instance_norm(x, weight=w, bias=b), functional.instance_norm(tx, weight=tw, bias=tb))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_statistics_with_a_large_mean(dtype):
    noise = np.round(Case(0, dtype).values(1, 4, 40, 40, 40) * 64) / 64  # so that adding the mean is exact
    x = channels_last(noise + 30000)
    assert_matches(ops.group_norm(x, 2), functional.group_norm(exact(noise), 2), dtype)
    assert_matches(ops.instance_norm(x), functional.instance_norm(exact(noise)), dtype)


def test_normalisation_of_matrices():
    case = Case(0)
    x, mean, variance = case.values(5, 6), case.values(6), abs(case.values(6))
    assert_matches(ops.batch_norm(x, mean, variance), functional.batch_norm(*map(exact, (x, mean, variance))))
    assert_matches(ops.group_norm(x, 2), functional.group_norm(exact(x), 2))


@cases(9000)
def test_activations(case):
    case.batch = (2,)
    x = case.volume(2, 3, *case.pick([(4,), (5, 7), (2, 3, 2, 3)]))
    if case.dtype != "int32":
        x[0, :, 0] = np.reshape([np.nan, np.inf, -np.inf], (3, *[1] * (x.ndim - 3)))
    for name, settings in (("relu", ()), ("leaky_relu", (0.3,)), ("sigmoid", ()), ("tanh", ())):
        y = getattr(ops, name)(x, *settings)
        case.check(y, getattr(functional, name)(exact(x), *settings))
        case.check_layout(y, x)


@cases(10000)
def test_concatenation(case):
    case.batch, shape = (2,), [2, *(case.pick([2, 3, 17]) for _ in range(case.pick([1, 2, 4, 4])))]
    dim = case.pick(range(-len(shape), len(shape)))
    shapes = [[size if axis != dim % len(shape) else own for axis, size in enumerate(shape)] for own in (3, 0, 1, 16)]
    parts = [case.volume(*each) for each in shapes]
    y = ops.concat(parts, dim)
    np.testing.assert_array_equal(y, np.concatenate(parts, dim), strict=True)
    case.check_layout(y, parts[0])


def test_concatenation_beyond_five_axes_and_of_one_array_twice():
    x = Case(0).values(2, 3, 2, 2, 3, 2)
    np.testing.assert_array_equal(ops.concat([x, x], -2), np.concatenate([x, x], -2))


@pytest.mark.parametrize(
    ("first", "second", "wider"),
    [("float16", "bfloat16", "float32"), ("bfloat16", "float64", "float64"), ("float32", "float16", "float32")],
)
def test_promotion(first, second, wider):
    x, w = Case(0, first).values(2, 3, 9), Case(0, second).values(4, 3, 2)
    assert_matches(ops.conv1d(channels_last(x), w), functional.conv1d(exact(x), exact(w)), wider)
    assert_matches(ops.linear(x[..., :2], w[0]), functional.linear(exact(x[..., :2]), exact(w[0])), wider)


def test_adjoint_identities():
    case = Case(0, "float64")
    x, w, settings = case.values(2, 4, 7, 8, 9), case.values(6, 2, 3, 2, 3), ((2, 1, 3), "half", (1, 2, 1))
    y = ops.conv3d(x, w, None, *settings, 2)
    dy = case.values(*y.shape)
    assert np.vdot(x, ops.conv3d_input(x.shape, w, dy, *settings, 2)) == pytest.approx(np.vdot(y, dy), rel=1e-11)
    assert np.vdot(w, ops.conv3d_weight(x, w.shape, dy, *settings, 2)) == pytest.approx(np.vdot(y, dy), rel=1e-11)
    columns = ops.vol2col(x, w.shape[2:], *settings)
    other = case.values(*columns.shape)
    assert np.vdot(x, ops.col2vol(other, x.shape[2:], *settings)) == pytest.approx(np.vdot(columns, other), rel=1e-11)


def test_gradients_accumulate():
    case = Case(0)
    x, dy, out = case.values(2, 3, 9), case.values(2, 4, 8), case.values(4, 3, 4)[..., ::2]
    gradient, start = torch.nn.grad.conv1d_weight(exact(x), out.shape, exact(dy)), exact(out)
    for scale in (0.5, -2):
        assert ops.conv1d_weight(x, out.shape, dy, scale=scale, out=out, accumulate=True) is out
    assert_matches(out, start - 1.5 * gradient)
    module = voxc.compile_op("conv1d_weight", x, out.shape, dy, scale=1.5, out=out, accumulate=True)
    assert_matches(module(x, dy, out), start)
    out[:] = np.nan
    assert_matches(ops.conv1d_weight(x, out.shape, dy, out=out), gradient)


def test_scale_applies_before_rounding_to_16_bits():
    dy = np.full((4, 2, 100), 1000, np.float16)
    assert ops.bias_grad(dy, scale=2**-10).tolist() == [390.5, 390.5]
    assert ops.bias_grad(dy, out=np.ones(2, np.float32), accumulate=True).tolist() == [400001, 400001]


def test_a_weight_gradient_of_a_large_volume_after_a_relu():
    case = Case(0)
    x, dy = np.maximum(case.values(1, 2, 96, 96, 96), 0), np.maximum(case.values(1, 2, 96, 96, 96), 0)
    whole = np.pad(x[0].astype(np.float64), [(0, 0), *[(1, 1)] * 3])
    rows, expected = dy.astype(np.float64).reshape(2, -1), np.empty((2, 2, 3, 3, 3))
    for d, h, w in np.ndindex(3, 3, 3):
        expected[..., d, h, w] = rows @ whole[:, d : d + 96, h : h + 96, w : w + 96].reshape(2, -1).T
    assert_matches(ops.conv3d_weight(x, expected.shape, dy, padding=1), expected)
    assert_matches(ops.bias_grad(dy), rows.sum(1))


@pytest.mark.parametrize("is_last", [False, True])
def test_unpooling_gives_the_same_bits_at_any_thread_count_and_refuses_bad_indices(is_last):
    case, shape = Case(0), (2, 32, 400)
    dy, indices = case.values(*shape), case.random.integers(0, 50, shape)
    specs = (ArraySpec(shape, "float32", is_last), ArraySpec(shape, "int64"))
    module = voxc.compile_op("max_pool1d_backward", *specs, (2, 32, 50))
    results = []
    for module.threads in (1, 2, 5):
        results.append(module(dy, indices))
    expected = torch.zeros(2, 32, 50).double().scatter_add(2, torch.from_numpy(indices), exact(dy))
    assert_matches(results[0], expected)
    assert len({result.tobytes() for result in results}) == 1
    for indices[1, 31, 399] in (-1, 50):
        with pytest.raises(IndexError, match="out of range"):
            module(dy, indices)


def test_a_channels_last_result_on_request():
    case = Case(0)
    x, w = case.values(1, 1, 6, 7), case.values(5, 1, 3, 3)
    y = module_for("conv2d", ArraySpec(x.shape, "float32"), ArraySpec(w.shape, "float32"), _channels_last=True)(x, w)
    assert_matches(y, functional.conv2d(exact(x), exact(w)))
    assert y.strides[1] == 4


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("vol2col", (1, 2, 3, 4, 19), (3, 2, 2)),
        ("col2vol", (1, 2, 1, 2, 3, 3, 2, 9), ((3, 3, 19), (1, 2, 2), (0, 1, 1), (1, 1, 2))),
        ("max_pool2d", (1, 2, 4, 35), (3, 2, 1, 1, True, True)),
        ("avg_pool2d", (1, 2, 4, 35), (3, 2, 1, True, True, 4)),
        ("avg_pool2d_backward", (1, 2, 3, 18), ((1, 2, 4, 35), 3, 2, 1, True)),
        ("adaptive_avg_pool2d", (1, 2, 5, 37), ((3, 17),)),
        ("adaptive_avg_pool2d_backward", (1, 2, 3, 17), ((1, 2, 5, 37),)),
    ],
)
def test_windows_stay_inside_their_arrays(name, shape, settings):
    x, target = Case(0).values(*shape), load_target("host")
    program = lower(find_operator(name).apply((x, *settings), {}).graph(), target)
    expected = voxc.compile_op(name, x, *settings)(x)  # an eager call may have open sizes, and so other last bits
    for at_start in (False, True):
        results = run_guarded(program, target, [x], at_start)
        np.testing.assert_equal(tuple(results) if len(results) > 1 else results[0], expected)
