"""The processors that this process may use, where OpenMP has pinned the calling thread. system.h has the same rule."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform == "win32":
    from .windows import processor_count
else:
    from os import cpu_count as processor_count

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIMES = re.compile(rb"/.*/lib(?:g|i|)omp[^/\n]*$", re.MULTILINE)  # GNU's, Intel's and LLVM's


def allowed_processors() -> set[int]:
    """The caller's affinity, unless that is just OpenMP's first place: then all of its places."""
    if sys.platform != "linux":
        return set(range(processor_count() or 1))
    own = os.sched_getaffinity(0)
    if any(name in os.environ for name in _BINDING_VARIABLES):
        with contextlib.suppress(OSError):
            # Of several runtimes, the later ones found the thread pinned already.
            loaded = set(_RUNTIMES.findall(Path("/proc/self/maps").read_bytes()))
            return max([own, *(_before_pinning(os.fsdecode(path), own) for path in loaded)], key=len)
    return own


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Threads and processes that the caller starts meanwhile inherit all the allowed processors."""
    allowed = allowed_processors()
    is_pinned = sys.platform == "linux" and allowed != os.sched_getaffinity(0)
    with _running_on(allowed) if is_pinned else contextlib.nullcontext():
        yield


def _before_pinning(path: str, own: set[int]) -> set[int]:
    with contextlib.suppress(OSError, AttributeError):
        openmp = ctypes.CDLL(path, os.RTLD_NOLOAD)
        places = []
        for place in range(openmp.omp_get_num_places()):
            numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, numbers)
            places.append(set(numbers))
        if places[:1] == [own]:
            with _running_on(own.union(*places)):
                granted = os.sched_getaffinity(0)  # less what a cpuset forbids
            # GOMP_CPU_AFFINITY may list more processors than taskset gave the process.
            if len(granted) <= openmp.omp_get_num_procs():
                return granted
    return own


@contextlib.contextmanager
def _running_on(processors: set[int]) -> Iterator[None]:
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, processors)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
