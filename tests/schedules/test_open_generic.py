"""Generic kernels, each compiled once and run at several sizes between protected pages."""

import math
import os

import numpy as np
import pytest
import torch
from cases import TARGETS, assert_close, builder, runnable
from cuda_cases import GPU, emulated
from open_cases import runner
from torch.nn import functional
from tvm import te, topi

from benchmarks.graphs import build_module, lower
from voxc.codegen import llvm
from voxc.codegen.affine import affine
from voxc.codegen.formulas import Axis, substitute
from voxc.graph.expand import generic
from voxc.ir import formulas
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.operators import Permute, Pooling, Reshape, Window
from voxc.ir.scalar import Elementwise
from voxc.ir.sizes import OpenSizes, at_sizes, evaluate, named
from voxc.ir.view import CHANNELS, View, order_along
from voxc.schedules.cpu import schedule_generic
from voxc.te_ops.open_sizes import size_of
from voxc.te_ops.stages import index, unravel

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 1))))
NAMES = {name: named(name, size) for name, size in {"N": 1, "D": 12, "H": 20, "W": 40}.items()}
N, D, H, W = NAMES.values()
SHAPE = (N, 19, D, H, W)
OVERLAPPING = {"kernel": (3, 2, 3), "stride": (2, 2, 1), "before": (1, 1, 1), "after": (1, 1, 1)}
MAXIMA = Pooling(batch=N, channels=19, volume=(D, H, W), kind="max", **OVERLAPPING)
MEANS = Pooling(batch=N, channels=19, volume=(D, H, W), kind="average", ceil_mode=True, **OVERLAPPING)
COLUMNS = Window(batch=N, channels=19, volume=(D, H, W), kernel=(1, 1, 3), before=(0, 0, 1), after=(0, 0, 1))


def function_of(formula, *shapes):
    inputs = [te.placeholder([index(size) for size in shape], "float32") for shape in shapes]
    result = formula(*inputs)
    return te.create_prim_func([*inputs, result], index_dtype_override="int64"), tuple(map(size_of, result.shape))


class Net:
    def __init__(self):
        self.inputs, self.nodes = {}, []

    def input(self, shape=SHAPE):
        return self.inputs.setdefault(f"x{len(self.inputs)}", Tensor(shape, "float32"))

    def add(self, operator, inputs, shape=None, dtype="float32"):
        self.nodes.append(Node(operator, inputs, [Tensor(shape or inputs[0].shape, dtype)]))
        return self.nodes[-1].outputs[0]

    def topi(self, formula, *inputs):
        function, shape = function_of(formula, *(tensor.shape for tensor in inputs))
        return self.add(generic("topi", function), inputs, shape)


def adjoint(forward):
    def gradient(x, of_result):
        return torch.autograd.grad(forward(x.requires_grad_()), x, of_result)[0]

    return gradient


def unfolded(x):
    return functional.pad(x, (1, 1)).unfold(4, 3, 1).movedim(-1, 2)[:, :, None, None]


def max_pool(x, **settings):
    return functional.max_pool3d(x, MAXIMA.kernel, MAXIMA.stride, 1, **settings)


def avg_pool(x):
    def sums(values):
        return functional.avg_pool3d(functional.pad(values, (1,) * 6), MEANS.kernel, MEANS.stride, 0, True, True, 1)

    d, h, w = at_sizes(MEANS.out_volume, dict(zip("DHW", x.shape[2:])))
    return (sums(x) / sums(torch.ones_like(x)).clamp(min=1))[:, :, :d, :h, :w]


def indices(net):
    x = net.input()
    return net.add(
        formulas.MaxIndices(MAXIMA), [x, net.add(MAXIMA, [x], MAXIMA.output_shape)], MAXIMA.output_shape, "int64"
    )


