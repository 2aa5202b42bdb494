"""Operators that have no template, from ONNX to a module's result."""

import numpy as np
import pytest
from models import Net, assert_close, reference
from onnx import TensorProto

import voxc
from benchmarks.graphs import build_module
from voxc.codegen import llvm as codegen
from voxc.codegen.formulas import read_formulas
from voxc.frontend.models import import_onnx
from voxc.graph.expand import as_generic, expansions
from voxc.graph.fuse import fuse_generic
from voxc.graph.rewriter import rewritten
from voxc.ir.program import Buffer, Pointer, Port, Program, Step, Summary
from voxc.ir.view import View
from voxc.schedules.cpu import schedule_generic
from voxc.target import load_target

SHAPE = (2, 16, 5, 6, 19)

OPERATORS = {
    "softmax over channels": lambda net, x: net.Softmax(x, axis=1),
    "log softmax over the width": lambda net, x: net.LogSoftmax(x, axis=-1),
    "nearest": lambda net, x: net.Resize(x, None, [1.0, 1, 2, 2, 2], mode="nearest", nearest_mode="floor"),
    "trilinear": lambda net, x: net.Resize(x, None, [1.0, 1, 2, 2, 2], mode="linear"),
    "trilinear that shrinks": lambda net, x: net.Resize(x, None, [1.0, 1, 0.5, 0.6, 0.7], mode="linear"),
    "trilinear with aligned corners": lambda net, x: net.Resize(
        x, None, None, [2, 16, 7, 4, 30], mode="linear", coordinate_transformation_mode="align_corners"
    ),
    "mean of each channel": lambda net, x: net.GlobalAveragePool(x),
    "sum over scattered axes": lambda net, x: net.ReduceSum(x, [0, 3], keepdims=0),
    "maximum of all": lambda net, x: net.ReduceMax(x, keepdims=0),
    "norm over channels": lambda net, x: net.ReduceL2(x, [1]),
    "squeeze and excite": lambda net, x: net.Div(x, net.Exp(net.ReduceMean(x, [2, 3, 4]))),
    "gemm": lambda net, x: net.Gemm(net.Flatten(x), net.normal(37, 9120), net.normal(37), transB=1, alpha=0.5),
    "matmul": lambda net, x: net.MatMul(x, net.normal(19, 70)),
    "matmul with its transpose": lambda net, x: net.MatMul(x, net.Transpose(x, perm=[0, 1, 2, 4, 3])),
    "transpose": lambda net, x: net.Transpose(x, perm=[0, 2, 3, 4, 1]),
    "slice": lambda net, x: net.Slice(x, [1, -2, 3], [14, -100, 2**62], [1, 3, 4], [1, -2, 3]),
    "split": lambda net, x: net.Max(*net.Split(x, axis=1, num_outputs=2, outputs=2)),
    "pad and crop": lambda net, x: net.Pad(x, [0, 1, 2, -1, 3, 0, 0, -2, 1, 1], 1.5),
    "reflect": lambda net, x: net.Pad(x, [0, 0, 2, 0, 3, 0, 0, 1, 1, 0], mode="reflect"),
    "gather": lambda net, x: net.Gather(x, [[3, -1], [0, 3]], axis=1),
    "argmax": lambda net, x: net.ArgMax(x, axis=1, keepdims=0),
    "last argmin": lambda net, x: net.ArgMin(net.Floor(x), axis=4, select_last_index=1),
    "cast": lambda net, x: net.Cast(net.Mul(x, 3.0), to=TensorProto.INT32),
    "mask": lambda net, x: net.Greater(x, 0.25),
    "erf": lambda net, x: net.Erf(x),
    "product": lambda net, x: net.MatMul(x, net.normal(16, 1, 19, 70)),
    "gelu by tanh": lambda net, x: net.Gelu(x, approximate="tanh"),
    "layer norm": lambda net, x: net.LayerNormalization(x, net.normal(6, 19), net.normal(6, 19), axis=3),
    "group norm": lambda net, x: net.GroupNormalization(x, net.normal(16), net.normal(16), num_groups=4),
    "cumulative sum": lambda net, x: net.CumSum(x, 3),
    "scatter": lambda net, x: net.ScatterND(x, [[1, 3], [0, 15]], net.normal(2, 5, 6, 19)),
}


