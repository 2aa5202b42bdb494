"""Arrays as the job's kernels see them, in the memory of any device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._arrays import Array


@dataclass(frozen=True)
class Box:
    """Strides count elements. Nothing on the host reads the address, which may be a GPU's."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_bytes: int = 4
    owner: Any = None  # keeps the memory

    @classmethod
    def of(cls, array: Array) -> "Box":
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return cls(array.ctypes.data, array.shape, strides, array.itemsize, array)

    @classmethod
    def dense(cls, address: int, shape: Sequence[int], item_bytes: int = 4, owner: Any = None) -> "Box":
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return cls(address, tuple(shape), tuple(strides), item_bytes, owner)

    def __getitem__(self, sides: int | slice | Sequence[int | slice]) -> "Box":
        """As in NumPy, for the first axes."""
        sides = sides if isinstance(sides, Sequence) else [sides]
        offset, shape, strides = 0, [], []
        for side, size, stride in zip(sides, self.shape, self.strides):
            kept = range(size)[side]
            offset += stride * (kept if isinstance(kept, int) else kept.start)
            if isinstance(kept, range):
                shape.append(len(kept))
                strides.append(stride * kept.step)
        rest = slice(len(sides), None)
        address = self.address + offset * self.item_bytes
        return Box(address, (*shape, *self.shape[rest]), (*strides, *self.strides[rest]), self.item_bytes, self.owner)

    def turned(self, order: Sequence[int]) -> "Box":
        """With its first axes in this order."""
        axes = [*order, *range(len(order), len(self.shape))]
        return replace(self, shape=tuple(self.shape[n] for n in axes), strides=tuple(self.strides[n] for n in axes))

    def flipped(self, axes: Sequence[int]) -> "Box":
        return self[[slice(None, None, -1 if axis in axes else 1) for axis in range(len(self.shape))]]

    def words(self, axes: int) -> tuple[int, ...]:
        """The arguments of a kernel that takes the strides of so many axes."""
        return self.address, *self.strides[:axes]


def outermost_first(strides: Sequence[int], shape: Sequence[int]) -> list[int]:
    """The order of the axes in memory."""
    return sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
