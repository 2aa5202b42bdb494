"""Model folders that nnU-Net's predictor loads, with random weights, and raw scans for them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

Json = dict[str, Any]


def architecture(features: Sequence[int], axes: int, residual: bool) -> Json:
    stages = len(features)
    name, depth = ("ResidualEncoderUNet", "n_blocks_per_stage") if residual else ("PlainConvUNet", "n_conv_per_stage")
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
        "arch_kwargs": {
            "n_stages": stages,
            "features_per_stage": list(features),
            depth: [2] * stages,
            "n_conv_per_stage_decoder": [1 if residual else 2] * (stages - 1),
            "kernel_sizes": [[3] * axes] * stages,
            "strides": [[1] * axes] + [[2] * axes] * (stages - 1),
            "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
            "conv_bias": True,
            "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
            "dropout_op": None,
            "dropout_op_kwargs": None,
            "nonlin": "torch.nn.LeakyReLU",
            "nonlin_kwargs": {"inplace": True},
        },
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def write_model(
    folder: Path,
    *,
    patch: Sequence[int] = (32, 32, 32),
    spacing: Sequence[float] = (1.5, 1.5, 1.5),
    features: Sequence[int] = (16, 32, 64),
    classes: int = 4,
    folds: int = 1,
    seed: int = 0,
    head: tuple[float, float] = (1, 0),
    previous: str | None = None,
    schemes: Sequence[str] = ("CTNormalization",),
    transpose: Sequence[int] = (0, 1, 2),
    residual: bool = False,
    regions: bool = False,
    mirror: Sequence[int] | None = None,
    reader: str = "SimpleITKIO",
    edit: Callable[[Json, Json, Json], object] | None = None,
) -> Path:
    """A patch and a spacing of two axes make a 2D model. With a `previous` stage it is a cascade's second.

    `head` has a factor for the logits, and a bias for the background's. `edit(plans, configuration, dataset)` may
    change the files.
    """
    name, network = "3d_fullres" if len(patch) == 3 else "2d", architecture(features, len(patch), residual)
    name = "3d_cascade_fullres" if previous else name
    configuration = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": patch,
        "median_image_size_in_voxels": patch,
        "spacing": spacing,
        "batch_dice": False,
        "normalization_schemes": schemes,
        "use_mask_for_norm": [scheme == "ZScoreNormalization" for scheme in schemes],
        "architecture": network,
    } | ({"previous_stage": previous} if previous else {})
    for what, is_seg, order in (("data", False, 3), ("seg", True, 1), ("probabilities", False, 1)):
        configuration[f"resampling_fn_{what}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{what}_kwargs"] = {
            "is_seg": is_seg,
            "order": order,
            "order_z": 0,
            "force_separate_z": None,
        }
    intensities = {
        "max": 1500,
        "mean": 60,
        "median": 50,
        "min": -1024,
        "percentile_00_5": -900,
        "percentile_99_5": 700,
        "std": 250,
    }
    plans = {
        "dataset_name": "Dataset999_Random",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "original_median_spacing_after_transp": [1.5] * 3,
        "original_median_shape_after_transp": [96] * 3,
        "transpose_forward": transpose,
        "transpose_backward": np.argsort(transpose).tolist(),
        "configurations": {name: configuration},
        "experiment_planner_used": "ExperimentPlanner",
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): intensities for channel in range(len(schemes))},
    }
    labels = {f"organ {i}": list(range(i, classes)) if regions else i for i in range(1, classes)}
    dataset = {
        "channel_names": {str(i): "CT" if scheme == "CTNormalization" else "MR" for i, scheme in enumerate(schemes)},
        "labels": {"background": 0} | labels,
        "numTraining": 1,
        "file_ending": ".nii.gz",
    } | ({"regions_class_order": list(range(1, classes))} if regions else {})
    if edit:
        edit(plans, configuration, dataset)
    folder.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans, indent=1))
    (folder / "dataset.json").write_text(json.dumps(dataset, indent=1))
    for fold in range(folds):
        torch.manual_seed(seed + fold)
        weights = get_network_from_plans(
            *network.values(), len(schemes) + bool(previous) * (classes - 1), classes - regions, deep_supervision=True
        ).state_dict()
        for key, values in weights.items():
            if "seg_layers" in key:  # centred, so that no class wins everywhere
                values -= values.mean(1, keepdim=True) if values.ndim > 1 else values.clone()
                values *= head[0]
                values[0] += head[1] * (values.ndim == 1)
            elif values.ndim == 1:  # a norm starts as the identity, which would hide a scale or a bias that is misread
                values += 0.05 * torch.randn_like(values)
        (folder / f"fold_{fold}").mkdir()
        torch.save(
            {
                "network_weights": weights,
                "trainer_name": "nnUNetTrainer",
                "inference_allowed_mirroring_axes": mirror,
                "init_args": {
                    "plans": plans,
                    "configuration": name,
                    "fold": fold,
                    "dataset_json": dataset,
                    "device": torch.device("cuda"),
                },
                "logging": {"train_losses": [np.float32(0.5)]},
                "_best_ema": np.float64(0.9),
                "current_epoch": 1000,
            },
            folder / f"fold_{fold}" / "checkpoint_final.pth",
        )
    return folder


def write_scan(
    folder: Path,
    *,
    shape: Sequence[int] = (70, 60, 40),
    spacing: Sequence[float] = (1.1, 1.1, 2.5),
    channels: int = 1,
    outside: int = -1024,
    signs: Sequence[int] = (-1, -1, 1),
) -> Path:
    """An ellipsoid of waves and noise, with `outside` around it."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape), indexing="ij", sparse=True)
    folder.mkdir(parents=True)
    for channel in range(channels):
        noise = np.random.default_rng(channel).standard_normal(shape, np.float32)
        body = 300 * np.sin(7 * x + channel) * np.cos(5 * y) + 200 * np.sin(9 * z + 3 * x) + 15 * noise + 60
        voxels = np.where((x / 0.9) ** 2 + (y / 0.7) ** 2 + (z / 1.4) ** 2 < 1, body, outside).astype(np.int16)
        affine = np.diag([*np.multiply(spacing, signs), 1])
        nibabel.save(nibabel.Nifti1Image(voxels, affine), folder / f"case_{channel:04}.nii.gz")  # type: ignore[no-untyped-call]
    return folder


def predictor(folder: Path | str) -> Any:
    loaded = nnUNetPredictor(device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False)
    loaded.initialize_from_trained_model_folder(str(folder), use_folds=None)
    return loaded


def predict(model: Path | str, scans: Path | str, labels: Path | str) -> None:
    Path(labels).mkdir()
    predictor(model).predict_from_files_sequential(str(scans), str(labels))
