"""A whole run: which scans there are, where they are labelled, and what is said of them."""

import contextlib
import functools
import itertools
import os
import re
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import ArgumentError, VoxcError
from .._files import FilePath, user_path
from .._formats.nifti import PAIR_SUFFIX
from .._formats.volumes import files_of, is_picture
from .._module import Module, load
from .._terminal.destinations import check_destinations
from .cards import on_gpus, other_gpus
from .cohort import overlapped
from .extras import DASK, SCANS, require
from .in_memory import label_in_memory
from .ledger import is_entered, made_otherwise
from .options import Options
from .report import write_report
from .segmenter import Outcome, Segmenter, Stage
from .sources import Habits, Scan, folder_scans, is_cohort, listed, single_scan, warn_of_inner_series


class Audience:
    """Hears what happens. A program gets only warnings, and the command shows more."""

    def stage(self, subject: str, name: str, done: int, total: int) -> None:
        pass

    def finish(self, subject: str) -> None:
        pass

    def say(self, line: str) -> None:
        pass

    def warn(self, problem: str) -> None:
        warnings.warn(problem, stacklevel=2)

    def fail(self, problem: str) -> None:
        self.warn(problem)


def segment(
    module: Module | FilePath | Sequence[Module | FilePath],
    scan: Any,
    output: FilePath | None = None,
    *,
    format: str | None = None,
    convention: str | None = None,
    overlap: float | None = None,
    blend: str | None = None,
    pad_mode: str | None = None,
    mirror: str | Sequence[int] | None = None,
    axes: str | None = None,
    orient: str | None = None,
    regions: str | Sequence[int] | None = None,
    scores: bool = False,
    scores_are: str | None = None,
    ensemble: str = "full",
    probabilities: bool = False,
    only: str | Sequence[str | int] | None = None,
    window: str | Sequence[int] | None = None,
    threads: int | None = None,
    modality: str | None = None,
    spacing: str | Sequence[float] | None = None,
    postprocessing: bool = True,
    report: FilePath | None = None,
    preview: FilePath | None = None,
    scheduler: str | None = None,
) -> Any:
    """Labels a scan, or a folder of scans, as `voxc segment` does. It needs the runtime's `scans` extra.

    The module's recipe, if it has one, prepares each scan and supplies the defaults. Options that are not listed
    here are `sliding_window`'s, and `mirror="none"` turns a recipe's mirroring off.

    Args:
        module: A module, or the path of one. A list is an ensemble.
        scan: A scan's file, the folder of a DICOM series, or a folder of those. A list is channels.
            With no output it may also be an image of nibabel or SimpleITK, or (array, affine).
        output: A file, whose ending says its format, or a folder. There results that are up to date are skipped.
            With none, the call writes nothing and returns a `Result`.
        format: "seg" or "rtstruct" for DICOM, or "masks" for a folder with a file for each label.
        probabilities: Gives the probability of each class or region, in place of labels.
        only: The names or the numbers of the labels to keep. A task then runs only the models that give them.
        window: For a module with open sizes, its sizes or "whole". By default the recipe's, or else the scan whole.
        modality: Such as "CT". The scan is taken as that, whatever its files say.
        spacing: The voxels' size along the file's axes, in mm, in place of the file's.
        postprocessing: False keeps the components that the recipe would remove.
        report: A CSV file that gets the volume and the mean intensity of each label.
        preview: A PNG file that gets three slices with their labels. For a folder of scans, a folder.
        scheduler: The address of a Dask scheduler, whose workers see the same files.
    """
    options = Options(
        convention,
        overlap,
        blend,
        pad_mode,
        mirror,
        axes,
        orient,
        regions,
        scores,
        window,
        threads,
        modality,
        spacing,
        postprocessing,
        scores_are,
        ensemble=ensemble,
        probabilities=probabilities,
        only=only,
        format=format,
    )
    models = list(module) if isinstance(module, list | tuple) else [module]
    if not models:
        raise ArgumentError("the list of modules is empty; give at least one")
    files = [user_path(_text(model)) for model in models if not isinstance(model, Module)]
    loaded = [model for model in models if isinstance(model, Module)]
    if output is None:
        if any(each is not None for each in (format, report, preview, scheduler)):
            raise ArgumentError(
                "format, report, preview and scheduler are for a call that writes files; give an output"
            )
        require(SCANS, "scans")
        audience = Audience()
        segmenter = _segmenter(loaded + [load_file(path, threads) for path in files], options, False, audience)
        return label_in_memory(segmenter, scan, audience.warn)
    inputs = list(scan) if isinstance(scan, list | tuple) else [scan]
    if not all(isinstance(each, str | os.PathLike) for each in inputs):
        raise ArgumentError("with an output, expected a path for each scan; an image in memory takes no output")
    pictures, table = (None if path is None else _text(path) for path in (preview, report))
    job = Job(list(map(_text, inputs)), _text(output), options, table, pictures, scheduler)
    job.run(loaded + [load_file(path, threads) for path in files], files, Audience())
    return None


