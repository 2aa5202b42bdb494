"""Links object code and C into shared libraries that need only the system's C library."""

import importlib.resources
from collections.abc import Sequence

from voxc_runtime import VoxcError

from ..systems import KNOWN, system_for
from ..target import Target, architecture_of
from . import macos, windows
from .tools import C_REMEDY, CompilerFailure, find_compiler, find_zig, run_compiler, takes_zig

GLIBC = "2.17"  # of RHEL 7, and the first for 64-bit ARM
POOL_EXPORTS = ("voxc_pool_launch", "voxc_pool_launch_openmp", "voxc_pool_profile")

_HEADERS = ("voxc.h", "entry.h", "system.h", "builtins.h")
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-s")
_LINUX_FLAGS = (
    *("-fPIC", "-pthread", "-Wl,--version-script=exports.map"),
    "-Wl,-z,defs",  # a missing symbol is an error now, not at load
    "-Wl,-Bsymbolic",  # calls never reach a namesake in another library
    "-Wl,-z,noexecstack",
    "-Wl,--as-needed",
)
_LINUX_LIBRARIES = ("-lm", "-ldl")  # before glibc 2.34, dlsym is not in libc


def link_library(
    objects: Sequence[bytes],
    source: str,
    target: Target,
    cc: str | None = None,
    exports: Sequence[str] | None = None,
    name: str | None = None,
) -> bytes:
    """A shared library of the objects and the C source, which shows only `exports`, if they are given.

    `name` is its file's, by default model.so or its like. A program that links the library looks for it by that.
    """
    system, with_zig = system_for(target), takes_zig(cc, target)
    name = name or f"model{KNOWN[system].suffix}"
    compiler = _zig_cc(target) if with_zig else find_compiler(cc, target)
    if exports and system != "linux":
        objects = list(map(windows.hidden if system == "windows" else macos.hidden, objects))
    files = {f"kernel{index}.o": code for index, code in enumerate(objects)}
    files["objects.txt"] = "\n".join(files).encode()  # they may be more than a command line holds
    files["library.c"] = (source + '\n#include "builtins.h"\n' * with_zig).encode()
    files |= {header: support_source(header).encode() for header in _HEADERS}
    command = [*compiler, *_FLAGS, *["@objects.txt"] * bool(objects), "library.c"]
    try:
        if system == "linux":
            shown = f"{'; '.join(exports)}; local: *" if exports else "*"
            files["exports.map"] = f"{{ global: {shown}; }};".encode()
            command += [*_LINUX_FLAGS, "-Xlinker", "-soname", "-Xlinker", name, *_LINUX_LIBRARIES]
        elif system == "windows":
            files["exports.def"] = windows.definitions(exports or ())
            if with_zig:
                return windows.link_with_zig(compiler[0], target.triple, files, name)
            command += ["exports.def", "-lsynchronization"]
        else:
            command += ["-install_name", f"@rpath/{name}"]
        return run_compiler(command, files, ("-o", name), name)[0]
    except CompilerFailure as failure:
        raise VoxcError(f"the C compiler {command[0]} did not link the module; {C_REMEDY}\n{failure}".strip()) from None


def pool_library(target: Target, cc: str | None = None, name: str | None = None) -> bytes:
    name = name or f"pool{KNOWN[system_for(target)].suffix}"
    return link_library([], support_source("pool.c"), target, cc, POOL_EXPORTS, name)


def support_source(name: str) -> str:
    return importlib.resources.files("voxc.targets").joinpath(name).read_text(encoding="utf-8")


def _zig_cc(target: Target) -> list[str]:
    system = {"linux": f"linux-gnu.{GLIBC}", "macos": "macos.11.0", "windows": "windows-gnu"}[system_for(target)]
    return [find_zig(), "cc", "-target", f"{architecture_of(target)}-{system}", "-rtlib=none"]
