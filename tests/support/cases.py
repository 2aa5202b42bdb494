"""Seeded random layers, built as graphs and computed by PyTorch in float64."""

import contextlib
import dataclasses
import platform

import numpy as np
import torch
from guarded import run_guarded
from torch.nn import functional

from benchmarks.graphs import kernels_of, lower
from voxc.ir.graph import Graph, Node, Tensor
from voxc.ir.operators import Concat, Convolution, Norm, Pooling, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.ir.view import CHANNELS, order_along
from voxc.target import load_target
from voxc_runtime import ArgumentError
from voxc_runtime._system.host import cpu_features

LIMITS = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 2e-5, "float64": 1e-12, "network": 1e-4}

RELU, LEAKY = Elementwise.of("relu"), Elementwise.of("leaky_relu", (0.01,))
ACTIVATIONS = {
    Elementwise.of("relu"): torch.relu,
    Elementwise.of("leaky_relu", (0.01,)): lambda x: functional.leaky_relu(x, 0.01),
    Elementwise.of("leaky_relu", (1.5,)): lambda x: functional.leaky_relu(x, 1.5),
    Elementwise.of("elu", (0.7,)): lambda x: functional.elu(x, 0.7),
    Elementwise.of("silu"): functional.silu,
    Elementwise.of("sigmoid"): torch.sigmoid,
    Elementwise.of("tanh"): torch.tanh,
    Elementwise.of("clip", (-0.5, 2.0)): lambda x: x.clamp(-0.5, 2.0),
}
OPERANDS = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "prelu": lambda x, a: x.where(x >= 0, a * x),
}


def runnable(name):
    """Without AVX-512, its schedules still run: LLVM splits their vectors into AVX2's. Dot products have a twin."""
    target = load_target(name.removesuffix("-bf16"))
    target = target.in_bfloat16[0] if name.endswith("-bf16") else target
    if set(target.features) <= cpu_features():
        return target
    assert platform.machine() == "x86_64"
    avx2 = load_target("x86-avx2")
    return dataclasses.replace(
        target, cpu=avx2.cpu, features=avx2.features, bfloat16_dot=target.bfloat16_dot and "portable"
    )


TARGETS = ["x86-avx2", "x86-avx512"]


def assert_close(actual, expected, limit=LIMITS["float32"]):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    error = np.abs(actual.astype(np.float64) - expected).max() / max(np.abs(expected).max(), 1e-300)
    assert error <= limit, f"the error is {error:.2e}"


def assert_close_where_finite(actual, expected, limit=LIMITS["float32"]):
    """And elsewhere the same infinity, or a NaN."""
    expected = np.asarray(expected)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert_close(np.where(is_finite, actual, 0), np.where(is_finite, expected, 0), limit)


