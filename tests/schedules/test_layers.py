"""The kernels of attention, rows and sampling, against PyTorch in float64 and between protected pages."""

import os
import random

import numpy as np
import pytest
import torch
from cases import LIMITS, TARGETS, runnable
from cuda_cases import GPU, run_emulated
from emulated import require_arm, run_module
from guarded import run_guarded
from models import Net, assert_close
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

from benchmarks.graphs import build_module, kernels_of, lower
from voxc.frontend.models import import_onnx
from voxc.ir.layers import LayerKernel
from voxc.ir.sizes import evaluate
from voxc.ir.sizes import typical as typical_of
from voxc.records.knobs import Space
from voxc.target import load_target

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
devices = pytest.mark.parametrize("target", [None, GPU], ids=["processor", "gpu"])


def new_net(*labels, opset=20):
    net = Net(opset, list(repr(labels).encode()))
    net.pick = lambda *options: options[net.random.integers(len(options))]
    return net


def random_knobs(net, graph, target):
    """For half of the layers. The others keep their defaults."""
    rng = random.Random(int(net.random.integers(1 << 30)))
    layers = [own for own in kernels_of(graph, target) if isinstance(own, LayerKernel) and rng.random() < 0.5]
    return {own: Space(typical_of(own), target).sample(1, rng)[0] for own in layers}


def check(net, y, reference, target=None, limit=None):
    """The steps of the program. `reference` takes the inputs."""
    target = target or runnable(net.pick(*TARGETS))
    graph, inputs = import_onnx(net.model(y)), list(net.feeds.values())
    program = lower(graph, target, forced=random_knobs(net, graph, target))
    expected = reference(*(torch.from_numpy(x.astype(float) if x.dtype.kind == "f" else x) for x in inputs))
    for at_start in (False, True):
        if target is GPU:
            (result,) = run_emulated(program, inputs, at_start)
        elif target.name.startswith("arm"):
            (result,) = run_module(build_module(program, target), inputs, at_start)
        else:
            (result,) = run_guarded(program, target, inputs, at_start)
        assert_close(result, expected, limit or LIMITS[result.dtype.name])
    return [step.summary.template for step in program.run]


def check_open(net, y, reference, typical, shapes):
    target = runnable(net.pick(*TARGETS))
    graph = import_onnx(net.model(y), typical_shapes=dict(zip(net.feeds, typical)))
    program = lower(graph, target, forced=random_knobs(net, graph, target))
    for number, own in enumerate(shapes):
        inputs = [net.normal(*shape) for shape in own]
        declared = (axis.dim_param for value in net.inputs for axis in value.type.tensor_type.shape.dim)
        sizes = dict(zip(declared, (size for shape in own for size in shape)))
        (result,) = run_guarded(program, target, inputs, number % 2 == 0, sizes)
        assert_close(result, reference(*(torch.from_numpy(x).double() for x in inputs)))
    return program


def heads(net, dtype="float32"):
    queries, keys = net.pick(8, 13, 45, 70), net.pick(2, 7, 96, 203)
    terms, channels = net.pick(3, 8, 20), net.pick(2, 8, 19)
    shapes = [(2, 3, queries, terms), (2, net.pick(1, 3), keys, terms), (net.pick(1, 2), 3, keys, channels)]
    return [net.input(net.normal(*shape, dtype=dtype)) for shape in shapes], queries, keys


def scores_of(net, q, k):
    return net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2]))


def plain(net, dtype="float32"):
    (q, k, v), *_ = heads(net, dtype)
    y = net.MatMul(net.Softmax(net.Div(scores_of(net, q, k), np.array(2, dtype))), v)
    return y, lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v


def in_windows(net):
    (q, k, v), queries, keys = heads(net)
    bias, mask = net.normal(3, queries, keys), net.input((6, queries, keys))
    scores = net.Add(net.Reshape(net.Add(scores_of(net, net.Mul(q, 3.0), k), bias), [6, queries, keys]), mask)

    def reference(q, k, v, mask):
        return (3 * q @ k.mT + torch.from_numpy(bias) + mask.unflatten(0, (2, 3))).softmax(-1) @ v

    return net.MatMul(net.Reshape(net.Softmax(scores), [2, 3, queries, keys]), v), reference


def channels_first(net):
    q, k, v = (net.input((2, 12, tokens)) for tokens in (50, 23, 23))
    weights = net.Softmax(net.Tanh(net.Einsum(k, q, equation="bck,bcq->bkq")), axis=1)
    return net.MatMul(v, weights), lambda q, k, v: v @ (k.mT @ q).tanh().softmax(1)


