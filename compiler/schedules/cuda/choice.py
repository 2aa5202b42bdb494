"""Which template computes a kernel on a GPU, with its default knobs."""

import functools

from ...ir.kernel import Kernel
from ...ir.operators import Convolution, WeightGradient
from ...target import Target
from ..template import Template
from .cost import CostedTemplate
from .templates.direct import Direct
from .templates.elementwise import Map, Pool, Statistics
from .templates.gemm import Gemm
from .templates.gradient_direct import DirectGradient
from .templates.gradient_gemm import GemmGradient
from .templates.winograd import Winograd

TEMPLATES: tuple[type[Template], ...] = (Gemm, Winograd, Direct, GemmGradient, DirectGradient, Pool, Map, Statistics)

_WINOGRAD_CHANNELS = 8  # the least depth of a product; fewer are also a stem, whose raw intensities have a large mean
_NARROW_CHANNELS = 16  # a wider layer shares enough to gain from shared memory


@functools.lru_cache(maxsize=1024)
def choose(kernel: Kernel, target: Target, algorithm: str) -> Template:
    defaults = [template.default(kernel, target) for template in worth_trying(kernel, target, algorithm)]
    return min(defaults, key=lambda own: own.cycles(kernel, target) if isinstance(own, CostedTemplate) else 0)


def worth_trying(kernel: Kernel, target: Target, algorithm: str) -> list[type[Template]]:
    """The templates that can compute the kernel and that might be the fastest."""
    templates = [template for template in TEMPLATES if not template.refusal(kernel, target)]
    if not isinstance(kernel.operator, Convolution | WeightGradient):
        return templates
    channels, filters = kernel.convolution.group_channels, kernel.convolution.group_filters
    is_narrow = min(channels, filters) <= _NARROW_CHANNELS and channels <= 4 * _NARROW_CHANNELS
    suits: dict[type[Template], bool] = {
        Winograd: algorithm == "auto" and channels >= _WINOGRAD_CHANNELS,
        Direct: is_narrow,
        DirectGradient: is_narrow,
    }
    return [template for template in templates if suits.get(template, True)]


def gathers_statistics(kernel: Kernel, target: Target) -> bool:
    """A block's threads would have to exchange their sums, so statistics are a kernel of their own."""
    return False
