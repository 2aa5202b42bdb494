"""Runs modules compiled by voxc, with nothing but NumPy."""

from ._errors import ArgumentError, VoxcError
from ._module import Module, load
from ._scans.sliding_window import sliding_window
from ._segment.in_memory import Result
from ._segment.job import segment

__all__ = ["ArgumentError", "Module", "Result", "VoxcError", "load", "segment", "sliding_window"]
