"""Many scans on this machine: the next is read, and the last is written, while one is in the network."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import ParamSpec, Protocol, TypeVar

from .._errors import VoxcError
from .._terminal.console import out_of_memory_message
from .segmenter import Outcome, Stage, Warn, Work
from .sources import Scan

P = ParamSpec("P")
T = TypeVar("T")


class Stages(Protocol):
    """Those of a `Segmenter`."""

    def read(self, scan: Scan, stage: Stage, warn: Warn) -> Work: ...
    def predict(self, work: Work, stage: Stage) -> Work: ...
    def write(self, work: Work, stage: Stage) -> Outcome: ...


def attempt(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T | str:
    """The result, or what is wrong with this scan. An exception would keep its arrays alive."""
    try:
        return function(*arguments, **keywords)
    except VoxcError as error:
        return str(error)
    except MemoryError as error:
        return out_of_memory_message(error)
    except OSError as error:
        return f"{error}; check the path and its permissions"


def overlapped(
    segmenter: Stages, scans: Iterable[Scan], stage_of: Callable[[Scan], Stage], warn: Warn
) -> Iterator[tuple[Scan, Outcome | str]]:
    """In order. At most three scans are in memory."""
    stopped = threading.Event()

    def stage(scan: Scan) -> Stage:
        def update(name: str, done: int, total: int) -> None:
            if stopped.is_set():
                raise CancelledError
            stage_of(scan)(name, done, total)

        return update

    def read(scan: Scan) -> Work | str:
        work = attempt(segmenter.read, scan, stage(scan), warn)
        stage(scan)("waiting", 0, 0)
        return work

    written: list[tuple[Scan, Future[Outcome | str]]] = []
    with ThreadPoolExecutor(1, "voxc-read") as reader, ThreadPoolExecutor(1, "voxc-write") as writer:
        try:
            readings = ((scan, reader.submit(read, scan)) for scan in scans)
            ahead = list(itertools.islice(readings, 1))
            while ahead:
                scan, work = ahead[0][0], ahead.pop()[1].result()
                ahead += itertools.islice(readings, 1)
                if isinstance(work, Work):
                    work = attempt(segmenter.predict, work, stage(scan))
                while written:
                    earlier, writing = written.pop()
                    yield earlier, writing.result()
                if isinstance(work, Work):  # once labelled, a scan is written even after Ctrl-C
                    written.append((scan, writer.submit(attempt, segmenter.write, work, stage_of(scan))))
                else:
                    yield scan, work
            for earlier, writing in written:
                yield earlier, writing.result()
        finally:
            stopped.set()
