"""Whole networks with open sizes on a GPU: one module at several sizes, its limits, and what nvcc makes of it."""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch
from cases import LIMITS, Builder, assert_close
from cuda_cases import GPU, emulated, needs_nvcc
from open_cases import opened
from torch import nn
from torch.nn import functional

from benchmarks import networks
from benchmarks.graphs import build_module, lower
from voxc.export.cuda import SpillWarning
from voxc.frontend.models import import_model
from voxc.target import load_target
from voxc_runtime import ArgumentError

OPEN = ("N", 1, "D", "H", "W")


class Layers(nn.Module):
    """A norm of rows, attention, a product, a softmax over channels, and sampling."""

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.randn(1, 16, 1, 1, 1))

    def forward(self, x):
        features = (x * self.spread).sin()
        tokens = functional.layer_norm(features.flatten(2).mT, (16,))
        attended = functional.scaled_dot_product_attention(*[tokens[:, None]] * 3)[:, 0]
        grid = features[:, :3].movedim(1, -1)
        return attended @ tokens.mT, functional.grid_sample(features.softmax(1), grid, align_corners=False)


@functools.cache
def imported(make, typical):
    network, _ = networks.seeded(make, typical)
    return network, import_model(network, {"x": OPEN}, None, {"x": typical})


def unet():
    return networks.UNet((16, 32), classes=3)


def check(network, program, shapes, limit):
    with emulated():
        module = build_module(program, GPU)
    for shape in shapes:
        x = np.random.default_rng(shape).standard_normal(shape, np.float32)
        with torch.no_grad():
            exact = copy.deepcopy(network).double()(torch.from_numpy(x).double())
        for actual, expected in zip(module.run({"x": x}).values(), torch.utils._pytree.tree_leaves(exact), strict=True):
            assert_close(actual, expected, limit)
    return {step.summary.template for step in program.run}


@pytest.mark.parametrize(("precision", "limit"), [("float32", LIMITS["network"]), ("float16", 1e-2)])
def test_a_unet_at_several_sizes(precision, limit):
    network, graph = imported(unet, (1, 1, 8, 12, 16))
    shapes = [(1, 1, 4, 6, 10), (2, 1, 2, 4, 22), (1, 1, 10, 14, 6), (1, 1, 4, 6, 10)]
    assert {"stem", "tensor"} <= check(network, lower(graph, GPU, precision=precision), shapes, limit)


def test_layers_at_several_sizes():
    network, graph = imported(Layers, (1, 1, 4, 4, 8))
    shapes = [(1, 1, 4, 4, 8), (1, 1, 1, 1, 1), (2, 1, 3, 5, 7)]
    assert {"attention", "matmul", "rows", "grid_sample"} <= check(
        network, lower(graph, GPU), shapes, LIMITS["network"]
    )


def test_sizes_that_32_bits_cannot_count_are_refused_and_large_tensors_are_not():
    b = Builder(0)
    y = b.conv(x := b.input(b.normal((1, 16, 4, 4, 8))), 16, 1)
    with emulated():
        probe = build_module(lower(opened(b.finished([y], [x, y])), GPU), GPU)._load().probe()
    assert probe.takes(((1, 16, 1024, 1024, 1024),))
    with pytest.raises(ArgumentError, match="a kernel on the GPU would have to count past 2,000,000,000"):
        probe.describe(((1, 16, 2048, 1024, 1024),))


@needs_nvcc
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_nvcc_builds_an_open_layer_with_no_spills(precision):
    """Float32 takes plain multiply-adds on this card, and float16 its tensor cores."""
    b, gpu = Builder(0), load_target("cuda-sm89")
    y = b.norm(b.conv(x := b.input(b.normal((1, 16, 8, 8, 8))), 32))
    program = lower(opened(b.finished([y], [x, y])), gpu, algorithm="direct", precision=precision)
    with warnings.catch_warnings(action="error", category=SpillWarning):
        assert build_module(program, gpu)._contents.read("model.so")
