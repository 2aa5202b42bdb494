"""Which template computes a kernel, with its default knobs."""

import functools
import math

from ...ir.kernel import Kernel
from ...ir.operators import Convolution, WeightGradient
from ...target import Target
from ..template import EstimatedTemplate, Template, element_bytes, lanes_of
from .steps.transform import is_stem
from .templates.depthwise import Depthwise
from .templates.direct import Direct
from .templates.elementwise import Map
from .templates.gradient_depthwise import DepthwiseGradient
from .templates.gradient_direct import DirectGradient
from .templates.gradient_winograd import WinogradGradient
from .templates.planar import Planar
from .templates.planar_winograd import PlanarWinograd
from .templates.pooling import Pool
from .templates.row_winograd import RowWinograd
from .templates.staged_winograd import StagedWinograd
from .templates.statistics import Statistics
from .templates.winograd import Winograd

TEMPLATES: tuple[type[Template], ...] = (
    *(Winograd, StagedWinograd, RowWinograd, Direct, Depthwise, Planar, PlanarWinograd),
    *(WinogradGradient, DirectGradient, DepthwiseGradient),
    *(Pool, Map, Statistics),
)

_STAGED_CACHES = 4  # a larger volume gains nothing from passes of its own, and would need several times its memory
_PLANAR = (Planar, PlanarWinograd)


@functools.lru_cache(maxsize=1024)
def choose(kernel: Kernel, target: Target, algorithm: str) -> Template:
    templates = worth_trying(kernel, target, algorithm)
    if len(templates) > 1:
        # The estimates leave out the cost of gathering lanes, so the layout decides first.
        planar: list[type[Template]] = [template for template in templates if template in _PLANAR]
        lane_wise: list[type[Template]] = [
            template for template in templates if template in (Depthwise, DepthwiseGradient)
        ]
        others = [template for template in templates if template not in planar + lane_wise]
        has_few_filters = kernel.convolution.group_filters < lanes_of(kernel, target)
        if planar and not has_few_filters:
            planar += [template for template in others if template is RowWinograd]  # its estimate counts the scatter
        templates = planar or (lane_wise if lane_wise and has_few_filters else others)
    defaults = [template.default(kernel, target) for template in templates]
    return min(defaults, key=lambda own: own.cycles(kernel, target) if isinstance(own, EstimatedTemplate) else 0)


def worth_trying(kernel: Kernel, target: Target, algorithm: str) -> list[type[Template]]:
    """The templates that can compute the kernel and that might be the fastest."""
    templates = [template for template in TEMPLATES if not template.refusal(kernel, target)]
    if not isinstance(kernel.operator, Convolution | WeightGradient):
        return templates
    convolution = kernel.convolution
    transforms = algorithm == "auto" and not is_stem(convolution)
    lane_wise = convolution.groups > 1 and convolution.group_channels <= lanes_of(kernel, target)
    suits: dict[type[Template], bool] = {
        Winograd: transforms,
        StagedWinograd: transforms and _volume_bytes(kernel) <= _STAGED_CACHES * target.l3_bytes,
        RowWinograd: algorithm == "auto",
        WinogradGradient: transforms,
        Depthwise: lane_wise,
        DepthwiseGradient: lane_wise,
        Planar: _is_planar(kernel, target),
        PlanarWinograd: _is_planar(kernel, target) and transforms,
    }
    return [template for template in templates if suits.get(template, True)]


def gathers_statistics(kernel: Kernel, target: Target) -> bool:
    """Whether the kernel's template can sum what it writes. It sums in float64, so float64 data need a pivot."""
    return isinstance(kernel.operator, Convolution) and not _is_planar(kernel, target) and kernel.dtype != "float64"


def _volume_bytes(kernel: Kernel) -> int:
    convolution = kernel.convolution
    elements = math.prod(convolution.input_shape) + math.prod(convolution.output_shape) * kernel.phase_count
    return elements * element_bytes(kernel)


def _is_planar(kernel: Kernel, target: Target) -> bool:
    """Whether the lanes should run along the width."""
    assert kernel.source and kernel.result
    has_few_filters = 2 * kernel.convolution.filters <= lanes_of(kernel, target)
    return not kernel.source.is_channels_last and (has_few_filters or not kernel.result.is_channels_last)
