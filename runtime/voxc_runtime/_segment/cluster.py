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
_POLL_SECONDS = 1.0  # between looks for workers that have joined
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
    """As they finish. The scheduler keeps every task and the model, so it gives a dead worker's to the others."""
    with _connected(address) as client:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # scattered, it would die with its worker
            pickled = pickle.dumps((segmenter.modules, segmenter.options, segmenter.measures))
            model = client.submit(_Model, pickled, pure=False)
        suspects = []
        for scan, task in _finished(client, model, scans, stage_of):
            if len(scans) > 1 and _killed_its_workers(task):
                suspects.append(scan)
            else:
                yield scan, _outcome(task, warn)
        # Dask blames every task that a dead worker held, so each of those has another try, alone on the cluster.
        for suspect in suspects:
            for scan, task in _finished(client, model, [suspect], stage_of):
                yield scan, _outcome(task, warn)


def _finished(
    client: Any, model: Any, scans: Sequence[Scan], stage_of: Callable[[Scan], Stage]
) -> Iterator[tuple[Scan, Any]]:
    """Hands out the scans, and gives each with its task when that is done."""
    waiting = deque(scans)
    running: dict[Any, tuple[Scan, str]] = {}
    changed = threading.Event()
    while waiting or running:
        # Left to itself, the scheduler would pile the scans on a worker that has the model and idle threads.
        workers, loads = client.nthreads(), Counter(worker for _, worker in running.values())
        while waiting and workers and loads[worker := min(workers, key=loads.__getitem__)] < _AT_ONCE:
            scan = waiting.popleft()
            place = {"workers": [worker], "allow_other_workers": True}
            task = client.submit(_segment, model, scan.absolute(), pure=False, **place)
            task.add_done_callback(lambda _: changed.set())
            running[task] = scan, worker
            loads[worker] += 1
            stage_of(scan)("on the cluster", 0, 0)
        if not workers:
            stage_of(waiting[0] if waiting else next(iter(running.values()))[0])("waiting for a worker", 0, 0)
        changed.wait(_POLL_SECONDS)
        changed.clear()
        for task in [task for task in running if task.done()]:
            yield running.pop(task)[0], task


def _killed_its_workers(task: Any) -> bool:
    return task.status == "error" and isinstance(task.exception(), _dask.KilledWorker)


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


def _outcome(task: Any, warn: Callable[[str], None]) -> Outcome | str:
    if task.cancelled():
        raise ConnectionError("the scheduler dropped a task")
    try:
        outcome, notes = task.result()
    except _dask.KilledWorker:
        return "each worker that took it died, most likely for lack of memory; give the workers more"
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
