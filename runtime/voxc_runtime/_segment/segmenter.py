"""The three stages of one scan: reading and preparing it, the network, and writing the results."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._files import whole_file
from .._formats.grid import Grid
from .._formats.volumes import check_output, read_volume, write_volume
from .._module import Module
from .._terminal.destinations import check_apart, check_destinations
from .intake import Intake
from .labellers import Stage as Stage
from .labellers import labeller_for, one_volume
from .ledger import Entry, Slot
from .legend import count_labels, slicer_fields
from .options import Options
from .origin import Origin, ScanFiles, method_digest, places_of
from .report import Volumes
from .series import check_series_is_in_one_folder
from .sources import Output, Scan

Warn = Callable[[str], None]


@dataclass
class Work:
    """A scan between stages. Each stage drops what the later ones do not need."""

    scan: Scan
    started: float
    slot: Slot | None  # of the result, if voxc chose its name
    preview_slot: Slot | None
    kept: Entry | None = None  # of a result that need not be made again
    grid: Grid | None = None
    prepared: Any = None
    backdrop: Array | None = None  # the first channel, if a preview is to be drawn
    result: Array | None = None


@dataclass(frozen=True)
class Outcome:
    lines: tuple[str, ...]  # what was done
    volumes: Volumes | None
    slot: Slot | None
    problem: str | None  # with the preview, which leaves the result good


class Segmenter:
    """Checks the options once, for any number of scans. The stages of different scans may run at the same time."""

    def __init__(self, modules: Sequence[Module], options: Options, measures: bool) -> None:
        self.modules, self.options, self.measures = modules, options, measures
        self._labeller = labeller_for(modules, options)
        self.recipe, self.names, self._input = self._labeller.recipe, self._labeller.names, self._labeller.port
        self._intake = Intake(self._input, self.recipe, options, measures)
        self.channels: int = self._input.shape[1]
        self._threads = options.threads or modules[0].threads
        self.method = method_digest(modules, options)

    def read(self, scan: Scan, stage: Stage, warn: Warn) -> Work:
        """Of a scan whose result is current, it reads only what a report or a preview still needs."""
        started = time.perf_counter()
        stage("reading", 0, 0)
        files = ScanFiles(scan.sources)
        check_apart(scan.outputs, files.paths)
        for source in scan.sources:
            check_series_is_in_one_folder(source)
        work = Work(scan, started, *self._slots(scan, files))
        work.kept = work.slot.current() if work.slot else None
        draws = scan.preview is not None and not _is_current(work.preview_slot)
        if not work.kept:
            check_destinations([scan.output], ())
        elif not draws and (work.kept.volumes or not self.measures):
            return work

        reading = self._intake.read(scan.sources, warn, self._threads)
        files.check_unchanged()
        volume, work.grid = reading.voxels, reading.grid
        work.backdrop = _backdrop(volume) if draws else None
        if work.kept:
            work.result = _backdrop(read_volume([scan.output], self._input.name, warn)[0])
            return work
        check_output(scan.output, volume.shape, work.grid)
        work.prepared = self._labeller.prepare(reading, stage)
        return work

    def predict(self, work: Work, stage: Stage) -> Work:
        prepared, work.prepared = work.prepared, None
        if work.kept:
            return work
        work.result = self._labeller.predict(prepared, stage)
        if self.options.only is not None:
            from .._tasks.views import relabelled  # it needs SciPy

            work.result = relabelled(work.result, {label: label for label in self.names})
        return work

    def write(self, work: Work, stage: Stage) -> Outcome:
        stage("writing", 0, 0)
        line, volumes = self._keep(work) if work.kept else self._write_result(work)
        try:
            return Outcome((line, *self._draw(work)), volumes, work.slot, None)
        except VoxcError as error:
            return Outcome((line,), volumes, work.slot, str(error))

    def _slots(self, scan: Scan, files: ScanFiles) -> tuple[Slot | None, Slot | None]:
        content = functools.cache(files.content_digest)

        def slot(output: Output | None, subjects: Sequence[Sequence[Path]], kind: str) -> Slot | None:
            if not (output and output.has_voxcs_name):
                return None
            places = [place for paths in subjects for place in places_of(paths, output.path.parent)]
            return Slot(output.path, Origin(self.method, content(), places), kind)

        # A preview belongs to its result too, whichever scan that is now of.
        return (
            slot(scan.result, [scan.sources], "u" if self.options.gives == "labels" else "f"),
            slot(scan.preview, [scan.sources, [scan.output]], "u"),
        )

    def _keep(self, work: Work) -> tuple[str, Volumes | None]:
        assert work.slot and work.kept
        volumes = work.kept.volumes if self.measures else None
        if self.measures and work.result is not None:
            volumes = self._volumes(count_labels(work.result), work.grid)
        work.slot.renew(work.kept, volumes)
        return f"Skipped {work.scan.sources[0]}: {work.scan.output} is up to date", volumes

    def _write_result(self, work: Work) -> tuple[str, Volumes | None]:
        path, result = work.scan.output, work.result
        assert result is not None
        has_segments = path.suffix.lower() == ".nrrd" and self.options.gives == "labels"
        counts = count_labels(result) if has_segments or self.measures else {}
        fields = slicer_fields(counts, self.names, result.shape) if has_segments else {}
        volumes = self._volumes(counts, work.grid)
        with work.slot.writing(volumes) if work.slot else whole_file(path) as file:
            write_volume(file, path, result, work.grid, fields, self._threads)
        content = f"{format_shape(result.shape)} {self.options.gives}"
        return f"Wrote {path}: {content} in {time.perf_counter() - work.started:.1f} s", volumes

    def _volumes(self, counts: dict[int, int], grid: Grid | None) -> Volumes | None:
        if not (self.measures and grid):
            return None
        return Volumes(counts, abs(float(np.linalg.det(grid.spaced_affine[:3, :3]))) / 1000)

    def _draw(self, work: Work) -> list[str]:
        if work.scan.preview is None or work.backdrop is None or work.result is None:
            return []
        from .preview import write_preview  # it needs Pillow

        path = work.scan.preview.path
        with work.preview_slot.writing() if work.preview_slot else whole_file(path) as file:
            write_preview(file, work.backdrop, work.result.reshape(work.backdrop.shape), work.grid, self.names)
        return [f"Wrote {path}"]


def _is_current(preview: Slot | None) -> bool:
    """A picture of someone else's is in the way only of the preview, and is reported when that is written."""
    with contextlib.suppress(VoxcError):
        return bool(preview and preview.current())
    return False


def _backdrop(array: Array) -> Array:
    first: Array = one_volume(array)[0]
    return first
