"""Files that are replaced while they are open, and paths for libraries in C."""

import contextlib
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO

_DESCRIPTORS = "/proc/self/fd"

if sys.platform == "win32":
    from .windows import lock as _lock
    from .windows import open_shared as _open
    from .windows import utf8_paths as utf8_paths

    def _read_at(descriptor: int, size: int, position: int) -> bytes:
        os.lseek(descriptor, position, os.SEEK_SET)  # zipfile holds a lock meanwhile
        return os.read(descriptor, size)
else:
    import fcntl

    _read_at = os.pread
    utf8_paths = contextlib.nullcontext

    def _open(path: str) -> int:
        return os.open(path, os.O_RDONLY)

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)


class HeldFile(io.RawIOBase):
    """Stays readable if the file is moved, replaced or deleted, and prevents none of that.

    It keeps its own position, since a forked child shares the system's with its parent.
    """

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor, self._position = _open(path), 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, os.fstat(self._descriptor).st_size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(os.fstat(self._descriptor).st_size - self._position, 0)
        data = _read_at(self._descriptor, left if size < 0 else min(size, left), self._position)
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._descriptor >= 0 and not self.closed:
            os.close(self._descriptor)
        super().close()


@contextlib.contextmanager
def file_to_be_named(path: str) -> Iterator[BinaryIO]:
    """Where the file system allows, it gets its name only when the block ends, so that no signal leaves it behind."""
    unnamed = None
    if sys.platform == "linux" and os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            unnamed = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_RDWR, 0o666)
    with open(path, "x+b") if unnamed is None else open(unnamed, "w+b") as file:
        yield file
        if unnamed is not None:  # only with a descriptor, which goes unused, does Python follow the link
            os.link(f"{_DESCRIPTORS}/{unnamed}", path, src_dir_fd=unnamed)


def lock_until_closed(file: BinaryIO) -> None:
    """Waits for whoever else has locked it. Some file systems of clusters have no locks, and do without."""
    with contextlib.suppress(OSError):
        _lock(file.fileno())


def copy_mode(source: str, file: BinaryIO) -> None:
    if sys.platform != "win32":  # there a file has its folder's rights
        os.chmod(file.fileno(), stat.S_IMODE(os.stat(source).st_mode))


def replace_file(source: str, destination: str) -> None:
    """Windows replaces no file that is open, but it lets a `HeldFile` be renamed and deleted."""
    try:
        os.replace(source, destination)
    except PermissionError:
        if sys.platform != "win32":
            raise
        os.rename(destination, aside := f"{source}.old")
        try:
            os.rename(source, destination)
        except BaseException:
            os.rename(aside, destination)
            raise
        with contextlib.suppress(OSError):
            os.unlink(aside)


def write_remedy(error: OSError) -> str:
    may_be_open = sys.platform == "win32" and isinstance(error, PermissionError)
    return "close any program that has it open, or " * may_be_open + "name a file in a writable folder that has room"
