"""Schedules for NVIDIA GPUs. This package is a `Backend`."""

from ...codegen.cuda import VECTOR_BYTES, compile_function
from ...ir.precision import HALVES
from ...target import CudaTarget
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["ALIGNMENT", "TEMPLATES", "compile_function", "faster_halves", "schedule_generic"]

ALIGNMENT = VECTOR_BYTES


def faster_halves(target: CudaTarget) -> tuple[str, ...]:
    return HALVES
