"""Runs modules compiled by voxc, with nothing but NumPy."""

from ._errors import ArgumentError, VoxcError
from ._module import Module, load
from ._scans.sliding import sliding_window

__all__ = ["ArgumentError", "Module", "VoxcError", "load", "sliding_window"]