def run(net, *outputs):
    results = voxc.compile(net.model(*outputs)).run(net.feeds)
    return [results[name] for name in outputs] if len(outputs) > 1 else results[outputs[0]]


def check(net, *outputs, limit=2e-5):
    model = net.model(*outputs)
    results = voxc.compile(model).run(net.feeds)
    for name, expected in reference(model, net.feeds).items():
        assert results[name].dtype == expected.dtype
        assert_close(results[name], expected, limit)


def only_function(net, y):
    (node,) = fuse_generic(rewritten(import_onnx(net.model(y)), expansions())).nodes
    return as_generic(node).function, [*node.inputs, *node.outputs]


@pytest.mark.parametrize("name", OPERATORS)
def test_on_an_input(name):
    net = Net(opset=21)
    check(net, OPERATORS[name](net, net.input(SHAPE)))


@pytest.mark.parametrize("name", OPERATORS)
def test_after_a_convolution(name):
    net = Net(opset=21)
    check(net, OPERATORS[name](net, net.conv(net.input(SHAPE), 16, kernel=1)))


@pytest.mark.parametrize(
    "name",
    ["softmax over channels", "trilinear", "mean of each channel", "product", "pad and crop", "argmax", "erf"],
)
@pytest.mark.parametrize("order", [View.planar, View.channels_last])
def test_on_slices_of_a_concatenation(name, order):
    net = Net()
    y = OPERATORS[name](net, net.input(SHAPE))
    function, tensors = only_function(net, y)
    views, arrays = [], []
    for tensor in tensors:
        view = View.planar(tensor.shape, tensor.dtype)
        if len(tensor.shape) == 5:
            wider = order((tensor.shape[0], tensor.shape[1] + 3, *tensor.shape[2:]), tensor.dtype)
            view = View(tensor.shape, wider.strides, tensor.dtype)
        views.append(view)
        arrays.append(np.full(view.span + 1, 77, tensor.dtype)[1:])  # aligned only to an element
    windows = [
        np.lib.stride_tricks.as_strided(array, view.shape, [stride * array.itemsize for stride in view.strides])
        for array, view in zip(arrays, views)
    ]
    for tensor, window in zip(tensors[:-1], windows):
        window[...] = net.feeds["x"] if tensor.data is None else tensor.data

    target = load_target("x86-avx2")
    code = codegen.compile_function(schedule_generic(function, views, target), target, "kernel")
    ports = [Port(str(n), View.planar(a.shape, a.dtype.name), Buffer(a.nbytes)) for n, a in enumerate(arrays)]
    *reads, written = (Pointer(port.buffer) for port in ports)
    step = Step(code, tuple(reads), (written,), Summary(name, name, (), "generic", {}, 0))
    module = build_module(Program(tuple(ports[:-1]), (ports[-1],), (), (step,)), target)
    module.run({port.name: array for port, array in zip(ports[:-1], arrays)}, out={ports[-1].name: arrays[-1]})

    assert_close(windows[-1], reference(net.model(y), net.feeds)[y])
    windows[-1][...] = 77
    assert (arrays[-1] == 77).all(), "it wrote between the elements of its output"


@pytest.mark.parametrize("axes", [[0, 1, 2, 3, 4], [2, 3, 4], [1, 2, 3]])
def test_long_sums_with_a_large_mean_stay_accurate(axes):
    net = Net()
    x = net.normal(1, 2, 101, 127, 131) + np.float32(1000.1)
    assert_close(run(net, net.ReduceMean(net.input(x), axes)), x.mean(tuple(axes), np.float64, keepdims=True), 1e-6)


def test_a_long_product_of_equal_terms_stays_accurate():
    net = Net()
    a, b = np.full((5, 100_003), 0.1, np.float32), np.full((100_003, 21), 0.7, np.float32)
    assert_close(run(net, net.MatMul(net.input(a), net.input(b))), a.astype(np.float64) @ b)


def test_float16_is_summed_in_a_wider_type():
    net = Net()
    x = (net.normal(3, 5000) + 100).astype(np.float16)
    result = run(net, net.ReduceMean(net.input(x), [1]))
    assert result.dtype == np.float16
    assert_close(result, x.mean(1, np.float64, keepdims=True), 2e-3)


