"""Where a module computes: memory, copies and streams, with one interface for a processor and a GPU."""

import abc
import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ._arrays import Array
from ._system.memory import SMALLER_INPUT, Area


class OpenMP(ctypes.Structure):
    """Another library's OpenMP runtime, as in pool.c. Calls that borrow its threads do not compete with them."""

    _fields_ = (("parallel", ctypes.c_void_p), ("thread_number", ctypes.c_void_p))


class Stream(NamedTuple):
    """Where work goes, in order. A GPU queues it on `handle`, and a processor does it at once on `threads`."""

    handle: int = 0
    threads: int = 1
    openmp: OpenMP | None = None
    profiler: int = 0  # the address that the device's VoxcProfile takes


class Buffer(Protocol):
    """Bytes on a device, aligned for any port or arena. They are freed with this object."""

    address: int
    size: int


class Device(abc.ABC):
    name: str

    @abc.abstractmethod
    def allocate(self, size: int, purpose: str, remedy: str = SMALLER_INPUT) -> Buffer:
        """Its bytes are arbitrary. With too little memory, the error names the size, the purpose and the remedy."""

    @abc.abstractmethod
    def free_bytes(self) -> int | None:
        """What can still be allocated, where the device has a limit that it tells."""

    @abc.abstractmethod
    def stream(self, threads: int) -> contextlib.AbstractContextManager[Stream]:
        """A stream for this thread, with the device current. Its work has finished when the block ends."""

    @abc.abstractmethod
    def copy(self, to: int, source: int, size: int, stream: Stream) -> None: ...

    @abc.abstractmethod
    def clear(self, address: int, size: int, stream: Stream) -> None: ...

    @abc.abstractmethod
    def wait(self, stream: Stream) -> None: ...

    @abc.abstractmethod
    def record(self, work: Callable[[], object], stream: Stream) -> Callable[[], object]:
        """A function that queues `work` on the stream, as often as it is called. Recording does none of the work.

        On a GPU it replays a CUDA graph. So `work` must always use the same addresses, and only enqueue, clear, and
        copy within the device.
        """

    def selected(self) -> contextlib.AbstractContextManager[None]:
        """While it lasts, this is the thread's current device."""
        return contextlib.nullcontext()

    def upload(self, address: int, array: Array, stream: Stream) -> None:
        """Copies a dense array's bytes as they lie. The array may change as soon as this returns."""
        self.copy(address, array.ctypes.data, array.nbytes, stream)

    def download(self, array: Array, address: int, stream: Stream) -> None:
        """Fills a dense array, after the stream's work."""
        self.copy(array.ctypes.data, address, array.nbytes, stream)
        self.wait(stream)


class Processor(Device):
    name = "the processor"

    def allocate(self, size: int, purpose: str, remedy: str = SMALLER_INPUT) -> Area:
        return Area(size, purpose, remedy)

    def free_bytes(self) -> None:
        return None

    @contextlib.contextmanager
    def stream(self, threads: int) -> Iterator[Stream]:
        yield Stream(threads=threads)

    def copy(self, to: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(to, source, size)

    def clear(self, address: int, size: int, stream: Stream) -> None:
        ctypes.memset(address, 0, size)

    def wait(self, stream: Stream) -> None:
        """The work was done as it was given."""

    def record(self, work: Callable[[], object], stream: Stream) -> Callable[[], object]:
        return work
