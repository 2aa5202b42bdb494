"""Schedules for processors with vector registers, from the facts in their target. This package is a `Backend`."""

from ...codegen.llvm import compile_function
from ...target import CpuTarget
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["ALIGNMENT", "TEMPLATES", "compile_function", "faster_halves", "schedule_generic"]

ALIGNMENT = 1


def faster_halves(target: CpuTarget) -> tuple[str, ...]:
    """With no instructions for them, converting costs more than the smaller tensors save."""
    return ("bfloat16",) if target.bfloat16_dot else ()