def test_float64_keeps_its_precision():
    net = Net()
    check(
        net,
        net.Softmax(net.MatMul(net.input(net.normal(9, 33, dtype="float64")), net.normal(33, 21, dtype="float64"))),
        limit=1e-12,
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_reach_the_result(axis):
    net = Net()
    values = net.normal(37, 41)
    values[2, :] = values[:, 3] = -np.inf
    values[0, 0] = values[20, 17] = values[36, 40] = np.nan
    x = net.input(values)
    outputs = net.ReduceMax(x, [axis]), net.ReduceMin(x, [axis]), net.Max(x, 0.0), net.Min(0.0, x)
    results = run(net, *outputs, net.ArgMax(x, axis=axis), net.Softmax(x, axis=axis))
    with np.errstate(invalid="ignore"):
        powers = np.exp(values.astype(np.float64) - values.max(axis, keepdims=True))
    expected = [
        values.max(axis, keepdims=True),
        values.min(axis, keepdims=True),
        np.maximum(values, 0),
        np.minimum(values, 0),
        values.argmax(axis, keepdims=True),
        powers / powers.sum(axis, keepdims=True),
    ]
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_an_index_from_the_data_never_leaves_the_tensor():
    net = Net()
    x = net.input((4, 20))
    gathered = net.Gather(x, net.input(np.array([1, -1, 10**12, -(10**12)])))
    with pytest.raises(IndexError, match="out of range for a size of 4"):
        run(net, gathered)


def test_layer_norm_gives_its_statistics():
    net = Net()
    check(net, *net.LayerNormalization(net.input((3, 7, 20)), net.normal(20), axis=2, outputs=3))


@pytest.mark.parametrize("padding", ["zeros", "reflection"])
def test_grid_sample(padding):
    net = Net()
    check(net, net.GridSample(net.input((1, 3, 6, 7)), net.input((1, 5, 9, 2)), padding_mode=padding))


@pytest.mark.parametrize("seed", range(12))
def test_random_resizing(seed):
    net = Net(seed=seed)
    choose = net.random.choice
    mode = ["nearest", "linear", "cubic"][seed % 3]
    settings = {"coordinate_transformation_mode": choose(["half_pixel", "asymmetric", "pytorch_half_pixel"])}
    if mode == "nearest":
        settings["nearest_mode"] = choose(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    x = net.input((1, 2, *net.random.integers(6, 30, 2)))
    by_scale = net.Resize(x, None, [1.0, 1.0, *choose([0.5, 0.6, 0.7, 1.5, 2, 3], 2).tolist()], mode=mode, **settings)
    by_size = net.Resize(x, None, None, [1, 2, *net.random.integers(2, 50, 2)], mode=mode, **settings)
    check(net, by_scale, by_size)


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_in_old_operator_sets(operator, opset, mode):
    net = Net(opset=opset)
    check(net, net.node(operator, net.input((1, 2, 3, 4, 5)), [1.0, 1, 2, 3, 2], mode=mode))


@pytest.mark.parametrize("name", ["ReduceSum", "Softmax", "Erf"])
def test_large_tensors_are_shared_among_coarse_tasks(name):
    net = Net()
    x = net.input(np.zeros((1, 1, 1, 1, 1), np.float32), declared=(1, 3, 256, 256, 256))
    function, tensors = only_function(net, net.node(name, x))
    target = load_target("x86-avx2")
    scheduled = schedule_generic(function, [View.planar(tensor.shape, tensor.dtype) for tensor in tensors], target)
    native, stages, *_ = codegen.build(scheduled, target, "kernel")
    assert 64 <= max(stage.tasks for stage in stages) <= 4096
    assembly = native.inspect_source("asm")
    assert "%ymm" in assembly
    assert "expf" not in assembly and "erff" not in assembly


def test_only_functions_that_compute_addresses_need_planar_tensors():
    net = Net()
    x = net.input(np.ones((4, 5), np.int32))
    assert read_formulas(only_function(net, net.CumSum(x, 1))[0]) is None
    assert read_formulas(only_function(net, net.ArgMax(x))[0])
