"""What the graph passes fold, fuse and leave out, and that the numbers stay right."""

import pytest
from cases import ACTIVATIONS, LEAKY, LIMITS, RELU, Builder, concat, runnable, up

from voxc.ir.operators import Pooling, Reshape
from voxc.ir.scalar import Elementwise


def start(channels=16, volume=(5, 6, 9), batch=1):
    b = Builder(0)
    return b, b.input(b.normal((batch, channels, *volume)))


def kernels(b, *outputs, channels_last=()):
    program = b.check(list(outputs), runnable("x86-avx2"), channels_last, limit=LIMITS["network"])
    return [step.summary.operator for step in program.run]


@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_folds_into_the_weights(transposed):
    b, x = start()
    y = up(b, x, 12, groups=2) if transposed else b.conv(x, 12, groups=2)
    y = b.activation(b.binary("add", b.binary("multiply", b.binary("add", y))), RELU)
    (kernel,) = kernels(b, y, channels_last=[x, y])
    assert kernel.endswith("+ add + relu")
    assert "multiply" not in kernel


@pytest.mark.parametrize("swapped", [False, True])
def test_a_residual_block_is_its_convolutions(swapped):
    b, x = start()
    body = b.conv(b.activation(b.conv(x, 16), RELU), 16)
    y = b.activation(b.binary("add", *((x, body) if swapped else (body, x))), RELU)
    assert kernels(b, y, channels_last=[x, y]) == ["conv 16>16 3x3x3 + relu", "conv 16>16 3x3x3 + add + relu"]


def test_a_residual_that_comes_later_is_waited_for():
    b, x = start()
    early, late = b.conv(x, 16), b.conv(x, 16, 1)
    y = b.binary("subtract", early, late)
    assert kernels(b, y, channels_last=[x, y]) == ["conv 16>16 1x1x1", "conv 16>16 3x3x3 + subtract"]


def test_a_tensor_with_two_readers_keeps_its_value():
    b, x = start()
    plain = b.conv(x, 16)
    assert kernels(b, plain, b.activation(plain, RELU), channels_last=[x, plain])[1:] == ["relu"]


def test_a_long_chain_of_activations():
    b, x = start()
    y = b.conv(x, 16, 1)
    for operator in [*ACTIVATIONS, *ACTIVATIONS]:
        y = b.binary("add", b.activation(y, operator))
    assert len(kernels(b, y)) == 1
    for _ in range(40):
        y = b.binary("add", b.activation(y, LEAKY))
    assert len(kernels(b, y)) == 2


@pytest.mark.parametrize("channels", [3, 16])
def test_a_long_prologue(channels):
    b, x = start(channels)
    y = x
    for operator in (LEAKY, Elementwise.of("clip", (-0.5, 2.0))):
        y = b.activation(b.binary("prelu", b.binary("add", y)), operator)
    y = b.conv(y, channels)
    assert len(kernels(b, y, channels_last=[x, y] if channels > 3 else [])) == 1


def test_a_norm_between_convolutions_costs_no_pass():
    b, x = start(batch=2)
    y = b.conv(b.activation(b.norm(b.binary("add", b.conv(x, 24))), LEAKY), 16)
    expected = ["conv 16>24 3x3x3 + statistics", "normalise + leaky_relu + conv 24>16 3x3x3"]
    assert kernels(b, y, channels_last=[x, y]) == expected


def test_a_bias_stays_where_something_besides_the_norm_reads_it():
    b, x = start()
    biased = b.binary("add", b.conv(x, 16))
    assert kernels(b, biased, b.norm(biased), channels_last=[x, biased])[0] == "conv 16>16 3x3x3 + add + statistics"


@pytest.mark.parametrize("widths", [(16, 8), (3, 2), (13, 5)])
def test_a_skip_connection_is_not_copied(widths):
    b, x = start(channels=2, volume=(4, 6, 10), batch=2)
    skip = b.conv(x, widths[0])
    pooling = Pooling(batch=2, channels=widths[0], volume=x.shape[2:], kernel=(2, 2, 2), stride=(2, 2, 2), kind="max")
    y = b.conv(concat(b, [up(b, b.window(pooling, skip), widths[1]), skip]), 3, 1)
    assert "copy" not in kernels(b, y)


def test_what_cannot_be_a_slice_is_copied():
    b, x = start(channels=3)
    feature = b.conv(x, 9)
    inner = concat(b, [feature, feature, x, b.constant(b.normal(x.shape))])
    y = b.conv(concat(b, [inner, b.conv(inner, 8), feature]), 4, 1)
    assert kernels(b, y).count("copy") == 4


@pytest.mark.parametrize("axis", [0, 2, 4])
def test_concatenation_along_other_axes(axis):
    b, x = start()
    y = b.norm(concat(b, [b.norm(b.conv(x, 16)), x], axis))
    assert len(kernels(b, y)) >= 4


def test_a_reshape_sees_planar_order():
    b, x = start()
    wide = b.conv(x, 16)
    flat = b.add(Reshape(), [wide], b.values[wide].reshape(16, -1))
    assert kernels(b, b.activation(flat, RELU), flat, channels_last=[x])[1:] == ["copy", "relu"]


def test_a_reshape_of_large_channels_has_no_gaps():
    b, x = start(channels=8, volume=(16, 32, 32))
    active = b.activation(x, RELU)
    flat = b.add(Reshape(), [active], b.values[active].reshape(4, -1))
    assert kernels(b, b.conv(b.add(Reshape(), [flat], b.values[flat].reshape(1, 4, 32, 32, 32)), 2, 1))[0] == "relu"


def test_outputs_that_no_kernel_computes():
    b, x = start()
    y = b.conv(x, 4)
    assert kernels(b, x, y, y, b.constant(b.normal((2, 3)))).count("copy") == 3


def test_large_planar_channels_are_staggered():
    b, x = start(channels=2, volume=(16, 32, 32), batch=2)
    y = b.conv(b.norm(b.conv(x, 3)), 2)
    program = b.check([y], runnable("x86-avx2"))
    between = program.run[0].writes[0].buffer
    assert between.size > 4 * 2 * 3 * 16 * 32 * 32
