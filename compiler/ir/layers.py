"""Layers that are no convolutions, and that a back end may have one kernel for. Their tensors have any rank."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from .formulas import GridSample
from .kernel import Applied, Kernel, Signature
from .operators import Shape
from .precision import Precision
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
    # On a processor the list may be of single rows, and that input then picks one for each key: (..., keys, 1).
    listed: tuple[int, ...] = ()


Streaming = Softmax | RowNorm | GridSample | MatMul  # these take an epilogue
Layer = Streaming | Attention


@dataclass(frozen=True)
class LayerKernel:
    """To a template, a record or the tuner it is like a `Kernel` with no weights and no statistics."""

    operator: Layer
    inputs: tuple[View, ...]
    epilogue: Applied
    result: View
    precision: Precision | None = None  # as a `Kernel`'s
    weights: ClassVar[None] = None
    norm: ClassVar[None] = None

    @property
    def signature(self) -> Signature:
        picks = len(self.operator.listed) if isinstance(self.operator, Attention) else 0
        names = [f"{'pick' if at >= len(self.inputs) - picks else 'input'}{at}" for at in range(len(self.inputs))]
        operands = {f"epilogue{number}": view for number, view in enumerate(self.epilogue.operands)}
        return Signature(dict(zip(names, self.inputs)) | operands, {"result": self.result})

    @property
    def views(self) -> dict[str, View]:
        return {"source": self.inputs[0], "result": self.result}

    @property
    def dtype(self) -> str:
        return self.result.dtype

    def with_views(self, change: Callable[[View], View]) -> "LayerKernel":
        epilogue = Applied(self.epilogue.expression, tuple(map(change, self.epilogue.operands)))
        return LayerKernel(
            self.operator, tuple(map(change, self.inputs)), epilogue, change(self.result), self.precision
        )

    def bare(self) -> "LayerKernel":
        return replace(self, epilogue=Applied())

    @property
    def flops(self) -> int:
        """Of its products."""
        if isinstance(self.operator, MatMul):
            return 2 * math.prod(self.result.shape) * self.inputs[0].shape[-1]
        if not isinstance(self.operator, Attention):
            return 0
        (*rows, channels), (keys, terms) = self.result.shape, self.inputs[1].shape[-2:]
        return 2 * math.prod(rows) * keys * (terms + channels)


Templated = Kernel | LayerKernel
