"""What the permission to compute in 16 bits narrows, and what stays wide."""

import numpy as np
import pytest
import torch
from cuda_cases import GPU, emulated
from torch import nn
from torch.nn import functional

import voxc
from voxc.frontend.models import import_model
from voxc.graph.passes import as_calls, simplified
from voxc.options import Options
from voxc_runtime._measuring.accuracy import relative_error

halves = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


def block(channels, filters):
    return nn.Sequential(
        nn.Conv3d(channels, filters, 3, padding=1), nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU(0.01)
    )


class UNet(nn.Module):
    shape = (1, 1, 4, 8, 8)

    def __init__(self):
        super().__init__()
        self.top, self.bottom, self.merge = block(1, 8), block(8, 16), block(16, 8)
        self.up, self.head = nn.ConvTranspose3d(16, 8, 2, 2), nn.Conv3d(8, 3, 1)

    def forward(self, x):
        top = self.top(x)
        return self.head(self.merge(torch.cat([self.up(self.bottom(functional.max_pool3d(top, 2))), top], 1)))


class Transformer(nn.Module):
    shape = (1, 1, 4, 8, 8)

    def __init__(self, depth=2):
        super().__init__()
        self.patches, self.positions = nn.Conv3d(1, 16, 2, 2), nn.Parameter(torch.randn(1, 32, 16))
        sizes = {"norms": lambda: nn.LayerNorm(16), "qkv": lambda: nn.Linear(16, 48), "out": lambda: nn.Linear(16, 16)}
        self.blocks = nn.ModuleList(nn.ModuleDict({key: make() for key, make in sizes.items()}) for _ in range(depth))
        self.register_buffer("mask", torch.ones(32, 32).triu(1) * -1e9)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        for layers in self.blocks:
            q, k, v = layers["qkv"](layers["norms"](x)).view(1, 32, 3, 2, 8).permute(2, 0, 3, 1, 4)
            weights = (q @ k.transpose(-1, -2) / 8**0.5 + self.mask).softmax(-1)
            x = x + layers["out"]((weights @ v).transpose(1, 2).reshape(1, 32, 16))
        return x


def made(kind, *arguments):
    torch.manual_seed(0)
    return kind(*arguments).eval()


def calls_of(model, shape, precision, target=GPU):
    graph = simplified(import_model(model, {"x": shape}), Options())
    return as_calls(graph, target, Options(precision=precision))[2]


def compiled(model, shape, precision):
    return voxc.compile(model, GPU.name, {"x": shape}, precision=precision)


@halves
@pytest.mark.parametrize("kind", [UNet, Transformer])
def test_the_error_is_no_more_than_autocast_allows(kind, precision):
    model = made(kind)
    x = torch.randn(model.shape) * 300 + 100 if kind is UNet else torch.randn(model.shape)
    with torch.no_grad(), emulated():
        ours = compiled(model, model.shape, precision)(x.numpy())
        with torch.autocast("cpu", getattr(torch, precision)):
            theirs = model(x).float().numpy()
        exact = model.double()(x.double()).numpy()
    assert ours.dtype == np.float32
    assert 1e-5 < relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)
