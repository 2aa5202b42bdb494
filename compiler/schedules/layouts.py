"""The layouts that templates of any back end ask for: by argument, the axis that should be contiguous."""

import math

from ..ir.kernel import Kernel, arithmetic_dtype, item_bytes
from ..ir.sizes import typical
from ..ir.view import CHANNELS, WIDTH, View
from ..target import Device

Layouts = dict[str, int] | None


def is_wide(view: View, target: Device) -> bool:
    """Whether its channels fill a vector."""
    return typical(view.shape[1]) * item_bytes(arithmetic_dtype(view.dtype)) >= target.vector_bytes


def is_narrow(kernel: Kernel, target: Device) -> bool:
    """Whether its filters fill half a vector at most."""
    return 2 * kernel.convolution.filters * item_bytes(arithmetic_dtype(kernel.dtype)) <= target.vector_bytes


def along_width(kernel: Kernel, target: Device) -> Layouts:
    """For few filters, and for a depthwise layer between two planar tensors."""
    assert kernel.source and kernel.result
    if is_narrow(kernel, target):
        return {"source": WIDTH} if _is_worth_a_copy(kernel, target) else {}
    stays_planar = is_wide(kernel.result, target) and not kernel.result.is_channels_last
    return {} if stays_planar and kernel.convolution.group_filters == 1 and not kernel.source.is_channels_last else None


def along_channels(kernel: Kernel, target: Device) -> Layouts:
    """A transposing copy of the result is several times faster than storing a lane at a time."""
    assert kernel.source and kernel.result
    if kernel.gradient:
        wide = {name: CHANNELS for name in ("source", "gradient") if is_wide(kernel.views[name], target)}
        return wide | {"result": WIDTH}
    wanted = {"source": CHANNELS} if _is_worth_a_copy(kernel, target) else {}
    reads_channels = bool(wanted) or kernel.source.is_channels_last
    return wanted | ({"result": CHANNELS} if reads_channels and is_wide(kernel.result, target) else {})


def as_the_source(kernel: Kernel, target: Device) -> Layouts:
    assert kernel.source
    return None if kernel.source.is_channels_last else {"result": WIDTH}


def _is_worth_a_copy(kernel: Kernel, target: Device) -> bool:
    """With one tap, each element of the source is read once in any case."""
    assert kernel.source
    return is_wide(kernel.source, target) and math.prod(kernel.convolution.kernel) > 1
