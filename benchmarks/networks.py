"""The reference networks, with seeded random weights."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

Triple = tuple[int, int, int]
Entry = tuple[Callable[[], nn.Module], tuple[int, ...]]  # what makes a network, and the shape of its input

UNET_WIDTHS = (32, 64, 128, 256, 320)


def instance_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3, stride, 1),
        nn.InstanceNorm3d(outputs, affine=True),
        nn.LeakyReLU(0.01),
    )


def batch_block(
    inputs: int, outputs: int, kernel: int | Triple, stride: int | Triple = 1, groups: int = 1
) -> nn.Sequential:
    padding = kernel // 2 if isinstance(kernel, int) else (kernel[0] // 2, kernel[1] // 2, kernel[2] // 2)
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False),
        nn.BatchNorm3d(outputs),
    )


class UNet(nn.Module):
    """A plain 3D U-Net shaped like nnU-Net's full-resolution one."""

    def __init__(self, widths: tuple[int, ...] = UNET_WIDTHS, classes: int = 3):
        super().__init__()
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (before, width) in enumerate(zip((1, *widths), widths)):
            first = instance_block(before, width, stride=2 if level else 1)
            self.down.append(nn.Sequential(first, instance_block(width, width)))
        for below, width in zip(widths[::-1], widths[-2::-1]):
            self.up.append(nn.ConvTranspose3d(below, width, 2, 2))
            self.merge.append(nn.Sequential(instance_block(2 * width, width), instance_block(width, width)))
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            x = stage(x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1]):
            x = merge(torch.cat([up(x), skip], 1))
        scores: Tensor = self.head(x)
        return scores


class Residual(nn.Module):
    def __init__(self, body: nn.Module, inputs: int, outputs: int, stride: int | Triple = 1):
        super().__init__()
        self.body = body
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else batch_block(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def classifier(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(width, 400)]


def r3d18() -> nn.Module:
    """An 18-layer 3D ResNet for video."""
    layers, before = [batch_block(3, 64, (3, 7, 7), (1, 2, 2)), nn.ReLU()], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if width == before else 2
        body = nn.Sequential(batch_block(before, width, 3, stride), nn.ReLU(), batch_block(width, width, 3))
        layers.append(Residual(body, before, width, stride))
        before = width
    return nn.Sequential(*layers, *classifier(before))


def c3d() -> nn.Module:
    """C3D's convolutional trunk: 3x3x3 convolutions and max pooling."""
    layers: list[nn.Module] = []
    before = 3
    for stage, widths in enumerate([(64,), (128,), (256, 256), (512, 512), (512, 512)]):
        for width in widths:
            layers += [nn.Conv3d(before, width, 3, padding=1), nn.ReLU()]
            before = width
        layers.append(nn.MaxPool3d(2 if stage else (1, 2, 2), ceil_mode=True))
    return nn.Sequential(*layers, *classifier(before))


def separable() -> nn.Module:
    """A video network of depthwise bottlenecks, with X3D's awkward channel counts."""
    layers, before = [batch_block(3, 24, (1, 3, 3), (1, 2, 2)), nn.ReLU()], 24
    for width, depth in [(24, 2), (48, 3), (96, 4), (192, 3)]:
        for index in range(depth):
            inner = width * 9 // 4
            stride: int | Triple = 1 if index else (1, 2, 2)
            body = nn.Sequential(
                batch_block(before, inner, 1), nn.ReLU(),
                batch_block(inner, inner, 3, stride, groups=inner), nn.SiLU(),
                batch_block(inner, width, 1),
            )  # fmt: skip
            layers.append(Residual(body, before, width, stride))
            before = width
    return nn.Sequential(*layers, *classifier(before))


NETWORKS: dict[str, Entry] = {
    "unet": (UNet, (1, 1, 96, 96, 96)),
    "r3d18": (r3d18, (1, 3, 16, 112, 112)),
    "c3d": (c3d, (1, 3, 16, 112, 112)),
    "separable": (separable, (1, 3, 16, 224, 224)),
}
# nnU-Net's six stages at its usual window. Only the benchmarks for GPUs take it by default.
LARGE: dict[str, Entry] = {"nnunet": (lambda: UNet((*UNET_WIDTHS, 320), classes=25), (1, 1, 128, 128, 128))}


def build(name: str, volume: tuple[int, ...] | None = None) -> tuple[nn.Module, Tensor]:
    """Return the network in eval mode and an input for it, of its usual volume unless another is given."""
    from .modern import MODERN, with_values  # both build on this file
    from .zoo import TIMED, TIMED_VOLUME

    if name in MODERN:
        make, shape = MODERN[name]
        return with_values(make, shape[:2] + (volume or shape[2:]))
    make, shape = (NETWORKS | LARGE | TIMED)[name]
    return seeded(make, shape[:2] + (volume or (TIMED_VOLUME if name in TIMED else shape[2:])))


def seeded(make: Callable[[], nn.Module], shape: tuple[int, ...]) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    network = make().eval()
    for layer in network.modules():
        if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
            nn.init.kaiming_normal_(layer.weight)  # keeps the signal alive, so that errors show
    return network, torch.randn(shape)


def export(network: nn.Module, example: Tensor, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports that torchvision is missing
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about PyTorch's own code
        torch.onnx.export(
            network, (example,), path, input_names=["x"], output_names=["y"], external_data=False, verbose=False
        )
