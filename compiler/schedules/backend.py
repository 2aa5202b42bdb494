"""What the passes, the builder and the tuner need from one kind of device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ..ir.program import KernelCode
from ..ir.view import View
from ..target import CudaTarget, Device
from . import cpu, cuda
from .template import Template


class Backend(Protocol):
    TEMPLATES: list[type[Template]]
    ALIGNMENT: int  # bytes; every tensor of a template's kernel starts at a multiple, also in a concatenation
    GAINS_FROM_HALVES: bool  # its kernels take any mix of float32 and half floats, and are faster with the latter

    def schedule_generic(self, function: Any, views: Sequence[View], target: Any) -> Any: ...

    def compile_function(self, function: Any, target: Any, symbol: str, dump: Path | None = None) -> KernelCode: ...


def backend_of(target: Device) -> Backend:
    if isinstance(target, CudaTarget):
        return cuda
    return cpu
