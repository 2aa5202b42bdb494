"""Schedules for NVIDIA GPUs. This package is a `Backend`."""

from ...codegen.cuda import compile_function
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["SLICE_MULTIPLE", "TEMPLATES", "compile_function", "schedule_generic"]

SLICE_MULTIPLE = 4  # for 16-byte accesses
