"""Whole networks and real layers on tensor cores: their accuracy, their bits, and what the emulator counts."""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch
from cases import LEAKY, LIMITS, Builder, assert_close
from cuda_cases import GPU, check, emulated, needs_nvcc
from cuda_counts import run_counted
from monai.networks import nets
from test_gradient_templates import weight_gradient
from torch import nn
from torch.nn import functional

from benchmarks import networks
from benchmarks.graphs import build_module, kernels_of, lower
from voxc.export.cuda import SpillWarning
from voxc.frontend.models import import_model
from voxc.ir.operators import Convolution
from voxc.options import Options
from voxc.pipeline import compile_graph
from voxc.schedules.choice import choose
from voxc.schedules.cuda.templates.tensor_convolution import TensorConvolution
from voxc.schedules.cuda.templates.tensor_gradient import TensorGradient
from voxc.target import load_target
from voxc_runtime._measuring.accuracy import relative_error

precisions = pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])


def video_resnet():
    layers, before = [networks.batch_block(3, 16, (3, 7, 7), (1, 2, 2)), nn.ReLU()], 16
    for width, stride in ((16, 1), (32, 2)):
        first, second = networks.batch_block(before, width, 3, stride), networks.batch_block(width, width, 3)
        layers.append(networks.Residual(nn.Sequential(first, nn.ReLU(), second), before, width, stride))
        before = width
    return nn.Sequential(*layers, *networks.classifier(before))


def level_network():
    """No layer has a border, so on a blank window each norm finds no variance at all."""
    layers = []
    for channels, norm in (
        (1, nn.InstanceNorm3d(16)),
        (16, nn.InstanceNorm3d(16, affine=True)),
        (16, nn.GroupNorm(4, 16)),
    ):
        layers += [nn.Conv3d(channels, 16, 3, padding=1, padding_mode="reflect"), norm, nn.LeakyReLU()]
    nn.init.normal_(layers[4].bias)
    return nn.Sequential(*layers)


class CausalConvolution(nn.Conv3d):
    """The first frame stands in for those before it."""

    def __init__(self, channels, filters):
        super().__init__(channels, filters, 3)

    def forward(self, x):
        return super().forward(functional.pad(x, (1, 1, 1, 1, 2, 0), mode="replicate"))


class CausalDecoder(nn.Module):
    """Its attention has one head, in which a frame sees itself and those before it."""

    def __init__(self, channels=32, frames=3, pixels=20):
        super().__init__()
        self.first, self.last = CausalConvolution(4, channels), CausalConvolution(channels, 3)
        self.norms = nn.ModuleList(nn.GroupNorm(4, channels) for _ in range(2))
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        frame = torch.arange(frames).repeat_interleave(pixels)
        self.register_buffer("seen", frame[:, None] >= frame)

    def forward(self, latent):
        x = self.first(latent)
        q, k, v = self.qkv(self.norms[0](x).flatten(2).mT).unsqueeze(1).chunk(3, -1)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, self.seen)).mT.reshape(x.shape)
        return self.last(functional.interpolate(functional.silu(self.norms[1](x)), scale_factor=(1, 2, 2)))


def swin_unetr():
    """In 2D, which is quick to emulate, and with shifted windows in its first stage only."""
    return nets.SwinUNETR(in_channels=1, out_channels=3, feature_size=12, depths=(2, 1, 1, 1), spatial_dims=2)


NETWORKS = {
    "causal_decoder": (CausalDecoder, (1, 4, 3, 4, 5)),
    "swin_unetr": (swin_unetr, (1, 1, 64, 64)),
    "unet": (lambda: networks.UNet((16, 32), classes=11), (1, 1, 6, 10, 14)),
    "video_resnet": (video_resnet, (2, 3, 4, 14, 18)),
    "level": (level_network, (1, 1, 5, 7, 9)),
}


@functools.cache
def imported(name):
    network, x = networks.seeded(*NETWORKS[name])
    return network, x, import_model(network, {"x": tuple(x.shape)})


def compiled(name, precision):
    with emulated():
        return compile_graph(imported(name)[2], Options(GPU.name, precision=precision))


def exact_and_limit(network, x, precision):
    with torch.no_grad():
        exact = copy.deepcopy(network).double()(x.double()).numpy()
        if precision == "float32":
            return exact, LIMITS["network"]
        with torch.autocast("cpu", getattr(torch, precision)):
            return exact, 1.5 * relative_error(network(x).float().numpy(), exact)


@precisions
@pytest.mark.parametrize("name", ["unet", "video_resnet"])
def test_a_network_matches_float64_with_the_same_bits_on_every_run(name, precision):
    (network, x, _), module = imported(name), compiled(name, precision)
    result = module(x.numpy())
    assert_close(result, *exact_and_limit(network, x, precision))
    assert np.array_equal(module(x.numpy()), result)
    layers = [step for step in module._manifest["kernels"] if "conv" in step["operator"]]
    assert [step["template"] for step in layers] == ["stem"] + ["tensor"] * (len(layers) - 1)
    assert not any(step["operator"] in ("statistics", "copy") for step in module._manifest["kernels"])


