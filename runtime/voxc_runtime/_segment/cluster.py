"""Many scans on a Dask cluster, whose workers see the same files."""

import contextlib
import dataclasses
import pickle
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import distributed

from .._errors import VoxcError
from .._module import MAX_THREADS
from .cohort import attempt
from .segmenter import Outcome, Segmenter, Stage
from .sources import Scan

_AT_ONCE = 2  # scans on a worker: one in the network, and one that is read or written
_MOST_DEATHS = 3  # a scan's first may be its neighbour's doing, and its second a machine's that was taken away
_POLL_SECONDS = 1.0  # between looks for workers that have joined or died
_FETCH_SECONDS = 5.0  # for an outcome, which never comes if its worker has just died
_dask: Any = distributed


class _Model:
    """Travels once to each worker, and is loaded there by its first scan."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled, self._network = pickled, threading.Lock()
        self._segmenter: Segmenter | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Model, (self._pickled,)

    def segment(self, scan: Scan, notes: list[str]) -> Outcome:
        segmenter = self._segmenter or self._load()
        work = segmenter.read(scan, _unseen, notes.append)
        with contextlib.nullcontext() if work.kept else self._network:
            segmenter.predict(work, _unseen)
        return segmenter.write(work, _unseen)

    def _load(self) -> Segmenter:
        with self._network:
            if self._segmenter is None:
                modules, options, measures = pickle.loads(self._pickled)
                # A worker's threads are its share of the machine. Dask sets OMP_NUM_THREADS to 1.
                share = min(_dask.get_worker().state.nthreads, MAX_THREADS)
                options = dataclasses.replace(options, threads=options.threads or share)
                self._segmenter = Segmenter(modules, options, measures)
            return self._segmenter


def on_cluster(
    address: str,
    segmenter: Segmenter,
    scans: Sequence[Scan],
    stage_of: Callable[[Scan], Stage],
    warn: Callable[[str], None],
) -> Iterator[tuple[Scan, Outcome | str]]:
    """As they finish. Each task is tied to its worker, since Dask would move a dead one's all together.

    Nobody can tell which of its scans killed a worker, so from then on each of them has a worker to itself.
    """
    waiting, deaths = deque(scans), Counter[Scan]()
    running: dict[Any, tuple[Scan, str]] = {}
    changed = threading.Event()

    def load(scan: Scan) -> int:
        return _AT_ONCE if deaths[scan] else 1

    with _connected(address) as client:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # scattered, it would die with its worker
            pickled = pickle.dumps((segmenter.modules, segmenter.options, segmenter.measures))
            model = client.submit(_Model, pickled, pure=False)
        while waiting or running:
            changed.clear()
            for task in [task for task in running if task.done()]:
                if (outcome := _outcome(task, warn)) is not None:
                    yield running.pop(task)[0], outcome
            loads = dict.fromkeys(client.nthreads(), 0)
            for task, (scan, worker) in reversed(list(running.items())):
                if worker in loads and not _was_killed(task):
                    loads[worker] += load(scan)
                    continue
                task.cancel()
                del running[task]
                deaths[scan] += 1
                if deaths[scan] == 1:
                    waiting.appendleft(scan)
                elif deaths[scan] < _MOST_DEATHS:  # it died alone, so let the healthy ones go first
                    waiting.append(scan)
                else:
                    yield scan, "each worker that took it died, most likely for lack of memory; give the workers more"
            while (
                waiting and loads and loads[worker := min(loads, key=loads.__getitem__)] + load(waiting[0]) <= _AT_ONCE
            ):
                scan = waiting.popleft()
                task = client.submit(_segment, model, scan.absolute(), pure=False, workers=[worker])
                task.add_done_callback(lambda _: changed.set())
                running[task] = scan, worker
                loads[worker] += load(scan)
                stage_of(scan)("on the cluster", 0, 0)
            if waiting and not loads:
                stage_of(waiting[0])("waiting for a worker", 0, 0)
            if waiting or running:
                changed.wait(_POLL_SECONDS)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        client = _dask.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise VoxcError(
            f"cannot reach a Dask scheduler at {address} ({error}); give the address that `dask scheduler` prints"
        ) from error
    try:
        yield client
    except Exception as error:
        if isinstance(error, VoxcError) or (client.status == "running" and not isinstance(error, OSError)):
            raise
        raise VoxcError(f"lost the scheduler at {address}; run this again, which skips the finished scans") from error
    finally:
        client.close()


def _was_killed(task: Any) -> bool:
    """Dask says so only where it allows no failure, or where a worker comes back under its old address."""
    return task.status == "error" and isinstance(task.exception(), _dask.KilledWorker)


def _outcome(task: Any, warn: Callable[[str], None]) -> Outcome | str | None:
    """None if the worker has died, or is slow to answer."""
    if task.cancelled():
        raise ConnectionError("the scheduler dropped a task")
    try:
        outcome, notes = task.result(_FETCH_SECONDS)
    except (_dask.KilledWorker, TimeoutError):
        return None
    except Exception as error:  # whatever the scheduler or a worker lacks
        return f"the cluster failed ({error!r}); give all of it this voxc_runtime, with its scans extra"
    for note in notes:
        warn(note)
    found: Outcome | str = outcome
    return found


def _segment(model: _Model, scan: Scan) -> tuple[Outcome | str, list[str]]:
    notes: list[str] = []
    return attempt(model.segment, scan, notes), notes


def _unseen(name: str, done: int, total: int) -> None:
    pass