FORMS = {"plain": plain, "windows": in_windows, "channels first": channels_first}
FORMS |= {dtype: lambda net, dtype=dtype: plain(net, dtype) for dtype in ("float16", "float64")}


@seeds
@pytest.mark.parametrize("form", FORMS)
def test_attention_is_one_kernel(form, seed):
    net = new_net(form, seed)
    assert check(net, *FORMS[form](net)).count("attention") == 1


@pytest.mark.parametrize("zeroed", ["none", "masked", "nan"])
@devices
def test_masks_and_nan_in_attention(zeroed, target):
    net = new_net(zeroed)
    q, k, v = (net.normal(1, 3, tokens, 4) for tokens in (40, 200, 200))
    seen = net.random.random((40, 200)) < 0.7
    seen[3], seen[4, :150], seen[5, 10:] = False, False, False
    q[0, 0, 7, 1], k[0, 1, 150, 0], v[0, 2, 9, 3], q[0, 2, 8] = np.nan, np.inf, np.nan, np.nan
    q, k, v, seen = map(net.input, (q, k, v, seen))
    weights = net.Softmax(scores := net.Where(seen, scores_of(net, q, k), -np.inf))
    if zeroed != "none":
        is_void = net.IsNaN(weights) if zeroed == "nan" else net.Equal(net.ReduceMax(scores, [-1]), -np.inf)
        weights = net.Where(is_void, 0.0, weights)

    def reference(q, k, v, seen):
        weights = (scores := (q @ k.mT).where(seen, -np.inf)).softmax(-1)
        is_void = weights.isnan() if zeroed == "nan" else scores.amax(-1, keepdim=True) == -np.inf
        return (weights if zeroed == "none" else weights.masked_fill(is_void, 0)) @ v

    assert "attention" in check(net, net.MatMul(weights, v), reference, target)


@pytest.mark.parametrize("shape", [(2, 20, 3, 4, 8), (2, 20, 4, 3, 8)])
@devices
def test_slices_of_one_layer_are_read_in_place(shape, target):
    net, axis = new_net(shape), shape.index(3)
    x = net.input(shape)
    q, k, v = (net.Transpose(net.Gather(x, number, axis=axis), perm=[0, 2, 1, 3]) for number in range(3))
    v = net.Reshape(v, [8, 20, 8])  # no strides describe that, so it alone is copied
    y = net.MatMul(net.Reshape(net.Softmax(scores_of(net, q, k)), [8, 20, 20]), v)

    def reference(x):
        return functional.scaled_dot_product_attention(*x.movedim(axis, 0).transpose(2, 3), scale=1).flatten(0, 1)

    assert len(check(net, y, reference, target)) == 2


def test_masks_that_repeat_are_stored_once():
    net = new_net()
    x, bias, masks = net.input((8, 2, 37, 4)), net.normal(2, 37, 37), net.normal(2, 1, 37, 37)[[1, 0, 0, 1, 1, 1, 0, 1]]
    y = net.MatMul(net.Softmax(net.Add(net.Add(scores_of(net, x, x), masks), bias)), x)
    check(net, y, lambda x: (x @ x.mT + torch.from_numpy(masks) + torch.from_numpy(bias)).softmax(-1) @ x)
    (step,) = lower(import_onnx(net.model(y)), runnable("host")).run
    assert max(at.buffer.size for at in step.reads) < masks.nbytes / 2


def test_repeated_blocks_are_compiled_once():
    net = new_net()
    x = net.input((2, 3, 20, 8))
    for _ in range(3):
        y = net.LayerNormalization(x, net.normal(8), net.normal(8))
        x = net.Add(x, net.Pad(net.MatMul(net.Softmax(scores_of(net, y, y)), y), [0, 0, 1, 0, 0, 0, -1, 0]))
    steps = lower(import_onnx(net.model(x)), runnable("host")).run
    assert len({step.code.stages[0].symbol for step in steps}) == len(steps) // 3


def test_weights_that_are_needed_elsewhere_are_stored():
    net = new_net()
    (q, k, v), *_ = heads(net)
    weights = net.Softmax(scores_of(net, q, k))
    y = net.Concat(net.MatMul(weights, v), weights, axis=-1)
    steps = check(net, y, lambda q, k, v: torch.cat([(w := (q @ k.mT).softmax(-1)) @ v, w], -1))
    assert "attention" not in steps


