"""The command `segment`, of `voxc` and of `python -m voxc_runtime`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .._errors import VoxcError
from .._files import user_path
from .._module import Module
from .._terminal.console import print_error, print_warning, say
from .._terminal.progress import Bars
from .job import Audience, Job, load_file
from .options import Options

# Takes a model, the compiler's options and a function for progress, and gives None for a module's file.
# The compiler puts it in the context.
Compiler = Callable[[Path, Mapping[str, Any], Callable[[int, int], None]], Module | None]


def segment(
    context: typer.Context,
    module_files: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODULE...",
            readable=False,
            help="A .voxc file, or for voxc a trained model or a task. Several are an ensemble.",
        ),
    ],
    inputs: Annotated[
        list[str],
        typer.Option(
            "--input",
            "-i",
            metavar="SCAN|DIR",
            help="NIfTI, NRRD, DICOM, TIFF and more, or a folder of scans. Repeat it for each channel.",
        ),
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE|DIR", help="A .nii.gz, .seg.nrrd, .dcm or other file, or a folder."
        ),
    ],
    format: Annotated[
        Literal["seg", "rtstruct", "masks"] | None,
        typer.Option(
            case_sensitive=False, help="DICOM-SEG, as for .dcm; an RT Structure Set; or a file for each label."
        ),
    ] = None,
    convention: Annotated[
        Literal["monai", "nnunet"] | None,
        typer.Option(case_sensitive=False, help="Places and weighs the windows. By default the recipe's, or monai."),
    ] = None,
    overlap: Annotated[float | None, typer.Option(metavar="F", help="0.25 for monai, 0.5 for nnunet.")] = None,
    blend: Annotated[
        Literal["gaussian", "constant"] | None,
        typer.Option(case_sensitive=False, help="constant for monai, gaussian for nnunet."),
    ] = None,
    pad_mode: Annotated[
        Literal["constant", "reflect", "replicate", "circular"] | None,
        typer.Option(case_sensitive=False, help="For an axis shorter than the window. The recipe's, or constant."),
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(metavar="AXES", help="Average over flips of the window's 0,1,2, the scan's xyz, or none."),
    ] = None,
    axes: Annotated[
        Literal["xyz", "zyx"] | None,
        typer.Option(case_sensitive=False, help="The order that the model sees: xyz, or for nnunet on NIfTI, zyx."),
    ] = None,
    orient: Annotated[str | None, typer.Option(metavar="RAS", help="The orientation that the model sees.")] = None,
    regions: Annotated[
        str | None, typer.Option(metavar="L1,L2", help="A label for each channel of a sigmoid model, painted in order.")
    ] = None,
    scores: Annotated[bool, typer.Option("--scores", help="Write the blended scores, not labels.")] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Write the probability of each class, not labels.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="liver,spleen", help="Keep just these labels. A task runs only the models for them."),
    ] = None,
    scores_are: Annotated[
        Literal["logits", "probabilities"] | None,
        typer.Option(case_sensitive=False, help="For regions or one channel, where the graph does not show it."),
    ] = None,
    ensemble: Annotated[
        Literal["full", "adaptive"],
        typer.Option(case_sensitive=False, help="Adaptive spares the other folds and flips where one sees background."),
    ] = "full",
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default all cores, or OMP_NUM_THREADS.")
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(metavar="96x96x96|whole", help="For a module with open sizes. By default the recipe's, or whole."),
    ] = None,
    modality: Annotated[
        str | None, typer.Option(metavar="CT", help="Take a scan as this modality, whatever its files say.")
    ] = None,
    spacing: Annotated[
        str | None, typer.Option(metavar="1,1,2.5", help="The voxels' size in mm, in place of the file's.")
    ] = None,
    no_postprocessing: Annotated[
        bool, typer.Option("--no-postprocessing", help="Keep the components that the recipe would remove.")
    ] = False,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each label's volume and mean intensity as CSV.")
    ] = None,
    preview: Annotated[
        str | None, typer.Option(metavar="FILE|DIR", help="Draw three slices with their labels as PNG.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Share the scans among a Dask cluster's workers.")
    ] = None,
    folds: Annotated[
        str | None, typer.Option(metavar="0,1", help="Which folds of an nnU-Net folder. By default, every one.")
    ] = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file in each fold, if not checkpoint_final.pth.")
    ] = None,
    configuration: Annotated[
        str | None, typer.Option(metavar="2d,3d_fullres", help="Of an nnU-Net's data set or zip. By default, its best.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder of a named task's weights, if not the usual one.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="What a trained model is compiled for, such as cuda.")
    ] = None,
    precision: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(case_sensitive=False, help="What a trained model may compute in, on a GPU."),
    ] = None,
) -> None:
    """Label whole scans. A module's recipe prepares them, and supplies the defaults."""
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
        not no_postprocessing,
        scores_are,
        ensemble=ensemble,
        probabilities=probabilities,
        only=",".join(only) if only else None,
        format=format,
    )
    job = Job(inputs, output, options, report, preview, scheduler)
    paths = [user_path(path) for path in module_files]
    compiler: Compiler | None = context.obj
    choices = dict(
        folds=folds,
        checkpoint=checkpoint,
        configuration=configuration,
        weights=weights,
        target=target,
        precision=precision,
    )
    with Bars() as bars:
        bars.update("", "Reading the model")
        compiled = [compiler and compiler(path, choices | {"only": options.only}, bars.compiled) for path in paths]
        modules = [module or load_file(path, threads) for path, module in zip(paths, compiled)]
        if not any(compiled) and (unused := [name for name, value in choices.items() if value is not None]):
            raise VoxcError(
                f"options such as --{unused[0]} are for what voxc compiles first, as it does an nnU-Net folder; "
                "for a module, give them to `voxc compile`"
            )
        bars.finish("")
        job.run(modules, paths, _Terminal(bars))


class _Terminal(Audience):
    def __init__(self, bars: Bars) -> None:
        self._bars = bars

    def stage(self, subject: str, name: str, done: int, total: int) -> None:
        self._bars.update(subject, name, done, total)

    def finish(self, subject: str) -> None:
        self._bars.finish(subject)

    def say(self, line: str) -> None:
        say(line)

    def warn(self, problem: str) -> None:
        print_warning(problem)

    def fail(self, problem: str) -> None:
        print_error(problem)
