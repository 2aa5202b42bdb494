"""Schedules for NVIDIA GPUs. This package is a `Backend`."""

from ...codegen.cuda import VECTOR_BYTES, compile_function
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["ALIGNMENT", "GAINS_FROM_HALVES", "TEMPLATES", "compile_function", "schedule_generic"]

ALIGNMENT = VECTOR_BYTES
GAINS_FROM_HALVES = True
