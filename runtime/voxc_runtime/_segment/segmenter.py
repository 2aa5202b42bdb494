"""The three stages of one scan: reading and preparing it, the network, and writing the results."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._arrays import Array, format_shape
from .._errors import VoxcError
from .._files import whole_file
from .._formats.grid import Grid
from .._formats.volumes import read_volume
from .._module import Module
from .._terminal.destinations import check_apart, check_destinations
from .intake import Intake
from .labellers import Stage as Stage
from .labellers import labeller_for, one_volume
from .ledger import Entry, Slot, made_otherwise
from .options import Options
from .origin import Origin, ScanFiles, method_digest, places_of
from .report import Volumes
from .series import check_series_is_in_one_folder
from .sources import Scan, listed, make_folder
from .writers import Writer, writer_for

Warn = Callable[[str], None]


@dataclass
class Work:
    """A scan between stages. Each stage drops what the later ones do not need."""

    scan: Scan
    started: float
    writer: Writer
    slots: list[Slot]  # of the result's files, if voxc chose their names
    preview_slot: Slot | None
    kept: list[Entry]  # of each of them, where the result need not be made again
    grid: Grid | None = None
    prepared: Any = None
    voxels: Array | None = None  # the scan's channels, for a report or a preview
    draws: bool = False
    result: Array | None = None


@dataclass(frozen=True)
class Outcome:
    lines: tuple[str, ...]  # what was done
    volumes: Volumes | None
    slots: Sequence[Slot]
    problem: str | None  # with the preview, which leaves the result good


class Segmenter:
    """Checks the options once, for any number of scans. The stages of different scans may run at the same time."""

    def __init__(self, modules: Sequence[Module], options: Options, measures: bool) -> None:
        self.modules, self.options, self.measures = modules, options, measures
        self.labeller = labeller_for(modules, options)
        self.recipe, self.names, self._input = self.labeller.recipe, self.labeller.names, self.labeller.port
        self.intake = Intake(self._input, self.recipe, options, measures)
        self.channels: int = self._input.shape[1]
        self.threads = options.threads or modules[0].threads
        self.method = method_digest(modules, options)

    def read(self, scan: Scan, stage: Stage, warn: Warn) -> Work:
        """Of a scan whose result is current, it reads only what a report or a preview still needs."""
        started = time.perf_counter()
        stage("reading", 0, 0)
        files = ScanFiles(scan.sources)
        writer = writer_for(scan.output, self.options, self.names, self.threads)
        check_apart([*writer.paths, *([scan.preview.path] if scan.preview else [])], files.paths)
        for source in scan.sources:
            check_series_is_in_one_folder(source)
        slots, preview_slot = self._slots(scan, writer, files)
        kept = [entry for slot in slots if (entry := slot.current())]
        work = Work(scan, started, writer, slots, preview_slot, kept if len(kept) == len(slots) else [])
        work.draws = scan.preview is not None and not _is_current(preview_slot)
        if self.options.format == "masks":
            self._warn_of_other_masks(scan.output, writer, warn)
        if work.kept and not work.draws and (work.kept[0].volumes or not self.measures):
            return work

        reading = self.intake.read(scan.sources, warn, self.threads)
        files.check_unchanged()
        work.grid = reading.grid
        work.voxels = one_volume(reading.voxels) if work.draws or self.measures else None
        if work.kept and writer.is_a_volume:
            work.result = read_volume([scan.output], self._input.name, warn)[0]
            return work
        if not work.kept:
            writer.check(reading.voxels.shape, work.grid, warn)
            if self.options.format == "masks":
                make_folder(scan.output)
            check_destinations(writer.paths, ())
        work.prepared = self.labeller.prepare(reading, stage)
        return work

    def predict(self, work: Work, stage: Stage) -> Work:
        prepared, work.prepared = work.prepared, None
        if prepared is not None:
            work.result = self.label(prepared, stage)
        return work

    def label(self, prepared: Any, stage: Stage) -> Array:
        result = self.labeller.predict(prepared, stage)
        if self.options.only is None:
            return result
        from .._tasks.views import relabelled  # it needs SciPy

        return relabelled(result, {label: label for label in self.names})

    def write(self, work: Work, stage: Stage) -> Outcome:
        stage("writing", 0, 0)
        line, volumes = self._keep(work) if work.kept else self._write_result(work)
        try:
            return Outcome((line, *self._draw(work)), volumes, work.slots, None)
        except VoxcError as error:
            return Outcome((line,), volumes, work.slots, str(error))

    def _slots(self, scan: Scan, writer: Writer, files: ScanFiles) -> tuple[list[Slot], Slot | None]:
        content = functools.cache(files.content_digest)

        def origin(folder: Path, *subjects: Sequence[Path]) -> Origin:
            return Origin(self.method, content(), [place for paths in subjects for place in places_of(paths, folder)])

        slots, preview_slot = [], None
        if scan.result.has_voxcs_name:
            made_from = origin(writer.paths[0].parent, scan.sources)
            slots = [Slot(path, made_from, writer.kind) for path in writer.paths]
        if scan.preview and scan.preview.has_voxcs_name:  # it belongs to its result too, whichever scan that is now of
            preview_slot = Slot(scan.preview.path, origin(scan.preview.path.parent, scan.sources, [scan.output]))
        return slots, preview_slot

    def _warn_of_other_masks(self, folder: Path, writer: Writer, warn: Warn) -> None:
        others = sorted(set(folder.glob("*.nii.gz")).difference(writer.paths))
        if stale := made_otherwise(others, self.method):
            warn(f"kept {listed(stale)} from another model or other options, with no label in this run")

    def _keep(self, work: Work) -> tuple[str, Volumes | None]:
        volumes = self._volumes(work) or work.kept[0].volumes
        for slot, entry in zip(work.slots, work.kept):
            slot.renew(entry, volumes if slot is work.slots[0] else None)
        return f"Skipped {work.scan.sources[0]}: {work.scan.output} is up to date", volumes if self.measures else None

    def _write_result(self, work: Work) -> tuple[str, Volumes | None]:
        result, volumes = work.result, self._volumes(work)
        assert result is not None
        for index, path in enumerate(work.writer.paths):
            with work.slots[index].writing(None if index else volumes) if work.slots else whole_file(path) as file:
                work.writer.write(file, path, result, work.grid)
        content = f"{format_shape(result.shape)} {self.options.gives}"
        return f"Wrote {work.scan.output}: {content} in {time.perf_counter() - work.started:.1f} s", volumes

    def _volumes(self, work: Work) -> Volumes | None:
        if not (self.measures and work.grid) or work.result is None or work.voxels is None:
            return None
        return Volumes.of(work.result, work.voxels, work.grid)

    def _draw(self, work: Work) -> list[str]:
        if work.scan.preview is None or not work.draws or work.voxels is None or work.result is None:
            return []
        from .preview import write_preview  # it needs Pillow

        path = work.scan.preview.path
        with work.preview_slot.writing() if work.preview_slot else whole_file(path) as file:
            write_preview(file, work.voxels[0], work.result.reshape(work.voxels.shape[1:]), work.grid, self.names)
        return [f"Wrote {path}"]


def _is_current(preview: Slot | None) -> bool:
    """A picture of someone else's is in the way only of the preview, and is reported when that is written."""
    with contextlib.suppress(VoxcError):
        return bool(preview and preview.current())
    return False