def unpooled(net):
    places, gradient = indices(net), net.input(MAXIMA.output_shape)
    flat = [net.add(Reshape(), [own], (own.size,), own.dtype) for own in (gradient, places)]
    return net.add(
        Reshape(), [net.add(formulas.Unpool((N, 19), (False,) * 3, False), flat, (math.prod(SHAPE),))], SHAPE
    )


def max_gradient(net):
    places = indices(net)
    return net.add(formulas.MaxGradient(MAXIMA), [net.input(MAXIMA.output_shape), places], SHAPE)


def gradient_by(operator, shape):
    def build(net):
        net.input()
        return net.add(operator, [net.input(shape)], SHAPE)

    return build


def flattened(net):
    x = net.topi(lambda x: topi.flip(x, 3), net.input())
    x = net.add(Reshape(), [net.add(Permute((0, 1, 3, 2, 4)), [x], (N, 19, H, D, W))], (N, 19 * H * D * W))
    return net.add(Elementwise.of("relu"), [x])


def unary(formula):
    return lambda net: net.topi(formula, net.input())


def adaptive(x):
    return functional.adaptive_avg_pool3d(x, (1, 3, 5))


CASES = {
    "softmax over channels": (unary(lambda x: topi.nn.softmax(x, 1)), lambda x: x.softmax(1)),
    "softmax over the width": (unary(lambda x: topi.nn.softmax(x, 4)), lambda x: x.softmax(4)),
    "sum of each channel": (unary(lambda x: topi.sum(x, (2, 3, 4), True)), lambda x: x.sum((2, 3, 4), True)),
    "maximum over scattered axes": (unary(lambda x: topi.max(x, (0, 1, 2, 4))), lambda x: x.amax((0, 1, 2, 4))),
    "product": (
        lambda net: net.topi(lambda a, b: topi.matmul(a, b, transp_b=True), net.input((D, W)), net.input((H, W))),
        lambda a, b: a @ b.mT,
    ),
    "product along rows": (
        lambda net: net.topi(topi.matmul, net.input((D, H * 9)), net.input((H * 9, W))),
        torch.matmul,
    ),
    "scan": (unary(lambda x: topi.cumsum(topi.negative(x), 3)), lambda x: -x.cumsum(3)),
    "flatten": (flattened, lambda x: x.flip(3).transpose(2, 3).flatten(1).relu()),
    "pad": (
        lambda net: net.add(
            formulas.Pad((0, 0, 1, 0, 2)), [net.input(), Tensor.constant(1.5, "float32")], (N, 19, D + 1, H, W + 5)
        ),
        lambda x: functional.pad(x, (2, 3, 0, 0, 1, 0), value=1.5),
    ),
    "indices": (indices, lambda x: max_pool(x, return_indices=True)[1]),
    "max gradient": (max_gradient, adjoint(max_pool)),
    "unpool": (unpooled, adjoint(max_pool)),
    "average gradient": (gradient_by(formulas.AverageGradient(MEANS, None), MEANS.output_shape), adjoint(avg_pool)),
    "adaptive": (lambda net: net.add(formulas.AdaptiveAverage(), [net.input()], (N, 19, 1, 3, 5)), adaptive),
    "adaptive gradient": (gradient_by(formulas.AdaptiveAverageGradient(), (N, 19, 1, 3, 5)), adjoint(adaptive)),
    "vol2col": (lambda net: net.add(formulas.Vol2Col(COLUMNS), [net.input()], (N, 19, 1, 1, 3, D, H, W)), unfolded),
    "col2vol": (gradient_by(formulas.Col2Vol(COLUMNS), (N, 19, 1, 1, 3, D, H, W)), adjoint(unfolded)),
}


