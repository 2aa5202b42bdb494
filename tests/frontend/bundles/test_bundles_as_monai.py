"""Bundles with the steps of the model zoo's, beside MONAI's own parser and transforms."""

import bundles
import nibabel
import numpy as np
import pytest
import torch
from bundles import ARGMAX, LOAD, RAS, SOFTMAX, UNET, configuration, invert, on_image, on_pred

import voxc
import voxc_runtime
from voxc_runtime._scans.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:::monai.*")

SEGRESNET = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1], "blocks_up": [], "dropout_prob": 0.2}
SPACING = on_image("Spacingd", pixdim=[1.5, 1.5, 2.0], mode="bilinear")
WINDOW = on_image("ScaleIntensityRanged", a_min=-57, a_max=164, b_min=0, b_max=1, clip=True)
PAINT = "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, torch.where(x[[1]] > 0, 2, 0)))"
CASES = {
    "spleen": configuration([*LOAD, RAS, SPACING, WINDOW, on_image("EnsureTyped")], [SOFTMAX, invert(False), ARGMAX]),
    "whole body": configuration(
        [
            *(*LOAD, RAS, on_image("Spacingd", pixdim="@pixdim", mode="bilinear")),
            *(on_image("NormalizeIntensityd", nonzero=True), on_image("ScaleIntensityd", minv=-1.0, maxv=1.0)),
        ],
        [SOFTMAX, ARGMAX, invert(True)],
        SEGRESNET | {"out_channels": 5},
        {"overlap": "@choices#overlap", "padding_mode": "replicate", "mode": "gaussian", "device": "@device"},
        choices={"fine": False, "overlap": 0.25},
        pixdim="$[1.1, 1.1, 1.1] if @choices#fine else [2.1, 1.3, 1.7]",
        weights="$'model.pt' if @choices::fine else 'model_lowres.pt'",
    ),
    "brats": configuration(
        [*LOAD, on_image("NormalizeIntensityd", nonzero="True", channel_wise=True)],
        [
            *(on_pred("Activationsd", sigmoid=True), invert(False)),
            *(on_pred("AsDiscreted", threshold=0.5), on_pred("Lambdad", func=PAINT)),
        ],
        SEGRESNET | {"in_channels": 4, "out_channels": 3},
    ),
    "prostate": configuration(
        [
            *(*LOAD, RAS, on_image("Spacingd", pixdim=[0.8, 0.8, 1.9], mode="bilinear")),
            *(on_image("ScaleIntensityd", minv=0, maxv=1), on_image("NormalizeIntensityd")),
        ],
        [ARGMAX, on_pred("KeepLargestConnectedComponentd", applied_labels=[1, 2]), invert(False)],
    ),
    "percentiles, a crop and a resize": configuration(
        [
            *(*LOAD, on_image("CropForegroundd", source_key="image", select_fn="$lambda x: x > 0"), RAS),
            on_image("ScaleIntensityRangePercentilesd", lower=30, upper=99, b_min=0, b_max=1, clip=True),
            on_image("Resized", spatial_size=[16, 16, 16], mode="trilinear"),
            on_image("NormalizeIntensityd", subtrahend=0.4, divisor=0.3),
        ],
        [
            *(invert(False), SOFTMAX, ARGMAX),
            on_pred("KeepLargestConnectedComponentd", connectivity=1, num_components=2),
        ],
    )
    | {"inferer": {"_target_": "SimpleInferer"}},
}
TUMOUR = {
    "inputs": {"image": {"modality": "MRI", "channel_def": {"0": "T1c", "1": "T1", "2": "T2", "3": "FLAIR"}}},
    "outputs": {"pred": {"channel_def": {"0": "core", "1": "whole", "2": "enhancing"}}},
}


def labels_of(module, scan):
    voxc_runtime.segment(module, scan, result := scan.with_name("labels.nii"))
    return np.asarray(nibabel.load(result).dataobj)


def assert_alike(ours, theirs):
    assert np.sort(np.bincount(theirs.ravel()))[-3] > 0.005 * theirs.size  # so the labels say something
    assert (ours == theirs).mean() >= 0.999


@pytest.mark.parametrize("name", CASES)
def test_a_bundle_gives_monais_labels(name, tmp_path):
    config, is_tumour = CASES[name], name == "brats"
    scan = bundles.write_scan(tmp_path / "scan.nii", 4 if is_tumour else 1, outside=0 if is_tumour else -1000)
    network = bundles.balanced_network(config, scan)
    weights = "model_lowres.pt" if name == "whole body" else "model.pt"
    module = voxc.compile(bundles.write_bundle(tmp_path / "b", config, network, TUMOUR if is_tumour else None, weights))
    assert_alike(labels_of(module, scan), bundles.monai_labels(config, network, scan))
    if is_tumour:
        recipe = Recipe.from_json(module._recipe)
        assert recipe.labels == ((1, "core"), (2, "whole"), (4, "enhancing")) and recipe.modalities == ("MR",)
        assert [channel.name for channel in recipe.channels] == ["T1c", "T1", "T2", "FLAIR"]


@pytest.mark.filterwarnings("ignore")
def test_a_network_of_the_bundles_own_code_comes_from_its_torchscript(tmp_path):
    config, scan = CASES["spleen"], bundles.write_scan(tmp_path / "scan.nii")
    network = bundles.balanced_network(config, scan)
    folder = bundles.write_bundle(tmp_path / "b", config | {"network_def": UNET | {"_target_": "scripts.Net"}}, network)
    with pytest.raises(voxc_runtime.VoxcError, match="the network scripts.Net, which voxc does not make"):
        voxc.compile(folder)
    torch.jit.script(network).save(folder / "models/model.ts")
    assert_alike(labels_of(voxc.compile(folder), scan), bundles.monai_labels(config, network, scan))
