"""How a kernel sees a tensor in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .operators import Permute, Reshape, Shape, in_3d
from .sizes import is_open, magnitude

Order = tuple[int, ...]  # a layout: a tensor's axes, from the outermost in memory to the contiguous one
CHANNELS, WIDTH = 1, -1


def order_along(axis: int, rank: int) -> Order:
    """Row-major but for that axis, which is contiguous."""
    return (*range(axis), *range(axis + 1, rank), axis) if 0 <= axis < rank else tuple(range(rank))


@dataclass(frozen=True)
class View:
    """Strides count elements. They leave gaps in a slice of a concatenation, and are 0 where a tensor broadcasts."""

    shape: Shape
    strides: Shape
    dtype: str

    @classmethod
    def in_order(cls, shape: Sequence[int], order: Order, dtype: str) -> "View":
        sizes = [shape[axis] for axis in order]
        return cls(tuple(shape), tuple(math.prod(sizes[order.index(axis) + 1 :]) for axis in range(len(shape))), dtype)

    @classmethod
    def planar(cls, shape: Sequence[int], dtype: str) -> "View":
        return cls.in_order(shape, order_along(WIDTH, len(shape)), dtype)

    @classmethod
    def channels_last(cls, shape: Sequence[int], dtype: str) -> "View":
        return cls.in_order(shape, order_along(CHANNELS, len(shape)), dtype)

    @property
    def order(self) -> Order:
        """Of a view with no gaps. A unit axis could be anywhere, so the two usual layouts come first."""
        usual = (order_along(axis, len(self.shape)) for axis in (WIDTH, CHANNELS))
        keys = [(size not in (0, 1), -magnitude(stride)) for size, stride in zip(self.shape, self.strides)]
        other = tuple(sorted(range(len(keys)), key=keys.__getitem__))
        return next((order for order in usual if self.has_order(order)), other)

    @property
    def innermost(self) -> int | None:
        """The axis whose neighbours are nearest."""
        axes = [axis for axis, size in enumerate(self.shape) if size not in (0, 1)]
        return min(axes, key=lambda axis: magnitude(self.strides[axis]), default=None)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides))

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[1] not in (0, 1) and self.strides[1] == 1

    def same_order(self, other: "View") -> bool:
        """Whether both put every element in the same place. The stride of a unit axis says nothing."""
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides))

    def has_order(self, order: Order) -> bool:
        return self.same_order(View.in_order(self.shape, order, self.dtype))

    def seen_through(self, operator: Permute | Reshape, shape: Shape) -> "View | None":
        """The same memory as the operator's output, which has that shape, if any strides describe it."""
        if isinstance(operator, Permute):
            return View(shape, operator.of(self.strides), self.dtype)
        if is_open((self, shape)):
            return self._reshaped_at_any_size(shape)
        unread = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        try:
            return View(shape, unread.reshape(shape, copy=False).strides, self.dtype)
        except ValueError:
            return None

    def _reshaped_at_any_size(self, shape: Shape) -> "View | None":
        """Each run of evenly spaced axes must become whole axes. The outermost run has what the others leave."""
        runs: list[tuple[int, int]] = []  # the elements of each, and their spacing
        for size, stride in (axis for axis in zip(self.shape, self.strides) if axis[0] != 1):
            joins = runs and runs[-1][1] == size * stride
            runs.append(((runs.pop()[0] if joins else 1) * size, stride))
        strides, taken = [], 1
        for size in reversed(shape):
            strides.append(taken * (runs[-1][1] if runs else 1))
            taken *= size
            if len(runs) > 1 and taken == runs[-1][0]:
                runs, taken = runs[:-1], 1
        return None if len(runs) > 1 else View(shape, tuple(strides[::-1]), self.dtype)

    def offset(self, index: Sequence[Any]) -> Any:
        axes = zip(index, self.shape, self.strides, strict=True)
        return sum(at * step for at, size, step in axes if size not in (0, 1) and step)

    def broadcast_to(self, shape: Shape) -> "View":
        strides = tuple(0 if size in (0, 1) else step for size, step in zip(self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def grouped(self, groups: Sequence[Sequence[int]]) -> "View":
        """Each group of axes, which must be evenly spaced, becomes one axis. An empty one becomes a unit axis."""
        shape = tuple(math.prod(self.shape[axis] for axis in group) for group in groups)
        return replace(self, shape=shape, strides=tuple(self.strides[group[-1]] if group else 0 for group in groups))

    def in_5d(self) -> "View":
        """As (N, C, D, H, W). A matrix is one sample of one channel, so that its rows are the width."""
        lead = 2 if len(self.shape) > 2 else 0
        shape = (self.shape[:lead] or (1, 1)) + in_3d(self.shape[lead:])
        strides = (self.strides[:lead] or (0, 0)) + in_3d(self.strides[lead:], 0)
        return replace(self, shape=shape, strides=strides)


def even_runs(views: Sequence[View], without: int) -> list[list[int]]:
    """The other axes in the first view's order, joined where all views space them evenly."""
    shape, runs = views[0].shape, list[list[int]]()
    axes = (axis for axis, size in enumerate(shape) if axis != without and size != 1)
    for axis in sorted(axes, key=lambda axis: -magnitude(views[0].strides[axis])):
        if runs and all(view.strides[runs[-1][-1]] == view.strides[axis] * shape[axis] for view in views):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs or [[]]
