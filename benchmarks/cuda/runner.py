"""Checks voxc's modules against float64, times them beside PyTorch, and writes tuning records.

It needs only NumPy and PyTorch, and is the program of a bundle.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import voxc_runtime

from .jobs import CASES, EMULATOR, VOXC, Case, Job, Outcome, jobs_of
from .tables import is_timed, records_of, report

FILES = "files.tar.xz"
ROUNDS = 15


def run(
    cases: Sequence[Case], folder: Path, records: Path | None, rounds: int, compiles: bool, deadline: float | None
) -> bool:
    """Prints the table, and says whether all of voxc's results were right and timed."""
    native: Any = voxc_runtime.load(folder / cases[0]["file"])._load()
    gpu = native.device.name
    del native
    (folder / CASES).write_text(json.dumps(cases))
    outcomes = _outcomes(cases, folder, "cpu" if gpu == EMULATOR else "cuda", rounds, compiles, deadline)
    print(report(cases, outcomes, gpu), flush=True)
    ours = [outcomes[Job(number, VOXC)] for number in range(len(cases))]
    found = [records_of(case, outcome, gpu) for case, outcome in zip(cases, ours) if not isinstance(outcome, str)]
    if records:
        with records.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for each in found for record in each)
    return all(map(is_timed, ours))


def _outcomes(
    cases: Sequence[Case], folder: Path, device: str, rounds: int, compiles: bool, deadline: float | None
) -> dict[Job, Outcome]:
    command = [sys.executable, "-m", f"{__package__}.worker", str(folder), json.dumps([device, rounds, compiles])]
    search_path = [str(Path(__file__).absolute().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    jobs, cause = jobs_of(cases, compiles), "the worker did not start"
    left = len(jobs)
    while left:
        try:
            subprocess.run(command, cwd=folder, env=environment, timeout=deadline and deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            cause = "out of time"
            break
        before, left = left, sum(not job.file(folder).exists() for job in jobs)
        if left == before:
            break
    return {job: json.loads(job.file(folder).read_text()) if job.file(folder).exists() else cause for job in jobs}


def chosen_cases(cases: Sequence[Case], words: Sequence[str]) -> list[Case]:
    """Words of one kind add up, and those of different kinds narrow each other: `dense forward float16`."""
    kinds = [("name", "group"), ("pass",), ("precision",)]
    known = [dict.fromkeys(case[key] for key in kind for case in cases) for kind in kinds]
    chosen = list(cases)
    for kind, of_kind in zip(kinds, known):
        if wanted := of_kind.keys() & words:
            chosen = [case for case in chosen if any(case[key] in wanted for key in kind)]
    if not chosen or set(words).difference(*known):
        choices = "; ".join(", ".join(of_kind) for of_kind in known)
        raise voxc_runtime.ArgumentError(f"this bundle has no {' '.join(words)}; choose among {choices}")
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these networks, layers or groups; passes; and precisions")
    parser.add_argument("-o", "--output", type=Path, default=Path("cuda-records.jsonl"), help="records are appended")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--time-limit", type=float, default=540, help="seconds; what is left by then is not run")
    options, bundle = parser.parse_intermixed_args(), zipfile.ZipFile(sys.argv[0])
    deadline = time.monotonic() + options.time_limit
    if options.rounds < 1:
        parser.error("give at least one round")
    try:
        cases = chosen_cases(json.loads(bundle.read(CASES)), options.names)
        options.output.touch()
        needed = {case.get(key) for case in cases for key in ("file", "network")}
        with tempfile.TemporaryDirectory() as folder:
            with tarfile.open(fileobj=bundle.open(FILES), mode="r|xz") as files:
                files.extractall(folder, (file for file in files if file.name in needed), filter="data")
            return int(not run(cases, Path(folder), options.output, options.rounds, not options.no_compile, deadline))
    except (voxc_runtime.VoxcError, OSError) as error:
        sys.exit(f"error: {error}")
