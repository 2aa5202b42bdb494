"""A task beside what its models say of themselves. It checks that they fit together, and loads no code."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from .._errors import ArgumentError
from .._scans.fitting import scores_port
from .._scans.recipe import Recipe
from .._segment.legend import chosen_labels, in_painted_order, label_names
from .module import TaskModule
from .task import Crop, Part, Stage, Task


class Model(NamedTuple):
    recipe: Recipe
    channels: int
    classes: int


class Outline:
    """`names` has the labels that each stage can give, by its name, and `channels` counts the scan's."""

    def __init__(self, module: TaskModule) -> None:
        self.task = Task.from_json(module._manifest["task"])
        self.models = {name: _model(module, name) for name in module._manifest["models"]}
        self.names = {stage.name: self._names(stage) for stage in self.task.stages}
        self.names[self.task.stages[-1].name] = self.result_names = self._result_names()
        counts = {part.model: self._scan_channels(part) for stage in self.task.stages for part in stage.parts}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{model} {count}" for model, count in counts.items())
            raise ArgumentError(f"a task's models must take the same channels of the scan, and these take {listed}")
        self.channels = min(counts.values())
        for stage in self.task.stages:
            if stage.crop:
                self.crop_labels(stage.crop)

    def crop_labels(self, crop: Crop) -> list[int]:
        names = self.names[crop.stage]
        labels = [each for each in crop.labels if each in names]
        if named := [each for each in crop.labels if isinstance(each, str)]:
            labels += chosen_labels(named, names)
        if not labels:
            raise ArgumentError(f"a crop takes the labels {list(crop.labels)}, which {crop.stage!r} never gives")
        return list(map(int, labels))

    def labels_of(self, part: Part) -> dict[int, str]:
        """The stage's labels that it gives, with its names for them."""
        recipe, _, classes = self.models[part.model]
        names = label_names(recipe.labels, in_painted_order(recipe.regions, recipe), classes)
        return names if part.relabel is None else {new: names.get(old, "") for old, new in part.relabel}

    def stages_for(self, labels: Collection[int]) -> list[Stage]:
        """Without the parts that give none of these labels of the result, or the stages that only those need."""
        *before, last = self.task.stages
        wanted = set(labels).union(*(step.labels for step in last.keep_largest))
        parts = tuple(part for part in last.parts if wanted & self.labels_of(part).keys())
        stages = [dataclasses.replace(last, parts=parts)]
        for stage in reversed(before):
            if any(stage.name in later.earlier for later in stages):
                stages.insert(0, stage)
        return stages

    def as_met(self, stage: Stage, part: Part) -> Recipe:
        """The part's recipe as a scan meets it: with the stage's orientation and spacing, and no refined labels."""
        recipe = self.for_scan(part)
        if stage.spacing:  # which is in millimetres, whatever unit the training files had
            recipe = dataclasses.replace(recipe, spacing=stage.spacing, reader=None, file_ending=None)
        return dataclasses.replace(recipe, orientation=stage.orient or recipe.orientation)

    def for_scan(self, part: Part) -> Recipe:
        """The part's recipe, for the scan's channels alone."""
        recipe = self.models[part.model].recipe
        return dataclasses.replace(
            recipe, channels=recipe.channels[: self.channels], modalities=recipe.modalities[: self.channels]
        )

    def describe(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """Each stage's name, and its steps."""

        def cropped_to(crop: Crop | None) -> list[str]:
            return [self.names[crop.stage][label] or str(label) for label in self.crop_labels(crop)] if crop else []

        return [(stage.name, stage.describe(cropped_to(stage.crop))) for stage in self.task.stages]

    def _names(self, stage: Stage) -> dict[int, str]:
        if stage.combine == "average":
            models = [self.models[part.model] for part in stage.parts]
            if (
                len(
                    {
                        (each.classes, each.recipe.regions, each.recipe.paint_order, each.recipe.labels)
                        for each in models
                    }
                )
                > 1
            ):
                raise ArgumentError(f"the stage {stage.name!r} averages models whose labels differ; merge them instead")
        return dict(sorted(label for part in stage.parts for label in self.labels_of(part).items()))

    def _result_names(self) -> dict[int, str]:
        given: Mapping[int, str] = dict(self.task.labels)
        return {label: given.get(label, name) for label, name in self.names[self.task.stages[-1].name].items()}

    def _scan_channels(self, part: Part) -> int:
        return self.models[part.model].channels - (len(part.refines.labels) if part.refines else 0)


def _model(task: TaskModule, name: str) -> Model:
    module = task._model(name)
    classes = scores_port(module, slices=True).shape[1]
    recipe = Recipe() if module._recipe is None else Recipe.from_json(module._recipe)
    return Model(recipe, module.inputs[0].shape[1], classes)
