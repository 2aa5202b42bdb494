"""From a list of kernel calls to a module file."""

from .build import Variant, build_variants
from .folds import join_folds

__all__ = ["Variant", "build_variants", "join_folds"]
