"""Networks that are more than dense convolutions: a transformer, registration, a diffusion decoder and two others."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .networks import Entry
from .zoo import monai, segmenter, x3d


class Registration(nn.Module):
    """The moving and the fixed image are two channels of one input. It gives the warped image and the field."""

    def __init__(self) -> None:
        super().__init__()
        self.network = monai("VoxelMorph")()

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(self.network(x[:, :1], x[:, 1:]), 1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        levels = {"channels": (32, 64, 64), "attention_levels": (False, False, True), "num_res_blocks": 1}
        self.network = monai("AutoencoderKL", latent_channels=4, norm_num_groups=16, **levels)()

    def forward(self, latent: Tensor) -> Tensor:
        image: Tensor = self.network.decode(latent)  # type: ignore[operator]
        return image


_MEDNEXT = segmenter("MedNeXt", init_filters=32, kernel_size=5, use_residual_connection=True)

MODERN: dict[str, Entry] = {
    "swin_unetr": (segmenter("SwinUNETR", feature_size=24), (1, 1, 64, 64, 64)),
    "mednext_k5": (_MEDNEXT, (1, 1, 48, 48, 48)),
    "voxelmorph": (Registration, (1, 2, 48, 48, 48)),
    "autoencoder_kl_decoder": (Decoder, (1, 4, 12, 12, 12)),
    "x3d_se": (lambda: x3d((24, 48, 96, 192), (2, 3, 3, 2), head=432), (1, 3, 13, 160, 160)),
}


def with_values(make: Callable[[], nn.Module], shape: tuple[int, ...]) -> tuple[nn.Module, Tensor]:
    """With its own initial weights. Layers that start at zero get values, so that no branch is trivially right."""
    torch.manual_seed(0)
    network = make().eval()
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm3d) and layer.running_mean is not None and layer.running_var is not None:
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.5)
            elif isinstance(layer, nn.Conv3d | nn.Linear) and layer.weight.abs().max() < 1e-3:
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
    return network, torch.randn(shape)
