"""The `voxc segment` command."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from .._arrays import format_shape
from .._errors import VoxcError
from .._files import user_path, whole_file
from .._formats.nifti import check_nifti_output, is_nifti, write_nifti
from .._formats.npy import write_npy
from .._module import load
from .._scans.sliding import Slider
from .._terminal.console import out_of_memory_message, print_error, print_warning, say, window_progress
from .._terminal.destinations import check_destinations
from .sources import Scan, folder_scans, single_scan


def segment(
    module_files: Annotated[
        list[Path], typer.Argument(metavar="MODULE...", readable=False, help="A .voxc file. Several are an ensemble.")
    ],
    inputs: Annotated[
        list[str],
        typer.Option("--input", "-i", metavar="SCAN|DIR", help="NIfTI, .npy, or a folder. Repeat it for each channel."),
    ],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE|DIR", help="A .nii.gz, .nii or .npy file.")],
    convention: Annotated[
        Literal["monai", "nnunet"], typer.Option(case_sensitive=False, help="Places and weighs the windows.")
    ] = "monai",
    overlap: Annotated[float | None, typer.Option(metavar="F", help="0.25 for monai, 0.5 for nnunet.")] = None,
    blend: Annotated[
        Literal["gaussian", "constant"] | None,
        typer.Option(case_sensitive=False, help="constant for monai, gaussian for nnunet."),
    ] = None,
    pad_mode: Annotated[
        Literal["constant", "reflect", "replicate", "circular"],
        typer.Option(case_sensitive=False, help="For an axis that is shorter than the window."),
    ] = "constant",
    mirror: Annotated[
        str | None, typer.Option(metavar="AXES", help="Average over flips of the window's 0,1,2 or the scan's xyz.")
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
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default all cores, or OMP_NUM_THREADS.")
    ] = None,
) -> None:
    """Segment whole scans, window by window."""
    module_files = [user_path(path) for path in module_files]
    modules = [load(path, threads) for path in module_files]
    slider = Slider(modules, convention, overlap, blend, pad_mode, mirror, axes, orient, regions, scores, threads)

    def segment_scan(scan: Scan) -> None:
        start = time.perf_counter()
        check_destinations([scan.output], [*module_files, *scan.sources])
        volume, grid = scan.read(modules[0].inputs[0].name)
        if grid and len(volume) != slider.channels:
            raise VoxcError(
                f"the scan has {len(volume)} channel(s), and the module takes {slider.channels}; "
                "give a 4D file with that many, or repeat -i with a file for each"
            )
        if orient and grid and not grid.is_oriented:
            raise VoxcError(
                f"{grid.path} does not say how it lies (it has no sform, and no qform whose quaternion is a rotation); "
                "mend it, or leave --orient out"
            )
        if orient and grid and grid.has_two_orientations:
            print_warning(
                f"the qform and the sform of {grid.path} point its axes differently; --orient takes the sform"
            )
        if is_nifti(scan.output):
            check_nifti_output(scan.output, volume.shape, grid)
        with window_progress() as progress:
            result = slider(volume, grid.affine if grid else None, progress)
        result = result if volume.ndim == 5 else result[0]
        with whole_file(scan.output) as file:
            if is_nifti(scan.output):
                write_nifti(file, scan.output, result, grid)
            else:
                write_npy(file, result)
        content = f"{format_shape(result.shape)} {'scores' if scores else 'labels'}"
        say(f"Wrote {scan.output}: {content} in {time.perf_counter() - start:.1f} s")

    if not all(text.strip() for text in (*inputs, output)):  # it would mean the current folder
        raise VoxcError("a path is empty; give -i and -o a file or a folder")
    sources = [user_path(text) for text in inputs]
    if any(source.is_dir() for source in sources):
        _each(folder_scans(sources, user_path(output), slider.channels), segment_scan)
    else:
        segment_scan(single_scan(sources, output))


def _each(scans: Sequence[Scan], segment_scan: Callable[[Scan], None]) -> None:
    """A result is written whole or not at all, so one that exists is finished."""
    failed = []
    for scan in scans:
        if scan.output.is_file() and scan.output.stat().st_size:
            say(f"Skipped {scan.sources[0]}: {scan.output} exists")
            continue
        try:
            segment_scan(scan)
        except (VoxcError, MemoryError) as error:
            problem = str(error) if isinstance(error, VoxcError) else out_of_memory_message(error)
            print_error(problem if str(scan.sources[0]) in problem else f"{scan.sources[0]}: {problem}")
            failed.append(scan.sources[0].name)
    if failed:
        raise VoxcError(
            f"{len(failed)} of {len(scans)} scans failed ({', '.join(failed)}); "
            "mend them and run this again, which skips the finished ones"
        )
