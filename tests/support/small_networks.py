"""Whole networks that are small enough to emulate, as ONNX models with their inputs and float64 results."""

import numpy as np
import torch
from models import Net
from torch.nn import functional


class _Both:
    """Each value is a pair: its name in the model, and what PyTorch makes of it in float64."""

    def __init__(self, shape):
        self.net = Net()
        self.input = (self.net.input(shape), torch.from_numpy(self.net.feeds["x"]).double())

    def apply(self, operator, function, x, *arrays, **attributes):
        value = function(x[1], *(torch.from_numpy(array).double() for array in arrays))
        return self.net.node(operator, x[0], *arrays, **attributes), value

    def weights(self, *shape):
        return self.net.normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))

    def conv(self, x, filters, kernel, pad):
        rank = x[1].ndim - 2
        convolve = getattr(functional, f"conv{rank}d")
        arrays = self.weights(filters, x[1].shape[1], *[kernel] * rank), self.net.normal(filters)
        return self.apply("Conv", lambda *own: convolve(*own, padding=pad), x, *arrays, pads=[pad] * 2 * rank)

    def pool(self, x, kind):
        rank = x[1].ndim - 2
        pool = getattr(functional, f"{'max' if kind == 'Max' else 'avg'}_pool{rank}d")
        return self.apply(f"{kind}Pool", lambda own: pool(own, 2), x, kernel_shape=[2] * rank, strides=[2] * rank)

    def batch_norm(self, x):
        scale, bias, mean, root = (self.net.normal(x[1].shape[1]) for _ in range(4))

        def normalise(own, scale, bias, mean, variance):
            return functional.batch_norm(own, mean, variance, scale, bias)

        return self.apply("BatchNormalization", normalise, x, scale, bias, mean, root**2 + 1)

    def linear(self, x, features):
        arrays = self.weights(features, x[1].shape[1]), self.net.normal(features)
        return self.apply("Gemm", functional.linear, x, *arrays, transB=1)

    def finished(self, y):
        return self.net.model(y[0]), self.net.feeds["x"], y[1].numpy()


def lenet():
    both = _Both((2, 1, 28, 28))
    y = both.pool(both.apply("Relu", torch.relu, both.conv(both.input, 6, 5, 2)), "Max")
    y = both.pool(both.apply("Tanh", torch.tanh, both.conv(y, 16, 5, 0)), "Average")
    y = both.apply("Flatten", lambda own: own.flatten(1), both.batch_norm(y))
    y = both.apply("Sigmoid", torch.sigmoid, both.linear(y, 120))
    y = both.apply("LeakyRelu", functional.leaky_relu, both.linear(y, 84))
    return both.finished(both.linear(y, 10))


def unet():
    both = _Both((1, 1, 6, 10, 14))
    skip = both.apply("Relu", torch.relu, both.batch_norm(both.conv(both.input, 9, 3, 1)))
    y = both.conv(both.pool(skip, "Max"), 18, 3, 1)

    def normalise(own, scale, bias):
        return functional.instance_norm(own, weight=scale, bias=bias)

    y = both.apply("InstanceNormalization", normalise, y, both.net.normal(18), both.net.normal(18))
    y = both.apply("LeakyRelu", functional.leaky_relu, y)
    arrays = both.weights(18, 9, 2, 2, 2), both.net.normal(9)
    y = both.apply("ConvTranspose", lambda *own: functional.conv_transpose3d(*own, 2), y, *arrays, strides=[2] * 3)
    y = both.net.Concat(skip[0], y[0], axis=1), torch.cat([skip[1], y[1]], 1)
    y = both.apply("Relu", torch.relu, both.conv(y, 9, 3, 1))
    return both.finished(both.conv(y, 3, 1, 0))
