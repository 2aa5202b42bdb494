"""TotalSegmentator's openly licensed tasks, from its trained folders. `totalsegmentator.toml` has their facts."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import Crop, Islands, Part, Stage, Task, chosen_labels, read_toml, user_path

from .plan import Plan, Source

_PREFIX = "totalsegmentator:"
_RELEASES = "https://github.com/wasserth/TotalSegmentator/releases/download"


def task_name(model: object) -> str | None:
    """What follows "totalsegmentator:", where the model is such a name and no file."""
    text = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    is_named = f"{text.strip()}:".lower().startswith(_PREFIX) and not os.path.exists(text)
    return text.strip()[len(_PREFIX) :].strip() or "total" if is_named else None


@functools.cache
def facts() -> dict[str, Any]:
    return read_toml(resources.files(__package__) / "totalsegmentator.toml", "table")


def plan_task(name: str, weights: str | os.PathLike[str] | None, only: str | Sequence[str | int] | None = None) -> Plan:
    """With `only`, it has just the models that give those labels."""
    name = _known(name)
    models: dict[str, Any] = {}  # each with its task
    stages: list[Stage] = []
    wanted = None if only is None else chosen_labels(only, _classes(name))
    link: str | None = name
    while link:
        task = facts()["tasks"][link]
        stages.insert(0, _stage(link, wanted if link == name else None))
        models = {part.model: task for part in stages[0].parts} | models
        link = task.get("crop", {}).get("task")
    folders = _find_folders(list(models), _weights_folder(weights))
    sources = {}
    for model, task in models.items():
        folder = folders[model] / f"{task['trainer']}__nnUNetPlans__{task.get('configuration', '3d_fullres')}"
        if not folder.is_dir():
            raise VoxcError(f"{folders[model]} has no {folder.name}; unpack {_archive(model)} again")
        changes = {"mirror": (), "overlap": task.get("overlap", 0.5), "postprocessing": ()}
        changes["modalities"] = (facts()["tasks"][name].get("modality", "CT"),)
        sources[model] = Source(folder, None if task.get("every_fold") else (0,), changes=changes)
    return Plan(Task(tuple(stages), tuple(_classes(name).items())), sources)


def _known(name: str) -> str:
    tasks, plain = facts()["tasks"], name.lower().replace("-", "_")
    for known in tasks:
        if known.lower().replace("-", "_") == plain:
            return str(known)
    for reason, refused in facts()["refused"].items():
        if plain.removesuffix("_fast") in map(str.lower, refused):
            raise ArgumentError(
                f"TotalSegmentator's task {name} {reason}, so voxc does not run it; use TotalSegmentator"
            )
    near = difflib.get_close_matches(plain, tasks, 1)
    remedy = f"did you mean {near[0]}? " if near else ""
    raise ArgumentError(f"TotalSegmentator has no task {name!r}; {remedy}voxc runs {', '.join(tasks)}")


def _classes(name: str) -> dict[int, str]:
    return dict(enumerate(facts()["classes"][name.partition("-")[0]].split(), 1))


def _stage(name: str, wanted: Sequence[int] | None) -> Stage:
    """The parts of a task number its classes one after another."""
    task, first = facts()["tasks"][name], 1
    parts = [Part(task["models"][0])]
    if "classes" in task:
        parts = []
        for model, count in zip(task["models"], task["classes"], strict=True):
            if wanted is None or any(first <= label < first + count for label in wanted):
                parts.append(Part(model, tuple(enumerate(range(first, first + count), 1))))
            first += count
    spacing = task.get("spacing")
    stage = Stage(
        name,
        tuple(parts),
        orient="RAS",
        spacing=(spacing,) * 3 if isinstance(spacing, float) else spacing,
        whole_numbers=True,
        drop_islands=tuple(Islands(**each) for each in task.get("drop_islands", ())),
    )
    if not (crop := task.get("crop")):
        return stage
    labels = chosen_labels(crop["labels"].split(), _classes(crop["task"]))
    return dataclasses.replace(stage, crop=Crop(crop["task"], tuple(labels), crop.get("margin", 20)))


def _weights_folder(given: str | os.PathLike[str] | None) -> Path:
    """Its home folder serves too."""
    variables = os.environ.get("TOTALSEG_WEIGHTS_PATH"), os.environ.get("TOTALSEG_HOME_DIR")
    home = Path("/tmp" if user_path("~") == Path("/") else "~", ".totalsegmentator")  # as in a container
    if named := given or variables[0]:
        results = user_path(named) / "nnunet" / "results"
        return results if results.is_dir() else user_path(named)
    return user_path(variables[1] or home) / "nnunet" / "results"


def _find_folders(models: Sequence[str], weights: Path) -> dict[str, Path]:
    """nnU-Net knows a data set by its number."""
    folders, missing = {}, []
    for model in models:
        exact = weights / facts()["weights"][model][0]
        found = [exact] if exact.is_dir() else [path for path in sorted(weights.glob(f"{model}_*")) if path.is_dir()]
        if len(found) > 1:
            raise VoxcError(f"{' and '.join(map(str, found))} have the same number; name the right one {exact.name}")
        if found:
            folders[model] = found[0]
        else:
            missing.append(_archive(model))
    if missing:
        raise VoxcError(
            f"{weights} lacks TotalSegmentator's weights, and voxc downloads nothing; give their folder as --weights, "
            f"or get and unpack there: {' '.join(missing)}"
        )
    return folders


def _archive(model: str) -> str:
    folder, release = facts()["weights"][model]
    return f"{_RELEASES}/{release}-weights/{folder}.zip"
