"""Builds candidates in TVM's worker processes, which stay alive because importing TVM takes seconds."""

import contextlib
import importlib
import math
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from tvm.support.popen_pool import PopenWorker

from voxc_runtime import VoxcError
from voxc_runtime._toolchain import Package, default_threads

from .runner import OUT_OF_TIME

Build = Callable[[], Package | str]

_TIME_LIMIT = 60  # seconds, the worker's start included
_START_LIMIT = 300  # for the first start, when a virus scanner may read each of TVM's files
_MOST_WORKERS = 8  # each holds TVM, about half a gigabyte


class Builders:
    """`folder` stands in for the user's cache, which would otherwise fill up with losers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        count = min(default_threads(), _MOST_WORKERS)
        self._workers = [PopenWorker(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(count)]
        self._idle: queue.LifoQueue[Any] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)
        # They start while the model is being read.
        start = (self._build, _load_templates, math.inf, _START_LIMIT)
        self._starts = [self._threads.submit(*start) for _ in self._workers]

    def build(self, builds: Sequence[Build], deadline: float) -> list[Package | str]:
        """Each package, or why there is none. It returns only once every worker is idle."""
        wait(self._starts, None if math.isinf(deadline) else deadline - time.monotonic())
        halfway = (time.monotonic() + deadline) / 2  # the other half is for measuring what was built

        def build_in_time(build: Build) -> Package | str:
            return self._build(build, deadline, _TIME_LIMIT) if time.monotonic() < halfway else OUT_OF_TIME

        return list(self._threads.map(build_in_time, builds))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        while self._idle.qsize() < len(self._workers):  # again and again, since one may be just starting
            for worker in self._workers:
                _interrupt(worker)
            time.sleep(0.01)
        self._threads.shutdown()
        for worker in self._workers:
            worker.kill()

    def _build(self, build: Build, deadline: float, limit: float) -> Package | str:
        start = time.monotonic()
        worker, seconds = self._idle.get(), min(limit, deadline - start)
        watchdog = threading.Timer(seconds, _interrupt, [worker])
        watchdog.daemon = True
        watchdog.start()
        try:
            worker.send(_in_worker, (build, self._folder))
            built: Package | str | VoxcError = worker.recv()
        except ChildProcessError:
            if time.monotonic() < start + seconds:
                return "build: the compiler crashed"
            return f"build: no result in {seconds} s" if seconds == limit else OUT_OF_TIME
        finally:
            watchdog.cancel()
            self._idle.put(worker)
        if isinstance(built, VoxcError):
            raise built
        return built


def _interrupt(worker: Any) -> None:
    """The worker's own `kill` would wait for the thread that is reading its answer."""
    with contextlib.suppress(AttributeError):  # it is not running
        worker._proc.kill()


def _load_templates() -> str:
    return importlib.import_module("..lower.steps", __package__).__name__


def _in_worker(build: Build, folder: Path) -> Package | str | VoxcError:
    os.environ["VOXC_CACHE_DIR"] = str(folder)
    try:
        return build()
    except VoxcError as error:  # such as a broken C compiler, which is no fault of the candidate
        return error
    except Exception as error:
        return f"build: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
