"""TotalSegmentator's folders with random weights, and its pipeline. That downloads nothing, and reports to no one."""

import os
from pathlib import Path
from typing import Any


def write_weights(folder: Path, task: str, mode: str = "default", **model: Any) -> None:
    """A folder for each of the task's models, as it keeps them. `model` has arguments of `write_model`."""
    from totalsegmentator import map_tasks_config, map_to_binary

    from .nnunet_folders import write_model

    settings = _settings(task, mode)
    parts, names = (
        (map_to_binary.class_map_parts_mr, map_to_binary.map_taskid_to_partname_mr)
        if task == "total_mr"
        else (map_to_binary.class_map_5_parts, map_to_binary.map_taskid_to_partname_ct)
    )
    numbers = settings["task_id"] if isinstance(settings["task_id"], list) else [settings["task_id"]]
    spacing = settings["resample"] if isinstance(settings["resample"], list) else [settings["resample"] or 1.5] * 3
    # Trained logits reach tens, and a trained part leaves most voxels to the others.
    head = (8, 16 * (len(numbers) > 1))
    for number in numbers:
        classes = parts[names[number]] if len(numbers) > 1 else map_to_binary.class_map[task]
        dataset = map_tasks_config.TASK_ID_WEIGHTS_CONFIGS[number]["foldername"]
        trained = folder / dataset / f"{settings['trainer']}__nnUNetPlans__{settings['model']}"
        usual: dict[str, Any] = {
            "spacing": spacing[::-1],
            "classes": len(classes) + 1,
            "reader": "NibabelIOWithReorient",
        }
        write_model(trained, seed=number, head=head, **(usual | model))


def predict(
    weights: Path | str,
    scan: Path | str,
    labels: Path | str | None,
    task: str = "total",
    mode: str = "default",
    **options: Any,
) -> Any:
    """As `TotalSegmentator --ml --device cpu` calls it. `options` may have a `crop` or a `roi_subset`."""
    os.environ |= dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(weights))
    from totalsegmentator.nnunet import nnUNet_predict_image

    settings = _settings(task, mode)
    chosen = {key: settings[key] for key in ("model", "folds", "trainer", "resample")}
    image, _, _ = nnUNet_predict_image(
        scan, labels, settings["task_id"], task_name=task, device="cpu", quiet=True, **chosen, **options
    )
    return image


def _settings(task: str, mode: str) -> dict[str, Any]:
    from totalsegmentator.map_tasks_config import DEFAULT_CONFIG, TASK_CONFIGS

    settings: dict[str, Any] = DEFAULT_CONFIG | TASK_CONFIGS[task].get("sub_modes", {}).get(mode, TASK_CONFIGS[task])
    return settings
