"""Operators that have a formula in `te_ops` and no template. The output's shape is the node's."""

from dataclasses import dataclass
from typing import Literal

from .operators import Extension, Pooling, Shape, Window


class Formula:
    """Its inputs may each have a dtype of their own."""


@dataclass(frozen=True)
class Zeros(Formula):
    """No inputs."""


@dataclass(frozen=True)
class Pad(Formula):
    """Inputs: a tensor, and a scalar that goes around it."""

    before: Shape  # on each axis


@dataclass(frozen=True)
class Extend(Formula):
    """Input: a tensor, which is padded with elements of its own. It is reflected once at most."""

    before: Shape  # on each axis
    mode: Extension


@dataclass(frozen=True)
class Slice(Formula):
    """Input: a tensor. The output has evenly spaced elements of it."""

    starts: Shape
    steps: Shape  # 1 along a unit axis of the output


@dataclass(frozen=True)
class Roll(Formula):
    """Input: a tensor. The output starts `shift` elements along an axis of it, and wraps around."""

    axis: int
    shift: int


@dataclass(frozen=True)
class InRange(Formula):
    """Input: int64 indices. Output: the same from 0 on. One that is out of range is clamped, and fails the call."""

    sizes: Shape  # one for all the indices, or one for each place along their last axis
    from_end: bool = True  # a negative index counts from the end


@dataclass(frozen=True)
class AnyOutside(Formula):
    """Input: indices. Output: one int32, which is 1 if any of them is out of range, and else 0."""

    limits: InRange


@dataclass(frozen=True)
class GridSample(Formula):
    """Inputs: (N, C, ...), and coordinates of (N, points, axes), the last axis first. Output: (N, C, points)."""

    is_nearest: bool  # or else linear
    padding: Literal["zeros", "border", "reflection"]
    align_corners: bool

    @property
    def taps(self) -> int:
        """Along each axis."""
        return 1 if self.is_nearest else 2


@dataclass(frozen=True)
class Linear(Formula):
    """Inputs: (rows, terms), weights of (features, terms), and perhaps a bias of (features,)."""


@dataclass(frozen=True)
class ScaledSum(Formula):
    """Inputs: a tensor, a float64 scale of shape (1,), and perhaps a tensor to add their product to."""


@dataclass(frozen=True)
class ChannelSums(Formula):
    """Input: (N, C, ...). Output: (C,)."""


@dataclass(frozen=True)
class Vol2Col(Formula):
    """Input: a volume. Output: (N, C, taps..., windows...)."""

    window: Window


@dataclass(frozen=True)
class Col2Vol(Formula):
    """The adjoint of `Vol2Col`."""

    window: Window


@dataclass(frozen=True)
class MaxIndices(Formula):
    """Inputs: a volume, and its maxima. Output: where in its channel each lies."""

    window: Pooling


@dataclass(frozen=True)
class MaxGradient(Formula):
    """Inputs: the gradient of the maxima, and their indices."""

    window: Pooling


@dataclass(frozen=True)
class Unpool(Formula):
    """As `MaxGradient`, for indices that may point anywhere in their channel. All three tensors are flat."""

    planes: Shape  # (N, C)
    channels_last: tuple[bool, ...]  # of each tensor, the output first
    is_checked: bool  # the indices are the caller's, and one that is out of range fails the call


@dataclass(frozen=True)
class DividedSums(Formula):
    """Average pooling with a divisor of its own."""

    window: Pooling
    divisor: int


@dataclass(frozen=True)
class AverageGradient(Formula):
    window: Pooling
    divisor: int | None


@dataclass(frozen=True)
class AdaptiveAverage(Formula):
    """With windows that follow from the two shapes, as in PyTorch."""


@dataclass(frozen=True)
class AdaptiveAverageGradient(Formula):
    """Input: the gradient of the averages."""
