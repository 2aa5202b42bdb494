"""Along which axis a convolution fills its vectors."""

from ....ir.kernel import Kernel
from ....target import CpuTarget
from ...layouts import is_narrow
from ...template import lanes_of


def has_few_filters(kernel: Kernel, target: CpuTarget) -> bool:
    return kernel.convolution.group_filters < lanes_of(kernel, target)


def is_lane_wise(kernel: Kernel, target: CpuTarget) -> bool:
    """Whether the lanes of a vector may each be a filter with inputs of its own."""
    return kernel.convolution.groups > 1 and kernel.convolution.group_channels <= lanes_of(kernel, target)


def is_planar(kernel: Kernel, target: CpuTarget) -> bool:
    """Whether the lanes should run along the width."""
    assert kernel.source and kernel.result
    return not kernel.source.is_channels_last and (is_narrow(kernel, target) or not kernel.result.is_channels_last)
