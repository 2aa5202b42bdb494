"""The frozen description of one kernel: an operator, what is fused around it, and its layouts."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from .operators import Convolution, Elementwise, InstanceNorm, Pooling, WeightGradient
from .view import View


@dataclass(frozen=True)
class Applied:
    """A fused elementwise operator. Its operand is broadcast to the tensor that it applies to."""

    operator: Elementwise
    operand: View | None = None


@dataclass(frozen=True)
class Phases:
    """Along one axis, the outputs of a transposed convolution that one stride-1 convolution gives.

    Its output q of phase p lands at `start + q * step + p`, and its tap j is the weights' tap
    `first_tap + j * tap_step + p`. The defaults describe an ordinary convolution.
    """

    count: int = 1
    start: int = 0
    step: int = 1
    first_tap: int = 0
    tap_step: int = 1


@dataclass(frozen=True)
class Copy:
    """The source as it is, for the epilogue to work on. With no source it is zeros."""


@dataclass(frozen=True)
class Moments:
    """No result: only the statistics of the source, for the kernel's norm."""


KernelOperator = Convolution | WeightGradient | Pooling | Copy | Moments


@dataclass(frozen=True)
class Kernel:
    """Views are 5D.

    It reads the source, the packed weights or the gradient, the operands of the prologue and of the epilogue, and the
    norm's scale and bias. It writes the result, then the norm's (N, C) terms of `(result - mean) * factor + shift`.
    """

    operator: KernelOperator
    source: View | None
    result: View | None
    weights: View | None = None  # as given, but seen as (groups, filters, channels, D, H, W)
    prologue: tuple[Applied, ...] = ()
    epilogue: tuple[Applied, ...] = ()
    norm: InstanceNorm | None = None  # whose statistics are gathered on the way
    phases: tuple[Phases, ...] = (Phases(),) * 3
    gradient: View | None = None  # of the convolution's output, for a weight gradient
    constant_weights: bool = True  # if not, they are packed on every call, and their size counts
    blind_filter: bool = False  # a filter has next to no weight on the border taps, so only a plain sum keeps it level

    @property
    def convolution(self) -> Convolution:
        convolution = self.operator.convolution if isinstance(self.operator, WeightGradient) else self.operator
        assert isinstance(convolution, Convolution)
        return convolution

    @property
    def pooling(self) -> Pooling:
        assert isinstance(self.operator, Pooling)
        return self.operator

    @property
    def flops(self) -> int:
        """Of the plain formula, where there is a useful count."""
        return (
            self.convolution.flops * self.phase_count if isinstance(self.operator, Convolution | WeightGradient) else 0
        )

    @functools.cached_property
    def is_level(self) -> bool:
        """Whether a constant input gives a constant channel. All of that channel's voxels then need the same bits,
        since a norm would find no variance but their rounding, and scale that up."""
        return not any(map(any, self.convolution.border_taps))

    @property
    def dtype(self) -> str:
        view = self.result or self.source
        assert view
        return view.dtype

    @property
    def phase_count(self) -> int:
        return math.prod(axis.count for axis in self.phases)

    @property
    def views(self) -> dict[str, View]:
        """Those of the operator itself, by field."""
        return {name: value for name, value in vars(self).items() if isinstance(value, View)}

    def bare(self) -> "Kernel":
        """The operator with nothing fused around it, on whole tensors in the same layouts."""
        whole: dict[str, Any] = {
            name: (View.channels_last if own.is_channels_last else View.planar)(own.shape, own.dtype)
            for name, own in self.views.items()
        }
        return replace(self, prologue=(), epilogue=(), norm=None, blind_filter=False, **whole)

    def flattened(self) -> "Kernel":
        """With the whole volume as one row, if voxels are independent of each other and evenly spaced."""
        operator = self.operator
        if isinstance(operator, Pooling | WeightGradient) or self.phases != Kernel.phases:
            return self
        if isinstance(operator, Convolution):
            if {*operator.kernel, *operator.stride} != {1} or any(operator.before + operator.after):
                return self
            operator = replace(operator, volume=(1, 1, math.prod(operator.volume)))
        views = [self.source, self.result, *(step.operand for step in self.prologue + self.epilogue)]
        rows = {view: _as_row(view) for view in views if view}
        if not all(rows.values()):
            return self

        def in_rows(steps: tuple[Applied, ...]) -> tuple[Applied, ...]:
            return tuple(replace(step, operand=step.operand and rows[step.operand]) for step in steps)

        return replace(
            self,
            operator=operator,
            source=self.source and rows[self.source],
            result=self.result and rows[self.result],
            prologue=in_rows(self.prologue),
            epilogue=in_rows(self.epilogue),
        )


def _as_row(view: View) -> View | None:
    volume, strides = view.shape[2:], view.strides[2:]
    step = next((stride for size, stride in zip(volume[::-1], strides[::-1]) if size > 1), 1)
    even = View(volume, tuple(step * stride for stride in View.planar(volume, view.dtype).strides), view.dtype)
    if not even.same_order(View(volume, strides, view.dtype)):
        return None
    return View((*view.shape[:2], 1, 1, math.prod(volume)), (*view.strides[:2], 0, 0, step), view.dtype)
