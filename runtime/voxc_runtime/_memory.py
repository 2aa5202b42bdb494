"""Aligned memory for a library to work in."""

import contextlib
import mmap

import numpy as np

from ._errors import VoxcError
from ._interface import host_tensor

_HUGE_PAGE = 2 << 20
# From about the size of an L2 cache, scattered small pages cost TLB misses and conflicts in that cache.
_LARGE = 512 << 10


def out_of_memory(size: int, purpose: str) -> VoxcError:
    return VoxcError(
        f"out of memory: {size:,} bytes ({size / 1e9:.2f} GB) are needed for {purpose}; "
        "free some memory, or compile the model for a smaller input"
    )


class Area:
    """A mapping of its own, so that it returns to the system when it is collected."""

    def __init__(self, size: int, purpose: str) -> None:
        page = _HUGE_PAGE if size >= _LARGE else mmap.PAGESIZE
        length = max(1, -(-size // page)) * page
        try:
            self._mapping = mmap.mmap(-1, length + page - mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise out_of_memory(size, purpose) from error
        whole = np.frombuffer(self._mapping, np.uint8)
        self._start = -whole.ctypes.data % page
        if page == _HUGE_PAGE:
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = whole[self._start : self._start + size].data
        self.address = whole.ctypes.data + self._start
        self.tensor = host_tensor(self.address, (size,), (1,), "uint8")

    def keep_only(self, size: int) -> None:
        """Returns the pages after the first `size` bytes to the system."""
        page = _HUGE_PAGE if size >= _LARGE else mmap.PAGESIZE
        end = self._start + -(-size // page) * page
        if end < len(self._mapping):
            with contextlib.suppress(OSError):  # a process that has locked its memory
                self._mapping.madvise(mmap.MADV_DONTNEED, end)
