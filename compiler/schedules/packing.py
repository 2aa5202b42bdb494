"""The form in which a template reads its weights."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..ir.kernel import Kernel, Phases, arithmetic_dtype, item_bytes
from ..ir.view import View
from ..te_ops.operands import Array
from ..te_ops.stages import Axes, Expr, Stage, placeholder
from ..te_ops.toom_cook import Matrix


@dataclass(frozen=True)
class PackedFormat(abc.ABC):
    """It knows no volume, so that layers of any size, and calls with the same weights, share one packing."""

    weights: View  # as given
    phases: tuple[Phases, ...]  # which of their taps it holds
    blocking: tuple[tuple[str, int], ...]  # its axes, in the order of storage
    transform: tuple[tuple[str, Matrix], ...]  # along the taps, in the order of the passes

    @classmethod
    def of(cls, kernel: Kernel, axes: Axes, matrices: Mapping[str, Matrix] | None = None, **own: Any) -> Self:
        assert kernel.weights
        taps = tuple(Phases(axis.count, first_tap=axis.first_tap, tap_step=axis.tap_step) for axis in kernel.phases)
        return cls(kernel.weights, taps, tuple(axes.items()), tuple((matrices or {}).items()), **own)

    @abc.abstractmethod
    def schedule(self) -> Any:
        """The scheduled function from the weights as given to this form."""

    @property
    def axes(self) -> Axes:
        return dict(self.blocking)

    @property
    def dtype(self) -> str:
        return arithmetic_dtype(self.weights.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.axes.values()) * item_bytes(self.dtype)

    def placeholder(self) -> Stage:
        return placeholder("weights", self.axes, self.dtype)

    def weight(self, given: Array, filter_: Sequence[Expr], phase: Sequence[Expr], tap: Sequence[Expr]) -> Expr:
        """`filter_` is (group, output channel in the group, input channel in the group)."""
        taps = [axis.first_tap + at * axis.tap_step + own for axis, at, own in zip(self.phases, tap, phase)]
        return given[(*filter_, *taps)]
