"""Any expression of single elements joins the kernel before it, through views too."""

import numpy as np
import pytest
from cuda_cases import GPU, run_emulated
from fused import checked
from models import Net, assert_close, reference

import voxc
from benchmarks.graphs import lower
from voxc.frontend.models import import_onnx

CHAINS = {
    "hard swish": lambda net, x: net.HardSwish(x),
    "mish": lambda net, x: net.Mish(x),
    "mish, taken apart": lambda net, x: net.Mul(x, net.Tanh(net.Softplus(x))),
    "division": lambda net, x: net.Div(x, 3.0),
    "from a constant": lambda net, x: net.Sub(1.0, net.Div(2.0, net.Add(net.Abs(x), 1.0))),
    "comparison": lambda net, x: net.Where(net.Greater(x, 0.5), net.Neg(x), net.Exp(x)),
    "its own mask": lambda net, x: net.Mul(x, net.Cast(net.Less(x, 0.0), to=1)),
    "a given mask": lambda net, x: net.Where(net.normal(24, 1, 1, 9) > 0, x, -1.0),
    "from libm": lambda net, x: net.Sinh(net.Atan(net.Pow(net.Sqrt(net.Abs(x)), 1.7))),
    "extremes": lambda net, x: net.Max(net.Min(x, net.normal(24, 1, 1, 1)), net.Softsign(x)),
    "logic": lambda net, x: net.Where(net.Xor(net.Less(x, 1.0), net.IsNaN(x)), net.Mod(x, 100.0, fmod=1), x),
    "many": lambda net, x: net.Selu(net.Celu(net.HardSigmoid(net.Reciprocal(net.Add(net.Erf(net.Sin(x)), 2.0))))),
}


def layer(net, dtype="float32"):
    return net.conv(net.input(net.normal(1, 8, 3, 4, 9, dtype=dtype)), 24)


@pytest.mark.parametrize("name", CHAINS)
def test_a_convolution_and_a_chain_are_one_kernel(name):
    net = Net()
    kernels = checked(net, CHAINS[name](net, layer(net)))
    assert [own[:4] for own in kernels] == ["copy", "conv", "copy"]


def test_the_chains_on_an_emulated_gpu():
    net = Net()
    model = net.model(*(chain(net, net.conv(net.input((1, 2, 2, 2, 9)), 24, 1)) for chain in CHAINS.values()))
    program = lower(import_onnx(model), GPU)
    assert len(program.run) == len(CHAINS)
    for actual, expected in zip(run_emulated(program, net.feeds.values()), reference(model, net.feeds).values()):
        assert_close(actual, expected)


@pytest.mark.parametrize("host", [lambda net, x: net.MaxPool(x, kernel_shape=[1]), lambda net, x: net.Trilu(x)])
def test_a_fused_expression_is_not_simplified_as_if_floats_were_real(host):
    net = Net()
    x = host(net, net.input(np.float32([[[np.inf, 1e30, np.nan, 1] * 4]])))
    y = net.Where(net.Equal(x, x), net.Add(net.Sub(net.Add(x, 3.0), x), net.Mul(x, 0.0)), -1.0)
    module = voxc.compile(net.model(y))
    assert len(module._manifest["kernels"]) == 1
    np.testing.assert_array_equal(module(*net.feeds.values()), [[[np.nan, 0, -1, 3] * 4]])


def mlp(net, x, width):
    y = net.LayerNormalization(x, net.normal(width), net.normal(width))
    y = net.Gelu(net.Add(net.MatMul(y, net.normal(width, 64) / width**0.5), net.normal(64)))
    return net.Add(x, net.Add(net.MatMul(y, net.normal(64, width) / 8), net.normal(width)))


@pytest.mark.parametrize("tokens", [(50,), (2, 21), (1, 3, 4, 5)])
def test_an_mlp_on_tokens_is_three_kernels(tokens):
    net = Net()
    norm, *layers = checked(net, mlp(net, net.input((*tokens, 24)), 24))
    assert norm == "row norm + multiply + add"
    assert layers == ["conv 24>64 1x1x1 + add + gelu", "conv 64>24 1x1x1 + add + add"]


def test_an_mlp_between_convolutions_moves_nothing():
    net = Net()
    tokens = net.Transpose(net.conv(net.input((2, 2, 3, 4, 5)), 24, 1), perm=[0, 2, 3, 4, 1])
    y = net.Conv(net.Transpose(mlp(net, tokens, 24), perm=[0, 4, 1, 2, 3]), net.normal(2, 24, 1, 1, 1))
    assert len(checked(net, y)) == 5


def test_attention_moves_nothing():
    net = Net()
    x = net.input((2, 20, 32))
    q, k, v = (
        net.Transpose(net.Reshape(net.MatMul(x, net.normal(32, 32) / 6), [2, 20, 4, 8]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    y = net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.35)), v)
    y = net.MatMul(net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [2, 20, 32]), net.normal(32, 32))
    linear = "conv 32>32 1x1x1"
    assert checked(net, y) == [*[linear] * 3, "attention", linear]


def test_a_prologue_serves_several_readers():
    net = Net()
    x = net.Relu(net.InstanceNormalization(net.input((1, 3, 3, 4, 5)), net.normal(3), net.normal(3)))
    y = net.Add(*(net.Conv(x, net.normal(2, 3, 1, 1, 1)) for _ in range(2)))
    fused = "normalise + relu + conv 3>2 1x1x1"
    assert checked(net, y) == ["statistics", fused, f"{fused} + add"]


def test_what_is_computed_twice_is_computed_once():
    net = Net()
    x = net.input((4, 9))
    assert checked(net, net.MatMul(net.Softmax(x), net.Transpose(net.Softmax(x)))).count("softmax") == 1


def test_layers_of_two_sizes_share_their_packed_weights():
    net = Net()
    weights = net.constant(net.normal(32, 32))
    model = net.model(*(net.MatMul(net.input((rows, 32)), weights) for rows in (960, 1920)))
    program = lower(import_onnx(model), voxc.target.load_target("x86-avx2"))
    assert (len(program.prepare), len(program.run)) == (1, 2)
    checked(net, *(output.name for output in model.graph.output))
