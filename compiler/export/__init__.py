"""From a list of kernel calls to a module file."""

from .build import Variant, build_variants

__all__ = ["Variant", "build_variants"]
