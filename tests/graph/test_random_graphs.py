"""Seeded graphs of layers, views and scalar operators, with shared tensors, against ONNX Runtime."""

import math
import os
import random

import pytest
from cases import TARGETS
from fused import checked
from models import Net


class Draw:
    """Each method takes a tensor and its shape, and gives another pair, or None where it does not apply."""

    def __init__(self, seed):
        self.net, self.random = Net(seed=seed), random.Random(seed)
        shape = (self.random.choice([1, 2]), self.random.choice([3, 16, 20]), *self.random.sample([1, 2, 4, 6], 3))
        self.tensors = [(self.net.input(shape), shape)]

    def conv(self, x, shape):
        if 3 <= len(shape) <= 5 and shape[1] < 64:
            filters, kernel = self.random.choice([2, 16, shape[1]]), self.random.choice([1, 3])
            weights = self.net.normal(filters, shape[1], *[kernel] * len(shape[2:]))
            pads, bias = [kernel // 2] * 2 * len(shape[2:]), self.net.normal(filters)
            return self.net.Conv(x, weights / weights[0].size ** 0.5, bias, pads=pads), (shape[0], filters, *shape[2:])

    def linear(self, x, shape):
        return self.net.MatMul(x, self.net.normal(shape[-1], 16) / shape[-1] ** 0.5), (*shape[:-1], 16)

    def pool(self, x, shape):
        if 3 <= len(shape) <= 5:
            return self.net.MaxPool(x, kernel_shape=[3] * len(shape[2:]), pads=[1] * 2 * len(shape[2:])), shape

    def norm(self, x, shape):
        if len(shape) >= 3 and math.prod(shape[2:]) >= 8:
            return self.net.InstanceNormalization(x, *self.net.normal(2, shape[1]), epsilon=0.1), shape

    def permute(self, x, shape):
        axes = list(range(len(shape)))
        usual = [axes[:1] + axes[2:] + axes[1:2], axes[:1] + axes[1:][-1:] + axes[1:-1]]
        order = self.random.choice([*usual, self.random.sample(axes, len(axes))])
        return self.net.Transpose(x, perm=order), tuple(shape[axis] for axis in order)

    def reshape(self, x, shape):
        at = self.random.randrange(len(shape))
        parts = [(shape[at] // 2, 2) if shape[at] % 2 == 0 else (1, shape[at]), (math.prod(shape[at : at + 2]),)]
        new = self.random.choice(
            [(*shape[:at], *parts[0], *shape[at + 1 :]), (*shape[:at], *parts[1], *shape[at + 2 :])]
        )
        return self.net.Reshape(x, list(new)), new

    def unary(self, x, shape):
        return self.net.node(self.random.choice(["Relu", "Sigmoid", "HardSwish", "Abs", "Neg", "Tanh"]), x), shape

    def binary(self, x, shape):
        others = [name for name, own in self.tensors if own == shape]
        constant = self.net.normal(*(self.random.choice([1, 1, size]) for size in shape))
        pair = self.random.sample([x, self.random.choice([*others, constant])], 2)
        return self.net.node(self.random.choice(["Add", "Sub", "Mul", "Max"]), *pair), shape

    def centre(self, x, shape):
        return self.net.Sub(x, self.net.ReduceMean(self.net.Mul(x, 0.5), [self.axis(shape)])), shape

    def concat(self, x, shape):
        other, axis = self.random.choice([name for name, own in self.tensors if own == shape]), self.axis(shape)
        return self.net.Concat(x, other, axis=axis), (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])

    def axis(self, shape):
        return self.random.choice([min(1, len(shape) - 1), self.random.randrange(len(shape))])

    def outputs(self, count):
        steps = [*[self.conv, self.permute, self.reshape, self.unary] * 2, *[self.binary] * 4]
        steps += [self.linear, self.pool, self.norm, self.centre, self.concat]
        while len(self.tensors) <= count:
            if made := self.random.choice(steps)(*self.random.choice(self.tensors[-1:] * 4 + self.tensors[-3:])):
                self.tensors.append(made)
        return list(dict.fromkeys(name for name, _ in [self.tensors[-1], *self.random.sample(self.tensors[1:], 2)]))


@pytest.mark.parametrize("seed", range(4 * int(os.environ.get("VOXC_TEST_SEEDS", 4))))
def test_a_random_graph(seed):
    draw = Draw(seed)
    checked(draw.net, *draw.outputs(16), target=TARGETS[seed % 2])
