"""Networks that PyTorch exports with dynamic axes, each as one module at several sizes."""

import numpy as np
import pytest
import torch
from models import assert_close
from torch import nn
from torch.nn import functional

import voxc
from benchmarks.networks import Residual, UNet, batch_block, classifier, seeded
from voxc_runtime import VoxcError

pytestmark = pytest.mark.filterwarnings("ignore")


def compiled(make, shape, folder, dynamo=False):
    network, example = seeded(make, (2, *shape[1:]))
    axes = {0: "N", 2: "D", 3: "H", 4: "W"}
    options = {"dynamic_shapes": (axes,), "verbose": False} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(network, (example,), folder / "m.onnx", input_names=["x"], dynamo=dynamo, **options)
    return network.double(), voxc.compile(folder / "m.onnx", typical_shapes={"x": shape})


def check(network, module, *shapes):
    for shape in shapes:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        assert_close(module(x), network(torch.from_numpy(x).double()).detach().numpy(), 1e-4)


def test_a_unet(tmp_path):
    network, module = compiled(lambda: UNet((4, 16)), (1, 1, 24, 24, 24), tmp_path)
    assert module.outputs[0].shape == ("N", 3, "D", "H", "W")
    check(network, module, (1, 1, 24, 24, 24), (1, 1, 8, 8, 8), (1, 1, 16, 24, 40), (3, 1, 12, 8, 20))
    with pytest.raises(VoxcError, match=r"Concat node .* H, axis 3 .* 8 and 10"):
        module(np.zeros((1, 1, 8, 9, 8), np.float32))


def video():
    """The stem and a block of r3d18, and then a bottleneck of the separable network."""
    dense = nn.Sequential(batch_block(8, 16, 3, 2), nn.ReLU(), batch_block(16, 16, 3))
    separable = nn.Sequential(
        *(batch_block(16, 18, 1), nn.ReLU(), batch_block(18, 18, 3, (1, 2, 2), groups=18)),
        *(nn.SiLU(), batch_block(18, 8, 1)),
    )
    blocks = Residual(dense, 8, 16, 2), Residual(separable, 16, 8, (1, 2, 2))
    return nn.Sequential(batch_block(3, 8, (3, 7, 7), (1, 2, 2)), nn.ReLU(), *blocks, *classifier(8))


def test_a_classifier_of_clips(tmp_path):
    check(*compiled(video, (1, 3, 8, 32, 32), tmp_path), (1, 3, 8, 32, 32), (3, 3, 5, 45, 23), (17, 3, 1, 1, 1))


class Decoder(nn.Module):
    """The three usual ways to match a skip connection at an odd size."""

    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.ConvTranspose3d(4, 4, 2, 2), nn.GroupNorm(2, 4)

    def forward(self, x):
        depth, height, width = x.shape[2:]
        low = functional.max_pool3d(self.norm(x), 2)
        up = self.up(low)
        lacks = [whole - size for whole, size in zip(x.shape[2:], up.shape[2:])]
        padded = functional.pad(up, [pad for lack in lacks[::-1] for pad in (lack // 2, lack - lack // 2)])
        cropped = functional.interpolate(low, scale_factor=3)[:, :, :depth, :height, :width]
        return torch.cat([padded, cropped + functional.interpolate(low, size=x.shape[2:], mode="trilinear")], 1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_pads_crops_and_trilinear_upsampling_to_odd_sizes(dynamo, tmp_path):
    check(*compiled(Decoder, (1, 4, 9, 10, 13), tmp_path, dynamo), (3, 4, 7, 11, 37), (1, 4, 2, 3, 2), (1, 4, 8, 5, 6))
