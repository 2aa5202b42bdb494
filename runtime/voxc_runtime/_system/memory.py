"""Aligned memory for a library to work in."""

import contextlib
import mmap
import sys
import weakref
from typing import Any, ClassVar

import numpy as np

from .._errors import VoxcError
from .._interface import host_tensor

SMALLER_INPUT = "compile the model for a smaller input"
INTERMEDIATES = "the module's intermediate results"
_HUGE_PAGE = 2 << 20
# From about the size of an L2 cache, scattered small pages cost TLB misses and conflicts in that cache.
_LARGE = 512 << 10
_PRIVATE: dict[str, Any] = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS}


def out_of_memory(size: int, purpose: str, remedy: str = SMALLER_INPUT) -> VoxcError:
    return VoxcError(
        f"out of memory: {size:,} bytes ({size / 1e9:.2f} GB) are needed for {purpose}; free some memory, or {remedy}"
    )


class Area:
    """A mapping of its own, so that it returns to the system when it is collected."""

    def __init__(self, size: int, purpose: str, remedy: str = SMALLER_INPUT) -> None:
        page = _HUGE_PAGE if size >= _LARGE else mmap.PAGESIZE
        length = max(1, -(-size // page)) * page
        try:
            self._mapping = mmap.mmap(-1, length + page - mmap.PAGESIZE, **_PRIVATE)
        except (OSError, OverflowError) as error:
            raise out_of_memory(size, purpose, remedy) from error
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -whole.ctypes.data % page
        if sys.platform == "linux" and page == _HUGE_PAGE:
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.size = size
        self.bytes = whole[self._start : self._start + size].data
        self.address = whole.ctypes.data + self._start
        self.tensor = host_tensor(self.address, (size,), (1,), "uint8")

    def keep_only(self, size: int) -> None:
        """Returns the pages after the first `size` bytes to the system."""
        page = _HUGE_PAGE if size >= _LARGE else mmap.PAGESIZE
        end = self._start + -(-size // page) * page
        if sys.platform != "win32" and end < len(self._mapping):  # there they are only paged out
            with contextlib.suppress(OSError):  # a process that has locked its memory
                self._mapping.madvise(mmap.MADV_DONTNEED, end)


class Workspace:
    """Where one call at a time keeps its arena and scratch, whatever its module.

    It grows to the largest call that has used it, and is released along with that call's module.
    For a module whose calls vary, it reserves addresses to grow into, so that only the new pages are faulted in.
    """

    _free: ClassVar[list["Workspace"]] = []  # popping is atomic, so there is no lock for a fork to copy

    def __init__(self) -> None:
        self._area: Area | None = None
        self._used = 0
        self._largest_user: weakref.ref[object] | None = None

    @classmethod
    def take(cls) -> "Workspace":
        try:
            return cls._free.pop()
        except IndexError:
            return cls()

    def give_back(self) -> None:
        self._free.append(self)

    def area(self, size: int, user: object, may_grow: bool = False) -> Area:
        """Hold the result during the call: the workspace may let go of it at any moment."""
        area = self._area
        if area is None or self._used < size:
            self._largest_user, self._used = weakref.ref(user, self._release), size
        if area is None or area.size < size:
            area = self._area = None  # before its successor is mapped
            area = self._area = _with_room(size) if may_grow else Area(size, INTERMEDIATES)
        return area

    def _release(self, _: object) -> None:
        self._area = None


def _with_room(size: int) -> Area:
    for room in (16, 4, 1) if _untouched_pages_are_free() else (1,):
        with contextlib.suppress(VoxcError):  # more than the machine has
            return Area(room * size, INTERMEDIATES)
    raise out_of_memory(size, INTERMEDIATES, "give a smaller input, as `voxc segment --window` does")


def _untouched_pages_are_free() -> bool:
    """Windows charges for them, and so do `ulimit -v` and Linux's strict accounting."""
    if sys.platform == "win32":
        return False
    import resource

    with contextlib.suppress(OSError), open("/proc/sys/vm/overcommit_memory") as mode:
        if mode.read().strip() == "2":
            return False
    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return all(resource.getrlimit(limit)[0] == resource.RLIM_INFINITY for limit in limits)
