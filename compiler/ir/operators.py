"""Frozen descriptions of the operators. They own validation and shape arithmetic.

Volumes are (D, H, W). An operator in 1D or 2D has leading unit axes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

from voxc_runtime import ArgumentError

from .sizes import Size, bounds, is_open, larger, smaller, typical

Shape = tuple[int, ...]
Extension = Literal["reflect", "edge", "wrap"]  # as in ONNX's Pad


def in_3d(values: Sequence[int], fill: int = 1) -> Shape:
    """One value for each of D, H and W, from those of a 1D, 2D or 3D operator."""
    return (fill,) * (3 - len(values)) + tuple(own if isinstance(own, Size) else int(own) for own in values)


def _has_empty_axis(sizes: Shape) -> bool:
    """That an open axis is not empty is a requirement, which each call checks."""
    return any(size < 1 for size in sizes if not isinstance(size, Size))


@dataclass(frozen=True, kw_only=True)
class Window:
    """A window that slides over a volume."""

    batch: int
    channels: int
    volume: Shape
    kernel: Shape
    stride: Shape = (1, 1, 1)
    dilation: Shape = (1, 1, 1)
    before: Shape = (0, 0, 0)  # padding
    after: Shape = (0, 0, 0)

    def __post_init__(self) -> None:
        for name in ("volume", "kernel", "stride", "dilation"):
            if _has_empty_axis(getattr(self, name)):
                raise self.error(f"{name} must be at least 1 on every axis")
        if self.channels < 1:
            raise self.error("the input must have at least one channel")
        self.validate()
        if _has_empty_axis(self.out_volume):
            raise self.error(
                f"the output would be {typical(self.out_volume)}; use a larger input or change the padding"
            )

    def validate(self) -> None:
        """Checks that are particular to a kind of window."""

    def error(self, problem: str) -> ArgumentError:
        settings = ", ".join(f"{own.name}={typical(getattr(self, own.name))}" for own in fields(self) if own.repr)
        return ArgumentError(f"{problem} ({settings})")

    @functools.cached_property
    def reach(self) -> Shape:
        """The size of the dilated kernel."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation))

    @functools.cached_property
    def out_volume(self) -> Shape:
        axes = zip(self.volume, self.before, self.after, self.reach, self.stride)
        return tuple((size + before + after - reach) // stride + 1 for size, before, after, reach, stride in axes)

    @property
    def border_taps(self) -> list[list[bool]]:
        """Along each axis, which taps read the padding for some outputs and the volume for others.

        Of an open axis, those that do at every size but the shortest.
        """

        def varies(first: int, outputs: int, stride: int, size: int) -> bool:
            if is_open((first, outputs, size)):
                return bounds(first)[1] < 0 or bounds(first + (outputs - 1) * stride - size)[0] >= 0
            skipped = max(-(first // stride), 0)
            return 0 < len(range(first + skipped * stride, min(first + outputs * stride, size), stride)) < outputs

        axes = zip(self.kernel, self.dilation, self.before, self.out_volume, self.stride, self.volume)
        return [[varies(tap * gap - before, *rest) for tap in range(taps)] for taps, gap, before, *rest in axes]

    @property
    def edges(self) -> list[int | None]:
        """Along each axis the last input, unless some output reads the padding after it.

        A ragged tile may repeat it. Zeros there would reach the tile's true outputs as rounding.
        """
        axes = zip(self.volume, self.out_volume, self.stride, self.reach, self.before)
        ends = ((size, (outputs - 1) * stride + reach - before) for size, outputs, stride, reach, before in axes)
        return [None if bounds(end - size)[0] > 0 else larger(size, end) - 1 for size, end in ends]

    @property
    def input_shape(self) -> Shape:
        return (self.batch, self.channels, *self.volume)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.channels, *self.out_volume)


@dataclass(frozen=True, kw_only=True)
class Convolution(Window):
    """Inputs: the volume and the weights. A bias is an `Elementwise` that follows."""

    filters: int  # output channels
    groups: int = 1
    padding_mode: Literal["zeros"] | Extension = "zeros"  # a template takes the others if it `extends_padding`

    def validate(self) -> None:
        if self.groups < 1 or self.channels % self.groups or self.filters % self.groups:
            raise self.error("groups must divide both the input and the output channels")
        if self.filters < 1:
            raise self.error("the output must have at least one channel")

    @property
    def border_taps(self) -> list[list[bool]]:
        """Padding that comes from the volume itself makes no border."""
        return [[varies and self.padding_mode == "zeros" for varies in axis] for axis in super().border_taps]

    @property
    def is_pointwise(self) -> bool:
        """Whether it is one matrix, applied at every voxel."""
        return {*self.kernel, *self.stride, self.groups} == {1} and {*self.before, *self.after} == {0}

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def weight_shape(self) -> Shape:
        return (self.filters, self.group_channels, *self.kernel)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.filters, *self.out_volume)

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.out_volume) * math.prod(self.weight_shape)