def test_attention_at_any_size_holds_no_square():
    net = new_net(opset=23)
    q, k = (net.input((1, 2, 1, 8), declared=("N", 2, tokens, 8)) for tokens in "QK")
    shapes = [
        [(n, 2, queries, 8), (n, 2, keys, 8)] for n, queries, keys in [(1, 1, 1), (2, 33, 5), (3, 9, 197), (1, 70, 99)]
    ]

    def reference(q, k):
        return functional.scaled_dot_product_attention(q, k, k, is_causal=True)

    program = check_open(net, net.Attention(q, k, k, is_causal=1), reference, [(1, 2, 500, 8)] * 2, shapes)
    held = [size for step in program.run for size in (*step.code.workspaces, *(at.buffer.size for at in step.writes))]
    assert max(evaluate(size, {"Q": 10**5, "K": 10**5}) for size in held) <= 10**5 * 2 * 8 * 4


@pytest.mark.parametrize("cache", ["past", "counts"])
@devices
def test_every_setting_of_onnx_attention(cache, target):
    net = new_net(cache, opset=25)
    inputs = [net.input((2, tokens, width)) for tokens, width in ((9, 16), (12, 8), (12, 6))]
    inputs.append(net.input(net.random.random((9, 11)) < 0.8))
    past = [net.input((2, 2, 3, width)) if cache == "past" else None for width in (4, 3)]
    inputs += past if cache == "past" else [*past, net.input(np.array([7, 12]))]
    settings = {"softcap": 2.0, "left_window_size": 4, "is_causal": int(cache == "past"), "right_window_size": 1}
    y = net.Attention(*inputs, q_num_heads=4, kv_num_heads=2, **settings)
    assert "attention" in check(net, y, lambda *_: ReferenceEvaluator(net.model(y)).run(None, net.feeds)[0], target)


@seeds
@pytest.mark.parametrize("equation", ["bik,bkj->bij", "bik,jk->bji", "bki,bjk->ijb"])
def test_a_product_of_any_order(equation, seed):
    net = new_net(equation, seed)
    sizes = {"b": net.pick(1, 3), "i": net.pick(16, 21, 150), "j": net.pick(16, 37, 70), "k": net.pick(2, 24, 301)}
    a, b = (net.input([sizes[label] for label in term]) for term in equation.split("->")[0].split(","))
    y = net.Relu(net.Einsum(a, b, equation=equation))
    assert check(net, y, lambda a, b: torch.einsum(equation, a, b).relu()) == ["matmul"]


def test_a_product_at_any_size():
    net = new_net()
    y = net.MatMul(net.input((1, 5), declared=("I", 5)), net.input((5, 1), declared=(5, "J")))
    shapes = [[(rows, 5), (5, columns)] for rows, columns in [(1, 1), (3, 40), (90, 7), (201, 67)]]
    assert check_open(net, y, torch.matmul, [(99, 5), (5, 99)], shapes).run[0].summary.template == "matmul"


def layer_norm(net, x, shape, axis):
    centred = net.Sub(x, net.ReduceMean(x, [axis]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [axis]), 1e-5))
    scale = net.normal(*shape[1:])

    def reference(x):
        return functional.layer_norm(x.movedim(axis, -1), [shape[axis]]).movedim(-1, axis) * torch.from_numpy(scale)

    return net.Mul(net.Div(centred, deviation), scale), reference


def rms_norm(net, x, shape, axis):
    y = net.RMSNormalization(x, np.ones(shape[axis:], np.float32), axis=axis)
    return y, lambda x: functional.rms_norm(x, shape[axis:], eps=1e-5)


def softmax(net, x, shape, axis):
    return net.Softmax(x, axis=axis), lambda x: x.softmax(axis)


@seeds
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("layer", [layer_norm, rms_norm, softmax])
def test_rows_with_a_large_mean(layer, axis, seed):
    net = new_net(layer.__name__, axis, seed, opset=23)
    shape = (net.pick(1, 3), *net.pick((2, 3), (24, 5), (7, 24), (150, 19), (9, 300), (3, 150)))
    x = net.normal(*shape) + np.float32(1000)
    x[0, -1, -1] = net.pick(np.nan, -np.inf, 0) if shape[0] > 1 else 1000
    assert check(net, *layer(net, net.input(x), shape, axis)) == ["rows"]


@devices
def test_a_norm_of_a_constant_row_is_zero(target):
    net = new_net()
    y = net.LayerNormalization(net.input(np.full((5, 48), 1234.567, np.float32)), np.ones(48, np.float32))
    assert check(net, y, torch.zeros_like, target) == ["rows"]


