"""For each ONNX operator, a function that draws one use of it. `d` is an `onnx_comparison.Case`."""

from . import constants, layers, movement, pointwise, reductions
from .common import GENERATORS

__all__ = ["GENERATORS", "constants", "layers", "movement", "pointwise", "reductions"]
