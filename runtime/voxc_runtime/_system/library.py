"""Loads shared libraries from memory."""

import ctypes
import os
import weakref

from .._errors import VoxcError

_MFD_CLOEXEC = 1


class Library:
    """Unloaded when it is collected, so hold it for as long as any of its symbols."""

    def __init__(self, code: bytes, label: str) -> None:
        process = ctypes.CDLL(None, use_errno=True)
        try:
            # A file in memory needs no folder that is both writable and executable.
            descriptor = process.memfd_create(b"voxc", _MFD_CLOEXEC)
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            with open(descriptor, "wb") as file:
                file.write(code)
                file.flush()
                self.symbols = ctypes.CDLL(_unique_path(descriptor))
        except OSError as error:
            reason = error.strerror or str(error).split(": ", 1)[-1]
            raise VoxcError(
                f"cannot load the code of {label}: {reason}; "
                "if it was compiled on a system with a newer C library, compile it again on this one"
            ) from error
        self.handle: int = self.symbols._handle
        # Not at exit, when a daemon thread may still be inside it.
        weakref.finalize(self, process.dlclose, ctypes.c_void_p(self.handle)).atexit = False

    def address(self, symbol: str) -> int | None:
        return ctypes.cast(self.symbols[symbol], ctypes.c_void_p).value


def _unique_path(descriptor: int) -> str:
    """The loader answers a path that it knows with the library that it has, and descriptors are reused.

    So each path spells 64 random bits, in steps that lead nowhere.
    """
    bits = f"{int.from_bytes(os.urandom(8)):064b}"
    return f"/proc/self/fd/{bits.replace('0', '/').replace('1', './')}{descriptor}"
