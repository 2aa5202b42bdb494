"""From a list of kernel calls to a module file."""

from .build import build_module

__all__ = ["build_module"]
