"""What several templates declare alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from ...ir.kernel import Kernel, item_bytes
from ...ir.layers import LayerKernel
from ...ir.operators import Convolution
from ...ir.sizes import is_open
from ...prices import Work
from ...target import CpuTarget
from ..layouts import along_width, is_narrow
from ..packing import PackedFormat
from ..template import Template, ceil_div, lanes_of
from .estimate import EstimatedTemplate
from .size_range import for_nearby_sizes
from .steps.panels import panels
from .steps.product import has_dots
from .steps.result import Columns
from .steps.tap_pairs import pair_axes, tap_pairs
from .steps.tiling import Tiling, box_axes, slab_voxels, sum_axes
from .steps.transform import is_stem, winograd_refusal


class OfLayer(Template[CpuTarget, LayerKernel]):
    """It has no rival and no estimate. Every knob has a default, and the schedule fits it to the shape."""

    choices: ClassVar[dict[str, Sequence[Any]]]

    @classmethod
    def space(cls, kernel: LayerKernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        return dict(cls.choices)

    @classmethod
    def default(cls, kernel: LayerKernel, target: CpuTarget) -> Self:
        return cls()


class Transforming(EstimatedTemplate):
    """By Winograd's algorithm."""

    is_direct = False

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        return winograd_refusal(kernel)

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        return not is_stem(kernel.convolution) and super().suits(kernel, target)

    def fits_one_size(self, kernel: Kernel) -> bool:
        """Large tiles make a small volume wait for the weights, and small ones leave a large volume more work."""
        return bool(kernel.weights) and is_open(kernel.convolution.volume)

    def for_open_sizes(self, kernel: Kernel, target: CpuTarget) -> Template:
        return for_nearby_sizes([self], kernel, target)


class LaneWise(EstimatedTemplate):
    """Each lane is a filter with inputs of its own."""

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        return kernel.convolution.groups > 1 and kernel.convolution.group_channels <= lanes_of(kernel, target)

    @classmethod
    def precedence(cls, kernel: Kernel, target: CpuTarget) -> int:
        return 1 if kernel.convolution.group_filters < lanes_of(kernel, target) else -1


@dataclass(frozen=True)
class Sliding(LaneWise):
    """The convolution itself, for a strip of neighbours along the width at a time."""

    computes = Convolution
    gathers_statistics = True

    box: tuple[int, ...]  # outputs of one task
    rows: int  # neighbours along the width that accumulate at once, and share their loads
    panels: int  # vectors of channels in one task
    ahead: bool = True  # prefetch the next inputs and results
    # Two rows of taps share a dot product. A vector is then two registers, whose bfloat16s are one load.
    paired: bool = field(default=False, kw_only=True)

    @property
    def registers(self) -> int:
        """Those of one vector."""
        return 1 + self.paired

    @classmethod
    def pairings(cls, kernel: Kernel, target: CpuTarget) -> tuple[bool, ...]:
        """The choices for `paired`."""
        convolution = kernel.convolution
        is_plain = convolution.group_channels == convolution.group_filters == 1
        has_pairs = math.prod(convolution.kernel[:2]) > 1 and convolution.filters >= 2 * lanes_of(kernel, target)
        return (False, True) if has_dots(kernel, target) and is_plain and has_pairs else (False,)

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        fits = self.rows * self.registers + 4 <= target.registers
        return fits and (not self.paired or True in self.pairings(kernel, target))

    def multiplications(self, convolution: Convolution) -> int:
        """The instructions that give one vector of outputs."""
        return self.registers * math.prod((pair_axes if self.paired else sum_axes)(convolution).values())

    def fetching(self, kernel: Kernel, target: CpuTarget, boxes: Sequence[Tiling]) -> Work:
        """Bringing the source into the slabs. Half of what the halos and the parts read again is waited for."""
        assert kernel.source
        columns, stored = self.columns(kernel, target), item_bytes(kernel.source.dtype)
        whole = math.prod(kernel.source.shape) * stored / target.l3_bytes_per_cycle
        if self.paired:  # its slabs are small enough for all of that to be prefetched
            return Work(streamed=whole)
        voxels = math.prod(box_axes(kernel.convolution, boxes).values()) * slab_voxels(boxes)
        voxel = kernel.source.shape[1] * stored + 2 * target.vector_bytes * columns.parts * (columns.parts > 1)
        return Work(streamed=whole, awaited=0.5 * max(0, voxels * voxel / target.l3_bytes_per_cycle - 0.7 * whole))

    def surplus(self, kernel: Kernel, target: CpuTarget) -> Work:
        """Finishing the registers that are computed twice only because a vector has two."""
        registers = self.registers * self.vector_count(kernel, target, self.paired) - self.vector_count(kernel, target)
        voxels = kernel.convolution.batch * math.prod(kernel.convolution.out_volume)
        return Work(multiply_adds=registers * voxels * (2 + 2 * len(kernel.epilogue) + 4 * bool(kernel.norm)))

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> PackedFormat:
        columns = self.columns(kernel, target)
        return tap_pairs(kernel, columns) if self.paired else panels(kernel, columns, sum_axes(kernel.convolution))

    def columns(self, kernel: Kernel, target: CpuTarget) -> Columns:
        widest = self.registers * lanes_of(kernel, target)
        return Columns(kernel.phase_counts, 1, kernel.convolution.filters, widest, panels=self.panels)

    @staticmethod
    def vector_count(kernel: Kernel, target: CpuTarget, paired: bool = False) -> int:
        return ceil_div(kernel.convolution.filters, lanes_of(kernel, target) << paired) * kernel.phase_count


class AlongWidth(EstimatedTemplate):
    """Its lanes run along the width. It gathers no statistics, in which its overlapping vectors would count twice."""

    layouts = staticmethod(along_width)

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        assert kernel.source and kernel.result
        return not kernel.source.is_channels_last and (is_narrow(kernel, target) or not kernel.result.is_channels_last)

    @classmethod
    def precedence(cls, kernel: Kernel, target: CpuTarget) -> int:
        return 2