def check_case(name, seed, target):
    b, net, (build, reference) = builder(name, seed), Net(), CASES[name]
    channels_last = (list(CASES).index(name) + seed) % 2 == 0
    ports = {"y": build(net)}
    volumes = [port for port, tensor in (net.inputs | ports).items() if len(tensor.shape) == 5 and channels_last]
    graph = Graph(
        net.inputs, ports, net.nodes, dict.fromkeys(volumes, order_along(CHANNELS, 5)), sizes=OpenSizes(NAMES)
    )
    target = target or runnable(b.pick(TARGETS))
    run = runner(lower(graph, target), target)
    drawn = [[int(b.random.integers(1, most)) for most in (4, 8, 24, widest)] for widest in (4, 16, 80)]
    for number, values in enumerate([(1, 1, 1, 1), *drawn]):
        sizes = dict(zip(NAMES, values))
        inputs = [b.normal(at_sizes(tensor.shape, sizes)) for tensor in net.inputs.values()]
        (result,) = run(inputs, number % 2 == channels_last, sizes)
        assert_close(result, reference(*(torch.from_numpy(own).double() for own in inputs)).detach())


@seeds
@pytest.mark.parametrize("name", CASES)
def test_one_kernel_at_any_size(name, seed):
    check_case(name, seed, None)


@seeds
@pytest.mark.parametrize("name", ["sum of each channel", "scan", "flatten"])
def test_one_kernel_at_any_size_on_a_gpu(name, seed):
    check_case(name, seed, GPU)


def test_a_gpu_takes_64_bits_where_an_index_would_overflow():
    """The products pass 2^31 long before any tensor does, and are negative in the first row."""

    def formula(x):
        return te.compute(x.shape, lambda h, w: ((h * 2 - 1) * (w + 1) * index(W) * 9973) // index(H) + w % index(H))

    net = Net()
    function, shape = function_of(formula, (H, W))
    y = net.add(generic("topi", function), [net.input((H, W))], shape, "int64")
    with emulated():
        module = build_module(
            lower(Graph(net.inputs, {"y": y}, net.nodes, sizes=OpenSizes({"H": H, "W": W})), GPU), GPU
        )
    for height, width in [(1, 1), (7, 125), (7, 140), (3, 5000)]:
        h, w = np.indices((height, width), np.int64)
        expected = (h * 2 - 1) * (w + 1) * width * 9973 // height + w % height
        np.testing.assert_array_equal(module(np.zeros((height, width), np.float32)), expected)


def test_a_long_open_sum_is_shared_among_tasks_and_stays_in_vectors():
    function, shape = function_of(lambda x: topi.sum(x, (2, 3, 4)), (N, 2, D, H, W))
    target, views = runnable("x86-avx2"), [View.planar(own, "float32") for own in ((N, 2, D, H, W), shape)]
    native, stages, *_ = llvm.build(schedule_generic(function, views, target), target, "kernel")
    assert evaluate(stages[0].tasks, {"D": 2048, "H": 1024, "W": 1024}) >= 64
    assert "%ymm" in native.inspect_source("asm")


@pytest.mark.parametrize("seed", range(20))
def test_a_simplified_index_has_the_same_values(seed):
    b = builder(seed)
    factors = [D, H, W, 2, 3]

    def shape():
        b.random.shuffle(factors)
        return [math.prod(factors[:2]), factors[2], math.prod(factors[3:])]

    axes, other = [Axis.new("axis", extent) for extent in shape()], shape()
    flat = (axes[0].variable * axes[1].extent + axes[1].variable) * axes[2].extent + axes[2].variable
    extents, places = {axis.variable: axis.extent for axis in axes}, unravel(flat, other)
    assert affine(View.planar(other, "").offset(places), extents) == affine(flat, extents)

    offset = View.in_order(other, (2, 0, 1), "").offset(places) // b.pick(factors) + (5 - flat * 2) % b.pick(factors)
    sizes = {name: int(b.random.integers(1, 6)) for name in NAMES}
    for _ in range(10):
        at = {axis.variable: index(int(b.random.integers(evaluate(axis.extent, sizes)))) for axis in axes}
        before, after = (size_of(substitute(own, at)) for own in (offset, affine(offset, extents).expression))
        assert evaluate(before, sizes) == evaluate(after, sizes)
