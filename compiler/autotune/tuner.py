"""Spends the trials and the time where the model's own time is, and then chooses."""

import math
import time
from collections.abc import Sequence

from ..records.file import Record
from ..records.lookup import Lookup, shipped_records
from ..schedules.template import Template
from ..target import device_of, shipped_targets
from .search import BATCH, Search, history
from .tasks import Task
from .trials import FINAL_ROUNDS, Trials

_FINALISTS = 4
_FINALIST_SLACK = 1.1  # one that looks a little slower than the default may have been unlucky
_DEFAULTS_SHARE, _FINALS_SHARE = 0.3, 0.3  # of a time limit, at most
_GRACE = 8  # seconds past the limit in which finals may end


class Tuner:
    def __init__(self, tasks: Sequence[Task], trials: Trials, records: Sequence[Record]) -> None:
        """`records` are those already in the file."""
        self.tasks, self._trials = tasks, trials
        machine, threads = trials.runner.machine, trials.threads
        processor = machine.name_for(tasks[0].space.target) if tasks else machine.processor
        by_kernel = {(task.kernel, task.space.target.name, processor, threads): task for task in tasks}
        others = []
        for record in records:
            if task := by_kernel.get((record.kernel, record.target, record.processor, record.threads)):
                task.resume(record)
            else:
                others.append(record)
        lookup = Lookup(others, processor=processor)
        for task in tasks:
            task.incumbent = lookup.find(task.kernel, task.space.target, "auto", threads)
            task.search = Search(task.space, seed=len(task.measured))
        targets = {
            target.name: target
            for target in (*map(device_of, shipped_targets()), *(task.space.target for task in tasks))
        }
        shipped = sorted(shipped_records(), key=lambda record: record.processor != processor)
        self._history = history(others[::-1] + shipped, targets)

    @property
    def trials_done(self) -> int:
        return sum(task.trials for task in self.tasks)

    def run(self, trials: float, deadline: float) -> None:
        """Until the file holds that many trials, the defaults aside. The deadline is on `time.monotonic`."""
        start, threads = time.monotonic(), self._trials.threads
        heaviest = sorted(self.tasks, key=lambda task: -task.calls * task.expected_seconds(threads))
        waiting = [task for task in heaviest if not self._has_default(task)]
        width = max(self._trials.runner.width, 2)
        while waiting and time.monotonic() < start + _DEFAULTS_SHARE * (deadline - start):
            self._trials.measure([(task, task.space.default) for task in waiting[:width]], deadline)
            del waiting[:width]

        def search_deadline() -> float:
            needed = sum(map(self._finals_seconds, self.tasks))
            return deadline - min(needed, _FINALS_SHARE * (deadline - start))

        while self.trials_done < trials and time.monotonic() < search_deadline():
            if not (task := self._next_task()):
                break
            if not self._has_default(task):
                self._trials.measure([(task, task.space.default)], search_deadline())
                continue
            count = min(max(BATCH, self._trials.runner.width), trials - self.trials_done)
            # A whole batch is built before any of it is timed, so the last one must fit in the time left.
            count = min(count, max(2, (search_deadline() - time.monotonic()) / self._trial_seconds(task)))
            self._trials.measure([(task, template) for template in self._propose(task, int(count))], search_deadline())

        for task in heaviest:
            if finalists := self._finalists(task):
                self._trials.retime(task, finalists, deadline + _GRACE)

    def _has_default(self, task: Task) -> bool:
        return math.isfinite(task.default_seconds)

    def _next_task(self) -> Task | None:
        """Each kernel's share of the trials tends to its share of the time."""

        def claim(task: Task) -> float:
            return task.calls * task.expected_seconds(self._trials.threads) / (task.trials + BATCH)

        return max((task for task in self.tasks if not task.closed), key=claim, default=None)

    def _propose(self, task: Task, count: int) -> list[Template]:
        others = [other.search.group(other.measured) for other in self.tasks if other is not task]
        proposed = task.search.propose(count, task.measured, [*others, *self._history])
        if task.incumbent and task.incumbent not in task.measured:
            proposed = list(dict.fromkeys([task.incumbent, *proposed]))[:count]
        task.closed = not proposed
        return proposed

    def _finalists(self, task: Task) -> list[Template]:
        """The fastest, and the present holders. There are none if all have been retimed already."""
        default = task.space.default
        if not self._has_default(task):
            return []
        bar = _FINALIST_SLACK * task.measured[default]
        rivals = [template for template, seconds in task.measured.items() if seconds < bar and template != default]
        fastest = sorted(rivals, key=task.measured.__getitem__)[:_FINALISTS]
        holders = [each for each in (task.incumbent, task.verdict()[0]) if each and each != default]
        finalists = [each for each in dict.fromkeys(fastest + holders) if task.measured.get(each) != math.inf]
        retimed = {template for record, template in task.records.items() if record.gain}
        return [] if retimed.issuperset([default, *finalists]) else finalists

    def _trial_seconds(self, task: Task) -> float:
        return (1.2 + 9 * task.expected_seconds(self._trials.threads)) / math.sqrt(self._trials.runner.width)

    def _finals_seconds(self, task: Task) -> float:
        if not task.trials:
            return 0
        return 1 + (_FINALISTS + 1) * FINAL_ROUNDS * (0.03 + task.expected_seconds(self._trials.threads))
