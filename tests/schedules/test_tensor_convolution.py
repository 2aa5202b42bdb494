"""Convolutions on tensor cores, on ragged shapes with random legal knobs, against float64 on the emulator."""

import os

import pytest
from cases import OPERANDS, Builder
from cuda_cases import check

from voxc.ir.operators import Convolution, TransposedConvolution
from voxc.ir.scalar import Elementwise
from voxc.schedules.cuda.templates.tensor_convolution import TensorConvolution

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 4))))


@seeds
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_convolution(dtype, kind, seed):
    b = Builder(list(repr((dtype, kind.__name__, seed)).encode()), dtype)
    groups, channels, filters = map(
        b.pick, ([1, 1, 1, 2], [5, 8, 12, 16, 21, 32, 40, 72], [1, 5, 16, 20, 27, 32, 40, 72])
    )
    while True:
        operator = b.random_window(
            kind, (6, 9, 19), channels=groups * channels, filters=groups * filters, groups=groups
        )
        if operator.flops < 2e7:
            break
    y = x = b.input(b.normal(operator.input_shape))
    if b.pick([False, True]):
        y = b.activation(b.binary("add", y), Elementwise.of("leaky_relu", (0.01,)))
    y = b.window(operator, y)
    ending = b.pick(["none", "activation", "residual", "norm"])
    if ending == "residual":
        y = b.binary(b.pick(list(OPERANDS)), y, b.input(b.normal(y.shape)))
    elif ending == "activation":
        y = b.activation(b.binary("add", y))
    elif ending == "norm":
        y = b.norm(y)
    assert "tensor" in check(b, [y], [tensor for tensor in (x, y) if b.pick([True, True, False])], TensorConvolution)
