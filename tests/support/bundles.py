"""Tiny MONAI bundles with random weights, and the labels that MONAI's own parser and transforms give."""

import json
from unittest import mock

import monai
import nibabel
import numpy as np
import torch
from monai import transforms as T

UNET = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2]}


def on_image(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def on_pred(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


def invert(nearest):
    return on_pred("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=nearest, to_tensor=True)


LOAD = [on_image("LoadImaged"), on_image("EnsureChannelFirstd")]
RAS = on_image("Orientationd", axcodes="RAS")
SOFTMAX, ARGMAX = on_pred("Activationsd", softmax=True), on_pred("AsDiscreted", argmax=True)


def configuration(before, after, network=UNET, inferer=None, **settings):
    """With the expressions that published bundles have where voxc need not look."""
    return {
        "imports": ["$import glob"],
        "bundle_root": "/somewhere/else",
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "files": "$sorted(glob.glob(@bundle_root + '/*.nii.gz'))",
        "weights": "model.pt",
        "network_def": network,
        "network": "$@network_def.to(@device)",
        "preprocessing": {"_target_": "Compose", "transforms": before},
        "dataset": {"_target_": "Dataset", "data": "$[{'image': f} for f in @files]", "transform": "@preprocessing"},
        "loader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 16], "overlap": 0.5} | (inferer or {}),
        "postprocessing": {"_target_": "Compose", "transforms": after},
        "handlers": [
            {
                "_target_": "CheckpointLoader",
                "load_path": "$@bundle_root + '/models/' + @weights",
                "load_dict": {"model": "@network"},
            }
        ],
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@loader",
            **{key: f"@{key}" for key in ("network", "inferer", "postprocessing")},
        },
        "run": ["$@evaluator.run()"],
    } | settings


def write_bundle(folder, config, network=None, metadata=None, weights="model.pt"):
    for name in ("configs", "models"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "configs/inference.json").write_text(json.dumps(config))
    if metadata:
        (folder / "configs/metadata.json").write_text(json.dumps({"network_data_format": metadata}))
    if network:
        torch.save(network.state_dict(), folder / "models" / weights)
    return folder


def write_scan(path, channels=1, shape=(30, 27, 14), outside=-1000):
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)
    waves = [
        (1 + n) * 150 * np.sin(6 * x + n) * np.cos(5 * y) + 90 * np.sin(5 * z + 3 * x) + 60 for n in range(channels)
    ]
    voxels = np.where(((x - 0.1) / 0.95) ** 2 + (y / 0.85) ** 2 + (z / 1.2) ** 2 < 1, waves, outside).astype(np.int16)
    affine = np.diag([-0.93, -0.93, 2.61, 1])
    nibabel.save(nibabel.Nifti1Image(np.moveaxis(voxels, 0, -1) if channels > 1 else voxels[0], affine), path)
    return path


def balanced_network(config, scan):
    """The configuration's, with its last bias set so that every class wins somewhere in this scan."""
    torch.manual_seed(0)
    parser = _parser(config)
    network = parser.get_parsed_content("network_def").eval()
    scores = _scores(parser, network, scan)["pred"]
    bias = [each for name, each in network.named_parameters() if name.endswith("bias") and len(each) == len(scores)][-1]
    bias.data -= scores.as_tensor().flatten(1).mean(1)
    return network


def _not_inverted(transform, scores):
    transform.pop_transform(scores)
    return scores


# MONAI 1.6 gave this transform an inverse, so `Invertd` now scales a bundle's labels by the scan's deviation.
@mock.patch.object(T.NormalizeIntensity, "inverse", _not_inverted, create=True)
def monai_labels(config, network, scan):
    parser = _parser(config)
    result = parser.get_parsed_content("postprocessing")(_scores(parser, network, scan))
    return np.asarray(result["pred"][0]).round().astype(np.uint8)


def _parser(config):
    return monai.bundle.ConfigParser(json.loads(json.dumps(config)))


@torch.no_grad()
def _scores(parser, network, scan):
    data = parser.get_parsed_content("preprocessing")({"image": str(scan)})
    return data | {"pred": parser.get_parsed_content("inferer")(data["image"][None], network)[0]}
