"""Where the time of one scan goes, from its file to a file of labels, with the module already loaded."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from voxc_runtime import Module, segment
from voxc_runtime._native import Native
from voxc_runtime._scans.compiled.restoring import Restorer
from voxc_runtime._scans.predict import Predictor
from voxc_runtime._segment.segmenter import Segmenter

from .report import _table

_ROUNDS = 3  # the fastest counts; the first also pays for imports, and for memory that the system has never touched
# A stage has the time in its function, less that in any other stage's.
_STAGES = {
    "reading": (Segmenter, "read"),
    "preparing": (Predictor, "prepare"),
    "network": (Native, "enqueue"),
    "cutting and blending": (Predictor, "labels"),
    "restoring labels": (Restorer, "put"),
    "writing": (Segmenter, "write"),
}


class _Clock:
    def __init__(self) -> None:
        self.wall: dict[str, float] = dict.fromkeys([*_STAGES, "the rest"], 0.0)
        self.busy = dict(self.wall)
        self.calls: Counter[str] = Counter()
        self._stages, self._last = ["the rest"], (time.perf_counter(), time.process_time())

    def charge(self) -> None:
        before, self._last = self._last, (time.perf_counter(), time.process_time())
        self.wall[self._stages[-1]] += self._last[0] - before[0]
        self.busy[self._stages[-1]] += self._last[1] - before[1]

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self.charge()
            self._stages.append(stage)
            self.calls[stage] += 1
            result = function(*arguments, **keywords)
            self.charge()
            self._stages.pop()
            return result

        return call

    def serial(self, stage: str, threads: int) -> float:
        """The seconds for which one thread worked, if all of them did for the rest."""
        idle = threads * self.wall[stage] - self.busy[stage]
        return float(np.clip(idle / (threads - 1), 0, self.wall[stage])) if threads > 1 else self.wall[stage]


@contextlib.contextmanager
def _clocked() -> Iterator[_Clock]:
    clock = _Clock()
    with contextlib.ExitStack() as patches:
        for stage, (owner, name) in _STAGES.items():
            patches.enter_context(mock.patch.object(owner, name, clock.timed(stage, getattr(owner, name))))
        yield clock
        clock.charge()


def benchmark_stages(module: Module, yardstick: Module, scan: Path, labels: Path) -> str:
    """The whole is compared with as many plain calls of the `yardstick` as there are windows."""
    given = {spec.name: np.random.default_rng(0).standard_normal(spec.shape, np.float32) for spec in yardstick.inputs}
    out, clocks, calls = yardstick.run(given), [], []
    for _ in range(_ROUNDS):
        with _clocked() as clock:
            segment(module, scan, labels)
        clocks.append(clock)
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            yardstick.run(given, out)
            calls.append(time.perf_counter() - start)
    clock = min(clocks, key=lambda each: sum(each.wall.values()))
    times = {stage: (seconds, clock.serial(stage, module.threads)) for stage, seconds in clock.wall.items()}
    whole, serial = times["in all"] = tuple(np.sum(list(times.values()), axis=0))
    rows = [[stage, *(f"{seconds:.2f}" for seconds in both)] for stage, both in times.items()]
    windows = clock.calls["network"]
    plain = windows * float(np.median(calls))
    return (
        f"{_table([['stage', 'time, s', 'serial, s'], *rows])}\n\n{serial / whole:.1%} of that is serial. It is "
        f"{whole / plain:.2f} times its {windows} windows in the network of {yardstick.outputs[0].shape[1]} classes, "
        f"which take {plain:.2f} s."
    )
