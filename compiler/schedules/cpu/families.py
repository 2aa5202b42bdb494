"""What several templates declare alike."""

from ...ir.kernel import Kernel
from ...target import CpuTarget
from ..layouts import along_width, is_narrow
from ..template import lanes_of
from .estimate import EstimatedTemplate
from .steps.transform import is_stem, winograd_refusal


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
