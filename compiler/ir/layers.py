"""Layers that are no convolutions, and that a back end may have one kernel for. Their tensors have any rank."""

import math
from dataclasses import dataclass
from typing import Literal

from .formulas import GridSample
from .kernel import Applied
from .operators import Shape
from .scalar import Elementwise
from .view import View


@dataclass(frozen=True)
class Softmax:
    axis: int


@dataclass(frozen=True)
class RowNorm:
    """`(x - mean) / sqrt(variance + epsilon)` along one axis. A scale and a bias are an `Elementwise` that follows."""

    axis: int
    epsilon: float
    is_centred: bool  # if not, the mean is taken to be 0


@dataclass(frozen=True)
class MatMul:
    """Inputs: (..., rows, terms) and (..., terms, columns), of the result's rank. Their leading axes broadcast."""


@dataclass(frozen=True)
class Attention:
    """`softmax(adjust(scale * queries @ keys.T, operands)) @ values`, as (..., queries, channels).

    Inputs: (..., queries, terms), (..., keys, terms), (..., keys, channels), and operands of (..., keys, queries).
    The rows of an operand may go on past the last query.
    """

    scale: float
    adjust: Elementwise
    # For each input, the shape that its leading axes broadcast to. All are reshapes of the result's leading axes.
    batches: tuple[Shape, ...]
    # The rows whose weights are 0 in place of NaN: those of minus infinity alone, or all that have a NaN.
    zeroed: Literal["none", "masked", "nan"] = "none"
    # The operands that are a list of distinct matrices. Each has an input at the end, of (..., 1, 1), that picks one.
    listed: tuple[int, ...] = ()


Streaming = Softmax | RowNorm | GridSample | MatMul  # these take an epilogue
Layer = Streaming | Attention


@dataclass(frozen=True)
class LayerKernel:
    """Its arguments are the inputs, the epilogue's operands and the result."""

    operator: Layer
    inputs: tuple[View, ...]
    epilogue: Applied
    result: View

    @property
    def flops(self) -> int:
        """Of its products."""
        if isinstance(self.operator, MatMul):
            return 2 * math.prod(self.result.shape) * self.inputs[0].shape[-1]
        if not isinstance(self.operator, Attention):
            return 0
        (*rows, channels), (keys, terms) = self.result.shape, self.inputs[1].shape[-2:]
        return 2 * math.prod(rows) * keys * (terms + channels)
