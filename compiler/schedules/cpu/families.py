"""What several templates declare alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from ...ir.kernel import Kernel
from ...ir.layers import LayerKernel
from ...ir.operators import Convolution
from ...target import CpuTarget
from ..layouts import along_width, is_narrow
from ..template import Template, lanes_of
from .estimate import EstimatedTemplate
from .steps.panels import Panels, panels
from .steps.result import Columns
from .steps.tiling import sum_axes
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

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return self.rows + 4 <= target.registers

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return panels(kernel, self.columns(kernel, target, self.panels), sum_axes(kernel.convolution))

    @staticmethod
    def columns(kernel: Kernel, target: CpuTarget, panels: int = 1) -> Columns:
        return Columns(kernel.phase_counts, 1, kernel.convolution.filters, lanes_of(kernel, target), panels=panels)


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