@precisions
@pytest.mark.parametrize("name", ["causal_decoder", "swin_unetr"])
def test_a_network_with_attention_matches_float64(name, precision):
    (network, x, _), module = imported(name), compiled(name, precision)
    assert_close(module(x.numpy()), *exact_and_limit(network, x, precision))
    assert "attention" in [step["template"] for step in module._manifest["kernels"]]


@precisions
def test_a_blank_window_stays_blank(precision):
    (network, x, _), module = imported("level"), compiled("level", precision)
    for level in (0, -1024.3):
        result, blank = module(np.full(x.shape, level, np.float32)), torch.full_like(x, level)
        assert (result == result[:, :, :1, :1, :1]).all()
        assert_close(result, exact_and_limit(network, blank, "float32")[0], LIMITS[precision])


@pytest.mark.parametrize("splits", [1, 2])
def test_statistics_gathered_far_from_zero(splits):
    """Sums of squares about 0 would have no digit left for this variance."""
    b = Builder(0)
    x = b.input(np.zeros((2, 32, 5, 9, 11), np.float32))
    offsets = b.input((b.random.integers(0, 3, x.shape) + 2.0**23).astype(np.float32))
    y = b.norm(b.binary("add", b.conv(x, 32, kernel=1), offsets))
    b.random_knobs = lambda *_: TensorConvolution(16, 2, 2, (1, 1, 4), 32, 1, 16, 2, splits)
    assert check(b, [y], [x, offsets, y], TensorConvolution) == {"tensor", "elementwise"}


def test_a_long_sum_does_not_drift():
    """Every product is positive, so that each truncation errs the same way."""
    b, layer = Builder(0), Convolution(batch=1, channels=512, filters=16, volume=(3, 4, 6), kernel=(3, 3, 3))
    x, weights = b.input(np.abs(b.normal(layer.input_shape))), b.constant(np.abs(b.normal(layer.weight_shape)))
    y = b.add(layer, [x, weights], torch.conv3d(b.values[x], b.values[weights]))
    b.random_knobs = lambda *_: TensorConvolution(4, 1, 1, (1, 1, 1), 16, 1, 16, 2, 1)
    assert check(b, [y], [x, y], TensorConvolution) == {"tensor"}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("width", "stride", "chunk"), [(8, 1, 32), (8, 2, 16), (4, 1, 16)])
def test_no_bank_conflict_and_each_sector_written_once(width, stride, chunk, dtype):
    b = Builder(0, dtype)
    x, dy = b.input(b.normal((1, 32, 2 * stride, 8 * stride, 8 * stride))), b.input(b.normal((1, 32, 2, 8, 8)))
    y = b.conv(b.activation(b.binary("add", x), LEAKY), 32, stride=(stride,) * 3)
    dw = weight_gradient(b, b.graph.nodes[-1].operator, x, dy)
    forward = TensorConvolution(width, 0, 2, (1, 2, 1), 32, 1, chunk, 2, 1)
    backward = TensorGradient(width, (2, 2, 1), (3, 1, 3), True, 16, 16, 2, chunk // 16, 2, 1)
    graph = b.finished([y, dw], [x, y, dy])
    program = lower(graph, GPU, forced=dict(zip(kernels_of(graph, GPU), (forward, backward), strict=True)))
    results, counts = run_counted(program, b.inputs())
    for result, tensor, step in zip(results, (y, dw), program.run, strict=True):
        assert_close(result, b.values[tensor], LIMITS[dtype])
        counted = counts[step.code.stages[0].symbol]
        assert counted.ldmatrices and counted.copies and not counted.conflicts
        assert counted.mmas * 16 * 8 * 16 * 2 == step.summary.flops * (3 if dtype == "float32" else 1)
    assert counts[program.run[0].code.stages[0].symbol].sectors_written * 32 == results[0].nbytes


@pytest.mark.parametrize(
    ("target", "precision", "is_on_tensor_cores"),
    [("cuda-sm80", "float32", True), ("cuda-sm89", "float32", False), ("cuda-sm89", "float16", True)],
)
def test_float32_takes_tensor_cores_only_where_three_products_are_faster(target, precision, is_on_tensor_cores):
    b, gpu = Builder(0), load_target(target)
    y = b.conv(x := b.input(b.normal((1, 32, 4, 8, 8))), 32)
    (kernel,) = kernels_of(b.finished([y], [x, y]), gpu, precision)
    assert isinstance(choose(kernel, gpu, "auto"), TensorConvolution) == is_on_tensor_cores


@needs_nvcc
def test_nvcc_builds_each_precision_with_no_spills():
    """At a size where the defaults take nearly all the registers, and a tensor needs offsets of 64 bits."""
    gpu = load_target("cuda-sm80")
    network = nn.Sequential(networks.instance_block(1, 32), networks.instance_block(32, 32), nn.MaxPool3d(2))
    graph = import_model(network.eval(), {"x": (1, 1, 320, 512, 512)})
    with warnings.catch_warnings(action="error", category=SpillWarning):
        for precision in ("float32", "bfloat16"):
            program = lower(graph, gpu, precision=precision)
            assert build_module(program, gpu)._contents.read("model.so")
            assert b"(int64_t)" in program.run[1].code.object_code
