"""A pointwise layer inside the depthwise one that reads it."""

import os
from dataclasses import replace

import numpy as np
import pytest
from cases import OPERANDS, RELU, TARGETS, Builder, assert_close, builder, runnable
from open_cases import check_open, opened
from test_templates import templates_used
from tuning import HOST

from benchmarks.graphs import kernels_of
from voxc.autotune.candidate import build_reference
from voxc.graph import chains
from voxc.ir.arrangement import Arrangement
from voxc.ir.operators import Convolution, Permute, TransposedConvolution
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc.records.codec import decode, encode
from voxc.schedules.cpu.templates.expanded_depthwise import ExpandedDepthwise
from voxc.target import load_target

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("VOXC_TEST_SEEDS", 4))))
JOINED = ExpandedDepthwise.name


@pytest.fixture
def small_ones_too(monkeypatch):
    monkeypatch.setattr(chains, "_pays", lambda *_: True)


def random_pair(b):
    filters = b.pick([16, 27, 40, 70])
    window = b.random_window(Convolution, (7, 9, 30), channels=filters, filters=filters, groups=filters)
    window = replace(window, dilation=(1, 1, 1))
    x = b.input(b.normal((window.batch, b.pick([16, 19, 24, 70]), *window.volume)))
    y = b.conv(x, filters, 1)
    if b.pick([False, True, True]):
        y = b.activation(b.binary("add", y))
    y = b.window(window, y)
    ending = b.pick(["none", "activation", "residual", "norm"])
    if ending == "norm" and np.prod(y.shape[2:]) >= 8:
        y = b.norm(y)
    elif ending == "residual":
        y = b.binary(b.pick(list(OPERANDS)), y, b.input(b.normal(y.shape)))
    elif ending == "activation":
        y = b.activation(b.binary("add", y))
    return x, y


@seeds
@pytest.mark.parametrize("target", TARGETS)
def test_random_pairs(small_ones_too, target, seed):
    b = builder("chain", target, seed)
    x, y = random_pair(b)
    assert JOINED in templates_used(b.check([y], runnable(target), [x, y], ExpandedDepthwise))


@seeds
def test_random_pairs_at_open_sizes(small_ones_too, seed):
    b = builder("open chain", seed)
    x, y = random_pair(b)
    program = check_open(b, [y], runnable(TARGETS[seed % 2]), [x, y], ExpandedDepthwise)
    assert JOINED in templates_used(program)


def depthwise(b, x, **settings):
    return b.conv(x, x.shape[1], groups=x.shape[1], **settings)


def transposed(b, x):
    layer = TransposedConvolution(batch=2, channels=16, filters=32, volume=x.shape[2:], kernel=(1, 1, 1))
    return [depthwise(b, b.window(layer, x))]


def permuted(b, x):
    wide = b.conv(x, 32, 1)
    return [depthwise(b, b.add(Permute((0, 1, 4, 3, 2)), [wide], b.values[wide].permute(0, 1, 4, 3, 2)))]


def gated(b, x, shape):
    return [depthwise(b, b.binary("multiply", b.conv(x, 32, 1), b.input(b.normal(shape))))]


OTHER_PAIRS = {
    "transposed": (transposed, False),
    "gated by sample": (lambda b, x: gated(b, x, (2, 32, 1, 1, 1)), True),
    "gated by voxel": (lambda b, x: gated(b, x, (1, 1, 5, 5, 5)), False),
    "permuted": (permuted, False),
    "an output between": (lambda b, x: [wide := b.conv(x, 32, 1), depthwise(b, wide)], False),
    "two readers": (lambda b, x: [b.binary("add", depthwise(b, wide := b.conv(x, 32, 1)), wide)], False),
    "a norm between": (lambda b, x: [depthwise(b, b.norm(b.conv(x, 32, 1)))], False),
    "strided": (lambda b, x: [depthwise(b, b.conv(x, 32, 1, stride=(1, 2, 2)))], False),
    "dilated": (lambda b, x: [depthwise(b, b.conv(x, 32, 1), dilation=(1, 1, 2))], False),
    "grouped": (lambda b, x: [b.conv(b.conv(x, 32, 1), 32, groups=16)], False),
}


@pytest.mark.parametrize("name", OTHER_PAIRS)
def test_which_pairs_join(small_ones_too, name):
    b, (make, joins) = Builder(0), OTHER_PAIRS[name]
    outputs = make(b, x := b.input(b.normal((2, 16, 5, 5, 5))))
    assert (JOINED in templates_used(b.check(outputs, runnable(TARGETS[0]), [x, *outputs]))) == joins


def bottleneck(b, channels, filters, volume, stride):
    x = b.input(b.normal((1, channels, *volume)))
    y = depthwise(b, b.activation(b.conv(x, filters, 1), RELU), stride=(1, stride, stride))
    return b.finished([y], [x, y]), y


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("channels", "volume", "stride", "kernels"),
    [(16, (12, 60, 60), 2, 1), (16, (4, 20, 20), 2, 2), (128, (12, 48, 48), 1, 2)],
)
def test_only_a_large_tensor_that_is_cheap_to_compute_is_spared(target, channels, volume, stride, kernels):
    graph, _ = bottleneck(Builder(0), channels, 96, volume, stride)
    assert len(kernels_of(graph, load_target(target))) == kernels


@pytest.mark.parametrize("target", TARGETS)
def test_a_small_volume_of_many_channels_still_has_tasks_for_many_cores(small_ones_too, target):
    target = load_target(target)
    (kernel,) = kernels_of(bottleneck(Builder(0), 128, 320, (16, 14, 14), 1)[0], target)
    assert ExpandedDepthwise.default(kernel, target).estimate(kernel, target).tasks >= 128


@pytest.mark.parametrize(("stride", "kernels"), [(2, 1), (1, 2)])
def test_at_open_sizes_only_a_strided_pair_joins(stride, kernels):
    graph, target = bottleneck(Builder(0), 16, 96, (12, 60, 60), stride)[0], load_target("x86-avx512")
    assert [len(kernels_of(own, target)) for own in (graph, opened(graph))] == [1, kernels]


def test_an_arrangement_joins_a_small_pair_and_a_profile_counts_both_layers():
    b = Builder(0)
    graph, y = bottleneck(b, 16, 32, (2, 6, 10), 2)
    module = compile_graph(graph, Options(arrangement=Arrangement(expansions="all")))
    assert_close(module(*b.inputs()), b.values[y])
    (kernel,) = module._manifest["kernels"]
    assert kernel["operator"] == "conv 16>32 1x1x1 + relu + conv 32>32 3x3x3 groups 32 stride 1x2x2"
    assert kernel["flops"] == 2 * 32 * (16 * 120 + 27 * 30)
    assert kernel["written_bytes"] == 4 * 32 * 30


def test_a_joined_kernel_can_be_tuned_and_recorded(small_ones_too):
    (kernel,) = kernels_of(bottleneck(Builder(0), 16, 32, (2, 6, 10), 2)[0], HOST)
    assert kernel.expansion and decode(encode(kernel)) == kernel
    assert {own["dtype"] for own in build_reference(kernel, HOST).manifest["inputs"]} == {"float64"}
