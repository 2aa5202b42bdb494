"""Many scans on several GPUs of this machine: each takes the next scan when it has room for one."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from .._cuda.device import GpuError
from .._cuda.gpus import current_gpu, gpus, why_card_unfit
from .cohort import overlapped
from .segmenter import Outcome, Segmenter, Stage, Warn, Work
from .sources import Scan

T = TypeVar("T")
Finished = tuple[Scan, Outcome | str]


def other_gpus(segmenter: Segmenter) -> list[int]:
    """Those beside the current one that run all of its modules."""
    if not all(module._is_for_gpu for module in segmenter.modules):
        return []
    return [
        number
        for number, card in enumerate(gpus())
        if number != current_gpu()
        and not any(why_card_unfit(module._on_gpu(number)._manifest, card) for module in segmenter.modules)
    ]


class _Helper:
    """A segmenter on one more GPU. If that is full or faulty, it takes no more scans, and gives back its last."""

    def __init__(self, first: Segmenter, number: int) -> None:
        self._first, self.number = first, number
        self._segmenter: Segmenter | None = None
        self.failure: str | None = None
        self.given_back: set[Scan] = set()

    def read(self, scan: Scan, stage: Stage, warn: Warn) -> Work:
        return self._watched(scan, lambda segmenter: segmenter.read(scan, stage, warn))

    def predict(self, work: Work, stage: Stage) -> Work:
        return self._watched(work.scan, lambda segmenter: segmenter.predict(work, stage))

    def write(self, work: Work, stage: Stage) -> Outcome:
        return self._watched(work.scan, lambda segmenter: segmenter.write(work, stage))

    def _watched(self, scan: Scan, step: Callable[[Segmenter], T]) -> T:
        try:
            if self._segmenter is None:
                modules = [module._on_gpu(self.number) for module in self._first.modules]
                self._segmenter = Segmenter(modules, self._first.options, self._first.measures)
            return step(self._segmenter)
        except GpuError as error:
            self.failure = self.failure or str(error)
            self.given_back.add(scan)
            raise


def on_gpus(
    segmenter: Segmenter, others: Sequence[int], scans: Sequence[Scan], stage_of: Callable[[Scan], Stage], warn: Warn
) -> Iterator[Finished]:
    """As they finish. What another GPU could not label is done at the end on the segmenter's own."""
    waiting, stopped, home = deque(scans), threading.Event(), current_gpu()
    finished: queue.SimpleQueue[Finished | None] = queue.SimpleQueue()
    helpers = [_Helper(segmenter, number) for number in others[: len(scans) - 1]]
    if home:  # a new thread starts on GPU 0
        segmenter = Segmenter([each._on_gpu(home) for each in segmenter.modules], segmenter.options, segmenter.measures)

    def stage_until_stopped(scan: Scan) -> Stage:
        def update(name: str, done: int, total: int) -> None:
            if stopped.is_set() and name != "writing":
                raise CancelledError
            stage_of(scan)(name, done, total)

        return update

    def taken(first: Scan, helper: _Helper | None) -> Iterator[Scan]:
        yield first
        with contextlib.suppress(IndexError):
            while not (helper and helper.failure):
                yield waiting.popleft()

    def work(first: Scan, helper: _Helper | None) -> None:
        try:
            for scan, outcome in overlapped(helper or segmenter, taken(first, helper), stage_until_stopped, warn):
                if not (helper and scan in helper.given_back):
                    finished.put((scan, outcome))
        finally:
            finished.put(None)

    firsts = [(waiting.popleft(), helper) for helper in (None, *helpers)]
    with ThreadPoolExecutor(len(firsts), "voxc-gpu") as pool:
        try:
            workers = [pool.submit(work, *each) for each in firsts]
            for _ in workers:
                yield from iter(finished.get, None)
        finally:
            stopped.set()
    for worker in workers:
        worker.result()
    for helper in helpers:
        if helper.failure:
            warn(f"GPU {helper.number} was left out: {helper.failure}")
    yield from overlapped(segmenter, [scan for helper in helpers for scan in helper.given_back], stage_of, warn)