@dataclass(frozen=True, kw_only=True)
class TransposedConvolution(Convolution):
    """Its padding crops the output. Output padding is subtracted from `after`, which may then be negative."""

    apart: bool = field(default=False, repr=False)  # each phase of the output has a kernel of its own

    @functools.cached_property
    def out_volume(self) -> Shape:
        axes = zip(self.volume, self.before, self.after, self.reach, self.stride)
        return tuple((size - 1) * stride + reach - before - after for size, before, after, reach, stride in axes)

    @property
    def weight_shape(self) -> Shape:
        return (self.channels, self.group_filters, *self.kernel)

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.volume) * math.prod(self.weight_shape)


@dataclass(frozen=True)
class WeightGradient:
    """Inputs: the convolution's input and the gradient of its output. The output has the shape of its weights.

    A transposed convolution's is that of the convolution that it transposes, with the two inputs swapped.
    """

    convolution: Convolution


@dataclass(frozen=True, kw_only=True)
class Pooling(Window):
    """Input: the volume. Under `ceil_mode` the last window starts inside the input or its leading padding."""

    kind: Literal["max", "average"]
    ceil_mode: bool = False
    count_padding: bool = False  # in an average's divisor; what overhangs the padding never counts

    @functools.cached_property
    def out_volume(self) -> Shape:
        if not self.ceil_mode:
            return super().out_volume
        sizes = []
        for size, before, after, reach, stride in zip(self.volume, self.before, self.after, self.reach, self.stride):
            last = -((reach - size - before - after) // stride)
            starts_inside = 1 if after + stride <= reach else smaller(larger(size + before - last * stride, 0), 1)
            sizes.append(last + starts_inside)
        return tuple(sizes)


@dataclass(frozen=True)
class Norm:
    """Inputs: (N, C, ...), a scale and a bias of shape (C,) and, if `running`, a mean and a variance of that shape.

    Outputs: the result and, for training, the mean and the variance that it used, as float64 of shape `sets`.
    """

    epsilon: float
    groups: int | None = None  # of neighbouring channels that share their statistics; None where each has its own
    over_batch: bool = False  # the samples share them too
    running: bool = False  # they are given, and so have no gradient
    slope: float | None = None  # in training, of a leaky ReLU that follows; 0 is a plain one

    def sets(self, shape: Shape) -> Shape:
        """How many statistics there are, along the samples and along the channels."""
        return 1 if self.over_batch else shape[0], self.groups or shape[1]


@dataclass(frozen=True)
class NormGradients:
    """Inputs: the norm's input, the gradient of its result, its mean, its variance, its scale and its bias."""

    norm: Norm
    wanted: tuple[bool, bool, bool]  # as outputs: the gradients of the input, the scale and the bias


@dataclass(frozen=True)
class Statistics:
    """Inputs: those of the norm. Outputs: the (N, C, 1, ...) terms of `(input - mean) * factor + shift`."""

    norm: Norm


@dataclass(frozen=True)
class Concat:
    """Inputs: any number of non-empty tensors of rank 5 or less."""

    axis: int  # not negative


@dataclass(frozen=True)
class Part:
    """A box of its input, as a view. That has gaps, so only what takes any strides may read it."""

    starts: Shape


@dataclass(frozen=True)
class Reshape:
    """Input: a tensor of any rank. The output has the same elements in row-major order."""


@dataclass(frozen=True)
class Permute:
    axes: tuple[int, ...]  # of the input, in the order that the output has them

    @property
    def inverse(self) -> "Permute":
        return Permute(tuple(map(self.axes.index, range(len(self.axes)))))

    def of(self, values: Sequence[int]) -> Shape:
        return tuple(values[axis] for axis in self.axes)
