"""Along which axis a convolution fills its vectors."""

from ....ir.kernel import Kernel
from ....target import CpuTarget
from ...template import lanes_of


def has_few_filters(kernel: Kernel, target: CpuTarget) -> bool:
    return kernel.convolution.group_filters < lanes_of(kernel, target)


def is_lane_wise(kernel: Kernel, target: CpuTarget) -> bool:
    """Whether the lanes of a vector may each be a filter with inputs of its own."""
    return kernel.convolution.groups > 1 and kernel.convolution.group_channels <= lanes_of(kernel, target)


def is_planar(kernel: Kernel, target: CpuTarget) -> bool:
    """Whether the lanes should run along the width."""
    assert kernel.source and kernel.result
    is_narrow = 2 * kernel.convolution.filters <= lanes_of(kernel, target)
    return not kernel.source.is_channels_last and (is_narrow or not kernel.result.is_channels_last)
