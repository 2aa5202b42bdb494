"""Measures on this machine, each job in a fresh process that may crash or hang."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from voxc_runtime._toolchain import (
    SHIELDED,
    Job,
    architecture,
    cpu_features,
    crash_of,
    default_threads,
    gpus,
    this_system,
)

from ..records.file import this_processor
from ..target import CudaTarget, Target

Result = list[float] | str  # a candidate's best time in each round, or why it has none

# These say nothing about the candidate, so they are not recorded.
OUT_OF_TIME, LOST, NO_REFERENCE = "out of time", "lost", "no reference"


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    architecture: str
    features: frozenset[str]
    gpu: str = ""
    system: str = "linux"

    def name_for(self, target: Target) -> str:
        """Of what runs the target's kernels."""
        return self.gpu if isinstance(target, CudaTarget) else self.processor


class Runner(Protocol):
    machine: Machine

    @property
    def width(self) -> int:
        """How many jobs it can run at once."""

    def run(self, jobs: Sequence[Job], deadline: float) -> Iterator[tuple[int, list[Result]]]:
        """Each job's number and results, as they come. The deadline is on `time.monotonic`."""


class _Failed(Exception):
    pass


class LocalRunner:
    """`folder` keeps the reference result of the latest kernel."""

    width = 1

    def __init__(self, folder: Path) -> None:
        gpu, capability = next(iter(gpus()), ("", 0))[:2]
        features = cpu_features() | {f"sm_{older}" for older in range(1, capability + 1)}
        self.machine = Machine(this_processor(), default_threads(), architecture(), features, gpu, this_system())
        self._folder = folder

    def run(self, jobs: Sequence[Job], deadline: float) -> Iterator[tuple[int, list[Result]]]:
        for number, job in enumerate(jobs):
            yield number, self.run_one(job, deadline)

    def run_one(self, job: Job, deadline: float) -> list[Result]:
        reference = job.reference
        name = hashlib.sha256(repr((reference.manifest, reference.weight_scale)).encode()).hexdigest()
        folder = self._folder / "reference"
        try:
            if not (folder / name).exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                try:
                    _call("reference", job, folder, job.reference_time_limit, deadline)
                except _Failed as failure:
                    raise _Failed(
                        OUT_OF_TIME if str(failure) == OUT_OF_TIME else f"{NO_REFERENCE}: {failure}"
                    ) from None
                (folder / name).touch()
            results: list[Result] = _call("measure", job, folder, job.time_limit, deadline)
        except _Failed as failure:
            return [str(failure)] * len(job.candidates)
        return results


def _call(action: str, job: Job, folder: Path, limit: float, deadline: float) -> Any:
    seconds = min(limit, deadline - time.monotonic())
    if seconds <= 0:
        raise _Failed(OUT_OF_TIME)
    command = [sys.executable, "-P", "-m", Job.__module__, action, str(folder), str(seconds)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # its idle threads would spin beside the kernel's
    try:
        # Ctrl-C reaches only the tuner, and is not taken for the candidate's crash.
        ended = subprocess.run(
            command,
            input=pickle.dumps(job),
            capture_output=True,
            timeout=seconds,
            env=environment,
            **SHIELDED,
        )
    except subprocess.TimeoutExpired:
        raise _Failed(f"hang: no result in {limit:.0f} s" if seconds == limit else OUT_OF_TIME) from None
    if crash := crash_of(ended.returncode):
        raise _Failed(f"crash: {crash}")
    if ended.returncode or not ended.stdout:
        raise _Failed("crash: " + ended.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200])
    return json.loads(ended.stdout)
