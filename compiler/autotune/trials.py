"""Builds, measures and records candidates. Nothing builds while any is timed."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxc_runtime._toolchain import Job, Package

from ..records.codec import encode
from ..records.file import Record, append_records
from ..schedules.template import Template
from .builders import Build, Builders
from .candidate import build_candidate, build_reference, error_limit
from .runner import LOST, NO_REFERENCE, OUT_OF_TIME, Result, Runner
from .tasks import Task

FINAL_ROUNDS, _PACED_ROUNDS = 9, 3
_LEAST_TIME_LIMIT = 15  # seconds; the default gets far longer, since nothing is known of the machine yet
_FIRST_TIME_LIMIT = 600
_RUNS_IN_LIMIT = 100
_HOPELESS = 2  # times the best so far
_KEPT_PACKAGES = 8  # of the fastest, for the finals
_ATTEMPTS = 3  # at what must not be lost with a server


@dataclass
class Trials:
    builders: Builders
    runner: Runner
    threads: int
    output: Path
    on_record: Callable[[Task], None] = lambda task: None

    def measure(self, batch: Sequence[tuple[Task, Template]], deadline: float) -> None:
        """Once a default has a time, it runs in turns with each candidate, so that the machine's drift cancels."""
        pacers = [(task, task.space.default) for task, _ in batch if math.isfinite(task.default_seconds)]
        built = self._build(list(dict.fromkeys([*pacers, *batch])), deadline)
        ready, paced = [each for each in built if each in batch], {each[0] for each in pacers if each in built}
        for attempt in range(_ATTEMPTS):
            jobs = [
                self._job(task, [task.space.default, own], _PACED_ROUNDS) if task in paced else self._job(task, [own])
                for task, own in ready
            ]
            lost = []
            for number, (*pacer, result) in self.runner.run(jobs, deadline):
                task, template = ready[number]
                if pacer and isinstance(pacer[0], list) and isinstance(result, list):
                    result = [task.default_seconds * min(result) / min(pacer[0])]
                if result == LOST and template == task.space.default and attempt + 1 < _ATTEMPTS:
                    lost.append((task, template))
                else:
                    self._record(task, template, result)
            ready = lost
        for task, _ in batch:
            kept = [task.space.default, *sorted(task.measured, key=task.measured.__getitem__)[:_KEPT_PACKAGES]]
            task.packages = {template: built for template, built in task.packages.items() if template in kept}

    def retime(self, task: Task, finalists: Sequence[Template], deadline: float) -> None:
        """In turns with the default, so that a drift in the machine's speed touches all alike."""
        default = task.space.default
        ready = [template for _, template in self._build([(task, each) for each in (default, *finalists)], deadline)]
        if len(ready) < 2 or ready[0] != default:
            return
        for _ in range(_ATTEMPTS):
            ((_, results),) = self.runner.run([self._job(task, ready, FINAL_ROUNDS)], deadline)
            if results[0] != LOST:
                break
        if isinstance(base := results[0], list):
            self._append(
                task, {self._as_record(task, each, result, base): each for each, result in zip(ready, results)}
            )
        elif not base.startswith((LOST, OUT_OF_TIME, NO_REFERENCE)):
            if len(ready) == 2:
                self._record(task, ready[1], base)
            else:  # one of them took the whole process down
                for template in ready[1:]:
                    self.retime(task, [template], deadline)

    def _build(self, batch: Sequence[tuple[Task, Template]], deadline: float) -> list[tuple[Task, Template]]:
        """Those that can then be measured."""
        unreferenced = list(dict.fromkeys(task for task, _ in batch if not task.reference))
        unbuilt = [(task, template) for task, template in batch if template not in task.packages]
        builds: list[Build] = [functools.partial(build_reference, t.kernel, t.space.target) for t in unreferenced]
        builds += [functools.partial(build_candidate, t.kernel, template, t.space.target) for t, template in unbuilt]
        results = self.builders.build(builds, deadline)
        for task, built in zip(unreferenced, results):
            if isinstance(built, Package):
                task.reference = built
            elif built != OUT_OF_TIME:
                _give_up(task, f"{NO_REFERENCE}: {built}")
        for (task, template), built in zip(unbuilt, results[len(unreferenced) :]):
            if isinstance(built, Package):
                task.packages[template] = built
            else:
                self._record(task, template, built)
        return [(task, template) for task, template in batch if task.reference and template in task.packages]

    def _job(self, task: Task, templates: Sequence[Template], rounds: int = 1) -> Job:
        assert task.reference
        limit = min(_LEAST_TIME_LIMIT + _RUNS_IN_LIMIT * task.default_seconds * len(templates), _FIRST_TIME_LIMIT)
        packages = tuple(task.packages[template] for template in templates)
        job = Job(task.reference, packages, self.threads, error_limit(task.kernel), limit, 2 * limit)
        return replace(job, sweep_bytes=task.swept_bytes, rounds=rounds, hopeless=_HOPELESS * task.best_seconds)

    def _record(self, task: Task, template: Template, result: Result) -> None:
        if result == OUT_OF_TIME:
            return
        if isinstance(result, str) and result.startswith(NO_REFERENCE):
            _give_up(task, result)
            return
        if result == LOST:
            warnings.warn(f"a server was lost while it measured a candidate of {task.summary.name!r}", stacklevel=2)
        else:
            self._append(task, {self._as_record(task, template, result): template})
        if isinstance(result, str) and template == task.space.default:
            _give_up(task, f"its default failed ({result})")

    def _as_record(self, task: Task, template: Template, result: Result, base: Sequence[float] = ()) -> Record:
        knobs = {name: encode(value) for name, value in template.knobs.items()}
        machine = (task.space.target.name, self.runner.machine.name_for(task.space.target), self.threads)
        record = Record(*machine, template.name, knobs, task.kernel, default=template == task.space.default)
        return with_result(replace(record, cold=bool(task.swept_bytes) and isinstance(result, list)), result, base)

    def _append(self, task: Task, records: Mapping[Record, Template]) -> None:
        append_records(self.output, records)
        for record, template in records.items():
            task.note(record, template)
        self.on_record(task)


def with_result(record: Record, result: Result, base: Sequence[float] = ()) -> Record:
    """`base` has the default's times in the same rounds."""
    if isinstance(result, str):
        return replace(record, error=result)
    return replace(
        record, seconds=float(f"{min(result):.4g}"), gain=round(sure_gain(base, result), 3) if base else None
    )


def sure_gain(default: Sequence[float], own: Sequence[float]) -> float:
    """What a finalist gains both in its best time and in three rounds of every four."""
    return min(min(default) / min(own), float(np.quantile(np.divide(default, own), 0.25)))


def _give_up(task: Task, reason: str) -> None:
    if not task.closed:
        warnings.warn(f"{task.summary.name!r} ({task.summary.operator}) is not tuned: {reason}", stacklevel=2)
    task.closed = True
