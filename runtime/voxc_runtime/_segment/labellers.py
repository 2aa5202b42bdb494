"""What labels a scan: a network with a recipe or without one, or a task."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._arrays import Array, Spec
from .._errors import ArgumentError, VoxcError
from .._module import Module
from .._scans.channels_last import channels_first
from .._scans.fitting import scores_port
from .._scans.recipe import Recipe, shared_recipe
from .._scans.sliding import Slider, checked_regions
from .._tasks.module import TaskModule
from .intake import Intake, Reading
from .legend import chosen_labels, in_painted_order, label_names
from .options import Options
from .spacings import affine_for

Stage = Callable[[str, int, int], None]  # its name, the steps done, and their total or 0


class Labeller(Protocol):
    """`port` and `recipe` say how a scan is read. `names` has each label that may be in a result, but 0."""

    port: Spec
    recipe: Recipe | None
    names: dict[int, str]

    def prepare(self, reading: Reading, stage: Stage) -> Any: ...

    def predict(self, prepared: Any, stage: Stage) -> Array: ...


def labeller_for(modules: Sequence[Module], options: Options) -> Labeller:
    if not any(isinstance(module, TaskModule) for module in modules):
        return _Network(list(map(channels_first, modules)), options)
    task, *others = modules
    if others or not isinstance(task, TaskModule):
        raise ArgumentError("a task joins no ensemble; give it alone, or name all the models in one task's file")
    return _Task(task, options)


class _Network:
    def __init__(self, modules: Sequence[Module], options: Options) -> None:
        from .._scans.predict import Predictor  # these need SciPy
        from .._tasks.probabilities import Probabilities

        self.recipe = shared_recipe(modules)
        folds, settings = [fold for module in modules for fold in module._folds()], _settings(options)
        self._slider = self._predictor = self._probabilities = None
        if options.probabilities:
            settings |= {"scores": True, "regions": None}
        if self.recipe:
            self._predictor = Predictor(folds, self.recipe, **settings)
        else:
            del settings["postprocessing"]
            self._slider = Slider(folds, **settings)
        if options.probabilities:
            self._probabilities = Probabilities(folds, self.recipe, options.scores_are, options.regions is not None)
        self.port = modules[0].inputs[0]
        self.names = _chosen(self._label_names(modules[0], options.regions), options)

    def prepare(self, reading: Reading, stage: Stage) -> Any:
        if not self._predictor:
            return reading
        stage("preparing", 0, 0)
        return self._predictor.prepare(_voxels(reading), reading.affine, stage)

    def predict(self, prepared: Any, stage: Stage) -> Array:
        if self._predictor:
            result = self._predictor.predict(prepared, stage)
            return self._probabilities.of(result, prepared) if self._probabilities else result
        assert self._slider
        result = self._slider(prepared.voxels, prepared.affine, lambda done, total: stage("windows", done, total))
        result = result if prepared.voxels.ndim == 5 else result[0]
        return self._probabilities.of(result) if self._probabilities else result

    def _label_names(self, module: Module, asked: str | Sequence[int] | None) -> dict[int, str]:
        classes = scores_port(module, slices=True).shape[1]
        named, regions = (self.recipe.labels, self.recipe.regions) if self.recipe else ((), ())
        if asked is not None:
            painted = tuple(checked_regions(asked, classes))
            # A name belongs to its channel, whatever label that now paints.
            named = tuple((new, dict(named).get(old, "")) for old, new in zip(regions, painted)) if regions else named
            regions = painted
        return label_names(named, in_painted_order(regions, self.recipe), classes)


class _Task:
    def __init__(self, module: TaskModule, options: Options) -> None:
        from .._tasks.outline import Outline
        from .._tasks.runner import TaskRunner  # it needs SciPy

        outline = Outline(module)
        self.names = _chosen(outline.result_names, options)
        self._runner = TaskRunner(module, outline, _settings(options), self.names, options.gives)
        self.port = Spec("input", (1, outline.channels), "float32")
        self.recipe: Recipe | None = self._runner.recipes[0]
        self._others = [Intake(self.port, recipe, options, False) for recipe in self._runner.recipes[1:]]

    def prepare(self, reading: Reading, stage: Stage) -> Any:
        if grid := reading.grid:
            for intake in self._others:
                intake.check(grid, lambda problem: None)  # the first recipe's has warned
        stage("preparing", 0, 0)
        affines = {recipe: affine_for(recipe, grid) if grid else None for recipe in self._runner.recipes}
        return self._runner.prepare(_voxels(reading), affines)

    def predict(self, prepared: Any, stage: Stage) -> Array:
        return self._runner.predict(prepared, stage)


def one_volume(array: Array) -> Array:
    """As (channels, X, Y, Z)."""
    if not array.size or not 3 <= array.ndim <= 5 or array.shape[:-4] not in ((), (1,)):
        raise VoxcError(f"the array has shape {array.shape}; a recipe, and a preview, take one volume at a time")
    return array.reshape(-1, *array.shape[-3:])


def _voxels(reading: Reading) -> Array:
    return reading.voxels if reading.grid else one_volume(reading.voxels)


def _settings(options: Options) -> dict[str, Any]:
    """Those of a `Predictor`."""
    return {
        key: value
        for key, value in vars(options).items()
        if key not in ("modality", "spacing", "probabilities", "only", "format")
    }


def _chosen(names: dict[int, str], options: Options) -> dict[int, str]:
    return names if options.only is None else {label: names[label] for label in chosen_labels(options.only, names)}
