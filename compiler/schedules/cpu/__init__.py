"""Schedules for processors with vector registers, from the facts in their target. This package is a `Backend`."""

from ...codegen.llvm import compile_function
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["SLICE_MULTIPLE", "TEMPLATES", "compile_function", "schedule_generic"]

SLICE_MULTIPLE = 1
