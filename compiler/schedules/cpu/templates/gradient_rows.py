"""The weight gradient by Winograd's algorithm along depth, height or both, and as a direct sum along the rest.

The other taps stay rows of the product, so a stem fills a register tile, and little is spent on transforms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....target import CpuTarget
from ....te_ops.stages import VOXEL
from ..steps.transform import is_stem, plane_refusal, plane_tiles
from .gradient_direct import DirectGradient


@dataclass(frozen=True, kw_only=True)
class RowGradient(DirectGradient):
    name = "row_gradient"
    is_direct = False

    tile: tuple[int, ...]  # along D and H; where it is over 1, it takes the place of the box

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        return plane_refusal(kernel)

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        """Where transforming every axis is too coarse, or saves little since a phase of the stride has one tap."""
        axes = zip(kernel.convolution.kernel, kernel.convolution.stride)
        return is_stem(kernel.convolution) or any(stride > 1 and taps < 2 * stride for taps, stride in axes)

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return {**super().space(kernel, target), "tile": _tiles(kernel)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        starts = (cls(cls.usual_box(kernel, target), 1, 1, 1, 1, tile=tile) for tile in _tiles(kernel))
        return cls.best((knobs.improved(kernel, target) for knobs in starts), kernel, target)

    @property
    def transformed(self) -> dict[str, int]:
        return {axis: size for axis, size in zip(VOXEL, self.tile) if size > 1}


def _tiles(kernel: Kernel) -> list[tuple[int, ...]]:
    """A larger one would amplify the rounding of sums as long as a box's, and a stem's large mean."""
    return [tile for tile in plane_tiles(kernel.convolution) if max(tile) == 2]
