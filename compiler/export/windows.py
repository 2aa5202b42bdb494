"""Links a DLL that needs only what Windows 10 has. `zig cc` would first build all of MinGW's runtime, for minutes."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from .tools import OUTPUT, run_compiler

_MATHEMATICS = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 floor fma
    fmax fmin fmod log log10 log1p log2 nearbyint nextafter pow remainder rint round sin sinh sqrt tan tanh trunc"""
_THREADS = """AcquireSRWLockExclusive CloseHandle CreateThread GetActiveProcessorCount GetActiveProcessorGroupCount
    GetCurrentProcess GetCurrentThread GetProcessAffinityMask GetThreadGroupAffinity QueryPerformanceCounter
    QueryPerformanceFrequency ReleaseSRWLockExclusive SetThreadGroupAffinity SwitchToThread"""
# All that a library may call. Any other function fails the link, and not the load.
IMPORTS = {
    "api-ms-win-crt-math-l1-1-0.dll": ["ldexp", *(name + kind for name in _MATHEMATICS.split() for kind in ("", "f"))],
    "api-ms-win-crt-heap-l1-1-0.dll": ["_aligned_free", "_aligned_malloc", "calloc"],
    "api-ms-win-core-synch-l1-2-0.dll": ["WaitOnAddress", "WakeByAddressSingle"],
    "ucrtbase.dll": ["memcmp", "memcpy", "memmove", "memset"],
    "kernel32.dll": _THREADS.split(),
}


def hidden(code: bytes) -> bytes:
    """The object, with blanks for the directives by which TVM's functions export themselves."""
    start = code.find(b".drectve")  # in the table of sections
    if start < 0:
        return code
    size, place = (int.from_bytes(code[start + at : start + at + 4], "little") for at in (16, 20))
    blanked = re.sub(rb"-export:\S+", lambda found: b" " * len(found[0]), code[place : place + size])
    return code[:place] + blanked + code[place + size :]


def definitions(names: Iterable[str]) -> bytes:
    return "\n".join(["EXPORTS", *names, ""]).encode()


def link_with_zig(zig: str, triple: str, files: Mapping[str, bytes], name: str) -> bytes:
    """Of library.c and the objects in objects.txt, showing what exports.def lists. A DLL knows itself by `name`."""
    own = Path(zig).with_name("lib")
    headers = [f"-isystem{own / folder}" for folder in ("include", "libc/include/any-windows-any")]
    sources = {file: content for file, content in files.items() if file.endswith((".c", ".h"))}
    command = [zig, "clang", "--no-default-config", "-target", triple, "-nostdinc", *headers, "-std=gnu11", "-O2"]
    inputs = {"library.o": run_compiler([*command, "-c", "library.c"], sources)[0]}
    for library, names in IMPORTS.items():
        command = [zig, "dlltool", "-m", "i386:x86-64", "-D", library, "-d", "imports.def"]
        inputs[f"{library}.a"] = run_compiler(command, {"imports.def": definitions(names)}, ["-l", OUTPUT])[0]
    flags = ["-lldmingw", "/dll", "/noentry", "/nodefaultlib", "/brepro", "/def:exports.def"]
    return run_compiler(
        [zig, "lld-link", *flags, "@objects.txt", *inputs], {**files, **inputs}, [f"/out:{name}"], name
    )[0]
