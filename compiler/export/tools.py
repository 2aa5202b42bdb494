"""Finds the C compilers, and runs them through the cache."""

import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from voxc_runtime import ArgumentError, VoxcError
from voxc_runtime._toolchain import architecture, split_command, this_system

from ..cache import cache_folder, cached
from ..systems import system_for
from ..target import CpuTarget, CudaTarget, Target, architecture_of

C_REMEDY = "check that it builds C for the target, with the C library's headers, or name another with --cc"
OUTPUT = "out.so"
# nvcc would take flags from the first, fast math among them, and Zig would take another C library from the others.
_UNSEEN_BY_THE_CACHE = "NVCC_.*PEND_FLAGS|ZIG_.*"
_MACOS_OF_ZIG = 15  # its program says so, though its wheel installs on 13
_NVCC_IN_WHEEL = Path("cu13/bin/nvcc")
_HOSTS_OWN = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH")


class CompilerFailure(Exception):
    def __str__(self) -> str:
        return str(self.args[0][-2000:])


def check_compilers(cc: str | None, targets: Sequence[Target]) -> None:
    """So that a missing one is known before any work."""
    if cc and len({(system_for(target), architecture_of(target)) for target in targets}) > 1:
        raise ArgumentError("one C compiler links for one system and architecture; leave out --cc, or compile for each")
    for target in targets:
        find_zig() if takes_zig(cc, target) else find_compiler(cc, target)


def takes_zig(cc: str | None, target: Target) -> bool:
    """An accelerator's libraries come from the system's compiler, and a file may name a C library other than glibc."""
    is_known = system_for(target) != "linux" or re.fullmatch(r"(x86_64|aarch64)-(\w+-)?linux-gnu", target.triple)
    if system_for(target) == "macos" and _is_too_old_for_zig():  # Xcode's compiler links for its own system
        return False
    return isinstance(target, CpuTarget) and bool(is_known) and not _chosen(cc, target)


def _is_too_old_for_zig() -> bool:
    release = platform.mac_ver()[0].partition(".")[0]
    return release.isdigit() and int(release) < _MACOS_OF_ZIG


def _chosen(cc: str | None, target: Target) -> str:
    """$CC is meant for the system that it is set on, and elsewhere than Linux seldom takes gcc's options."""
    is_linux = system_for(target) == this_system() == "linux"
    return os.fspath(cc or (os.environ.get("CC", "") if is_linux else "")).strip()


def find_zig() -> str:
    if _is_too_old_for_zig():
        raise VoxcError(
            f"a module for another system is linked by Zig, which needs macOS {_MACOS_OF_ZIG}; "
            "compile it on that system, or give --cc a compiler for it"
        )
    package = importlib.util.find_spec("ziglang")
    folders = (package and package.submodule_search_locations) or ()
    for path in (Path(folder, name) for folder in folders for name in ("zig", "zig.exe")):
        if path.is_file():
            return str(path.absolute())
    raise VoxcError("the package ziglang, which links modules, is missing; install voxc again, or give --cc a compiler")


def find_compiler(cc: str | None, target: Target) -> list[str]:
    """The command of a C compiler for the target: `cc`, or else $CC, or else the system's."""
    if isinstance(target, CudaTarget):
        find_nvcc()  # so that its absence is known before any work
    if chosen := _chosen(cc, target):
        try:  # a path with spaces, or a command with arguments
            program, *arguments = [chosen] if shutil.which(os.path.expanduser(chosen)) else split_command(chosen)
        except ValueError:
            program, arguments = chosen, []
        if found := shutil.which(os.path.expanduser(program)):
            return [os.path.abspath(found), *arguments]
        raise VoxcError(
            f"the C compiler {chosen!r}, named by {'--cc' if cc else '$CC'}, was not found or is not executable; "
            "give the path of gcc or clang"
        )
    native = architecture_of(target) == architecture()
    for name in ("cc", "gcc", "clang") if native else (f"{target.triple}-gcc",):
        if found := shutil.which(name):
            return [os.path.abspath(found)]
    package = "gcc" if native else f"gcc-{target.triple.replace('_', '-')}"
    raise VoxcError(
        f"no C compiler was found to link a module for {target.name}; "
        f"install one (on Debian or Ubuntu, `apt install {package} libc6-dev`), or name yours with --cc or $CC"
    )