def load_file(path: Path, threads: int | None) -> Module:
    if (path / "plans.json").exists():
        raise VoxcError(
            f"{path} is an nnU-Net folder, which only the compiler reads; give what `voxc compile` makes of it"
        )
    if path.suffix.lower() == ".toml" or (re.fullmatch(r"\w{2,}:[\w-]+", str(path)) and not path.exists()):
        raise VoxcError(f"{path} is a task, which only the compiler reads; give what `voxc compile` makes of it")
    return load(path, threads)


@dataclass(frozen=True)
class Job:
    """Checks what it can before the model is loaded, or compiled."""

    inputs: Sequence[str]
    output: str
    options: Options
    report: str | None
    preview: str | None
    scheduler: str | None

    def __post_init__(self) -> None:
        require(SCANS, "scans")
        paths = [text for text in (*self.inputs, self.output, self.report, self.preview) if text is not None]
        if not self.inputs or not all(text.strip() for text in paths):  # it would mean the current folder
            raise ArgumentError("a path is empty; give each option a file or a folder")
        for source in map(user_path, self.inputs):
            if not os.path.lexists(source) and not PAIR_SUFFIX.search(source.name):  # either half may be compressed
                raise VoxcError(f"cannot read {source}: No such file or directory; check the path of the input")
        if (gives := self.options.gives) != "labels" and (self.report or self.preview):
            raise ArgumentError(
                f"a report and a preview are of labels, and {gives} gives none; ask for one or the other"
            )
        if self.report and not self.report.lower().endswith(".csv"):
            raise ArgumentError(f"a report is a CSV file; give it a name that ends in .csv, not {self.report}")
        if self.scheduler is not None:
            if not isinstance(self.scheduler, str) or not self.scheduler.strip():
                raise ArgumentError(f"scheduler must be an address, as tcp://HOST:8786, not {self.scheduler!r}")
            require(DASK, "dask")

    def run(self, modules: Sequence[Module], module_files: Sequence[Path], audience: Audience) -> None:
        segmenter = _segmenter(modules, self.options, self.report is not None, audience)
        sources = [user_path(text) for text in self.inputs]
        report = None if self.report is None else user_path(self.report)
        models = [path for each in module_files for path in (each, *each.glob("*.json"))]
        if is_cohort(sources, self.output):
            scans = self._cohort(sources, segmenter, audience)
            check_destinations([report] if report else [], itertools.chain(models, _files_of(scans)))
            self._run_cohort(segmenter, scans, audience)
            return
        scan = single_scan(sources, self.output, self.preview, self.options.format)
        named = [each.path for each in (scan.result, scan.preview) if each and not each.has_voxcs_name]
        check_destinations([*named, *filter(None, [report])], itertools.chain(models, sources, _files_of([scan])))
        warn_of_inner_series([scan], audience.warn)
        self._run_one(segmenter, scan, audience)

    def _run_one(self, segmenter: Segmenter, scan: Scan, audience: Audience) -> None:
        if self.scheduler:
            ((_, outcome),) = self._outcomes(segmenter, [scan], audience)
        else:
            stage = _stage_of(audience, scan)
            outcome = segmenter.write(segmenter.predict(segmenter.read(scan, stage, audience.warn), stage), stage)
        problem = _announce(scan, outcome, audience)
        self._write_report({scan: outcome} if isinstance(outcome, Outcome) else {}, segmenter, audience)
        if problem:
            raise VoxcError(problem)

    def _run_cohort(self, segmenter: Segmenter, scans: Sequence[Scan], audience: Audience) -> None:
        def fail(scan: Scan, problem: str) -> None:
            audience.fail(problem if str(scan.sources[0]) in problem else f"{scan.sources[0]}: {problem}")
            failed[scan] = scan.sources[0].name

        warn_of_inner_series(scans, audience.warn)
        labelled: dict[Scan, Outcome] = {}
        failed: dict[Scan, str] = {}
        audience.stage("", "Scans", 0, len(scans))
        with contextlib.closing(self._outcomes(segmenter, scans, audience)) as outcomes:
            for done, (scan, outcome) in enumerate(outcomes, 1):
                problem = _announce(scan, outcome, audience)
                if isinstance(outcome, Outcome):
                    labelled[scan] = outcome
                elif str(scan.output) not in outcome and is_entered(scan.output):
                    problem = f"{problem} ({scan.output} is from an earlier run)"
                if problem:
                    fail(scan, problem)
                audience.stage("", "Scans", done, len(scans))
        for scan, outcome in list(labelled.items()):
            if any(slot.is_overtaken() for slot in outcome.slots):
                fail(scan, f"another run has replaced {scan.output} meanwhile; give each run its own folder")
                del labelled[scan]
        self._write_report({scan: labelled[scan] for scan in scans if scan in labelled}, segmenter, audience)

        others = set(scans[0].output.parent.iterdir()).difference(scan.output for scan in scans)
        if stale := made_otherwise(sorted(others), segmenter.method):
            audience.warn(f"kept {listed(stale)} from another model or other options, with no scan in this run")
        if failed:
            raise VoxcError(
                f"{len(failed)} of {len(scans)} scans failed ({', '.join(failed.values())}); "
                "mend them and run this again, which skips the finished ones"
            )

    def _cohort(self, folders: Sequence[Path], segmenter: Segmenter, audience: Audience) -> list[Scan]:
        def is_case(files: int) -> bool:
            """To nnU-Net they are always channels, so a wrong number of them is an error."""
            return (recipe is not None and recipe.convention == "nnunet") or files == segmenter.channels > 1

        recipe, previews = segmenter.recipe, None if self.preview is None else user_path(self.preview)
        habits = Habits(is_case, takes_pictures=bool(recipe and is_picture(Path(f"scan{recipe.file_ending}"))))
        return folder_scans(folders, user_path(self.output), previews, self.options.format, habits, audience.warn)

    def _outcomes(
        self, segmenter: Segmenter, scans: Sequence[Scan], audience: Audience
    ) -> Generator[tuple[Scan, Outcome | str], None, None]:
        stage_of = functools.partial(_stage_of, audience)
        if self.scheduler:
            from .cluster import on_cluster  # it needs Dask

            yield from on_cluster(self.scheduler.strip(), segmenter, scans, stage_of, audience.warn)
        elif len(scans) > 1 and (others := other_gpus(segmenter)):
            yield from on_gpus(segmenter, others, scans, stage_of, audience.warn)
        else:
            yield from overlapped(segmenter, scans, stage_of, audience.warn)

    def _write_report(self, labelled: Mapping[Scan, Outcome], segmenter: Segmenter, audience: Audience) -> None:
        rows = [(scan.output.name, outcome.volumes) for scan, outcome in labelled.items() if outcome.volumes]
        if self.report and rows:
            write_report(path := user_path(self.report), rows, segmenter.names)
            audience.say(f"Wrote {path}")


def _segmenter(modules: Sequence[Module], options: Options, measures: bool, audience: Audience) -> Segmenter:
    segmenter = Segmenter(modules, options, measures)
    if not segmenter.recipe and str(options.convention).lower() == "nnunet":
        audience.warn(
            "this module has no recipe, so the scan must be prepared already: cropped, transposed, normalised and "
            "resampled as nnU-Net does it; for a raw scan, give `voxc compile` the trained nnU-Net folder"
        )
    return segmenter


def _stage_of(audience: Audience, scan: Scan) -> Stage:
    return functools.partial(audience.stage, scan.output.name)


def _announce(scan: Scan, outcome: Outcome | str, audience: Audience) -> str | None:
    """Says what was done, and gives what went wrong."""
    audience.finish(scan.output.name)
    if isinstance(outcome, str):
        return outcome
    for line in outcome.lines:
        audience.say(line)
    return outcome.problem


def _files_of(scans: Sequence[Scan]) -> Iterator[Path]:
    return (path for scan in scans for source in scan.sources for path in files_of(source))


def _text(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, not a value of type {type(path).__name__}")
    return os.fsdecode(path)
