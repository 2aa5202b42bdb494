"""Loads shared libraries from memory."""

import contextlib
import ctypes
import functools
import os
import sys
import tempfile
import time
import weakref
from pathlib import Path

from .._errors import VoxcError
from .host import architecture

if sys.platform == "win32":
    from .windows import unload as _unload
else:

    def _unload(handle: int) -> None:
        c_library().dlclose(ctypes.c_void_p(handle))


_MFD_CLOEXEC = 1
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}  # by number, since glibc has had the function only since 2.27
_USUAL_DESCRIPTORS = 1024  # a higher number would only grow the process's table of them
_PREFIX = "voxc-library-"
_LOADING_SECONDS = 60  # a younger file may be one that another process is about to load


class Library:
    """Unloaded when it is collected, so hold it for as long as any of its symbols."""

    def __init__(self, code: bytes, label: str) -> None:
        try:
            self.symbols, file = _load(code)
        except OSError as error:
            reason = error.strerror or str(error).split(": ", 1)[-1]
            remedy = (
                "if it was compiled on a system with a newer C library, compile it again on this one"
                if _has_files_in_memory()
                else f"check that {tempfile.gettempdir()} has room and may hold code, or name another folder in TMPDIR"
            )
            raise VoxcError(f"cannot load the code of {label}: {reason}; {remedy}") from error
        self.handle: int = self.symbols._handle
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, _release, self.handle, file).atexit = False

    def address(self, symbol: str) -> int | None:
        return ctypes.cast(self.symbols[symbol], ctypes.c_void_p).value


@functools.cache
def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None, use_errno=True)


def _load(code: bytes) -> tuple[ctypes.CDLL, Path | None]:
    """The library, and any file that must be deleted after it."""
    return (_from_memory(code), None) if _has_files_in_memory() else _from_temporary_file(code)


def _file_in_memory() -> int:
    number = ctypes.c_long(_MEMFD_CREATE.get(architecture(), -1))
    if (descriptor := c_library().syscall(number, b"voxc", ctypes.c_long(_MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _has_files_in_memory() -> bool:
    """An old kernel has none, and a sandbox may forbid them or lack /proc."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.close(_file_in_memory())
            return os.path.isdir("/proc/self/fd")
    return False


def _from_memory(code: bytes) -> ctypes.CDLL:
    """It needs no folder that is both writable and executable."""
    with open(_file_in_memory(), "wb") as file:
        file.write(code)
        file.flush()
        descriptor = _seldom_reused_copy(file.fileno())
    try:
        return ctypes.CDLL(_unique_path(descriptor))
    finally:
        os.close(descriptor)


def _seldom_reused_copy(descriptor: int) -> int:
    """The library's path outlives its descriptor, and must not come to name another file.

    A backtrace, as TVM takes at any error, maps each library by its path, and dies of a bus error on an empty file.
    """
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):  # all the high numbers are taken
            highest = min(os.sysconf("SC_OPEN_MAX"), _USUAL_DESCRIPTORS)
            return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, highest * 15 // 16)
    return os.dup(descriptor)


def _unique_path(descriptor: int) -> str:
    """The loader answers a path that it knows with the library that it has, and descriptors are reused.

    So each path spells 64 random bits, in steps that lead nowhere.
    """
    bits = f"{int.from_bytes(os.urandom(8)):064b}"
    return f"/proc/self/fd/{bits.replace('0', '/').replace('1', './')}{descriptor}"


def _from_temporary_file(code: bytes) -> tuple[ctypes.CDLL, Path | None]:
    if sys.platform == "win32":
        _delete_leftovers()
    # Windows would add an extension to a name that had none.
    descriptor, name = tempfile.mkstemp(f"{os.urandom(8).hex()}.bin", _PREFIX)
    path = Path(name)
    try:
        with open(descriptor, "wb") as file:
            file.write(code)
        library = ctypes.CDLL(name)
    finally:
        _delete(path)  # Windows refuses while it is loaded
    return library, path if path.exists() else None


@functools.cache
def _delete_leftovers() -> None:
    """Those of processes that ended with a library loaded. One that is still in use cannot be deleted."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.bin"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _LOADING_SECONDS:
                path.unlink()


def _release(handle: int, file: Path | None) -> None:
    _unload(handle)
    if file:
        _delete(file)


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
