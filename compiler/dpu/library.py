"""The build of the routines that a module calls: the user's, or the functional model."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from voxc_runtime import ArgumentError, VoxcError

from ..export.link import support_source
from ..export.tools import C_REMEDY, CompilerFailure, find_compiler, run_compiler
from ..target import DpuTarget, Target

_ARCHIVE, _ELF, _SHARED_TYPE = b"!<arch>\n", b"\x7fELF", 3
_MACHINES = {3: "32-bit x86", 40: "32-bit ARM", 62: "x86_64", 183: "aarch64", 243: "riscv64"}  # by ELF's e_machine
# Linked in, so that the module still needs only libc and libm.
_CPP_RUNTIME = ("-l:libstdc++.a", "-lgcc_eh")


@dataclass(frozen=True)
class Library:
    path: Path | None = None  # None is the functional model
    content: bytes = b""

    @property
    def is_shared(self) -> bool:
        return self.content.startswith(_ELF)

    @property
    def description(self) -> str:
        return self.path.name if self.path else "functional model"

    @property
    def bundled(self) -> dict[str, bytes]:
        return {"dpu.so": self.content} if self.is_shared else {}


def read_library(path: str | os.PathLike[str] | None, target: Target) -> Library:
    if path is None:
        return Library()
    if not isinstance(target, DpuTarget):
        raise ArgumentError(f"a DPU library was given, but {target.name} has no DPU; use the target dpu or arm64-dpu")
    file = Path(os.path.expanduser(path))
    try:
        content = file.read_bytes()
    except OSError as error:
        raise VoxcError(
            f"cannot read the DPU library {file}: {error.strerror}; give the path of its .a or .so"
        ) from error
    header = content[content.find(_ELF) :][:20]  # of an archive's first member
    is_shared = content.startswith(_ELF) and int.from_bytes(header[16:18], "little") == _SHARED_TYPE
    if len(header) < 20 or not (is_shared or content.startswith(_ARCHIVE)):
        raise VoxcError(
            f"the DPU library {file} is not a Linux .a or .so of machine code; give a build of the routines"
        )
    machine, wanted = _MACHINES.get(int.from_bytes(header[18:], "little")), target.triple.partition("-")[0]
    if machine != wanted:
        raise VoxcError(
            f"the DPU library {file} is for {machine or 'another processor'}, and the host of {target.name} is "
            f"{wanted}; give a build for {wanted}, or choose the target that has its processor"
        )
    return Library(file, content)


def compile_calls(source: str, routines: Sequence[str], library: Library, target: Target, cc: str | None) -> bytes:
    """One object of the generated C, with the routines inside it unless they are in a shared library."""
    compiler = [*find_compiler(cc, target), "-std=gnu11", "-O2", "-fPIC"]
    files = {name: support_source(name).encode() for name in ("dlr.h", "voxc.h")} | {"calls.c": source.encode()}
    inputs = ["calls.c"]
    if library.path is None:
        model = {"dlr_model.c": support_source("dlr_model.c").encode(), "dlr.h": files["dlr.h"]}
        files["model.o"] = _checked(compiler, ["-fwrapv", "-c", "dlr_model.c"], model)
        inputs.append("model.o")
    elif library.is_shared:
        _needed_beside(library, routines, compiler)
    else:
        files["routines.a"] = library.content
        inputs += ["routines.a", *_needed_beside(library, routines, compiler)]
    return _checked(compiler, ["-r", "-nostdlib", *inputs], files)


def _needed_beside(library: Library, routines: Sequence[str], compiler: Sequence[str]) -> Sequence[str]:
    """Links a trial, which shows whether the library has the routines, and what else it needs."""
    name = "routines.so" if library.is_shared else "routines.a"
    trial = f'#include "dlr.h"\nvoid *routines[] = {{{", ".join(routines)}}};\n'
    files = {name: library.content, "trial.c": trial.encode(), "dlr.h": support_source("dlr.h").encode()}
    for extras in ((), _CPP_RUNTIME):
        try:
            run_compiler(
                [*compiler, "-shared", "-pthread", "-Wl,-z,defs", "trial.c", name, *extras, "-lm", "-ldl"], files
            )
            return extras
        except CompilerFailure as failure:
            (said,) = failure.args
        if missing := [routine for routine in routines if re.search(rf"undefined .*\b{routine}\b", said)]:
            raise VoxcError(
                f"the DPU library {library.path} lacks {', '.join(missing)}, which this model calls; "
                'give a build that exports every routine with C linkage (extern "C")'
            )
    raise VoxcError(
        f"the DPU library {library.path} does not link; build an archive with -fPIC, and for C++ install g++ for its "
        f"processor, or give a .so\n{said[-2000:]}"
    )


def _checked(compiler: Sequence[str], arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    try:
        return run_compiler([*compiler, *arguments], files)[0]
    except CompilerFailure as failure:
        raise VoxcError(f"the C compiler {compiler[0]} did not build the DPU's calls; {C_REMEDY}\n{failure}") from None
