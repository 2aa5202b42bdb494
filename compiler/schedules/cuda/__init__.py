"""Schedules for NVIDIA GPUs. This package is a `Backend`."""

from collections.abc import Mapping
from typing import Any

from ...codegen.cuda import compile_function
from .generic import schedule_generic
from .templates import TEMPLATES

__all__ = ["LAYERS", "SLICE_MULTIPLE", "TEMPLATES", "compile_function", "schedule_generic"]

LAYERS: Mapping[type, Any] = {}
SLICE_MULTIPLE = 4  # for 16-byte accesses