class Builder:
    """Makes a graph, and beside it the float64 value of each tensor."""

    def __init__(self, seed, dtype="float32"):
        self.random, self.dtype = np.random.default_rng(seed), dtype
        self.graph, self.values = Graph({}, {}, []), {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def normal(self, shape, scale=1.0, mean=0.0):
        return (self.random.standard_normal(shape) * scale + mean).astype(self.dtype)

    def spoilt(self, values, numbers=(np.nan, np.inf, -np.inf)):
        """With one to three of its elements replaced."""
        for _ in range(self.pick([1, 2, 3])):
            values.flat[self.random.integers(values.size)] = self.pick(numbers)
        return values

    def constant(self, values):
        tensor = Tensor(values.shape, self.dtype, values)
        self.values[tensor] = torch.from_numpy(values.astype(np.float64))
        return tensor

    def input(self, values):
        tensor = self.graph.inputs[f"x{len(self.graph.inputs)}"] = Tensor(values.shape, self.dtype)
        self.values[tensor] = torch.from_numpy(values.astype(np.float64))
        return tensor

    def add(self, operator, inputs, value):
        tensor = Tensor(tuple(value.shape), self.dtype)
        self.graph.nodes.append(Node(operator, inputs, [tensor]))
        self.values[tensor] = value
        return tensor

    def window(self, operator, x):
        if isinstance(operator, Pooling):
            return self.add(operator, [x], pool(operator, self.values[x]))
        fan_in = operator.group_channels * np.prod(operator.kernel)
        w = self.constant(self.normal(operator.weight_shape, fan_in**-0.5))
        return self.add(operator, [x, w], convolve(operator, self.values[x], self.values[w]))

    def conv(self, x, filters, kernel=3, **settings):
        pad = (kernel // 2,) * 3
        shape = {"batch": x.shape[0], "channels": x.shape[1], "volume": x.shape[2:]}
        return self.window(
            Convolution(**shape, filters=filters, kernel=(kernel,) * 3, before=pad, after=pad, **settings), x
        )

    def activation(self, x, operator=None):
        operator = operator or self.pick(list(ACTIVATIONS))
        return self.add(operator, [x], ACTIVATIONS[operator](self.values[x]))

    def binary(self, function, x, operand=None):
        operand = operand or self.constant(self.normal((1, x.shape[1], 1, 1, 1)))
        return self.add(
            Elementwise.of(function), [x, operand], OPERANDS[function](self.values[x], self.values[operand])
        )

    def norm(self, x):
        scale, bias = (self.constant(self.normal(x.shape[1])) for _ in range(2))
        value = self.values[x]
        value = (value - value.mean((2, 3, 4), True)) / (value.var((2, 3, 4), correction=0, keepdim=True) + 1e-5).sqrt()
        value = value * self.values[scale].view(-1, 1, 1, 1) + self.values[bias].view(-1, 1, 1, 1)
        return self.add(Norm(1e-5), [x, scale, bias], value)

    def random_window(self, window, sizes=(9, 12, 21), kernels=(1, 2, 3, 3, 3, 4, 5), **settings):
        while True:
            with contextlib.suppress(ArgumentError):
                kernel = tuple(self.pick(kernels) for _ in range(3))
                low = -2 if window is TransposedConvolution else 0
                most = [size // 2 + 1 if window is Pooling else size + 1 for size in kernel]
                return window(
                    batch=self.pick([1, 1, 2, 3]),
                    volume=tuple(int(self.random.integers(1, size + 1)) for size in sizes),
                    kernel=kernel,
                    stride=tuple(self.pick([1, 1, 1, 2, 2, 3]) for _ in range(3)),
                    dilation=tuple(self.pick([1, 1, 1, 2, 3]) for _ in range(3)),
                    before=tuple(int(self.random.integers(0, limit)) for limit in most),
                    after=tuple(int(self.random.integers(low, limit)) for limit in most),
                    **settings,
                )

    def random_knobs(self, template, kernel, target):
        while True:
            space = template.space(kernel, target)
            for name, options in space.items():
                if template.takes_any_count and type(options[0]) is int and self.pick([False, True]):
                    space[name] = range(1, max(options) + 1)
            knobs = template(**{name: self.pick(options) for name, options in space.items()})
            if knobs.is_legal(kernel, target):
                return knobs

    def finished(self, outputs, channels_last=()):
        ports = {f"y{number}": tensor for number, tensor in enumerate(outputs)}
        last = {name: tensor for name, tensor in (self.graph.inputs | ports).items() if tensor in channels_last}
        orders = {name: order_along(CHANNELS, len(tensor.shape)) for name, tensor in last.items()}
        return Graph(self.graph.inputs, ports, self.graph.nodes, orders)

    def lower(self, outputs, target, channels_last=(), template=None, algorithm="auto", precision="float32"):
        """With a template, every kernel that it applies to takes it, with random legal knobs."""
        graph = self.finished(outputs, channels_last)
        kernels = kernels_of(graph, target, precision) if template else []
        taken = [kernel for kernel in kernels if not template.refusal(kernel, target)]
        forced = {kernel: self.random_knobs(template, kernel, target) for kernel in taken}
        return lower(graph, target, algorithm=algorithm, forced=forced, precision=precision)

    def inputs(self):
        return [self.values[tensor].numpy().astype(self.dtype) for tensor in self.graph.inputs.values()]

    def check(self, outputs, target, channels_last=(), template=None, limit=None):
        """Compiles, runs between protected pages, compares, and returns the program."""
        program = self.lower(outputs, target, channels_last, template)
        for at_start in (False, True):
            for actual, tensor in zip(run_guarded(program, target, self.inputs(), at_start), outputs, strict=True):
                assert_close(actual, self.values[tensor], limit or LIMITS[self.dtype])
        return program


def builder(*labels):
    return Builder(list(repr(labels).encode()))


def concat(b, tensors, axis=1):
    return b.add(Concat(axis), tensors, torch.cat([b.values[tensor] for tensor in tensors], axis))


def up(b, x, filters, groups=1):
    shape = {"batch": x.shape[0], "channels": x.shape[1], "volume": x.shape[2:], "groups": groups}
    return b.window(TransposedConvolution(**shape, filters=filters, kernel=(2, 2, 2), stride=(2, 2, 2)), x)


def _padding(before, after):
    return [size for pair in zip(before[::-1], after[::-1], strict=True) for size in pair]


def convolve(operator, x, w):
    stride, dilation, groups = operator.stride, operator.dilation, operator.groups
    padding = _padding(operator.before, operator.after)
    if isinstance(operator, TransposedConvolution):
        whole = functional.conv_transpose3d(x, w, None, stride, 0, 0, groups, dilation)
        whole = functional.pad(whole, _padding((0, 0, 0), [max(-size, 0) for size in operator.after]))
        return whole[(..., *(slice(a, a + n) for a, n in zip(operator.before, operator.out_volume, strict=True)))]
    mode = {"zeros": "constant", "edge": "replicate", "wrap": "circular"}.get(operator.padding_mode, "reflect")
    return functional.conv3d(functional.pad(x, padding, mode), w, None, stride, 0, dilation, groups)


def pool(operator, x):
    def taps(padded, beyond):
        """Every window, with its taps on the last three axes."""
        padded = functional.pad(padded, _padding((0, 0, 0), operator.stride), value=beyond)
        for axis in range(3):
            padded = padded.unfold(2 + axis, operator.reach[axis], operator.stride[axis])
        (d, h, w), (a, b, c) = operator.out_volume, operator.dilation
        return padded[:, :, :d, :h, :w, ::a, ::b, ::c]

    padding = _padding(operator.before, operator.after)
    if operator.kind == "max":
        return taps(functional.pad(x, padding, value=-np.inf), -np.inf).amax((5, 6, 7))
    counted = functional.pad(torch.ones_like(x), padding, value=float(operator.count_padding))
    return taps(functional.pad(x, padding), 0).sum((5, 6, 7)) / taps(counted, 0).sum((5, 6, 7))