def find_nvcc() -> str:
    """$CUDACXX, or else the one on the path, or else the toolkit's, or else that of NVIDIA's wheels."""
    if chosen := os.environ.get("CUDACXX", "").strip():
        if found := shutil.which(os.path.expanduser(chosen)):
            return os.path.abspath(found)
        raise VoxcError(f"{chosen!r}, named by $CUDACXX, was not found or is not executable; give the path of nvcc")
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    if found := shutil.which("nvcc") or shutil.which("nvcc", path=toolkit):
        return os.path.abspath(found)
    if wheels := _wheels_nvcc():
        return wheels
    raise VoxcError(
        f"nvcc was not found on the path or in {toolkit}, and a module for a GPU is built with it; "
        "run `pip install '.[cuda]'` in voxc's source folder, or install the CUDA toolkit, version 12 or later, "
        "or name its nvcc with $CUDACXX"
    )


def is_from_wheel(nvcc: str) -> bool:
    return Path(nvcc).parts[-4:] == ("nvidia", *_NVCC_IN_WHEEL.parts)


def _wheels_nvcc() -> str | None:
    package = importlib.util.find_spec("nvidia")
    paths = (Path(folder, _NVCC_IN_WHEEL) for folder in (package and package.submodule_search_locations) or ())
    return next((str(path.absolute()) for path in paths if path.is_file()), None)


def run_compiler(
    command: Sequence[str], files: Mapping[str, bytes], output: Sequence[str] = ("-o", OUTPUT), written: str = OUTPUT
) -> tuple[bytes, str]:
    """What it makes of these files, and what it says, through the cache. `output` tells it to write `written`."""
    compiler, command = os.stat(command[0]), [*command, *output]
    contents = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    key = repr((command, compiler.st_size, compiler.st_mtime_ns, contents))
    said, _, made = cached("library", key, lambda: _run_compiler(command, files, written)).partition(b"\0")
    return made, said.decode(errors="replace")


def _run_compiler(command: Sequence[str], files: Mapping[str, bytes], written: str) -> bytes:
    environment = {name: own for name, own in os.environ.items() if not re.fullmatch(_UNSEEN_BY_THE_CACHE, name)}
    environment["LC_ALL"] = "C"  # messages are read, in English
    attempts: list[dict[str, str]] = [{}]
    if Path(command[0]).stem == "zig":
        environment = {name: own for name, own in environment.items() if name not in _HOSTS_OWN}
        # It keeps glibc's stubs, which take it a second to make. A cache that cannot be used costs only that.
        places = (str(cache_folder().absolute() / "zig"), "own-cache")
        attempts = [{"ZIG_GLOBAL_CACHE_DIR": place, "ZIG_LOCAL_CACHE_DIR": "own-cache"} for place in places]
    try:
        with tempfile.TemporaryDirectory(prefix="voxc-", ignore_cleanup_errors=True) as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            # Relative names keep the folder's out of the library, which is then the same from run to run.
            made = Path(folder, written)
            for settings in attempts:
                result = subprocess.run(command, cwd=folder, env=environment | settings, input=b"", capture_output=True)
                if not result.returncode and made.exists():
                    return result.stderr.replace(b"\0", b"") + b"\0" + made.read_bytes()
            raise CompilerFailure(result.stderr.decode(errors="replace").strip())
    except OSError as error:
        raise VoxcError(
            f"cannot run the compiler {command[0]}: {error}; check it, and the space in the temporary folder"
        ) from error
