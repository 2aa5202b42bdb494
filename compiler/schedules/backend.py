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

    def faster_halves(self, target: Any) -> Sequence[str]:
        """The 16-bit dtypes that its kernels are faster with. They take any mix of those and float32."""

    def schedule_generic(self, function: Any, views: Sequence[View], target: Any) -> Any: ...

    def compile_function(self, function: Any, target: Any, symbol: str, dump: Path | None = None) -> KernelCode: ...


def backend_of(target: Device) -> Backend:
    if isinstance(target, CudaTarget):
        return cuda
    return cpu
