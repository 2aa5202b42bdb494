"""Compiles whatever `voxc.compile` takes: a task, model by model, or else one network."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from voxc_runtime import ArgumentError, Module
from voxc_runtime._toolchain import Contents, Recipe, user_path

from .export.tasks import join_task
from .frontend.model_files import files_of_model
from .frontend.nnunet.folder import Folds
from .frontend.sizes.shapes import InputShapes
from .frontend.tasks import nnunet_results, totalsegmentator
from .frontend.tasks.plan import Plan, Source
from .frontend.tasks.task_file import is_task_file, read_task
from .options import Options
from .pipeline import compile_model


def compile_any(
    model: Any,
    input_shapes: InputShapes | None,
    options: Options,
    *,
    weights: str | os.PathLike[str] | None = None,
    configuration: str | Sequence[str] | None = None,
    only: str | Sequence[str | int] | None = None,
    **choices: Any,
) -> Module:
    """`choices` are those of `compile_model`. `only` has the labels that are wanted, so a task may lack others."""
    folds, checkpoint = choices.pop("folds", None), choices.pop("checkpoint", None)
    name = totalsegmentator.task_name(model)
    if weights is not None and name is None:
        raise ArgumentError("weights is the folder of TotalSegmentator's; give it only with totalsegmentator:TASK")
    path = user_path(model) if isinstance(model, str | os.PathLike) else None
    with tempfile.TemporaryDirectory(prefix="voxc-") as scratch:
        found: Plan | Source | None = None
        if name is not None or (path and is_task_file(path)):
            _refuse_for_a_task({"folds": folds, "checkpoint": checkpoint, "configuration": configuration})
            found = read_task(user_path(model)) if name is None else totalsegmentator.plan_task(name, weights, only)
        elif path:
            found = _of_nnunet(path, Path(scratch), configuration, folds, checkpoint)
        if isinstance(found, Plan):
            orient = choices.pop("orient", None)
            _refuse_for_a_task({"input_shapes": input_shapes, **choices})
            return join_task(found.task, _compiled(found, options, orient))
        if found:
            model, folds = found.path, found.folds
        elif configuration is not None:
            raise ArgumentError("a configuration is chosen only from an nnU-Net's data set, in a folder or a zip")
        return compile_model(model, input_shapes, options, folds=folds, checkpoint=checkpoint, **choices)


def is_trained(model: Path) -> bool:
    """Whether it brings its recipe, so that `voxc segment` can compile it."""
    is_named = totalsegmentator.task_name(model) is not None or model.name == nnunet_results.INFORMATION
    return is_named or model.is_dir() or is_task_file(model) or nnunet_results.is_export(model)


def files_of_any(model: Path) -> Iterator[Path]:
    """Those that no output may replace."""
    yield from files_of_model(model)
    if is_task_file(model):
        for source in read_task(model).sources.values():
            yield from files_of_model(source.path)
            yield from filter(None, [source.recipe])
    elif (model / nnunet_results.INFORMATION).exists():
        for folder in model.glob("*__*"):
            yield from files_of_model(folder)


def _of_nnunet(
    path: Path, scratch: Path, configuration: str | Sequence[str] | None, folds: Folds | None, checkpoint: str | None
) -> Plan | Source | None:
    if nnunet_results.is_export(path):
        nnunet_results.unpack(path, scratch)
        return nnunet_results.of_results(scratch, path, configuration, folds, checkpoint)
    if path.is_file() and path.name == nnunet_results.INFORMATION:
        path = path.parent
    if path.is_dir() and (configuration is not None or (path / nnunet_results.INFORMATION).exists()):
        return nnunet_results.of_results(path, path, configuration, folds, checkpoint)
    return nnunet_results.of_folders([path], folds, checkpoint) if (path / "plans.json").exists() else None


def _refuse_for_a_task(choices: dict[str, Any]) -> None:
    for name, value in choices.items():
        if value or (value == 0 and value is not False):
            raise ArgumentError(f"{name} is for one model, and this is a task; a task's file gives it for each model")


def _compiled(plan: Plan, options: Options, orient: str | None) -> Iterator[tuple[str, Module]]:
    """Kernels that the models have in common come from the cache after the first."""
    turned = {part.model: stage.orient for stage in plan.task.stages for part in stage.parts if stage.orient}
    for letters in turned.values() if orient is not None else ():
        if Recipe().trained_in(orient).orientation != letters:
            raise ArgumentError(f"the task turns every scan to {letters}; leave orient out")
    for number, (name, source) in enumerate(plan.sources.items(), 1):
        dump = options.dump and user_path(options.dump) / f"model-{number}"
        module = compile_model(
            source.path,
            source.input_shapes,
            dataclasses.replace(options, dump=dump, is_lean=len(plan.sources) > 1),
            folds=source.folds,
            checkpoint=source.checkpoint,
            recipe=source.recipe,
            orient=None if name in turned else orient,
        )
        recipe = Recipe() if module._recipe is None else Recipe.from_json(module._recipe)
        manifest: Any = {**module._contents.manifest, "recipe": dataclasses.replace(recipe, **source.changes).to_json()}
        yield name, Module(Contents(module._contents.label, manifest, module._contents.open_file))
