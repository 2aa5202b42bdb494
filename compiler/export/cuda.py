"""Builds the kernels and the entry functions into one library for an NVIDIA GPU. It needs only the driver."""

import functools
import re
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path

from voxc_runtime import VoxcError

from ..ir.program import WIDE
from ..target import CudaTarget
from .entry import INDEX_EXPORTS, OPEN_EXPORTS
from .job import JOB_EXPORTS
from .link import support_source
from .tools import CompilerFailure, find_compiler, find_nvcc, is_from_wheel, run_compiler

_HEADERS = ("voxc.h", "entry.h", "cuda_kernels.h", "cuda_warp.h")
_EXPORTS = OPEN_EXPORTS + INDEX_EXPORTS + JOB_EXPORTS
_FLAGS = (
    *("-O2", "-shared", "-Xcompiler=-fPIC", "-cudart=static", "-DVOXC_CUDA"),
    *("-ftz=false", "-prec-div=true", "-prec-sqrt=true"),  # the defaults, said aloud: arithmetic is IEEE's
    "-Xcompiler=-static-libstdc++,-static-libgcc",  # a machine that runs the module may have no C++ library
    "-Xptxas=-v",
    "-diag-suppress=177,550,1046",  # generated code has unused values, and constants for the compiler to round
    "-Xlinker=-soname=model.so,-s,-Bsymbolic,--version-script=exports.map",
    "-Xlinker=-z,nodelete",  # the CUDA runtime inside must outlive the work that it has queued
)
_LAUNCHED_SHARED = re.compile(r"return launch\(context, \w+, [^,]+, \d+, (\d+)")
_SPILLS = re.compile(
    rf"Function properties for \w*?\d+((?:[a-z]+_)+[0-9a-f]{{16}}_\d+)_kernel(?!{WIDE})\w*\n.* (\d+) bytes spill stores"
)


class SpillWarning(UserWarning):
    """A kernel needs more registers than a thread has. It is still right, but slower than it should be."""


def kernel_source(kernels: Sequence[bytes]) -> str:
    return '#include "cuda_kernels.h"\n\n' + b"".join(kernels).decode()


def most_shared_bytes(kernels: Sequence[bytes]) -> int:
    """The dynamic shared memory of the block that asks for most."""
    return max(map(int, _LAUNCHED_SHARED.findall(kernel_source(kernels))), default=0)


def cuda_version() -> int:
    """That of nvcc, as the driver writes its own: 13000 for 13.0. It is 0 if nvcc does not say."""
    return _version_of(find_nvcc())


@functools.cache
def _version_of(nvcc: str) -> int:
    found = re.search(rb"release (\d+)\.(\d+)", subprocess.run([nvcc, "--version"], capture_output=True).stdout)
    return 1000 * int(found[1]) + 10 * int(found[2]) if found else 0


def link_for_gpu(kernels: Sequence[bytes], entry: str, target: CudaTarget, cc: str | None = None) -> bytes:
    """With machine code for the target, and PTX from which the driver makes that of later GPUs."""
    source = kernel_source(kernels)
    library, spills = _build(source, entry, target, cc)
    if spills:
        # ptxas may spill to fit more blocks on a multiprocessor, unless it is told that one is enough.
        bounds = rf"(__launch_bounds__\(\d+)(\) (?:{'|'.join(spills)})_kernel)"
        library, spills = _build(re.sub(bounds, r"\1, 1\2", source), entry, target, cc)
    for symbol, size in spills.items():
        warnings.warn(f"the kernel {symbol} spills {size} bytes of registers", SpillWarning, stacklevel=2)
    return library


def _build(source: str, entry: str, target: CudaTarget, cc: str | None) -> tuple[bytes, dict[str, int]]:
    """The library, and the bytes that any of its kernels spill."""
    files = {
        "kernels.cu": source,
        "entry.c": entry,
        "exports.map": f"{{ global: {'; '.join(_EXPORTS)}; voxc_device_*; local: *; }};",
        **{header: support_source(header) for header in _HEADERS},
    }
    virtual = f"compute_{target.capability}"
    command = [find_nvcc(), *_FLAGS, f"-gencode=arch={virtual},code=[{target.architecture},{virtual}]"]
    command += [f"-L{Path(command[0]).parents[1] / 'lib'}"] * is_from_wheel(command[0])  # it looks only in lib64/
    command += [f"-ccbin={find_compiler(cc, target)[0]}"] if cc else []
    try:
        library, report = run_compiler([*command, "kernels.cu", "entry.c"], {n: t.encode() for n, t in files.items()})
    except CompilerFailure as failure:
        raise VoxcError(
            f"{command[0]} did not build the module; check that it knows {target.architecture}, and that a C++ "
            f"compiler which it supports is installed, or name one with --cc\n{failure}".strip()
        ) from None
    return library, {symbol: int(size) for symbol, size in _SPILLS.findall(report) if int(size)}
