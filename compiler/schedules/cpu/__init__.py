"""Schedules for processors with vector registers, from the facts in their target. This package is a `Backend`."""

from ...codegen.llvm import compile_function
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["ALIGNMENT", "GAINS_FROM_HALVES", "TEMPLATES", "compile_function", "schedule_generic"]

ALIGNMENT = 1
GAINS_FROM_HALVES = False  # converting costs more than the smaller tensors save
