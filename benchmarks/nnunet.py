"""From a raw scan's file to a file of labels, beside nnU-Net's own predictor. Each side is a process of its own."""

import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import psutil

import voxc
from voxc_runtime import VoxcError, load
from voxc_runtime._system.host import processor_name

from . import nnunet_folders
from .models import _PRINT_PEAK, _VOXC, as_a_user
from .report import _table
from .stages import benchmark_stages

LEAST_AGREEMENT = 0.997  # nnU-Net sums its windows in float16
_SECONDS_BETWEEN_LOOKS = 1
_PREDICT = "import runpy, sys; runpy.run_path(sys.argv[1])['predict'](*sys.argv[2:])"


@dataclass(frozen=True)
class Job:
    scan: tuple[int, int, int]
    classes: int
    has_peer: bool = True
    has_stages: bool = False
    window: tuple[int, int, int] = (128, 128, 128)
    features: tuple[int, ...] = (32, 64, 128, 256, 320, 320)
    yardstick: int = 25  # the classes of the network that the stages are compared with


USUAL = Job((512, 512, 100), 25, has_stages=True)
# nnU-Net would hold 118 scores for each voxel: 37 GB in float16.
LARGE = Job((512, 512, 600), 118, has_peer=False)


class Peer(NamedTuple):
    name: str
    program: list[object]  # a Python file, and the arguments of its `predict`
    labels: Path  # what that writes


def benchmark_nnunet(job: Job, threads: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model, scans, theirs = (Path(folder, name) for name in ("model", "scans", "theirs"))
        nnunet_folders.write_model(model, patch=job.window, features=job.features, classes=job.classes)
        name = f"nnU-Net {metadata.version('nnunetv2')}"
        peer = Peer(name, [nnunet_folders.__file__, model, scans, theirs], theirs / "case.nii.gz")
        return file_to_file(job, threads, Path(folder), [model], peer if job.has_peer else None)


def file_to_file(job: Job, threads: int, folder: Path, model: list[object], peer: Peer | None) -> str:
    """`model` has arguments of `voxc compile`. The scan is written as scans/case_0000.nii.gz in the folder."""
    module, ours = folder / "m.voxc", folder / "ours.nii.gz"
    scan = nnunet_folders.write_scan(folder / "scans", shape=job.scan, spacing=(0.7, 0.7, 1.9)) / "case_0000.nii.gz"
    compiling, _ = _measured([*_VOXC, "compile", *model, "-o", module], VOXC_CACHE_DIR=str(folder / "cache"))
    options = ["-i", scan, "-o", ours, "--threads", threads]
    seconds, peak = _measured([sys.executable, "-m", "voxc_runtime", "segment", module, *options])
    labels = _labels(ours)
    rows = [["side", "time, s", "peak, GB"], ["voxc", f"{seconds:.1f}", f"{peak / 1e9:.2f}"]]
    verdict = f"It gave {len(np.unique(labels))} different labels, which no peer checked."
    if peer:
        command = [sys.executable, "-P", "-c", _PREDICT, *peer.program]
        their_seconds, their_peak = _measured(command, OMP_NUM_THREADS=str(threads), nnUNet_def_n_proc=str(threads))
        agreement = np.mean(labels == _labels(peer.labels))
        if agreement < LEAST_AGREEMENT:
            raise VoxcError(
                f"only {agreement:.3%} of the labels are those of {peer.name}, so there is nothing to report"
            )
        rows.append([peer.name, f"{their_seconds:.1f}", f"{their_peak / 1e9:.2f}"])
        verdict = (
            f"voxc is {their_seconds / seconds:.2f}x as fast, in {peak / their_peak:.0%} of the memory, "
            f"and {agreement:.3%} of the labels are the same."
        )
    stages = [_stages(job, module, scan, threads), ""] if job.has_stages else []
    heading = f"{'x'.join(map(str, job.scan))}, {job.classes} classes ({processor_name()}, threads: {threads})."
    return "\n".join(
        [heading, "", *stages, _table(rows), "", verdict, f"Compiling took {compiling:.0f} s, with an empty cache."]
    )


def _stages(job: Job, path: Path, scan: Path, threads: int) -> str:
    yardstick = module = load(path, threads)
    if job.classes != job.yardstick:
        folder = path.with_name("yardstick")
        nnunet_folders.write_model(folder, patch=job.window, features=job.features, classes=job.yardstick)
        yardstick = voxc.compile(folder)
        yardstick.threads = threads
    return benchmark_stages(module, yardstick, scan, path.with_name("staged.nii.gz"))


def _measured(command: list[object], **variables: str) -> tuple[float, int]:
    """The seconds from a process's start to its end, and its peak memory in bytes."""
    start, together = time.perf_counter(), 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(as_a_user, [sys.executable, "-c", _PRINT_PEAK, *map(str, command)], **variables)
        while not wait([running], _SECONDS_BETWEEN_LOOKS).done:
            together = max(together, _memory_with_workers())
    return time.perf_counter() - start, max(1024 * int(running.result()), together)


def _memory_with_workers() -> int:
    """Of the command and all that it has started, with shared pages counted once. The kernel knows one's own peak."""
    with contextlib.suppress(psutil.Error):  # one has just ended
        processes = [each for parent in psutil.Process().children() for each in parent.children(recursive=True)]
        return sum(each.memory_full_info().pss for each in processes) if len(processes) > 1 else 0
    return 0


def _labels(path: Path) -> np.ndarray:
    return np.asarray(nibabel.Nifti1Image.from_filename(path).dataobj)
