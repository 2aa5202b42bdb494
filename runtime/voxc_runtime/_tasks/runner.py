"""Takes a raw scan through a task's stages."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arrays import Array
from .._errors import ArgumentError
from .._module import Module
from .._scans.blend import Region, sharing
from .._scans.components import keep_largest
from .._scans.predict import Predictor
from .._scans.preparation import Prepared, StageProgress, prepare
from .._scans.recipe import Recipe
from .islands import drop_islands
from .module import TaskModule
from .outline import Outline
from .probabilities import Probabilities
from .refining import with_labels
from .task import Part, Stage
from .views import WHOLE, View, box_around, relabelled


@dataclass
class TaskScan:
    """A scan on its way through the stages. The voxels and the view are None once they are not needed."""

    voxels: Array | None
    affines: Mapping[Recipe, Array | None]  # each of the runner's recipes has the unit of its own training files
    first_view: View | None = None
    results: dict[str, Array] = field(default_factory=dict)  # by the stages' names


class TaskRunner:
    """Checks the options once, for any number of scans. `settings` are a `Predictor`'s, and hold for every model.

    It `gives` "labels", "scores" or "probabilities". Labels that are not `wanted` may be missing from a result.
    """

    def __init__(
        self, module: TaskModule, outline: Outline, settings: Mapping[str, Any], wanted: Collection[int], gives: str
    ) -> None:
        self._module, self._outline, self._settings, self._gives = module, outline, dict(settings), gives
        self._stages = outline.stages_for(wanted)
        self._orient, self._threads = self._settings.pop("orient"), settings["threads"] or module.threads
        self._parts = [(stage, part) for stage in self._stages for part in stage.parts]
        self._check_options()
        self.recipes = list(dict.fromkeys(self._outline.as_met(*each) for each in self._parts))

    def prepare(self, voxels: Array, affines: Mapping[Recipe, Array | None]) -> TaskScan:
        """The voxels are (C, X, Y, Z). It does what comes before the first model."""
        reads_nan_as_zero = any(model.recipe.reads_nan_as_zero for model in self._outline.models.values())
        if reads_nan_as_zero and voxels.dtype.kind == "f" and not np.isfinite(voxels).all():
            voxels = np.nan_to_num(voxels, nan=0, posinf=0, neginf=0)
        scan = TaskScan(voxels, affines)
        scan.first_view = self._view(self._stages[0], scan, WHOLE)
        if len(self._stages) == 1:
            scan.voxels = None
        return scan

    def predict(self, scan: TaskScan, progress: StageProgress) -> Array:
        """(X, Y, Z) labels in Fortran's order, or (classes, X, Y, Z) in float32 if the options ask for those."""
        for stage in self._stages:
            view, scan.first_view = scan.first_view, None
            if view is None and (box := self._box(stage, scan)):
                view = self._view(stage, scan, box)
            if view:
                scan.results[stage.name] = self._run(stage, view, scan, progress)
            else:
                scan.results[stage.name] = np.zeros_like(scan.results[self._stages[0].name])
        return scan.results[self._stages[-1].name]

    def _check_options(self) -> None:
        for option in ("axes", "regions"):
            if self._settings[option] is not None:
                raise ArgumentError(f"a task has the {option} of each of its models in their recipes; leave it out")
        for stage, part in self._parts:
            if stage.orient and self._orient is not None and str(self._orient).strip().upper() != stage.orient:
                raise ArgumentError(f"the task turns every scan to {stage.orient}; leave orient out")
            self._predictor(stage, part, self._module._model(part.model))
        last = self._stages[-1]
        is_plain = not (last.crop or last.spacing or last.parts[0].relabel is not None)
        if self._gives != "labels" and not (is_plain and (last.combine == "merge" or self._gives == "probabilities")):
            other = "ask for labels, or for probabilities" if is_plain else "ask for labels"
            cause = "averages probabilities" if is_plain else "crops, resamples or merges labels"
            raise ArgumentError(f"the task's last stage {cause}, so it has no {self._gives}; {other}")

    def _predictor(self, stage: Stage, part: Part, model: Module) -> Predictor:
        settings: dict[str, Any] = self._settings | {"orient": None if stage.orient else self._orient, "scores": False}
        return Predictor(model._folds(), self._outline.models[part.model].recipe, **settings)

    def _affine(self, stage: Stage, scan: TaskScan) -> Array | None:
        return scan.affines[self._outline.as_met(stage, stage.parts[0])]

    def _box(self, stage: Stage, scan: TaskScan) -> Region | None:
        if not (crop := stage.crop):
            return WHOLE
        labels = self._outline.crop_labels(crop)
        return box_around(scan.results[crop.stage], labels, crop.margin, self._affine(stage, scan))

    def _view(self, stage: Stage, scan: TaskScan, box: Region) -> View:
        assert scan.voxels is not None
        with sharing(self._threads) as share:
            return View(scan.voxels, self._affine(stage, scan), stage, box, share)

    def _run(self, stage: Stage, view: View, scan: TaskScan, progress: StageProgress) -> Array:
        gives = self._gives if stage is self._stages[-1] else "labels"
        of_parts = "probabilities" if stage.combine == "average" else gives
        outputs = self._outputs(stage, view, scan, of_parts, progress)
        result = next(outputs)
        for output in outputs:
            if stage.combine == "average":
                result += output
            else:
                result = np.where(output, output, result)
            del output  # before the next model's takes its place
        if stage.combine == "average":
            result /= len(stage.parts)
        if gives != "labels":
            return view.scores_to_scan(result)
        if stage.combine == "average":
            result = self._probabilities(stage.parts[0]).labels(result)
        if self._settings["postprocessing"]:
            keep_largest(result, stage.keep_largest)
            for step in stage.drop_islands:
                drop_islands(result, step, float(view.spacing(self._affine(stage, scan)).prod()) / 1000)
        return view.labels_to_scan(result)

    def _outputs(
        self, stage: Stage, view: View, scan: TaskScan, gives: str, progress: StageProgress
    ) -> Iterator[Array]:
        """Of each part in turn, on the view's grid. One that prepares a scan as the one before it does shares that."""
        shared: dict[object, Prepared] = {}
        for part in stage.parts:
            report, model = self._progress(stage, part, progress), self._module._model_to_run(part.model)
            recipe, predictor = self._outline.for_scan(part), self._predictor(stage, part, model)
            if (key := (_preparation(recipe), part.refines)) not in shared:
                shared.clear()
                affine = view.affine(scan.affines[self._outline.as_met(stage, part)])
                shared[key] = (
                    self._refining(stage, part, view, scan, report)
                    if part.refines
                    else predictor.prepare(view.voxels, affine, report)
                )
            yield self._output(part, predictor, shared[key], gives, report)

    def _output(
        self, part: Part, predictor: Predictor, prepared: Prepared, gives: str, progress: StageProgress
    ) -> Array:
        if gives == "labels":
            labels = predictor.labels(prepared, progress)
            return labels if part.relabel is None else relabelled(labels, dict(part.relabel))
        if gives == "scores":
            return predictor.scores(prepared, progress)
        return self._probabilities(part).of(predictor.scores(prepared, progress), prepared)

    def _refining(self, stage: Stage, part: Part, view: View, scan: TaskScan, progress: StageProgress) -> Prepared:
        assert part.refines
        affine = view.affine(scan.affines[self._outline.as_met(stage, part)])
        recipe, labels = self._outline.for_scan(part), view.labels_from_scan(scan.results[part.refines.stage])
        if self._orient is not None and not stage.orient:
            recipe = recipe.trained_in(self._orient)
        prepared = prepare(view.voxels, affine, recipe, self._threads, progress)
        with sharing(self._threads) as share:
            return with_labels(prepared, view.voxels, affine, recipe, labels, part.refines.labels, share)

    def _probabilities(self, part: Part) -> Probabilities:
        recipe = self._outline.models[part.model].recipe
        return Probabilities([self._module._model(part.model)], recipe, self._settings["scores_are"])

    def _progress(self, stage: Stage, part: Part, progress: StageProgress) -> StageProgress:
        place = f"{part.model} ({self._parts.index((stage, part)) + 1} of {len(self._parts)})"
        return lambda name, done, total: progress(f"{place}, {name}", done, total)


def _preparation(recipe: Recipe) -> Recipe:
    """Without the settings that come after it."""
    return dataclasses.replace(
        recipe, window=None, overlap=None, blend=None, mirror=(), labels=(), regions=(), postprocessing=()
    )
