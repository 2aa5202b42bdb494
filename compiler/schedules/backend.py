"""What the passes, the builder and the tuner need from the schedules of one kind of device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..codegen import cuda as cuda_codegen
from ..codegen import llvm as cpu_codegen
from ..ir.kernel import Kernel
from ..ir.program import KernelCode
from ..ir.view import View
from ..target import CudaTarget, Target
from . import generic as cpu_generic
from .cpu import choice as cpu_choice
from .cuda import choice as cuda_choice
from .cuda import generic as cuda_generic
from .template import Template


@dataclass(frozen=True)
class Backend:
    choice: Any  # the module with TEMPLATES, `choose`, `worth_trying` and `gathers_statistics`
    schedule_generic: Callable[[Any, Sequence[View], Target], Any]
    compile_function: Callable[[Any, Target, str, Path | None], KernelCode]
    slice_multiple: int  # of channels, at which a part of a concatenation that a template uses must start


CPU = Backend(cpu_choice, cpu_generic.schedule_generic, cpu_codegen.compile_function, 1)
CUDA = Backend(cuda_choice, cuda_generic.schedule_generic, cuda_codegen.compile_function, 4)  # for 16-byte accesses


def backend_of(target: Target) -> Backend:
    return CUDA if isinstance(target, CudaTarget) else CPU


def choose(kernel: Kernel, target: Target, algorithm: str) -> Template:
    """The template that computes a kernel, with its default knobs."""
    template: Template = backend_of(target).choice.choose(kernel, target, algorithm)
    return template


def gathers_statistics(kernel: Kernel, target: Target) -> bool:
    return bool(backend_of(target).choice.gathers_statistics(kernel, target))