def test_rows_at_any_size():
    net = new_net()
    y = net.Softmax(net.input((1, 5, 1, 1), declared=("N", 5, "H", "W")), axis=1)
    shapes = [[(1, 5, 1, 1)], [(2, 5, 3, 4)], [(3, 5, 9, 31)]]
    assert check_open(net, y, lambda x: x.softmax(1), [(1, 5, 40, 40)], shapes).run[0].summary.template == "rows"


def sampled(net, padding, rank=3, mode="linear", channels=3):
    volume, aligned = [net.pick(1, 2, 5, 9) for _ in range(rank)], net.pick(False, True)
    x = net.normal(2, *volume, channels)
    x[0].flat[-1] = np.nan
    points = [net.pick(1, 3, 7) for _ in range(rank)]
    x, grid = net.Transpose(net.input(x), perm=[0, rank + 1, *range(1, rank + 1)]), net.input((2, *points, rank))
    y = net.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=int(aligned))

    def reference(x, grid):
        return functional.grid_sample(x.movedim(-1, 1), grid, mode.replace("linear", "bilinear"), padding, aligned)

    return y, reference


@seeds
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(padding, mode, seed):
    net = new_net(padding, mode, seed)
    assert "grid_sample" in check(net, *sampled(net, padding, net.pick(2, 3), mode, net.pick(1, 3, 9, 21)))


def test_a_grid_that_is_stacked_from_planes():
    net = new_net()
    x, field = net.input((2, 3, 5, 6)), net.input((2, 2, 7, 9))
    planes = [net.Unsqueeze(net.Tanh(net.Gather(field, number, axis=1)), [3]) for number in (1, 0)]

    def reference(x, field):
        return functional.grid_sample(x, field.flip(1).tanh().movedim(1, -1), align_corners=False)

    assert check(net, net.GridSample(x, net.Concat(*planes, axis=3)), reference) == ["generic"] * 2 + ["grid_sample"]


@devices
def test_no_coordinate_reads_outside(target):
    net = new_net()
    far = np.float32([1e30, -1e30, np.inf, -np.inf, 3e9, -3e9, np.nan])
    y = net.GridSample(net.input((1, 2, 3, 4, 5)), net.input(far.repeat(3).reshape(1, 1, 1, 7, 3)))
    check(net, y, lambda *_: np.broadcast_to(np.where(np.isnan(far), np.nan, 0), (1, 2, 1, 1, 7)), target)


def test_grid_sample_at_any_size():
    net = new_net()
    x, grid = net.input((1,) * 5, declared=("N", 2, *"DHW")), net.input((1,) * 5, declared=(*"NABC", 3))
    shapes = [
        [(1, 2, 1, 1, 1), (1, 1, 1, 1, 3)],
        [(2, 2, 4, 1, 7), (2, 3, 5, 9, 3)],
        [(1, 2, 3, 6, 1), (1, 1, 2, 3, 3)],
    ]

    def reference(x, grid):
        return functional.grid_sample(x, grid, align_corners=False)

    check_open(net, net.GridSample(x, grid), reference, [(1, 2, 20, 20, 20), (1, 20, 20, 20, 3)], shapes)


def test_on_arm():
    require_arm()
    target = load_target("arm64")
    for build in (
        in_windows,
        lambda net: sampled(net, "zeros"),
        lambda net: layer_norm(net, net.input((3, 9, 24)), (3, 9, 24), 2),
    ):
        net = new_net()
        assert set(check(net, *build(net), target)) & {"attention", "grid_sample", "rows"}


def test_a_gpu_copies_a_slice_that_starts_between_its_vectors():
    net = new_net()
    x = net.input((2, 1, 20, 32))
    q, k, v = (net.Slice(x, [start], [start + 8], [3]) for start in (0, 9, 24))
    y = net.MatMul(net.Softmax(scores_of(net, q, k)), v)
    steps = check(net, y, lambda x: (x[..., :8] @ x[..., 9:17].mT).softmax(-1) @ x[..., 24:], GPU)
    assert steps == ["generic", "attention"]


def test_gelu_is_accurate_near_zero_and_in_both_tails():
    net = new_net()
    x = np.float32([*np.linspace(-9, 9, 4001), *10 ** np.linspace(-30, 30, 61), -1e30, -np.inf, np.inf, np.nan])
    program = lower(import_onnx(net.model(net.Gelu(net.input(x)))), target := runnable("host"))
    expected = (wide := torch.from_numpy(x).double()) * torch.special.ndtr(wide)
    (result,) = run_guarded(program, target, [x])
    is_small = np.abs(x) < 1
    np.testing.assert_allclose(result[is_small], expected[is_small], rtol=3e-6)
    np.testing.assert_allclose(result, expected, rtol=3e-7, atol=5e-7)
