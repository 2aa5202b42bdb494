"""The three stages of one scan: reading and preparing it, the network, and writing the results."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._files import whole_file
from .._formats.grid import Grid
from .._formats.volumes import check_output, read_volume, write_volume
from .._module import Module
from .._scans.fitting import scores_port
from .._scans.recipe import HIGHEST_LABEL, shared_recipe
from .._scans.sliding import Slider, checked_regions
from .._terminal.destinations import check_destinations
from .intake import Intake
from .legend import count_labels, label_names, slicer_fields
from .options import Options
from .report import Volumes
from .sources import Scan

Stage = Callable[[str, int, int], None]  # its name, the steps done, and their total or 0
Warn = Callable[[str], None]


@dataclass
class Work:
    """A scan between stages. Each stage drops what the later ones do not need."""

    scan: Scan
    grid: Grid | None
    affine: Array | None
    started: float
    prepared: Any = None
    backdrop: Array | None = None  # the first channel, for a preview
    result: Array | None = None


@dataclass(frozen=True)
class Outcome:
    lines: tuple[str, ...]  # what was done
    volumes: Volumes | None = None


class Segmenter:
    """Checks the options once, for any number of scans. The stages of different scans may run at the same time."""

    def __init__(self, modules: Sequence[Module], options: Options, measures: bool) -> None:
        self.modules, self.options, self.measures = modules, options, measures
        self.recipe = shared_recipe(modules)
        folds = [fold for module in modules for fold in module._folds()]
        settings: dict[str, Any] = dict(vars(options))
        del settings["modality"], settings["spacing"]
        self._slider = self._predictor = None
        if self.recipe:
            from .._scans.predict import Predictor  # it needs SciPy

            self._predictor = Predictor(folds, self.recipe, **settings)
        else:
            del settings["postprocessing"]
            self._slider = Slider(folds, **settings)
        self._input = modules[0].inputs[0]
        self._intake = Intake(self._input, self.recipe, options, measures)
        self.channels: int = self._input.shape[1]
        self.names = self._label_names()

    def read(self, scan: Scan, stage: Stage, warn: Warn) -> Work:
        started = time.perf_counter()
        stage("reading", 0, 0)
        check_destinations([*filter(None, (scan.output, scan.preview))], scan.sources)
        reading = self._intake.read(scan.sources, warn)
        volume, grid = reading.voxels, reading.grid
        check_output(scan.output, volume.shape, grid)
        work = Work(scan, grid, reading.affine, started, volume, _backdrop(volume) if scan.preview else None)
        if self._predictor:
            stage("preparing", 0, 0)
            work.prepared = self._predictor.prepare(volume if grid else _one_volume(volume), work.affine, stage)
        return work

    def predict(self, work: Work, stage: Stage) -> Work:
        prepared, work.prepared = work.prepared, None
        if self._predictor:
            work.result = self._predictor.predict(prepared, stage)
        elif self._slider:
            result = self._slider(prepared, work.affine, lambda done, total: stage("windows", done, total))
            work.result = result if prepared.ndim == 5 else result[0]
        return work

    def write(self, work: Work, stage: Stage) -> Outcome:
        scan, result = work.scan, work.result
        assert result is not None
        stage("writing", 0, 0)
        has_segments = scan.output.suffix.lower() == ".nrrd" and not self.options.scores
        counts = count_labels(result) if has_segments or self.measures else {}
        fields = slicer_fields(counts, self.names, result.shape) if has_segments else {}
        with whole_file(scan.output) as file:
            write_volume(file, scan.output, result, work.grid, fields)
        content = f"{format_shape(result.shape)} {'scores' if self.options.scores else 'labels'}"
        line = f"Wrote {scan.output}: {content} in {time.perf_counter() - work.started:.1f} s"
        return Outcome((line, *self._draw(scan, work.backdrop, result, work.grid)), self._volumes(counts, work.grid))

    def review(self, scan: Scan, stage: Stage, warn: Warn) -> Outcome:
        """What is still to do for a scan whose result exists: its volumes, and a preview that is missing."""
        line = f"Skipped {scan.sources[0]}: {scan.output} exists"
        if not self.measures and not scan.lacks_preview:
            return Outcome((line,))
        stage("reading its labels", 0, 0)
        labels, grid = read_volume([scan.output], self._input.name, warn)
        if (
            labels.dtype.kind not in "iu"
            or labels.min() < 0
            or labels.max() > HIGHEST_LABEL
            or (grid and len(labels) > 1)
        ):
            raise VoxcError(f"{scan.output} exists and holds no labels; delete it, to have them made")
        labels, drawn = _backdrop(labels).astype(np.uint16, copy=False), list[str]()
        if self.measures and not grid:
            raise VoxcError("an array has no spacing, so its labels have no volume; give a scan, or ask for no report")
        if scan.lacks_preview:
            backdrop = _backdrop(read_volume(scan.sources, self._input.name, warn)[0])
            if backdrop.shape != labels.shape:
                raise VoxcError(f"{scan.output} has another size than its scan; delete it, to have it made again")
            drawn = self._draw(scan, backdrop, labels, grid)
        return Outcome((line, *drawn), self._volumes(count_labels(labels), grid))

    def _label_names(self) -> dict[int, str]:
        classes = scores_port(self.modules[0], slices=True).shape[1]
        named, regions = (self.recipe.labels, self.recipe.regions) if self.recipe else ((), ())
        if self.options.regions is not None:
            painted = tuple(checked_regions(self.options.regions, classes))
            # A name belongs to its channel, whatever label that now paints.
            named = tuple((new, dict(named).get(old, "")) for old, new in zip(regions, painted)) if regions else named
            regions = painted
        return label_names(named, regions, classes)

    def _volumes(self, counts: dict[int, int], grid: Grid | None) -> Volumes | None:
        if not (self.measures and grid):
            return None
        return Volumes(counts, abs(float(np.linalg.det(grid.spaced_affine[:3, :3]))) / 1000)

    def _draw(self, scan: Scan, backdrop: Array | None, labels: Array, grid: Grid | None) -> list[str]:
        if scan.preview is None or backdrop is None:
            return []
        from .preview import write_preview  # it needs Pillow

        write_preview(scan.preview, backdrop, labels.reshape(backdrop.shape), grid, self.names)
        return [f"Wrote {scan.preview}"]


def _one_volume(array: Array) -> Array:
    """As (channels, X, Y, Z)."""
    if not array.size or not 3 <= array.ndim <= 5 or array.shape[:-4] not in ((), (1,)):
        raise VoxcError(f"the array has shape {array.shape}; a recipe, and a preview, take one volume at a time")
    return array.reshape(-1, *array.shape[-3:])


def _backdrop(array: Array) -> Array:
    first: Array = _one_volume(array)[0]
    return first
