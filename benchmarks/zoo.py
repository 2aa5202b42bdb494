"""Networks that users bring: MONAI's, and two for video. Each is at a size that is quick to check."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .networks import Entry, Residual, batch_block, classifier


def monai(name: str, **settings: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        network: nn.Module = getattr(importlib.import_module("monai.networks.nets"), name)(spatial_dims=3, **settings)
        return network

    return make


def segmenter(name: str, **settings: Any) -> Callable[[], nn.Module]:
    return monai(name, in_channels=1, out_channels=3, **settings)


def dynunet(kernels: list[Any], strides: list[Any], **settings: Any) -> Callable[[], nn.Module]:
    return segmenter("DynUNet", kernel_size=kernels, strides=strides, upsample_kernel_size=strides[1:], **settings)


class SqueezeAndExcite(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool3d(1), nn.Conv3d(channels, 8, 1), nn.ReLU(), nn.Conv3d(8, channels, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.mul(x, self.gate(x))


def x3d(widths: tuple[int, ...] = (24, 48, 96), depths: tuple[int, ...] = (2, 2, 2), head: int = 0) -> nn.Module:
    """A stem that is split in space and time, then depthwise bottlenecks, every other with squeeze-and-excite."""
    layers = [nn.Conv3d(3, 24, (1, 3, 3), (1, 2, 2), (0, 1, 1), bias=False), batch_block(24, 24, (5, 1, 1), groups=24)]
    layers, before = [*layers, nn.ReLU()], 24
    for width, depth in zip(widths, depths, strict=True):
        for index in range(depth):
            inner, stride = width * 9 // 4, (1, 1, 1) if index else (1, 2, 2)
            body = nn.Sequential(
                batch_block(before, inner, 1), nn.ReLU(),
                batch_block(inner, inner, 3, stride, groups=inner),
                nn.Identity() if index % 2 else SqueezeAndExcite(inner), nn.SiLU(),
                batch_block(inner, width, 1),
            )  # fmt: skip
            layers.append(Residual(body, before, width, 1 if index else stride))
            before = width
    layers += [nn.Conv3d(before, head, 1), nn.ReLU()] if head else []
    return nn.Sequential(*layers, *classifier(head or before))


def r2plus1d(widths: tuple[int, ...] = (64, 128, 256)) -> nn.Module:
    """A ResNet whose convolutions are each split into one in space and one in time."""

    def split(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        middle = 27 * inputs * outputs // (9 * inputs + 3 * outputs)  # as many weights as 3x3x3 has
        space = batch_block(inputs, middle, (1, 3, 3), (1, stride, stride))
        return nn.Sequential(space, nn.ReLU(), batch_block(middle, outputs, (3, 1, 1), (stride, 1, 1)))

    before = widths[0]
    layers = [batch_block(3, 45, (1, 7, 7), (1, 2, 2)), nn.ReLU(), batch_block(45, before, (3, 1, 1)), nn.ReLU()]
    for width in widths:
        stride = 1 if width == before else 2
        body = nn.Sequential(split(before, width, stride), nn.ReLU(), split(width, width))
        layers.append(Residual(body, before, width, stride))
        before = width
    return nn.Sequential(*layers, *classifier(before))


_SCAN = (1, 1, 32, 32, 32)
_ANISOTROPIC = dynunet([(1, 3, 3), (1, 3, 3), 3, 3], [1, (1, 2, 2), (1, 2, 2), 2], res_block=True)
_resnet18 = functools.partial(monai, "ResNet", block="basic", layers=[2] * 4, block_inplanes=[64, 128, 256, 512])

# These are also timed, on TIMED_VOLUME.
TIMED: dict[str, Entry] = {
    "dynunet": (dynunet([3] * 5, [1, 2, 2, 2, 2], filters=[32, 64, 128, 256, 320]), _SCAN),
    "segresnet": (segmenter("SegResNet", init_filters=32), _SCAN),
    "monai_unet": (segmenter("UNet", channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2), _SCAN),
    "vnet": (segmenter("VNet"), _SCAN),
}
TIMED_VOLUME = (96, 96, 96)

ZOO: dict[str, Entry] = {
    **TIMED,
    "basic_unet": (segmenter("BasicUNet"), (1, 1, 32, 35, 33)),
    "attention_unet": (segmenter("AttentionUnet", channels=(16, 32, 64, 128), strides=(2, 2, 2)), _SCAN),
    "densenet": (segmenter("DenseNet121"), _SCAN),
    "resnet": (_resnet18(n_input_channels=1), _SCAN),
    "unetr": (segmenter("UNETR", img_size=(48, 48, 48)), (1, 1, 48, 48, 48)),
    **{f"anisotropic_{batch}": (_ANISOTROPIC, (batch, 1, 10, 40, 32)) for batch in (1, 4)},
    **{f"x3d_{batch}": (x3d, (batch, 3, 8, 56, 56)) for batch in (1, 4)},
    **{f"r2plus1d_{batch}": (r2plus1d, (batch, 3, 8, 40, 40)) for batch in (1, 4)},
}
