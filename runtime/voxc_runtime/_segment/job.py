"""A whole run: which scans there are, where they are labelled, and what is said of them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import ArgumentError, VoxcError
from .._files import FilePath, user_path
from .._formats.nifti import PAIR_SUFFIX
from .._module import Module, load
from .._terminal.destinations import check_destinations
from .cohort import attempt, overlapped
from .extras import DASK, SCANS, require
from .options import Options
from .report import Volumes, write_report
from .segmenter import Outcome, Segmenter, Stage
from .sources import Scan, folder_scans, is_cohort, single_scan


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
    scan: FilePath | Sequence[FilePath],
    output: FilePath,
    *,
    convention: str | None = None,
    overlap: float | None = None,
    blend: str | None = None,
    pad_mode: str = "constant",
    mirror: str | Sequence[int] | None = None,
    axes: str | None = None,
    orient: str | None = None,
    regions: str | Sequence[int] | None = None,
    scores: bool = False,
    window: str | Sequence[int] | None = None,
    threads: int | None = None,
    modality: str | None = None,
    spacing: str | Sequence[float] | None = None,
    postprocessing: bool = True,
    report: FilePath | None = None,
    preview: FilePath | None = None,
    scheduler: str | None = None,
) -> None:
    """Labels a scan, or a folder of scans, as `voxc segment` does. It needs the runtime's `scans` extra.

    The module's recipe, if it has one, prepares each scan and supplies the defaults. Options that are not listed
    here are `sliding_window`'s, and `mirror="none"` turns a recipe's mirroring off.

    Args:
        module: A module, or the path of one. A list is an ensemble.
        scan: A NIfTI, NRRD, MHA or NumPy file, the folder of a DICOM series, or a folder of those. A list is channels.
        output: A NIfTI, NRRD, MHA or .npy file, or a folder. For a folder of scans, results that exist are kept.
        window: For a module with open sizes, its sizes or "whole". By default the recipe's, or else the scan whole.
        modality: Such as "CT". A DICOM series is taken as that, whatever it says.
        spacing: In millimetres, along the file's axes, for a scan whose file gives none.
        postprocessing: False keeps the components that the recipe would remove.
        report: A CSV file that gets the volume of each label.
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
    )
    models = list(module) if isinstance(module, list | tuple) else [module]
    inputs = list(scan) if isinstance(scan, list | tuple) else [scan]
    files = [user_path(_text(model)) for model in models if not isinstance(model, Module)]
    pictures, table = (None if path is None else _text(path) for path in (preview, report))
    job = Job(list(map(_text, inputs)), _text(output), options, table, pictures, scheduler)
    modules = [model for model in models if isinstance(model, Module)] + [load_file(path, threads) for path in files]
    job.run(modules, files, Audience())


def load_file(path: Path, threads: int | None) -> Module:
    if (path / "plans.json").exists():
        raise VoxcError(
            f"{path} is an nnU-Net folder, which only the compiler reads; give what `voxc compile` makes of it"
        )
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
        if self.options.scores and (self.report or self.preview):
            raise ArgumentError("a report and a preview are of labels, and scores gives none; ask for one or the other")
        if self.report and not self.report.lower().endswith(".csv"):
            raise ArgumentError(f"a report is a CSV file; give it a name that ends in .csv, not {self.report}")
        if self.scheduler is not None:
            if not isinstance(self.scheduler, str) or not self.scheduler.strip():
                raise ArgumentError(f"scheduler must be an address, as tcp://HOST:8786, not {self.scheduler!r}")
            require(DASK, "dask")

    def run(self, modules: Sequence[Module], module_files: Sequence[Path], audience: Audience) -> None:
        if not modules:
            raise ArgumentError("the list of modules is empty; give at least one")
        segmenter = Segmenter(modules, self.options, measures=self.report is not None)
        if not segmenter.recipe and str(self.options.convention).lower() == "nnunet":
            audience.warn(
                "this module has no recipe, so the scan must be prepared already: cropped, transposed, normalised and "
                "resampled as nnU-Net does it; for a raw scan, give `voxc compile` the trained nnU-Net folder"
            )
        sources = [user_path(text) for text in self.inputs]
        many = any(is_cohort(source, self.output) for source in sources)
        scans = (
            self._cohort(sources, segmenter, audience) if many else [single_scan(sources, self.output, self.preview)]
        )
        own = [] if many else [scans[0].output, scans[0].preview]
        report = None if self.report is None else user_path(self.report)
        check_destinations([*filter(None, [*own, report])], [*module_files, *sources])

        volumes: dict[Scan, Volumes] = {}
        failed = []
        with contextlib.closing(self._outcomes(segmenter, scans, many, audience)) as outcomes:
            for done, (scan, outcome) in enumerate(outcomes, 1):
                audience.finish(scan.output.name)
                if isinstance(outcome, Outcome):
                    for line in outcome.lines:
                        audience.say(line)
                    volumes |= {scan: outcome.volumes} if outcome.volumes else {}
                elif many:
                    audience.fail(outcome if str(scan.sources[0]) in outcome else f"{scan.sources[0]}: {outcome}")
                    failed.append(scan.sources[0].name)
                else:
                    raise VoxcError(outcome)
                if many:
                    audience.stage("", "Scans", done, len(scans))
        if report and volumes:
            write_report(
                report, [(scan.output.name, volumes[scan]) for scan in scans if scan in volumes], segmenter.names
            )
            audience.say(f"Wrote {report}")
        if failed:
            raise VoxcError(
                f"{len(failed)} of {len(scans)} scans failed ({', '.join(failed)}); "
                "mend them and run this again, which skips the finished ones"
            )

    def _cohort(self, folders: Sequence[Path], segmenter: Segmenter, audience: Audience) -> list[Scan]:
        def is_case(files: int) -> bool:
            """To nnU-Net they are always channels, so a wrong number of them is an error."""
            is_nnunet = segmenter.recipe is not None and segmenter.recipe.convention == "nnunet"
            return is_nnunet or files == segmenter.channels > 1

        previews = None if self.preview is None else user_path(self.preview)
        return folder_scans(folders, user_path(self.output), previews, is_case, audience.warn)

    def _outcomes(
        self, segmenter: Segmenter, scans: Sequence[Scan], many: bool, audience: Audience
    ) -> Generator[tuple[Scan, Outcome | str], None, None]:
        def stage_of(scan: Scan) -> Stage:
            return functools.partial(audience.stage, scan.output.name)

        waiting = []
        if many:
            audience.stage("", "Scans", 0, len(scans))
        for scan in scans:
            if many and scan.is_labelled:
                yield scan, attempt(segmenter.review, scan, stage_of(scan), audience.warn)
            else:
                waiting.append(scan)
        if self.scheduler and waiting:
            from .cluster import on_cluster  # it needs Dask

            yield from on_cluster(self.scheduler.strip(), segmenter, waiting, stage_of, audience.warn)
        elif many:
            yield from overlapped(segmenter, waiting, stage_of, audience.warn)
        else:
            stage = stage_of(scans[0])
            work = segmenter.read(scans[0], stage, audience.warn)
            yield scans[0], segmenter.write(segmenter.predict(work, stage), stage)


def _text(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"expected a path, not a value of type {type(path).__name__}")
    return os.fsdecode(path)
