"""How a kernel sees a tensor in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .operators import Shape, in_3d


@dataclass(frozen=True)
class View:
    """Strides count elements. They leave gaps in a slice of a concatenation, and are 0 where a tensor broadcasts."""

    shape: Shape
    strides: Shape
    dtype: str

    @classmethod
    def planar(cls, shape: Sequence[int], dtype: str) -> "View":
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    @classmethod
    def channels_last(cls, shape: Sequence[int], dtype: str) -> "View":
        batch, channels, *volume = shape
        sample, *voxel, _ = cls.planar((batch, *volume, channels), dtype).strides
        return cls(tuple(shape), (sample, 1, *voxel), dtype)

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides))

    @property
    def is_channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[1] > 1 and self.strides[1] == 1

    def same_order(self, other: "View") -> bool:
        """Whether both put every element in the same place. The stride of a unit axis says nothing."""
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides))

    def offset(self, index: Sequence[Any]) -> Any:
        return sum(
            at * step for at, size, step in zip(index, self.shape, self.strides, strict=True) if size > 1 and step
        )

    def broadcast_to(self, shape: Shape) -> "View":
        strides = tuple(step if size > 1 else 0 for size, step in zip(self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def in_5d(self) -> "View":
        """As (N, C, D, H, W). A matrix is one sample of one channel, so that its rows are the width."""
        lead = 2 if len(self.shape) > 2 else 0
        shape = (self.shape[:lead] or (1, 1)) + in_3d(self.shape[lead:])
        strides = (self.strides[:lead] or (0, 0)) + in_3d(self.strides[lead:], 0)
        return replace(self, shape=shape, strides=strides)
