"""A checkout of voxc. It compiles with its own code in its own process, into a folder that keeps the modules."""

import hashlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from voxc_runtime import VoxcError

from .models import as_a_user

Job = dict[str, Any]  # all that a module depends on, besides the checkout
_SOURCES = ("compiler/**/*.py", "runtime/**/*.py", "targets/*.*", "autotune_logs/*.jsonl", "benchmarks/graphs.py")
_WORKER = Path(__file__).with_name("compile_jobs.py")


class Checkout:
    def __init__(self, root: Path, python: Path, folder: Path, compile_times: bool) -> None:
        self.root, self._python, self._compile_times = root.resolve(), python.absolute(), compile_times
        if not (self.root / "compiler" / "__init__.py").is_file():
            raise VoxcError(f"{root} is not a checkout of voxc; make one with `git worktree add FOLDER COMMIT`")
        if not os.access(python, os.X_OK):
            raise VoxcError(f"there is no {python}; run `make .venv/dev-installed` in {root}, or give --python")
        self._sources = digest(path for pattern in _SOURCES for path in self.root.glob(pattern))
        self._folder = folder.resolve() / f"{self.root.name}-{hashlib.sha256(bytes(self.root)).hexdigest()[:8]}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def module_file(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.voxc"

    def compile_seconds(self, name: str) -> list[float]:
        """From an empty cache and from a warm one; none if they were not asked for."""
        return list(self._note(name)["seconds"]) if self._compile_times else []

    def compile_model(self, name: str, job: Job, model: Path) -> None:
        """The time is that of the whole command."""

        def compile_(**variables: str) -> list[float]:
            options = ["-o", str(self.module_file(name)), "--records", "none", "--algorithm", job["algorithm"]]
            start = time.perf_counter()
            self._run(["-m", "voxc", "compile", str(model.resolve()), *options], **variables)
            return [time.perf_counter() - start]

        self._compile(self._missing({name: job}), compile_)

    def compile_layers(self, jobs: Mapping[str, Job]) -> None:
        """All in one process and with one cache, since a process's start takes longer than a layer."""
        missing = self._missing(jobs)

        def compile_(**variables: str) -> list[float]:
            listing = self._folder / "jobs.json"
            listing.write_text(json.dumps({str(self.module_file(name)): job for name, job in missing.items()}))
            return list(map(float, self._run([str(_WORKER), str(listing)], **variables).split()))

        self._compile(missing, compile_)

    def _missing(self, jobs: Mapping[str, Job]) -> dict[str, Job]:
        def is_kept(name: str, job: Job) -> bool:
            note = self._note(name)
            is_current = note.get("stamp") == self._stamp(job) and self.module_file(name).exists()
            return is_current and bool(note["seconds"] or not self._compile_times)

        return {name: job for name, job in jobs.items() if not is_kept(name, job)}

    def _compile(self, jobs: Mapping[str, Job], compile_: Callable[..., list[float]]) -> None:
        if not jobs:
            return
        self._check_imports()
        print(f"{self.root} compiles {next(iter(jobs)) if len(jobs) == 1 else f'{len(jobs)} modules'}", file=sys.stderr)
        for name in jobs:  # so that an interrupted run leaves no new module under an old note
            self.module_file(name).with_suffix(".json").unlink(missing_ok=True)
        passes = []
        if self._compile_times:
            with tempfile.TemporaryDirectory() as cache:
                passes = [compile_(VOXC_CACHE_DIR=cache) for _ in ("empty", "warm")]
        else:
            compile_()
        for index, (name, job) in enumerate(jobs.items()):
            note = {"name": name, "stamp": self._stamp(job), "seconds": [each[index] for each in passes]}
            self.module_file(name).with_suffix(".json").write_text(json.dumps(note))

    def _check_imports(self) -> None:
        source = self._run(["-c", "import importlib.util; print(importlib.util.find_spec('voxc').origin)"]).strip()
        if Path(source).resolve().parent != self.root / "compiler":
            raise VoxcError(
                f"{self._python} imports voxc from {source}, which is not {self.root}'s; "
                "give it an environment of its own, with `pip install --editable .` there"
            )

    def _run(self, arguments: Sequence[str], **variables: str) -> str:
        return as_a_user([str(self._python), *arguments], self.root, **variables)

    def _stamp(self, job: Job) -> str:
        return json.dumps([self._sources, digest([_WORKER]), job])

    def _note(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.module_file(name).with_suffix(".json").read_text()))
        except (OSError, ValueError):
            return {}


def digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(path.read_bytes()).digest() for path in sorted(files))).hexdigest()
