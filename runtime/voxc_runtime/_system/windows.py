"""What only Windows has, or does otherwise."""

import contextlib
import ctypes
import importlib
import os
import re
import sys
from collections.abc import Iterator

assert sys.platform == "win32"

import msvcrt  # noqa: E402
import winreg  # noqa: E402
from ctypes import wintypes  # noqa: E402

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_THIS_PROCESS = wintypes.HANDLE(-1)
_GENERIC_READ, _SHARE_EVERYTHING, _OPEN_EXISTING = 0x8000_0000, 7, 3
_NO_CRASH_DIALOG = 3  # SEM_FAILCRITICALERRORS and SEM_NOGPFAULTERRORBOX
_LOCALE_PER_THREAD, _LC_CTYPE = 1, 2
_LINUX_NAMES = {"bmi": "bmi1", "fma3": "fma", "lzcnt": "abm", "sse3": "pni", "sse41": "sse4_1", "sse42": "sse4_2"}
_LINUX_NAMES["avx512bf16"] = "avx512_bf16"
# NumPy before 2.4 does not ask for these. Every processor with AVX2 has them.
_WITH_AVX2 = ("BMI", "BMI2", "LZCNT", "MOVBE")


def cpuinfo() -> dict[str, str]:
    """Under the keys of Linux, so that a tuning record of either system serves both."""
    facts = {"flags": " ".join(_features())}
    place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
        facts["model name"] = winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
        if winreg.QueryValueEx(key, "VendorIdentifier")[0] == "AuthenticAMD":  # NumPy does not ask for this one
            facts["flags"] += " sse4a"
        if numbers := re.search(r"Family (\d+) Model (\d+)", winreg.QueryValueEx(key, "Identifier")[0]):
            facts["cpu family"], facts["model"] = numbers.groups()
    return facts


def _features() -> list[str]:
    """Windows names only a few. NumPy has asked the processor, and whether the system saves its registers."""
    core = "numpy._core" if "numpy._core._exceptions" in sys.modules else "numpy.core"
    found = importlib.import_module(f"{core}._multiarray_umath").__cpu_features__
    found = dict.fromkeys(_WITH_AVX2, found.get("AVX2")) | found
    return [_LINUX_NAMES.get(name.lower(), name.lower()) for name, is_there in found.items() if is_there]


def processor_count() -> int:
    """Of all groups of 64, unless the process was confined to some processors of one. system.h has the same rule."""
    own, whole = ctypes.c_size_t(), ctypes.c_size_t()
    if _kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(own), ctypes.byref(whole)):  # noqa: SIM102
        if own.value not in (0, whole.value):
            return own.value.bit_count()
    return os.cpu_count() or 1


def lock(descriptor: int) -> None:
    """A lock keeps readers out too, so it is on a byte far past the file's end."""
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, 1 << 30, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


def open_shared(path: str) -> int:
    """A descriptor for reading. Unlike Python's, it lets others rename, delete and write the file meanwhile."""
    _kernel32.CreateFileW.restype = wintypes.HANDLE
    access = wintypes.DWORD(_GENERIC_READ)
    handle = _kernel32.CreateFileW(path, access, _SHARE_EVERYTHING, None, _OPEN_EXISTING, 0, None)
    if handle == wintypes.HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


@contextlib.contextmanager
def utf8_paths() -> Iterator[None]:
    """Meanwhile the C library takes this thread's paths for UTF-8, and not for the system's code page."""
    library = ctypes.CDLL("ucrtbase")
    library.setlocale.restype = ctypes.c_char_p
    scope = library._configthreadlocale(_LOCALE_PER_THREAD)
    previous = library.setlocale(_LC_CTYPE, None)
    library.setlocale(_LC_CTYPE, b".UTF-8")
    try:
        yield
    finally:
        library.setlocale(_LC_CTYPE, previous)
        library._configthreadlocale(scope)


def unload(handle: int) -> None:
    _kernel32.FreeLibrary(wintypes.HMODULE(handle))


def crash_quietly() -> None:
    _kernel32.SetErrorMode(_NO_CRASH_DIALOG)
