"""Builds the kernels and the entry functions into one library for an NVIDIA GPU. It needs only the driver."""

import hashlib
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from voxc_runtime import VoxcError

from ..cache import cached
from ..target import CudaTarget
from .entry import EXPORTS
from .link import find_compiler, find_nvcc, support_source

_HEADERS = ("voxc.h", "entry.h", "cuda_kernels.h")
_FLAGS = (
    *("-O2", "-shared", "-Xcompiler=-fPIC", "-cudart=static", "-DVOXC_CUDA"),
    *("-ftz=false", "-prec-div=true", "-prec-sqrt=true"),  # the defaults, said aloud: arithmetic is IEEE's
    "-Xcompiler=-static-libstdc++,-static-libgcc",  # a machine that runs the module may have no C++ library
    "-Xptxas=-v",
    "-diag-suppress=177,550,1046",  # generated code has unused values, and constants for the compiler to round
    "-Xlinker=-s,-Bsymbolic,--version-script=exports.map",
    "-Xlinker=-z,nodelete",  # the CUDA runtime inside must outlive the work that it has queued
)
_SPILLS = re.compile(
    r"Function properties for \w*?\d+((?:[a-z]+_)+[0-9a-f]{16}_\d+)_kernel\w*\n.* (\d+) bytes spill stores"
)
_SEPARATOR = b"\0"


class SpillWarning(UserWarning):
    """A kernel needs more registers than a thread has. It is still right, but slower than it should be."""


def kernel_source(kernels: Sequence[bytes]) -> str:
    return '#include "cuda_kernels.h"\n\n' + b"".join(kernels).decode()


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
        "exports.map": f"{{ global: {'; '.join(EXPORTS)}; voxc_device_*; local: *; }};",
        **{header: support_source(header) for header in _HEADERS},
    }
    virtual = f"compute_{target.capability}"
    command = [find_nvcc(), *_FLAGS, f"-gencode=arch={virtual},code=[{target.architecture},{virtual}]"]
    command += [f"-ccbin={find_compiler(cc, target)[0]}"] if cc else []
    command += ["kernels.cu", "entry.c", "-o", "out.so"]
    compiler, contents = os.stat(command[0]), hashlib.sha256(repr(files).encode()).hexdigest()
    key = repr((command, compiler.st_size, compiler.st_mtime_ns, contents))
    report, _, library = cached("cuda", key, lambda: _run_nvcc(command, files, target)).partition(_SEPARATOR)
    return library, {
        symbol: int(size) for symbol, size in _SPILLS.findall(report.decode(errors="replace")) if int(size)
    }


def _run_nvcc(command: Sequence[str], files: dict[str, str], target: CudaTarget) -> bytes:
    """What ptxas reports, and then the library."""
    # These would add flags, fast math among them, that the cache knows nothing of.
    environment = {name: value for name, value in os.environ.items() if not re.match("NVCC_.*PEND_FLAGS", name)}
    try:
        with tempfile.TemporaryDirectory(prefix="voxc-") as folder:
            for name, content in files.items():
                Path(folder, name).write_text(content, encoding="utf-8")
            result = subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
            library = Path(folder, "out.so")
            if result.returncode == 0 and library.exists():
                return result.stderr.replace(_SEPARATOR, b"") + _SEPARATOR + library.read_bytes()
    except OSError as error:
        raise VoxcError(f"cannot run {command[0]}: {error}; check it, and the space in the temporary folder") from error
    said = result.stderr.decode(errors="replace").strip()[-2000:]
    raise VoxcError(
        f"{command[0]} did not build the module; check that it knows {target.architecture}, and that a C++ compiler "
        f"which it supports is installed, or name one with --cc\n{said}".strip()
    )
