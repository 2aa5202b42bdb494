"""Links object code and C into shared libraries that need only libc and libm."""

import hashlib
import importlib.resources
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from voxc_runtime import VoxcError

from ..cache import cached
from ..target import CudaTarget, Target

_FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-shared", "-s", "-pthread"),
    "-Wl,-z,defs",  # a missing symbol is an error now, not at load
    "-Wl,-Bsymbolic",  # calls never reach a namesake in another library
    "-Wl,-z,noexecstack",
    "-Wl,--as-needed",
)
_LIBRARIES = ("-lm", "-ldl")  # before glibc 2.34, dlsym is not in libc
C_REMEDY = "check that it builds C for the target, with the C library's headers, or name another with --cc"


class CompilerFailure(Exception):
    def __str__(self) -> str:
        return str(self.args[0][-2000:])


def find_compiler(cc: str | None, target: Target) -> list[str]:
    """The command of a C compiler for the target: `cc`, or else $CC, or else the system's."""
    if isinstance(target, CudaTarget):
        find_nvcc()  # so that its absence is known before any work
    chosen = os.fspath(cc or os.environ.get("CC", "")).strip()
    if chosen:
        try:  # a path with spaces, or a command with arguments
            program, *arguments = [chosen] if shutil.which(os.path.expanduser(chosen)) else shlex.split(chosen)
        except ValueError:
            program, arguments = chosen, []
        if found := shutil.which(os.path.expanduser(program)):
            return [os.path.abspath(found), *arguments]
        raise VoxcError(
            f"the C compiler {chosen!r}, named by {'--cc' if cc else '$CC'}, was not found or is not executable; "
            "give the path of gcc or clang"
        )
    native = target.triple.startswith(platform.machine())
    for name in ("cc", "gcc", "clang") if native else (f"{target.triple}-gcc",):
        if found := shutil.which(name):
            return [os.path.abspath(found)]
    package = "gcc" if native else f"gcc-{target.triple.replace('_', '-')}"
    raise VoxcError(
        f"no C compiler was found to link a module for {target.name}; "
        f"install one (on Debian or Ubuntu, `apt install {package} libc6-dev`), or name yours with --cc or $CC"
    )


def find_nvcc() -> str:
    """$CUDACXX, or else the one on the path, or else the toolkit's."""
    if chosen := os.environ.get("CUDACXX", "").strip():
        if found := shutil.which(os.path.expanduser(chosen)):
            return os.path.abspath(found)
        raise VoxcError(f"{chosen!r}, named by $CUDACXX, was not found or is not executable; give the path of nvcc")
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if found := shutil.which("nvcc") or shutil.which("nvcc", path=toolkit):
        return os.path.abspath(found)
    raise VoxcError(
        f"nvcc was not found on the path or in {toolkit}, and a module for a GPU is built with it; "
        "install the CUDA toolkit, version 12 or later, or name its nvcc with $CUDACXX"
    )


def link_library(
    objects: Sequence[bytes], source: str, target: Target, cc: str | None = None, exports: Sequence[str] = ("*",)
) -> bytes:
    """A shared library of the objects and the C source, which shows only the symbols that match `exports`."""
    files = {f"kernel{index}.o": code for index, code in enumerate(objects)} | {"library.c": source.encode()}
    command = [
        *find_compiler(cc, target),
        *_FLAGS,
        "-Wl,--version-script=exports.map",
        *files,
        *_LIBRARIES,
    ]
    files["exports.map"] = f"{{ global: {'; '.join(exports)}; {'' if '*' in exports else 'local: *;'} }};".encode()
    files |= {header: support_source(header).encode() for header in ("voxc.h", "entry.h")}
    try:
        return run_compiler(command, files)[0]
    except CompilerFailure as failure:
        raise VoxcError(f"the C compiler {command[0]} did not link the module; {C_REMEDY}\n{failure}".strip()) from None


def pool_library(target: Target, cc: str | None = None) -> bytes:
    return link_library([], support_source("pool.c"), target, cc, exports=["voxc_pool_*"])


def support_source(name: str) -> str:
    return importlib.resources.files("voxc.targets").joinpath(name).read_text(encoding="utf-8")


def run_compiler(command: Sequence[str], files: Mapping[str, bytes]) -> tuple[bytes, str]:
    """What it makes of these files, and what it says, through the cache."""
    compiler = os.stat(command[0])
    contents = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    key = repr((command, compiler.st_size, compiler.st_mtime_ns, contents))
    said, _, made = cached("library", key, lambda: _run_compiler(command, files)).partition(b"\0")
    return made, said.decode(errors="replace")


def _run_compiler(command: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    # These would give nvcc flags, fast math among them, that the cache knows nothing of. Messages are read, in English.
    environment = {name: own for name, own in os.environ.items() if not re.match("NVCC_.*PEND_FLAGS", name)}
    try:
        with tempfile.TemporaryDirectory(prefix="voxc-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            # Relative names keep the folder's out of the library, which is then the same from run to run.
            made, english = Path(folder, "out.so"), environment | {"LC_ALL": "C"}
            result = subprocess.run(
                [*command, "-o", made.name], cwd=folder, env=english, input=b"", capture_output=True
            )
            if result.returncode or not made.exists():
                raise CompilerFailure(result.stderr.decode(errors="replace").strip())
            return result.stderr.replace(b"\0", b"") + b"\0" + made.read_bytes()
    except OSError as error:
        raise VoxcError(
            f"cannot run the compiler {command[0]}: {error}; check it, and the space in the temporary folder"
        ) from error
